"""The `mtl vision` commands."""

from pathlib import Path

import pytest
from PIL import Image
from support.cli_runner import run_cli
from vision.synthetic_data import COLOURS, write_task

import mtl
from mtl import model_file
from mtl.vision import fitting
from mtl.vision.storage import FORMAT_VERSION


def run_vision(*arguments):
    result = run_cli("vision", *arguments)
    assert result.exit_code == 0, result.stderr
    return result


def get_error_message(*arguments):
    return run_cli("vision", *arguments).get_error_message()


def count_training_images(model_path):
    header, _ = model_file.read_model_file(model_path, "vision", FORMAT_VERSION)
    return [sum(task["counts"]) for task in header["tasks"]]


def list_working_directory():
    return [path.name for path in Path().iterdir()]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny_flags(tiny_options):
    return [f"--{name}={value}" for name, value in tiny_options.items()]


@pytest.fixture
def fit_arguments(tasks, tiny_flags):
    return [f"big={tasks['big']}", tasks["small"], *tiny_flags]


def test_fit_scores_on_30_percent_and_saves_a_model_of_all_images(fit_arguments):
    result = run_vision("fit", *fit_arguments, "--epochs=5", "--out=model.mtl", "--json")
    assert result.parse_json()["tasks"] == [
        {"task": "big", "images": 9, "accuracy": 1},
        {"task": "small", "images": 4, "accuracy": 1},
    ]
    assert "training, step 5 of 5" in result.stderr
    assert "note:" not in result.stderr
    assert count_training_images("model.mtl") == [30, 12]
    assert list_working_directory() == ["model.mtl"]


@pytest.mark.parametrize(
    ("flag", "expected_counts"), [("--no-refit", [21, 8]), ("--holdout=0", [30, 12])]
)
def test_fit_trains_once_without_refit_or_holdout(fit_arguments, flag, expected_counts):
    result = run_vision("fit", *fit_arguments, "--epochs=1", "--out=model.mtl", flag)
    assert result.stderr.count("training, step") == 1
    assert count_training_images("model.mtl") == expected_counts


def test_fit_without_out_prints_a_table_and_writes_no_file(fit_arguments):
    result = run_vision("fit", *fit_arguments, "--epochs=1")
    assert result.stdout.split()[:5] == ["task", "images", "accuracy", "big", "9"]
    assert "Nothing was saved. Add --out" in result.stderr
    assert list_working_directory() == []


def test_fit_warns_when_a_task_directory_contains_tasks(tiny_flags):
    for task_name in ("office", "shop"):
        write_task(Path("photos", task_name), {"red": 2, "blue": 2}, seed=len(task_name))
    result = run_vision("fit", "photos", *tiny_flags, "--epochs=1")
    assert f"such as {Path('photos', 'office')} as a task" in result.stderr


def test_predict_rejects_missing_or_swapped_paths(get_model):
    get_model("probe").save("model.mtl")
    message = get_error_message("predict", "model.mtl", "nwe", "--task=big")
    assert "nwe: no such file or directory" in message
    Path("new").mkdir()
    assert "model new: it is a directory" in get_error_message("predict", "new", "model.mtl")


def test_fit_resumes_after_an_interruption(fit_arguments, monkeypatch):
    arguments = ["fit", *fit_arguments, "--method=admtl", "--epochs=2", "--out=model.mtl"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mtl.vision.Model, "save", lambda *_: 1 / 0)
        run_vision(*arguments)
    stderr = run_vision(*arguments).stderr
    # Both the scored fit and the refit resume.
    assert stderr.count("note: resuming after epoch 2") == 2
    assert "training, step" not in stderr
    assert list_working_directory() == ["model.mtl"]


@pytest.mark.parametrize(
    ("command", "flag", "expected_message"),
    [
        ("fit", "--out=absent/model.mtl", "its directory does not exist"),
        ("fit", "--out={image_path}", "it is an input"),
        ("fit", "--checkpoints={image_path}", "cannot write checkpoints"),
        ("compare", "--plot=losses.doc", "expected a name that ends in .png"),
    ],
)
def test_unwritable_output_is_rejected_before_training(
    fit_arguments, tasks, monkeypatch, command, flag, expected_message
):
    monkeypatch.setattr(fitting, "train_network", lambda *_: pytest.fail("training started"))
    flag = flag.format(image_path=tasks["big"] / "red/0.png")
    assert expected_message in get_error_message(command, *fit_arguments, flag)


def test_predict_labels_files_and_directories_in_order(get_model, held_out_tasks):
    get_model("auto").save("model.mtl")
    red_path, blue_directory = held_out_tasks["big"] / "red/0.png", held_out_tasks["big"] / "blue"
    result = run_vision("predict", "model.mtl", red_path, blue_directory, "--task=big", "--json")
    rows = result.parse_json()["predictions"]
    assert [row["label"] for row in rows] == ["red"] + ["blue"] * 6
    expected_paths = [red_path, *(blue_directory / f"{index}.png" for index in range(6))]
    assert [row["path"] for row in rows] == [*map(str, expected_paths)]


def test_markup_in_names_is_printed_and_plotted_literally(fit_tiny, tmp_path):
    colours = {"[red]é": COLOURS["red"], "<b>": COLOURS["blue"]}
    directory = write_task(tmp_path / "task", dict.fromkeys(colours, 2), 0, colours)
    fit_tiny({r"$\broken{$": directory}, epochs=1).save("model.mtl")
    lines = run_vision("predict", "model.mtl", directory).stdout.splitlines()
    assert [line.split()[-2] for line in lines[1:]] == ["<b>", "<b>", "[red]é", "[red]é"]
    run_vision("masks", "model.mtl", directory, "--samples=1", "--out=masks.svg")
    assert r"$\broken{$" in Path("masks.svg").read_text()


def test_masks_plots_a_row_per_task_and_sample(get_model, tasks):
    get_model("admtl").save("model.mtl")
    task_arguments = [f"{task_name}={directory}" for task_name, directory in tasks.items()]
    run_vision("masks", "model.mtl", *task_arguments, "--samples=1")
    column_count, row_count = 1 + 5, 2
    with Image.open("masks.png") as plot:
        assert plot.width / plot.height == pytest.approx(column_count / row_count, rel=0.1)


@pytest.mark.parametrize(
    ("file_name", "expected_format"), [("a.PNG", "PNG"), ("a.jpg", "JPEG"), ("a.jpeg", "JPEG")]
)
def test_extension_selects_the_plot_format(get_model, file_name, expected_format):
    mtl.vision.draw_losses([get_model("probe")], file_name)
    with Image.open(file_name) as plot:
        assert plot.format == expected_format


def test_compare_reports_accuracy_cost_and_losses_per_method(fit_arguments):
    arguments = [*fit_arguments, "--methods=shared,probe", "--epochs=3", "--surgery=pcgrad"]
    result = run_vision("compare", *arguments, "--plot=losses.svg", "--json")
    shared, probe = result.parse_json()["methods"]
    assert (shared["method"], probe["method"]) == ("shared", "probe")
    assert [row["images"] for row in probe["tasks"]] == [9, 4]
    assert shared["backbone"] == probe["backbone"] == "mtl_tiny"
    assert probe["trained_parameters"] < shared["trained_parameters"] == shared["parameters"]
    assert [len(losses) for losses in shared["losses"].values()] == [3, 3]
    assert min(shared["seconds"], shared["flops"]) > 0
    assert "probe" in Path("losses.svg").read_text()
    header = run_vision("compare", *arguments).stdout.splitlines()[0].split()
    assert header == ["method", "big", "small", "seconds", "parameters", "trained", "GFLOPs"]
