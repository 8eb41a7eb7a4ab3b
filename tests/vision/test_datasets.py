"""Listing and splitting the image files of tasks."""

import shutil
import unicodedata
from itertools import chain

import pytest
from vision.synthetic_data import write_task

from mtl import MtlWarning
from mtl.vision import find_images, list_tasks, split


@pytest.mark.filterwarnings("error")
def test_hidden_files_system_files_and_symlink_cycles_are_ignored(tmp_path):
    decomposed_name = unicodedata.normalize("NFD", "café")
    images = [f"{decomposed_name}/A.JPG", f"{decomposed_name}/day 2/b.Png", "thé/only.jpeg"]
    ignored = [".DS_Store", "thé/._only.jpeg", "thé/Thumbs.db", "__MACOSX/a.jpg", ".cache/a.png"]
    for name in images + ignored:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "thé/parent").symlink_to(tmp_path)
    paths = [tmp_path / name for name in images]
    assert list_tasks({"drinks": tmp_path}) == {"drinks": {"café": paths[:2], "thé": paths[2:]}}


@pytest.mark.parametrize(
    ("extra_file", "expected_warning"),
    [
        ("blue/notes.txt", r"1 file\(s\) without an image extension.*notes\.txt"),
        ("unlabelled.png", r"1 image\(s\) outside the class subdirectories.*unlabelled\.png"),
        ("empty/.keep", 'class "empty" of task "task", which has no images'),
    ],
)
def test_other_skipped_files_cause_a_warning(tasks, tmp_path, extra_file, expected_warning):
    directory = shutil.copytree(tasks["small"], tmp_path / "task")
    (directory / extra_file).parent.mkdir(exist_ok=True)
    (directory / extra_file).touch()
    with pytest.warns(MtlWarning, match=expected_warning):
        class_files = list_tasks({"task": directory})["task"]
    assert {name: len(paths) for name, paths in class_files.items()} == {"blue": 6, "yellow": 6}


def test_split_holds_out_30_percent_of_each_class_but_never_its_only_image(tmp_path):
    tasks = {"task": write_task(tmp_path, {"red": 20, "green": 2, "blue": 1})}
    training, held_out = (task_files["task"] for task_files in split(tasks))
    assert {name: len(paths) for name, paths in held_out.items()} == {"green": 1, "red": 6}
    assert sorted(chain(*training.values(), *held_out.values())) == find_images(tmp_path)
    _, reseeded_held_out = split(tasks, seed=1)
    assert reseeded_held_out["task"]["red"] != held_out["red"]


def test_split_puts_duplicate_images_in_the_same_set(tasks):
    paths = find_images(tasks["big"] / "red")
    training, held_out = split({"a": {"red": paths + paths}, "b": {"red": paths[:7]}})
    training_paths = {*training["a"]["red"], *training["b"]["red"]}
    held_out_paths = {*held_out["a"]["red"], *held_out["b"]["red"]}
    assert training_paths.isdisjoint(held_out_paths)
    assert (len(training_paths), len(held_out_paths)) == (7, 3)
