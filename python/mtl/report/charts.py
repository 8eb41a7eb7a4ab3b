"""The report's charts of prediction errors and grey relational grades.

Dense layers are rasterised, which bounds the size of the HTML file.
"""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mtl.figures import FAINT_COLOUR, TEXT_COLOUR, create_figure, truncate_label
from mtl.report.colours import (
    ABOVE_FLEET_COLOUR,
    BELOW_FLEET_COLOUR,
    NEUTRAL_COLOUR,
    UnitColours,
    get_colours,
    select_plotted_units,
)
from mtl.tabular.metrics import TargetResiduals
from mtl.tabular.schema import Float64Array

FULL_WIDTH_INCHES = 10.6
_HALF_WIDTH_INCHES = 5.1

_MAX_LABELLED_UNITS = 20
_MAX_SCATTER_POINTS = 12_000
_MAX_GRADED_FEATURES = 12


def plot_unit_ranking(residuals: TargetResiduals, target: str) -> Figure:
    """Plot each unit's deviation from the other units, in ascending order."""
    ranking = residuals.ranking
    scale = 100 if residuals.is_nonnegative else 1
    gaps, margins = (ranking[column].to_numpy() * scale for column in ("gap", "margin"))
    figure = create_figure(_HALF_WIDTH_INCHES, 3.7)
    axes = figure.subplots()
    y = np.arange(ranking.height)
    bar_colours = np.where(
        ranking["below"],
        BELOW_FLEET_COLOUR,
        np.where(ranking["above"], ABOVE_FLEET_COLOUR, NEUTRAL_COLOUR),
    )
    if ranking.height <= _MAX_LABELLED_UNITS:
        error_bar_style = {"ecolor": TEXT_COLOUR, "elinewidth": 0.8}
        axes.barh(y, gaps, 0.6, xerr=margins, color=bar_colours, error_kw=error_bar_style)
        axes.set_yticks(y, [truncate_label(unit, 18) for unit in ranking["unit"]])
        padding = max(0.6, (7 - ranking.height) / 2)
        axes.set_ylim(ranking.height - 1 + padding, -padding)
    else:
        line_width = max(0.3, 215 / ranking.height)
        axes.hlines(y, 0, gaps, list(bar_colours), linewidth=line_width, rasterized=True)
        axes.set(yticks=[], ylabel=f"{ranking.height:,} units, lowest first")
        axes.invert_yaxis()
    axes.axvline(0, color=TEXT_COLOUR, linewidth=0.8)
    axes.grid(axis="y", visible=False)
    axes.locator_params(axis="x", nbins=6)
    axes.set_xlabel(f"{truncate_label(target)}, against the other units")
    if residuals.is_nonnegative:
        axes.xaxis.set_major_formatter(PercentFormatter())
    return figure


def plot_actual_vs_predicted(
    residuals: TargetResiduals, target: str, unit_colours: UnitColours
) -> Figure:
    """Plot the actual against the predicted values of a random sample of rows."""
    point_count = min(residuals.rows.height, _MAX_SCATTER_POINTS)
    points = residuals.rows.sample(point_count, shuffle=True, seed=0)
    points = _sort_highlighted_last(points, unit_colours)
    is_dense = points.height > 1000
    figure = create_figure(_HALF_WIDTH_INCHES, 3.7)
    axes = figure.subplots()
    axes.scatter(
        points["predicted"],
        points["actual"],
        s=4 if is_dense else 12,
        c=get_colours(points["unit"], unit_colours),
        alpha=0.45 if is_dense else 0.75,
        linewidths=0,
        rasterized=True,
    )
    median = float(np.median(points["predicted"]))
    axes.axline((median, median), slope=1, color=TEXT_COLOUR, linewidth=0.8)
    axes.locator_params(axis="x", nbins=6)
    axes.set(
        xlabel=f"predicted {truncate_label(target)}", ylabel=f"actual {truncate_label(target)}"
    )
    return figure


def plot_residuals_over_time(
    residuals: TargetResiduals, time_label: str, unit_colours: UnitColours
) -> Figure:
    """Plot each unit's mean residual per period as a line."""
    units = select_plotted_units(residuals.ranking["unit"].to_list(), unit_colours)
    period_residuals = residuals.period_residuals.filter(pl.col("unit").is_in(units))
    edges = residuals.period_edges.to_numpy()
    curves = np.full((len(units), len(edges) - 1), np.nan)
    unit_indices = period_residuals["unit"].cast(pl.Enum(units)).to_physical()
    curves[unit_indices, period_residuals["period"]] = period_residuals["residual"]
    figure = create_figure(FULL_WIDTH_INCHES, 2.8)
    axes = figure.subplots()
    midpoints = edges[:-1] + np.diff(edges) / 2
    if residuals.unit_scales:
        curves = normalize_curves(axes, curves, units, residuals.unit_scales)
    for unit, curve in zip(units, curves, strict=True):
        if unit in unit_colours:
            axes.plot(midpoints, curve, ".-", color=unit_colours[unit], ms=4, lw=1.2)
        else:
            axes.plot(midpoints, curve, ".-", color=NEUTRAL_COLOUR, ms=1, lw=0.5, rasterized=True)
    axes.axhline(0, color=TEXT_COLOUR, linewidth=0.8)
    axes.set(
        xlabel=truncate_label(time_label, 60), ylabel="actual − predicted", xlim=edges[[0, -1]]
    )
    return figure


def normalize_curves(
    axes: Axes, curves: Float64Array, units: list[str], unit_scales: dict[str, float]
) -> Float64Array:
    """Divide each row of `curves` by its unit's scale, and label the y axis in percent."""
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return np.asarray(curves / [[unit_scales.get(unit, np.nan)] for unit in units])


def plot_grades(grades: pl.DataFrame, unit_colours: UnitColours) -> Figure:
    """Plot each unit's grey relational grade for the features with the highest mean grade."""
    mean_grades = grades.group_by("feature", maintain_order=True).agg(pl.col("grade").mean())
    ranked_features = mean_grades.sort("grade", descending=True, maintain_order=True)["feature"]
    features = ranked_features[:_MAX_GRADED_FEATURES]
    points = grades.filter(pl.col("feature").is_in(features.implode()))
    points = _sort_highlighted_last(points, unit_colours)
    figure = create_figure(FULL_WIDTH_INCHES, 0.7 + 0.27 * len(features))
    axes = figure.subplots()
    y = points["feature"].cast(pl.Enum(features)).to_physical()
    point_colours = get_colours(points["unit"], unit_colours)
    axes.scatter(points["grade"], y, 34, point_colours, linewidths=0, alpha=0.8, rasterized=True)
    axes.set_yticks(range(len(features)), [truncate_label(name) for name in features])
    axes.set(xlim=(0.32, 1.01), ylim=(len(features) - 0.4, -0.6), xlabel="grade")
    axes.grid(axis="y", color=FAINT_COLOUR, linewidth=0.5)
    return figure


def _sort_highlighted_last(points: pl.DataFrame, unit_colours: UnitColours) -> pl.DataFrame:
    """Order `points` so that those of highlighted units are drawn on top."""
    return points.sort(pl.col("unit").is_in(list(unit_colours)), maintain_order=True)
