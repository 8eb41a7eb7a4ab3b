import sys
from functools import cache, partial

import pytest
import torch
from vision.synthetic_data import IMAGE_SIZE, write_task, write_weights

import mtl

# Doctest collection would import this module again and register its architectures twice.
collect_ignore = ["synthetic_data.py"]
# `mtl.vision` also runs on Python 3.12, but the command line does not.
if sys.version_info < (3, 14):
    collect_ignore.append("test_commands.py")


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """Use one thread, because synchronisation dominates the run time of networks this small."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def float32_training(monkeypatch):
    """Disable mixed precision on every CPU."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)


@pytest.fixture(scope="session")
def tiny_options(tmp_path_factory):
    """The options of `fit` that select the tiny convolutional backbone."""
    weights_path = write_weights(tmp_path_factory.mktemp("weights") / "tiny.safetensors")
    return {"backbone": "mtl_tiny", "weights": weights_path, "size": IMAGE_SIZE, "device": "cpu"}


@pytest.fixture(scope="session")
def fit_tiny(tiny_options):
    """`mtl.vision.fit` with `tiny_options` as defaults."""
    return partial(mtl.vision.fit, **tiny_options)


def write_task_pair(root, images_per_class, seed):
    big_counts = dict.fromkeys(["red", "green", "blue"], images_per_class)
    return {
        "big": write_task(root / "big", big_counts, seed),
        "small": write_task(root / "small", {"blue": 6, "yellow": 6}, seed + 1),
    }


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    return write_task_pair(tmp_path_factory.mktemp("training"), 10, seed=0)


@pytest.fixture(scope="session")
def held_out_tasks(tmp_path_factory):
    return write_task_pair(tmp_path_factory.mktemp("held_out"), 6, seed=10)


@pytest.fixture(scope="session")
def get_model(fit_tiny, tasks):
    """A function that returns a method's model of `tasks`, fitted on first use."""

    @cache
    def fit_method(method):
        if method in ("auto", "probe"):
            return fit_tiny(tasks, method)
        # On feature maps of one or two cells, a mask would remove most of the image.
        size = 96 if method.startswith("admtl") else IMAGE_SIZE
        return fit_tiny(tasks, method, size=size, epochs=20, batch_size=8, learning_rate=0.01)

    return fit_method
