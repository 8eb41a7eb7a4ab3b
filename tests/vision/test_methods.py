"""The properties of every method, and those specific to `auto`."""

import pickle
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from vision.synthetic_data import COLOURS, IMAGE_SIZE, write_task, write_weights

import mtl
from mtl.vision import METHODS, find_images
from mtl.vision.backbone import Backbone, load_backbone
from mtl.vision.hub import limit_hub_timeouts
from mtl.vision.methods import auto

all_methods = pytest.mark.parametrize("method", METHODS)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


@all_methods
def test_training_reduces_the_loss_and_generalises(get_model, held_out_tasks, method):
    model = get_model(method)
    assert all(losses[-1] < losses[0] for losses in model.losses.values())
    accuracies = [score.accuracy for score in model.evaluate(held_out_tasks).values()]
    # Random predictions have accuracies of 0.33 and 0.5.
    assert np.mean(accuracies) > 0.75
    assert min(accuracies) > 0.6


@all_methods
def test_prediction_is_deterministic_and_independent_of_the_batch(
    get_model, held_out_tasks, method
):
    model, paths = get_model(method), find_images(held_out_tasks["small"])
    expected = model.probabilities(paths, "big")
    torch.manual_seed(123)
    assert np.array_equal(model.probabilities(paths, "big"), expected)
    np.testing.assert_allclose(model.probabilities(paths, "big", batch_size=1), expected, atol=1e-4)
    np.testing.assert_allclose(model.probabilities(paths[::-3], "big"), expected[::-3], atol=1e-4)


@all_methods
def test_saved_or_pickled_model_is_unchanged(get_model, held_out_tasks, method, tmp_path):
    model, paths = get_model(method), find_images(held_out_tasks["small"])
    model.save(tmp_path / "model.mtl")
    loaded = mtl.vision.load(tmp_path / "model.mtl", device="cpu")
    for restored in (loaded, pickle.loads(pickle.dumps(model))):
        assert restored.predict(paths, task="small") == model.predict(paths, task="small")
        assert restored.method == method
        assert (restored.classes, restored.losses) == (model.classes, model.losses)
        assert restored.count_parameters(trained=True) == model.count_parameters(trained=True)


@pytest.mark.parametrize("method", ["auto", "admtl", "admtl-unmasked", "probe"])
def test_auxiliary_weights_and_statistics_stay_frozen(get_model, tiny_options, method, tmp_path):
    get_model(method).save(tmp_path / "model.mtl")
    saved_tensors = load_file(tmp_path / "model.mtl")
    _, stages = load_backbone("mtl_tiny", IMAGE_SIZE, tiny_options["weights"], pretrained=True)
    assert any("running_var" in name for name in stages.state_dict())
    for name, initial_tensor in stages.state_dict().items():
        assert torch.equal(saved_tensors[f"auxiliary.stages.{name}"], initial_tensor)


@pytest.mark.parametrize(
    ("method", "is_learned"), [("auto", True), ("admtl", True), ("admtl-frozen-mask", False)]
)
def test_masks_are_learned_per_task(fit_tiny, tasks, method, is_learned):
    early_model, late_model = fit_tiny(tasks, method, epochs=1), fit_tiny(tasks, method, epochs=2)
    assert np.array_equal(early_model.masks("big")[0], late_model.masks("big")[0]) != is_learned
    assert not np.array_equal(late_model.masks("big")[0], late_model.masks("small")[0])


def test_seed_determines_the_model_and_the_global_rng_is_unchanged(fit_tiny, tasks):
    rng_state = torch.get_rng_state()
    losses, same_seed_losses, other_seed_losses = (
        fit_tiny(tasks, "admtl", seed=seed, epochs=1).losses for seed in (1, 1, 2)
    )
    assert losses == same_seed_losses != other_seed_losses
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("method", ["auto", "admtl", "shared", "nddr", "mtal", "lssa", "sgsu"])
@pytest.mark.parametrize("task_count", [1, 3])
def test_fit_accepts_any_number_of_tasks(fit_tiny, tasks, method, task_count):
    task_names = [f"task {index}" for index in range(task_count)]
    model = fit_tiny(dict.fromkeys(task_names, tasks["small"]), method, epochs=1)
    assert model.classes == {task_name: ["blue", "yellow"] for task_name in task_names}
    probabilities = model.probabilities(find_images(tasks["small"]), task_names[-1])
    np.testing.assert_allclose(probabilities.sum(axis=1), np.ones(12), atol=1e-5)


@pytest.mark.parametrize("method", ["auto", "admtl", "shared"])
@pytest.mark.usefixtures("float32_training")
def test_gradnorm_surgery_changes_training_and_sum_does_not(fit_tiny, tasks, method):
    def compute_final_loss(surgery):
        return fit_tiny(tasks, method, epochs=3, batch_size=32, surgery=surgery).losses["big"][-1]

    baseline_loss = compute_final_loss(None)
    assert compute_final_loss("sum") == pytest.approx(baseline_loss, rel=1e-3)
    assert compute_final_loss("gradnorm") != baseline_loss


def test_auto_borrows_images_from_classes_of_the_same_name(fit_tiny, tmp_path):
    one_shot_directory = write_task(tmp_path / "one_shot", dict.fromkeys(COLOURS, 1))
    test_directory = write_task(tmp_path / "test", dict.fromkeys(COLOURS, 12), 2)

    def compute_accuracy(class_names):
        colours = dict(zip(class_names, COLOURS.values(), strict=True))
        image_counts = dict.fromkeys(class_names, 12)
        other_directory = write_task(tmp_path / class_names[0], image_counts, 1, colours)
        model = fit_tiny({"one_shot": one_shot_directory, "other": other_directory})
        return model.evaluate({"one_shot": test_directory})["one_shot"].accuracy

    matched_accuracy = compute_accuracy(["Red", "Green", "Blue", "Yellow"])
    assert matched_accuracy > compute_accuracy(["a", "b", "c", "d"]) + 0.05


def test_auto_is_robust_to_matching_names_with_swapped_labels(fit_tiny, tmp_path):
    colours = {"good": COLOURS["red"], "bad": COLOURS["blue"]}
    swapped_colours = {"good": colours["bad"], "bad": colours["good"]}
    model = fit_tiny(
        {
            "small": write_task(tmp_path / "a", {"good": 3, "bad": 3}, 0, colours),
            "large": write_task(tmp_path / "b", {"good": 30, "bad": 30}, 1, swapped_colours),
        }
    )
    test_directory = write_task(tmp_path / "test", {"good": 10, "bad": 10}, 2, colours)
    assert model.evaluate({"small": test_directory})["small"].accuracy == 1


@pytest.fixture
def nine_anchors(monkeypatch):
    """Limit `auto` to 9 anchors, so that a small task uses the Nyström approximation."""
    monkeypatch.setattr(auto, "MAX_ANCHOR_COUNT", 9)


@pytest.mark.usefixtures("nine_anchors")
def test_auto_learns_with_more_images_than_anchors(fit_tiny, tasks, held_out_tasks, tmp_path):
    model = fit_tiny(tasks, epochs=5)
    assert all(score.accuracy > 0.8 for score in model.evaluate(held_out_tasks).values())
    model.save(tmp_path / "model.mtl")
    assert len(load_file(tmp_path / "model.mtl")["fitted.0.anchors"]) == 9


def test_auto_learns_from_one_image_per_class(fit_tiny, tmp_path):
    tasks = {"only": write_task(tmp_path, {"red": 1, "blue": 1})}
    assert fit_tiny(tasks, epochs=2).evaluate(tasks) == {"only": (2, 1)}


def test_parameter_and_flop_counts_match_the_architecture(get_model):
    trunk_size = sum(
        parameter.numel()
        for name, parameter in timm.create_model("mtl_tiny").named_parameters()
        if "fc" not in name
    )
    head_size, mixer_size = (12 + 1) * (3 + 2), 5 * 4
    mask_size = 2 * (48**2 + 24**2 + 12**2 + 6**2 + 3**2)
    admtl = get_model("admtl")
    admtl_trained_size = 2 * trunk_size + head_size + mixer_size + mask_size
    assert get_model("shared").count_parameters() == trunk_size + head_size
    assert admtl.count_parameters(trained=True) == admtl_trained_size
    assert admtl.count_parameters() == admtl_trained_size + trunk_size
    # ADMTL runs three trunks, each on nine times as many pixels as the single-task model.
    assert admtl.count_flops() == pytest.approx(27 * get_model("single").count_flops(), rel=0.01)


@pytest.mark.parametrize("backbone", ["test_convnext", "test_efficientnet"])
def test_other_architectures_train_and_load(fit_tiny, tasks, backbone, tmp_path):
    weights_path = write_weights(tmp_path / "weights.safetensors", backbone)
    model = fit_tiny(tasks, backbone=backbone, weights=weights_path, epochs=1)
    model.save(tmp_path / "model.mtl")
    paths = find_images(tasks["small"])
    loaded = mtl.vision.load(tmp_path / "model.mtl", device="cpu")
    assert loaded.predict(paths, "small") == model.predict(paths, "small")


def test_vgg16_is_split_before_each_pooling_layer():
    with torch.device("meta"):
        stages = Backbone("vgg16", 112, [], [], []).create_random_stages()
    conv_counts = [sum(isinstance(layer, torch.nn.Conv2d) for layer in stage) for stage in stages]
    assert conv_counts == [2, 2, 3, 3, 3]


def test_resnet18_uses_the_published_weights(tasks, held_out_tasks, tmp_path):
    model = mtl.vision.fit({"small": tasks["small"]}, backbone="resnet18", epochs=3)
    assert model.size == 112
    assert model.evaluate({"small": held_out_tasks["small"]})["small"].accuracy == 1
    model.save(tmp_path / "model.mtl")
    with limit_hub_timeouts():
        expected = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    assert torch.equal(load_file(tmp_path / "model.mtl")["auxiliary.stages.0.0.weight"], expected)


@contextmanager
def record_conv_dtypes():
    """Yield a set that collects the output dtype of every convolution that runs in the block."""
    dtypes = set()

    def record_dtype(module, _, output):
        if isinstance(module, torch.nn.Conv2d):
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        yield dtypes


@all_methods
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_cpu_trains_convolutions_in_bfloat16_only_with_native_support(
    fit_tiny, tasks, method, has_bfloat16, monkeypatch
):
    capabilities = {"avx512_bf16": has_bfloat16}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    with record_conv_dtypes() as training_dtypes:
        model = fit_tiny(tasks, method, epochs=1)
    with record_conv_dtypes() as prediction_dtypes:
        model.evaluate(tasks)
    expects_bfloat16 = has_bfloat16 and method not in ("auto", "probe")
    assert (torch.bfloat16 in training_dtypes) == expects_bfloat16
    assert prediction_dtypes == {torch.float32}


@requires_cuda
@all_methods
def test_cuda_trains_in_mixed_precision_and_matches_the_cpu(
    fit_tiny, tasks, held_out_tasks, method, tmp_path
):
    with record_conv_dtypes() as dtypes:
        model = fit_tiny(tasks, method, device="auto", epochs=3)
    assert dtypes & {torch.bfloat16, torch.float16}
    model.save(tmp_path / "model.mtl")
    paths = find_images(held_out_tasks["big"])
    expected = mtl.vision.load(tmp_path / "model.mtl", device="cpu").probabilities(paths, "big")
    np.testing.assert_allclose(model.probabilities(paths, "big"), expected, atol=1e-4)


def test_fit_does_not_require_polars(tasks):
    script = (
        "import sys; sys.modules['polars'] = None; import mtl; "
        "mtl.vision.fit({'a': sys.argv[1]}, 'shared', 'test_resnet', size=32, epochs=1)"
    )
    subprocess.run([sys.executable, "-c", script, tasks["small"]], check=True)


def test_stages_reproduce_the_timm_model(tiny_options):
    _, stages = load_backbone("mtl_tiny", 33, tiny_options["weights"], pretrained=True)
    model, images = timm.create_model("mtl_tiny").eval(), torch.randn(2, 3, 33, 33)
    model.load_state_dict(load_file(tiny_options["weights"]))
    torch.testing.assert_close(torch.nn.Sequential(*stages)(images), model.forward_features(images))
