"""Model files: backward compatibility, and the validation of corrupt files.

The files in saved/ were written by earlier releases and must never be regenerated. The number in a
file's name is its format version.
"""

import json
import pickle
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from support.datasets import make_farm, make_mixed_fleet, replace_values
from support.model_fixtures import SAVED_MODEL_DIRECTORY, fit_farm

import mtl

AUTO_V1_PATH = SAVED_MODEL_DIRECTORY / "auto-1.mtl"
PREDICTION_COLUMNS = "^(flow|heat)_.*$"
EDGE_CASE_JSON_VALUES = [
    None,
    True,
    -1,
    0,
    10**400,
    1e308,
    float("nan"),
    "",
    "\ud800",
    "load",
    [],
    [[]],
    {},
    {"a": 1},
]

# The saved inputs of version 1 include a null feature and a task without training rows, and a
# mutated model can leave any other row null too.
ignore_row_diagnostics = pytest.mark.filterwarnings("ignore:.* of 12 rows:mtl.MtlWarning")


def read_saved_inputs(model_path):
    """Return the input rows from the CSV file that accompanies a saved model."""
    return pl.read_csv(model_path.with_suffix(".csv")).select(pl.exclude(PREDICTION_COLUMNS))


def read_saved_predictions(model_path):
    """Return the predictions of the release that wrote `model_path`."""
    return pl.read_csv(model_path.with_suffix(".csv")).select(PREDICTION_COLUMNS)


def read_header(model_path):
    with safetensors.safe_open(model_path, "numpy") as file:
        return json.loads(file.metadata()["mtl"])


def read_arrays(model_path):
    return safetensors.numpy.load_file(model_path)


def write_model_file(directory, header, arrays):
    model_path = directory / "model.mtl"
    safetensors.numpy.save_file(arrays, model_path, {"mtl": json.dumps(header)})
    return model_path


def assert_rejected_or_usable(model_path):
    """Assert that the model either works or raises MtlError. Any other exception propagates."""
    frame = read_saved_inputs(AUTO_V1_PATH)
    with suppress(mtl.MtlError):
        model = mtl.load(model_path)
        assert model.predict(frame, interval=0.9, missing="infer").height == frame.height
        assert model.explain(frame).height >= frame.height
        assert "rules" in repr(model)


def iter_json_entries(container):
    """Yield the parent container and the key or index of every value under `container`."""
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iter_json_entries(container[key])


@pytest.mark.parametrize(
    "file_name", ["auto-1.mtl", "descent-1.mtl", "auto-2.mtl", "auto-time-2.mtl", "descent-2.mtl"]
)
@ignore_row_diagnostics
def test_released_file_loads_and_reproduces_predictions(file_name, tmp_path):
    model_path = SAVED_MODEL_DIRECTORY / file_name
    frame, expected = read_saved_inputs(model_path), read_saved_predictions(model_path)
    original = mtl.load(model_path)
    original.save(resaved_path := tmp_path / "resaved.mtl")
    for model in (original, mtl.load(resaved_path), pickle.loads(pickle.dumps(original))):
        predictions = model.predict(frame, interval=0.9, missing="infer")
        assert_frame_equal(predictions, expected, rel_tol=1e-4, abs_tol=1e-3)
        assert (model.schema, model.training) == (original.schema, original.training)
        assert model.rules().height > 0


@ignore_row_diagnostics
def test_version_1_model_adapts_with_normal_objective():
    model, frame = mtl.load(AUTO_V1_PATH), read_saved_inputs(AUTO_V1_PATH)
    known_unit_frame = make_mixed_fleet(600, seed=1).filter(unit="A")
    new_unit_frame = known_unit_frame.with_columns(unit=pl.lit("D"))
    with pytest.warns(mtl.MtlWarning, match="10 rows"):
        adapted = model.adapt(replace_values(new_unit_frame, "flow", range(0, 200, 20), 0.0))
    assert model.training.objective == "normal"
    assert adapted.predict(frame).equals(model.predict(frame))
    known_unit_rmse = model.evaluate(known_unit_frame)["rmse"]
    assert (adapted.evaluate(new_unit_frame)["rmse"] < 1.2 * known_unit_rmse).all()


def test_bit_flip_is_detected_or_has_no_effect(tmp_path):
    original = mtl.load(AUTO_V1_PATH)
    original.save(model_path := tmp_path / "model.mtl")
    content = model_path.read_bytes()
    # One checksum covers the bytes of all arrays, so they need fewer samples than the header.
    data_offset = 8 + int.from_bytes(content[:8], "little")
    for offset in [*range(0, data_offset, 11), *range(data_offset, len(content), 499)]:
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << (offset % 8)
        model_path.write_bytes(corrupt_content)
        with suppress(mtl.MtlError):
            model = mtl.load(model_path)
            assert (model.schema, model.training) == (original.schema, original.training)
            np.testing.assert_equal(model.arrays(), original.arrays())

    model_path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(mtl.MtlError, match="does not match its checksum"):
        mtl.load(model_path)


def test_hyperparameter_overrides_are_not_saved(tmp_path):
    model = fit_farm(make_farm(), method=mtl.Auto(rules=2, hyperparameters={"spike_threshold": 9}))
    model.save(model_path := tmp_path / "model.mtl")
    assert b"hyperparameters" not in model_path.read_bytes()
    assert b"spike_threshold" not in model_path.read_bytes()


@pytest.mark.parametrize("end_offset", [0, 7, 100, -1])
def test_load_rejects_truncated_file(end_offset, tmp_path):
    (model_path := tmp_path / "model.mtl").write_bytes(AUTO_V1_PATH.read_bytes()[:end_offset])
    with pytest.raises(mtl.MtlError, match=r"model\.mtl is truncated"):
        mtl.load(model_path)


def test_load_rejects_newer_foreign_or_missing_file(tmp_path):
    header, arrays = read_header(AUTO_V1_PATH), read_arrays(AUTO_V1_PATH)
    with pytest.raises(mtl.MtlError, match=r"version 99, newer.*Upgrade"):
        mtl.load(write_model_file(tmp_path, header | {"version": 99}, arrays))
    with pytest.raises(mtl.MtlError, match=r"vision model.*mtl\.vision\.load"):
        mtl.load(write_model_file(tmp_path, header | {"kind": "vision"}, arrays))
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "other.safetensors")
    with pytest.raises(mtl.MtlError, match="not an mtl model"):
        mtl.load(tmp_path / "other.safetensors")
    with pytest.raises(mtl.MtlError, match="no such file"):
        mtl.load(tmp_path / "absent.mtl")


def test_load_rejects_non_finite_array(tmp_path):
    header, arrays = read_header(AUTO_V1_PATH), read_arrays(AUTO_V1_PATH)
    arrays["network.widths"] = arrays["network.widths"] * np.float32("nan")
    with pytest.raises(mtl.MtlError, match=r"damaged.*network\.widths.*not finite"):
        mtl.load(write_model_file(tmp_path, header, arrays))


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, AUTO_V1_PATH.stat().st_size - 1), st.integers(0, 255)), max_size=4
    )
)
@ignore_row_diagnostics
def test_mutated_bytes_raise_only_mtl_error(tmp_path_factory, mutations):
    content = bytearray(AUTO_V1_PATH.read_bytes())
    for offset, byte in mutations:
        content[offset] = byte
    model_path = tmp_path_factory.getbasetemp() / "mutated.mtl"
    model_path.write_bytes(content)
    assert_rejected_or_usable(model_path)


@settings(max_examples=300)
@given(st.integers(0, 10_000), st.sampled_from(EDGE_CASE_JSON_VALUES))
@ignore_row_diagnostics
def test_mutated_header_raises_only_mtl_error(tmp_path_factory, entry_index, value):
    header, arrays = read_header(AUTO_V1_PATH), read_arrays(AUTO_V1_PATH)
    entries = list(iter_json_entries(header))
    container, key = entries[entry_index % len(entries)]
    container[key] = value
    assert_rejected_or_usable(write_model_file(tmp_path_factory.getbasetemp(), header, arrays))


@pytest.mark.parametrize("array_name", sorted(read_arrays(AUTO_V1_PATH)))
def test_load_rejects_empty_array_with_huge_dimension(array_name, tmp_path):
    header, arrays = read_header(AUTO_V1_PATH), read_arrays(AUTO_V1_PATH)
    shape = (2**40, 0, 1, 1)[: max(arrays[array_name].ndim, 2)]
    arrays[array_name] = np.empty(shape, arrays[array_name].dtype)
    with pytest.raises(mtl.MtlError, match="damaged"):
        mtl.load(write_model_file(tmp_path, header, arrays))
