"""Model files and pickles."""

import gzip
import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtl
from mtl import MtlError, model_file
from mtl.vision.storage import FORMAT_VERSION

SAVED_DIRECTORY = Path(__file__).with_name("saved")
IMAGE_PATHS = [SAVED_DIRECTORY / f"{colour}.png" for colour in ("blue", "red", "yellow")]
# The probabilities that each stored pickle gave for IMAGE_PATHS in the release that wrote it.
PICKLE_PROBABILITIES = json.loads((SAVED_DIRECTORY / "pickles.json").read_text())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_model_file_of_each_version_reproduces_its_predictions(version):
    model = mtl.vision.load(SAVED_DIRECTORY / f"version-{version}.mtl", device="cpu")
    expected_by_task = json.loads((SAVED_DIRECTORY / f"version-{version}.json").read_text())
    for task_name, expected in expected_by_task.items():
        predictions = model.predict([SAVED_DIRECTORY / name for name in expected], task=task_name)
        assert predictions == [
            (label, pytest.approx(probability, abs=1e-3))
            for label, probability in expected.values()
        ]


@pytest.mark.parametrize("file_name", PICKLE_PROBABILITIES)
def test_stored_pickle_reproduces_its_predictions_and_can_be_saved(file_name, tmp_path):
    model = pickle.loads(gzip.decompress((SAVED_DIRECTORY / file_name).read_bytes()))
    model.save(tmp_path / "model.mtl")
    for restored in (model, mtl.vision.load(tmp_path / "model.mtl", device="cpu")):
        assert restored.classes == {"big": ["blue", "green", "red"], "small": ["blue", "yellow"]}
        for task_name, expected in PICKLE_PROBABILITIES[file_name].items():
            probabilities = restored.probabilities(IMAGE_PATHS, task_name)
            np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("module_name", "class_names"),
    [
        ("backbone", "Backbone Frozen"),
        ("comparison", "Trial"),
        ("methods.admtl", "Admtl AdmtlFrozenMask AdmtlUnmasked"),
        ("methods.auto", "Auto _Classifier"),
        ("methods.lssa", "Lssa"),
        ("methods.mtal", "Mtal"),
        ("methods.network", "Task"),
        ("methods.probe", "Probe"),
        ("methods.selection", "Selection"),
        ("methods.sgsu", "Sgsu"),
        ("methods.sharing", "Namesakes"),
        ("methods.stitched", "CrossStitch Nddr NddrUnit StitchUnit"),
        ("methods.trunks", "Finetune Shared Single"),
        ("model", "Model Prediction Score"),
        ("transformer", "Transformer _Pointwise"),
    ],
)
def test_every_class_in_pickles_of_releases_0_1_and_0_2_resolves(module_name, class_names):
    for class_name in class_names.split():
        assert isinstance(
            pickle.loads(f"cmtl.vision.{module_name}\n{class_name}\n.".encode()), type
        )


def test_pickle_refers_to_no_internal_class(get_model):
    operations = pickletools.genops(pickle.dumps(get_model("auto"), protocol=2))
    global_names = {argument for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    assert {name for name in global_names if name.startswith(("mtl", "timm", "torch"))} == {
        "mtl.vision.model _unpickle_model"
    }


@pytest.mark.filterwarnings("error")
def test_pickle_loads_from_read_only_buffers(get_model):
    model, buffers = get_model("probe"), []
    stream = pickle.dumps(model, protocol=5, buffer_callback=buffers.append)
    restored = pickle.loads(stream, buffers=[bytes(buffer) for buffer in buffers])
    assert restored.predict(IMAGE_PATHS, "big") == model.predict(IMAGE_PATHS, "big")


def test_pickle_from_an_unavailable_device_loads_on_the_cpu(get_model):
    model = get_model("probe")
    unpickle_model, (*contents, _) = model.__reduce__()
    restored = unpickle_model(*contents, "cuda:99")
    assert restored.predict(IMAGE_PATHS, "big") == model.predict(IMAGE_PATHS, "big")


def test_pickle_of_a_newer_format_is_rejected(get_model):
    unpickle_model, (_, *arguments) = get_model("probe").__reduce__()
    with pytest.raises(MtlError, match=f"format version 99, expected at most {FORMAT_VERSION}"):
        unpickle_model(99, *arguments)


def test_version_1_file_is_saved_again_with_a_checksum(tmp_path):
    mtl.vision.load(SAVED_DIRECTORY / "version-1.mtl").save(path := tmp_path / "model.mtl")
    header, _ = model_file.read_model_file(path, "vision", FORMAT_VERSION)
    assert header["version"] == 2
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(MtlError, match="does not match its checksum"):
        mtl.vision.load(path)


def write_mutated_model(path, mutate, source_path=SAVED_DIRECTORY / "version-1.mtl"):
    """Copy `source_path` to `path` with `mutate(header, arrays)` applied and a valid checksum."""
    header, arrays = model_file.read_model_file(source_path, "vision", FORMAT_VERSION)
    mutate(header, arrays)
    model_file.write_model_file(path, "vision", FORMAT_VERSION, header, arrays)
    return path


@pytest.mark.parametrize("name", ["local-dir:.", "timm:resnet18", "os.system", "../x", None])
def test_unregistered_backbone_name_is_rejected_before_building(tmp_path, monkeypatch, name):
    monkeypatch.setattr("timm.create_model", lambda *_, **__: pytest.fail("a model was built"))
    path = write_mutated_model(
        tmp_path / "model.mtl", lambda header, _: header["backbone"].update(name=name)
    )
    with pytest.raises(MtlError, match="backbone must be a timm architecture"):
        mtl.vision.load(path)


@pytest.mark.parametrize(
    ("mutate", "reason"),
    [
        (lambda header, _: header["backbone"].update(name="vgg19"), "unexpected array"),
        (lambda header, _: header["backbone"].update(shapes=[[2**16] * 3] * 5), "has shape"),
        (lambda header, _: header["backbone"].update(size=10**6), "<= 512"),
        (lambda header, _: header["backbone"].update(std=[0, 0, 0]), "logits .* are NaN"),
        (lambda header, _: header["backbone"].update(chained=False), "unexpected array"),
        (lambda header, _: header["tasks"][0].update(depth=99), "depth must be .* got 99"),
        (lambda header, _: header.update(method="nddr"), "arrays, expected at least"),
        (lambda header, _: header["tasks"][0]["classes"].pop(), "2 classes, .* 3 counts"),
        (lambda header, _: header["tasks"].append(header["tasks"][0]), "2 distinct names"),
        (lambda _, arrays: arrays.pop("trust"), "missing key 'trust'"),
        (lambda _, arrays: arrays.update(trust=np.zeros((2, 3), np.float32)), r"shape \(2, 3\)"),
        (lambda _, arrays: arrays.update(trust=np.zeros((2, 2), np.int32)), "dtype int32"),
        (lambda _, arrays: arrays.update(trust=np.full((2, 2), np.nan, np.float32)), "NaN"),
    ],
)
def test_inconsistent_model_file_is_rejected(tmp_path, mutate, reason):
    with pytest.raises(MtlError, match=f"is corrupt or not a vision model .*{reason}"):
        mtl.vision.load(write_mutated_model(tmp_path / "model.mtl", mutate))


ARBITRARY_VALUES = st.sampled_from(
    [None, True, -1, 0, 7, 2**15, 10**400, 0.5, "", "admtl", [], [[]], {}]
)


@pytest.mark.parametrize("method", ["auto", "admtl"])
@given(data=st.data())
def test_mutated_header_is_rejected_or_predicts_valid_labels(
    get_model, tmp_path_factory, method, data
):
    def mutate_header(header, _):
        parent, key = header, data.draw(st.sampled_from(["method", "backbone", "tasks", "losses"]))
        while isinstance(child := parent[key], dict | list) and data.draw(st.integers(0, 5)):
            keys = [*child] if isinstance(child, dict) else range(len(child))
            parent, key = child, data.draw(st.sampled_from(keys))
        parent[key] = data.draw(ARBITRARY_VALUES)

    path = tmp_path_factory.getbasetemp() / "mutated.mtl"
    get_model(method).save(path)
    try:
        model = mtl.vision.load(write_mutated_model(path, mutate_header, source_path=path))
    except MtlError:
        return
    for task_name, classes in model.classes.items():
        [prediction] = model.predict(SAVED_DIRECTORY / "red.png", task_name)
        assert prediction.label in classes
