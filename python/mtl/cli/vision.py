"""The `mtl vision` commands, for image classification."""

import glob
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer import Argument, Option

from mtl.atomic_write import check_writable
from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.option_types import JsonOption
from mtl.errors import MtlError

if TYPE_CHECKING:
    from mtl.vision import Score, Trial
    from mtl.vision.datasets import TaskFiles
    from mtl.vision.progress import ProgressReporter

app = typer.Typer(no_args_is_help=True, help="Train image classifiers with different label sets.")

TaskArguments = Annotated[
    list[str],
    Argument(
        metavar="TASK=DIRECTORY...", help="Each task's directory, with a subdirectory per class."
    ),
]
VisionModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="A file from `mtl vision fit --out`.")
]
HoldoutOption = Annotated[float, Option(help="The fraction of each class to hold out for scoring.")]
DeviceOption = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]


class _TaskPath(NamedTuple):
    """A parsed `[TASK=]PATH` argument."""

    task_name: str | None
    path: Path


@dataclass(frozen=True)
class VisionTrainingOptions:
    """The options of every command that trains a model."""

    backbone: Annotated[
        str | None, Option(help="The timm name of the pretrained network. Default: by method.")
    ] = None
    weights: Annotated[Path | None, Option(help="A file with the backbone's weights.")] = None
    size: Annotated[
        int | None, Option(help="Resize images to a square of this side. Default: by backbone.")
    ] = None
    epochs: Annotated[
        int | None, Option(help="Passes over the largest task. Default: by method.")
    ] = None
    batch_size: Annotated[
        int | None, Option(help="Images per task and step. Default: by method.")
    ] = None
    learning_rate: Annotated[
        float | None, Option(help="The initial learning rate of Adam. Default: by method.")
    ] = None
    surgery: Annotated[
        str | None, Option(help="Gradient surgery on shared parameters, e.g. pcgrad.")
    ] = None
    seed: Annotated[int, Option(help="The seed of the split and of every other random draw.")] = 0
    device: DeviceOption = "auto"
    checkpoints: Annotated[Path | None, Option(help="The directory for checkpoints.")] = None

    @contextmanager
    def open_fit_options(self, base_path: Path | str) -> Iterator[dict[str, Any]]:
        """Yield the keyword arguments of `mtl.vision.fit`, and delete the checkpoints on success.

        The checkpoint directory defaults to `base_path` with the suffix `.checkpoints`.
        """
        from mtl.vision import Checkpoints

        directory = self.checkpoints or f"{base_path}.checkpoints"
        with Checkpoints(directory) as checkpoints, _show_progress() as progress:
            yield asdict(self) | {"checkpoints": checkpoints, "progress": progress}


@app.command("fit")
@expand_option_groups
def fit_model(
    task_arguments: TaskArguments,
    out: Annotated[Path | None, Option(help="Save the model to this file.")] = None,
    method: Annotated[str, Option(help="auto, admtl, probe, finetune, ...")] = "auto",
    holdout: HoldoutOption = 0.3,
    refit: Annotated[bool, Option(help="After scoring, train on all images for --out.")] = True,
    *,
    training: VisionTrainingOptions,
    json: JsonOption = False,
) -> None:
    """Train, and print each task's accuracy on held-out images. Rerun to resume training."""
    if holdout == 0 and out is None:
        raise MtlError("--holdout 0 computes no score, so --out is required to save the model")
    from mtl import vision

    tasks = vision.list_tasks(_parse_task_directories(task_arguments))
    if out is not None:
        check_writable(out, inputs=_list_input_paths(tasks, training.weights))
    with training.open_fit_options(out or "mtl-vision") as options:
        trials = vision.compare(tasks, [method], holdout=holdout, **options) if holdout else []
        uses_all_images = refit or not trials
        if out is not None:
            if refit and trials:
                terminal.print_notice(
                    "Scored. Refitting on all images, including the held-out set."
                )
            model = vision.fit(tasks, method, **options) if uses_all_images else trials[0].model
            model.save(out)

    score_rows = _build_score_rows(trials[0].scores if trials else {})
    if json:
        terminal.print_json({"method": method, "tasks": score_rows, "out": out})
    elif score_rows:
        _print_rows(score_rows)
    if out is None:
        terminal.print_notice("Nothing was saved. Add --out MODEL.mtl to save the model.")
    else:
        training_set = "all images" if uses_all_images else "the images that were not held out"
        terminal.print_notice(f"Saved {out}, trained on {training_set}.")


@app.command("compare")
@expand_option_groups
def compare_methods(
    task_arguments: TaskArguments,
    methods: Annotated[str, Option(help="Comma-separated names, or all.")] = "auto,admtl,probe",
    plot: Annotated[Path | None, Option(help="Plot the loss curves to this file.")] = None,
    holdout: HoldoutOption = 0.3,
    *,
    training: VisionTrainingOptions,
    json: JsonOption = False,
) -> None:
    """Report each method's accuracy, training time, parameters, FLOPs and loss curves."""
    from mtl import vision

    method_names = (
        [*vision.METHODS] if methods == "all" else [name.strip() for name in methods.split(",")]
    )
    tasks = vision.list_tasks(_parse_task_directories(task_arguments))
    if plot is not None:
        from mtl.vision.plots import check_plot_path

        check_plot_path(plot, _list_input_paths(tasks, training.weights))
    with training.open_fit_options("mtl-vision") as options:
        trials = vision.compare(tasks, method_names, holdout=holdout, **options)
        if plot is not None:
            vision.draw_losses([trial.model for trial in trials], plot)

    results = [_summarise_trial(trial) for trial in trials]
    if json:
        terminal.print_json({"methods": results})
        return
    terminal.print_table(
        ["method", *tasks, "seconds", "parameters", "trained", "GFLOPs"],
        (
            [
                result["method"],
                *(row["accuracy"] for row in result["tasks"]),
                *(result[key] for key in ("seconds", "parameters", "trained_parameters")),
                result["flops"] / 1e9,
            ]
            for result in results
        ),
    )
    if len({result["backbone"] for result in results}) > 1:
        runs = ", ".join(f"{result['method']} on {result['backbone']}" for result in results)
        terminal.print_notice(
            f"Ran {runs}. Add --backbone resnet18 to compare them on one backbone."
        )
    if plot is None:
        terminal.print_notice("Add --plot losses.png to plot the loss curves.")


@app.command("predict")
def predict_labels(
    model_path: VisionModelPath,
    images: Annotated[list[Path], Argument(help="Image files, or directories to search.")],
    task: Annotated[str | None, Option(help="The task to predict, if there are several.")] = None,
    batch_size: Annotated[int, Option(help="Images per batch. Does not affect the labels.")] = 16,
    device: DeviceOption = "auto",
    json: JsonOption = False,
) -> None:
    """Predict the label of each image."""
    from mtl import vision

    model = vision.load(model_path, device=device)
    paths = vision.find_images(_expand_globs(images))
    with _show_progress() as progress:
        predictions = model.predict(paths, task, batch_size=batch_size, progress=progress)
    rows = [
        {"path": path, **prediction._asdict()}
        for path, prediction in zip(paths, predictions, strict=True)
    ]
    if json:
        terminal.print_json({"predictions": rows})
    else:
        _print_rows(rows)


@app.command("masks")
def plot_masks(
    model_path: VisionModelPath,
    images: Annotated[
        list[str],
        Argument(metavar="[TASK=]PATH...", help="Images or directories, for one task or for all."),
    ],
    out: Annotated[Path, Option(help="The output file.")] = Path("masks.png"),
    samples: Annotated[int, Option(help="Images per task.")] = 3,
) -> None:
    """Plot each task's masks over sample images."""
    from mtl import vision

    check_writable(out, inputs=[model_path])
    model = vision.load(model_path, device="cpu")
    task_paths: dict[str, list[Path]] = {}
    for requested_task, path in map(_parse_task_path, images):
        for task_name in [requested_task] if requested_task else model.classes:
            task_paths.setdefault(task_name, []).extend(_expand_globs([path]))
    vision.draw_masks(model, task_paths, out, samples)
    terminal.print_notice(f"Wrote {out}.")


def _expand_globs(paths: Sequence[Path]) -> list[Path]:
    """Expand each path that does not exist as a glob pattern, which Windows shells do not do."""
    expanded_paths = []
    for path in paths:
        matches = [] if os.path.exists(path) else glob.glob(str(path), recursive=True)
        expanded_paths += [Path(match) for match in sorted(matches)] or [path]
    return expanded_paths


def _parse_task_path(argument: str) -> _TaskPath:
    task_name, separator, path = argument.partition("=")
    if not separator or Path(argument).exists():
        return _TaskPath(None, Path(argument))
    if not task_name or not path:
        raise MtlError(
            f'a task must be TASK=DIRECTORY, such as office=photos/office, got "{argument}"'
        )
    # Some shells do not expand a tilde after an equals sign.
    return _TaskPath(task_name, Path(os.path.expanduser(path)))


def _parse_task_directories(arguments: Sequence[str]) -> dict[str, Path]:
    """Return the directories by task name, which defaults to the name of the directory."""
    directories = {}
    for explicit_name, directory in map(_parse_task_path, arguments):
        task_name = explicit_name or directory.resolve().name
        if task_name in directories:
            raise MtlError(
                f'task name "{task_name}" is used twice, expected unique names. '
                f"Name each task explicitly, as in NAME={directory}"
            )
        directories[task_name] = directory
    return directories


def _list_input_paths(tasks: TaskFiles, weights_path: Path | None) -> list[Path]:
    from mtl.vision.datasets import flatten_paths

    return flatten_paths(tasks) + ([weights_path] if weights_path else [])


@contextmanager
def _show_progress() -> Iterator[ProgressReporter]:
    """Show a bar for the current activity, or without a terminal a line per 10% of training."""
    with ExitStack() as bar_context:
        active_bars: dict[str, Callable[[float, float], None]] = {}

        def report_progress(activity: str, completed_count: int, total_count: int) -> None:
            if activity not in active_bars:
                bar_context.close()
                active_bars.clear()
                active_bars[activity] = bar_context.enter_context(terminal.show_progress(activity))
            active_bars[activity](completed_count, total_count)
            is_new_decile = (
                10 * completed_count // total_count > 10 * (completed_count - 1) // total_count
            )
            if is_new_decile and activity.endswith("training") and not sys.stderr.isatty():
                terminal.print_notice(f"{activity}, step {completed_count} of {total_count}")

        yield report_progress


def _build_score_rows(scores: Mapping[str, Score]) -> list[dict[str, Any]]:
    return [{"task": task_name, **score._asdict()} for task_name, score in scores.items()]


def _summarise_trial(trial: Trial) -> dict[str, Any]:
    return {
        "method": trial.model.method,
        "backbone": trial.model.backbone,
        "tasks": _build_score_rows(trial.scores),
        "seconds": trial.seconds,
        "parameters": trial.model.count_parameters(),
        "trained_parameters": trial.model.count_parameters(trained=True),
        "flops": trial.model.count_flops(),
        "losses": trial.model.losses,
    }


def _print_rows(rows: Sequence[Mapping[str, object]]) -> None:
    terminal.print_table([*rows[0]], ([*row.values()] for row in rows))
