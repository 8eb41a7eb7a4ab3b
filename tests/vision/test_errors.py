"""The error messages for invalid arguments."""

import numpy as np
import pytest

from mtl import MtlError
from mtl.vision import find_images


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "adml"}, 'method must be one of .*admtl.*, got "adml"'),
        ({"backbone": "resnet-18"}, 'a timm architecture, such as "resnet18", got "resnet-18"'),
        ({"method": "admtl", "backbone": "test_vit"}, "Only auto and probe support transformers"),
        ({"backbone": "test_vit"}, 'does not contain weights for backbone "test_vit"'),
        ({"backbone": None}, 'does not contain weights for backbone "resnet18"'),
        ({"backbone": "test_resnet"}, 'does not contain weights for backbone "test_resnet"'),
        ({"weights": "absent.safetensors"}, "absent.safetensors: no such file"),
        ({"epochs": 0}, "epochs must be an integer from 1 to 100,000, got 0"),
        ({"size": 1.5}, "size must be an integer from 32 to 512, got 1.5"),
        ({"learning_rate": float("nan")}, "learning_rate must be a positive number, got nan"),
        ({"method": "single", "learning_rate": 1e30}, "training diverged"),
        ({"learning_rate": 1e4}, "training diverged"),
        ({"device": "tpu"}, 'device must be one of auto, .*cpu, got "tpu"'),
        ({"method": "probe", "surgery": "pcgrad"}, 'shared parameters, got method "probe"'),
        ({"surgery": "unknown"}, "pcgrad"),
    ],
)
def test_fit_rejects_an_invalid_option(fit_tiny, tasks, options, message):
    with pytest.raises(MtlError, match=message):
        fit_tiny(tasks, **options)


def test_fit_rejects_invalid_tasks(fit_tiny, tasks):
    class_directory = tasks["small"] / "blue"
    for invalid_tasks, message in [
        ({}, "at least one task.*got an empty mapping"),
        ({"a": class_directory / "absent"}, "cannot open directory .*absent"),
        ({"a": class_directory}, 'task "a" has no subdirectories'),
        ({"a": {"blue": class_directory}}, "at least 2 classes, got 1"),
        ({"a": {1: class_directory, 2: class_directory}}, "must be a non-empty string, got 1"),
    ]:
        with pytest.raises(MtlError, match=message):
            fit_tiny(invalid_tasks)


def test_model_methods_reject_invalid_arguments(get_model, tasks):
    model, paths = get_model("auto"), find_images(tasks["small"])
    assert model.predict([], task="big") == []
    for call, message in [
        (lambda: model.predict(paths), r"task \(--task\) must be one of big, small, got none"),
        (lambda: model.predict(paths, "tiny"), 'must be one of big, small, got "tiny"'),
        (lambda: model.predict([np.zeros(3)], "big"), "must be specified as file paths"),
        (lambda: model.predict("absent.png", "big"), "absent.png: no such file"),
        (lambda: model.evaluate({"big": tasks["small"]}), 'not trained on class "yellow"'),
        (lambda: get_model("probe").masks("big"), 'method "probe" has no masks'),
    ]:
        with pytest.raises(MtlError, match=message):
            call()
