"""The figures of a method comparison. A method has the same colour and line style in each."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from mtl.figures import MUTED_COLOUR, PALETTE, TEXT_COLOUR, create_figure, truncate_label
from mtl.tabular.model_selection import Comparison
from mtl.tabular.schema import Float64Array

_MAX_TASKS = 8
_MAX_SERIES_ROWS = 200
_MAX_SCATTER_POINTS = 1000
_LINE_STYLES = ("-", "--", ":")


class _TaskPanels(NamedTuple):
    """The two panels in the row of one task."""

    series: Axes
    """The wide panel, for values in time order."""
    distribution: Axes
    """The square panel, for values regardless of their order."""


def list_descent_methods(comparison: Comparison, *, shared_only: bool = False) -> list[str]:
    """Return the methods that train in epochs; if `shared_only`, those that have shared rules."""
    models = {trial.method: trial.model for trial in comparison.trials}
    return [
        method
        for method, model in models.items()
        if model.training.history and (not shared_only or model.rule_base().owner_tasks.min() < 0)
    ]


def plot_predictions(comparison: Comparison) -> Figure:
    """Plot the first seed's predictions in time order and against the actual values."""
    figure, panels_by_task = _create_task_panels(
        comparison, "Held-out predictions, first seed", show_actual=True
    )
    actual_by_task = comparison.get_actual_values()
    for method in comparison.methods:
        errors_by_task, style = comparison.errors(method), _get_line_style(comparison, method)
        for task_index, panels in panels_by_task.items():
            actual = actual_by_task[task_index]
            predicted = actual + errors_by_task[task_index][0]
            panels.series.plot(predicted[:_MAX_SERIES_ROWS], linewidth=0.9, **style)
            stride = math.ceil(len(actual) / _MAX_SCATTER_POINTS)
            panels.distribution.scatter(
                actual[::stride], predicted[::stride], 4, style["color"], alpha=0.4, lw=0
            )
    for task_index, panels in panels_by_task.items():
        actual = actual_by_task[task_index]
        panels.series.plot(actual[:_MAX_SERIES_ROWS], color=TEXT_COLOUR, linewidth=1.3)
        median = float(np.nanmedian(actual))
        panels.distribution.axline((median, median), slope=1, color=TEXT_COLOUR, linewidth=0.8)
        panels.distribution.set(xlabel="actual", ylabel="predicted")
    return figure


def plot_errors(comparison: Comparison) -> Figure:
    """Plot the first seed's errors in time order, and the CDF of all seeds' absolute errors."""
    figure, panels_by_task = _create_task_panels(comparison, "Held-out errors")
    probabilities = np.linspace(0, 0.99, 100)
    for method in comparison.methods:
        errors_by_task, style = comparison.errors(method), _get_line_style(comparison, method)
        for task_index, panels in panels_by_task.items():
            errors = errors_by_task[task_index]
            panels.series.plot(errors[0, :_MAX_SERIES_ROWS], linewidth=0.9, **style)
            quantiles = np.nanquantile(np.abs(errors), probabilities)
            panels.distribution.plot(quantiles, probabilities, linewidth=1.1, **style)
    for panels in panels_by_task.values():
        panels.series.axhline(0, color=TEXT_COLOUR, linewidth=0.8)
        panels.series.set_ylabel("predicted − actual, first seed")
        panels.distribution.set(xlabel="absolute error, all seeds", ylabel="rows within it")
        panels.distribution.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_training_losses(comparison: Comparison) -> Figure:
    """Plot each task's training RMSE by epoch."""
    task_titles, methods = _get_task_titles(comparison), list_descent_methods(comparison)
    figure, panels = _create_epoch_panels(
        comparison, "Training RMSE", list(task_titles.values()), methods
    )
    for task_index, axes in zip(task_titles, panels, strict=True):
        for method in methods:
            rmse = _collect_history(comparison, method, "rmse")[..., task_index]
            _plot_seed_mean(axes, comparison, method, rmse)
        # The upper limit ignores the first 5% of the epochs, whose large errors would make the
        # later differences between the methods invisible.
        curves = [np.asarray(line.get_ydata()) for line in axes.lines]
        y_min = min(curve.min() for curve in curves)
        y_max = max(curve[len(curve) // 20 :].max() for curve in curves)
        if y_min < y_max:
            axes.set_ylim(y_min - 0.1 * (y_max - y_min), y_max + 0.3 * (y_max - y_min))
    return figure


def plot_learning_rates(comparison: Comparison) -> Figure:
    """Plot the learning rate of the shared rules and that of each task, by epoch."""
    task_titles, methods = _get_task_titles(comparison), list_descent_methods(comparison)
    shared_rule_methods = list_descent_methods(comparison, shared_only=True)
    shared_titles = ["shared rules (global rate)"] if shared_rule_methods else []
    figure, panels = _create_epoch_panels(
        comparison, "Learning rates", [*shared_titles, *task_titles.values()], methods
    )
    for method in shared_rule_methods:
        global_rates = _collect_history(comparison, method, "global_rate")
        _plot_seed_mean(panels[0], comparison, method, global_rates)
    for task_index, axes in zip(task_titles, panels[len(shared_titles) :], strict=True):
        for method in methods:
            task_rates = _collect_history(comparison, method, "task_rates")[..., task_index]
            _plot_seed_mean(axes, comparison, method, task_rates)
    for axes in panels:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:.3g}"))
    return figure


def plot_gradient_conflicts(comparison: Comparison) -> Figure:
    """Plot the fraction of each epoch's steps in which any two task gradients conflicted."""
    methods = list_descent_methods(comparison, shared_only=True)
    panel_title = "steps in which two tasks' gradients make an obtuse angle"
    figure, (axes,) = _create_epoch_panels(
        comparison, "Conflicts on the shared rules", [panel_title], methods
    )
    for method in methods:
        _plot_seed_mean(axes, comparison, method, _collect_history(comparison, method, "conflicts"))
    axes.set_ylim(-0.02, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _get_task_titles(comparison: Comparison) -> dict[int, str]:
    """Return the titles of the first `_MAX_TASKS` tasks that have a score, by task index."""
    scores = comparison.trials[0].scores.with_row_index().drop_nulls("test_rmse").head(_MAX_TASKS)
    return {
        task_index: truncate_label(target)
        if comparison.schema.by is None
        else f"{truncate_label(unit)}: {truncate_label(target)}"
        for task_index, unit, target in scores.select("index", "unit", "target").rows()
    }


def _get_line_style(comparison: Comparison, method: str) -> dict[str, Any]:
    style_index, colour_index = divmod(comparison.methods.index(method), len(PALETTE))
    return {
        "color": PALETTE[colour_index],
        "linestyle": _LINE_STYLES[style_index % len(_LINE_STYLES)],
    }


def _create_figure_with_legend(
    comparison: Comparison,
    title: str,
    methods: Sequence[str],
    height: float,
    *,
    show_actual: bool = False,
) -> Figure:
    figure = create_figure(11, height + 0.9)
    plotted_count = len(_get_task_titles(comparison))
    task_count = comparison.trials[0].scores.height
    suffix = f" ({plotted_count} of {task_count:,} tasks)" if plotted_count < task_count else ""
    figure.suptitle(title + suffix, x=0.01, ha="left", fontweight="bold")
    handles = [Line2D([], [], **_get_line_style(comparison, method)) for method in methods]
    labels = [truncate_label(method) for method in methods]
    if show_actual:
        handles.insert(0, Line2D([], [], color=TEXT_COLOUR))
        labels.insert(0, "actual")
    figure.legend(handles, labels, loc="outside lower center", ncols=8, labelcolor=MUTED_COLOUR)
    return figure


def _create_task_panels(
    comparison: Comparison, title: str, *, show_actual: bool = False
) -> tuple[Figure, dict[int, _TaskPanels]]:
    """Return a figure with a row per task, and the panels of each row by task index."""
    task_titles = _get_task_titles(comparison)
    figure = _create_figure_with_legend(
        comparison, title, comparison.methods, 2.6 * len(task_titles), show_actual=show_actual
    )
    grid = figure.subplots(len(task_titles), 2, width_ratios=(3, 1), squeeze=False)
    panels_by_task = {
        task_index: _TaskPanels(*row) for task_index, row in zip(task_titles, grid, strict=True)
    }
    for task_index, panels in panels_by_task.items():
        panels.series.set(title=task_titles[task_index], xlabel="held-out row, in time order")
        panels.series.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, panels_by_task


def _create_epoch_panels(
    comparison: Comparison, title: str, panel_titles: Sequence[str], methods: Sequence[str]
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels, one per title, with epochs on the x axis."""
    panel_count = len(panel_titles)
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    figure = _create_figure_with_legend(
        comparison, f"{title}, mean over seeds", methods, 3 * row_count
    )
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    for axes, panel_title in zip(panels, panel_titles, strict=True):
        axes.set(title=panel_title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, panels


def _collect_history(comparison: Comparison, method: str, field_name: str) -> Float64Array:
    """Return a field of `EpochRecord` with shape (seeds, epochs) or (seeds, epochs, tasks)."""
    histories = (trial.model.training.history for trial in comparison.get_trials(method))
    return np.array([[getattr(epoch, field_name) for epoch in history] for history in histories])


def _plot_seed_mean(axes: Axes, comparison: Comparison, method: str, values: Float64Array) -> None:
    """Plot the mean over seeds of `values`, which has shape (seeds, epochs)."""
    epochs = np.arange(1, values.shape[1] + 1)
    # Curves often coincide, so each method's markers are at different epochs.
    marker_stride = max(len(epochs) // 4, 1)
    marker_offset = marker_stride * comparison.methods.index(method) // len(comparison.methods)
    axes.plot(
        epochs,
        values.mean(axis=0),
        marker="o",
        ms=4,
        markevery=(marker_offset, marker_stride),
        **_get_line_style(comparison, method),
    )
