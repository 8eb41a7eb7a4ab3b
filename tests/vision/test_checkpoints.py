"""Resuming an interrupted fit."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mtl
from mtl import MtlError, MtlWarning
from mtl.vision import find_images

SAVED_DIRECTORY = Path(__file__).with_name("saved")


class SimulatedInterrupt(Exception):
    pass


def interrupt_halfway(activity, completed_count, total_count):
    if activity == "training" and completed_count > total_count // 2:
        raise SimulatedInterrupt


@pytest.mark.parametrize(
    ("method", "surgery"),
    [("auto", None), ("probe", None), ("admtl", "gradnorm"), ("lssa", "db-mtl")],
)
def test_resumed_fit_equals_an_uninterrupted_fit(fit_tiny, tasks, tmp_path, method, surgery):
    options = {"method": method, "surgery": surgery, "epochs": 4}
    with pytest.raises(SimulatedInterrupt):
        fit_tiny(tasks, **options, checkpoints=tmp_path, progress=interrupt_halfway)
    with pytest.warns(MtlWarning, match="resuming after epoch [12]"):
        resumed = fit_tiny(tasks, **options, checkpoints=tmp_path)
    uninterrupted, paths = fit_tiny(tasks, **options), find_images(tasks["big"])
    assert resumed.losses == uninterrupted.losses
    assert resumed.predict(paths, "big") == uninterrupted.predict(paths, "big")


def test_checkpoint_of_release_0_2_resumes(tmp_path):
    blue, red, yellow = (SAVED_DIRECTORY / f"{colour}.png" for colour in ("blue", "red", "yellow"))
    tasks = {"a": {"cold": [blue, blue], "warm": [red, yellow]}, "b": {"cold": blue, "warm": red}}
    weights_path = SAVED_DIRECTORY / "tiny-vit.safetensors"
    options = {"backbone": "mtl_tiny_vit", "weights": weights_path, "epochs": 4, "device": "cpu"}
    directory = shutil.copytree(SAVED_DIRECTORY / "checkpoints-0.2", tmp_path / "checkpoints")
    with pytest.warns(MtlWarning, match="resuming after epoch 1,"):
        resumed = mtl.vision.fit(tasks, **options, surgery="db-mtl", checkpoints=directory)
    uninterrupted = mtl.vision.fit(tasks, **options, surgery="db-mtl")
    np.testing.assert_allclose(resumed.losses["a"], uninterrupted.losses["a"], rtol=0.01)


def test_different_images_or_settings_use_different_checkpoints(
    fit_tiny, tasks, held_out_tasks, tmp_path
):
    for directories, epoch_count in [(tasks, 1), (held_out_tasks, 1), (tasks, 2)]:
        fit_tiny({"small": directories["small"]}, epochs=epoch_count, checkpoints=tmp_path)
    assert len([*tmp_path.iterdir()]) == 3


def test_context_manager_deletes_only_the_checkpoints_it_opened(fit_tiny, tasks, tmp_path):
    (tmp_path / "notes.txt").touch()
    with mtl.vision.Checkpoints(tmp_path) as checkpoints:
        fit_tiny(tasks, epochs=1, checkpoints=checkpoints)
        assert len([*tmp_path.iterdir()]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_error_names_a_corrupt_checkpoint(fit_tiny, tasks, tmp_path):
    fit_tiny(tasks, epochs=1, checkpoints=tmp_path)
    next(tmp_path.glob("*/*")).write_bytes(b"cut")
    with pytest.raises(MtlError, match=r"checkpoint\.safetensors is corrupt\. Delete it"):
        fit_tiny(tasks, epochs=1, checkpoints=tmp_path)
