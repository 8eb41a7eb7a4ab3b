"""The report's charts of the prediction and of the rule memberships along each feature."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mtl.figures import create_figure, truncate_label
from mtl.report.charts import FULL_WIDTH_INCHES, normalize_curves
from mtl.report.colours import UnitColours, get_colours, select_plotted_units
from mtl.report.plot_sample import PlotSample
from mtl.tabular.frames import select_column
from mtl.tabular.inspection import RuleBase
from mtl.tabular.schema import Feature, Float64Array

_GRID_POINT_COUNT = 64
_MAX_PANELS = 9
_MAX_LEVELS = 8
_MAX_LEVEL_LABEL_LENGTH = 20
_PANEL_WIDTH_CHARACTERS = 38
# The minimum y range of a panel, as a fraction of the largest y range in its figure.
_MIN_Y_RANGE_FRACTION = 0.1


@dataclass(frozen=True)
class FeatureSweep:
    """A grid of values of one feature, encoded as for `Model.predict_array`."""

    feature_index: int
    feature: Feature
    grid: Float64Array
    typical_value: float
    """The median, circular mean or mode, or NaN if the feature has no values."""

    @classmethod
    def from_values(cls, feature_index: int, feature: Feature, values: pl.Series) -> Self:
        """Return a sweep over the central 99.8% of `values`, a period, or the frequent levels."""
        if feature.levels is not None:
            values = values.cast(pl.Enum(feature.levels), strict=False).to_physical()
        observed = values.drop_nulls().to_numpy().astype(np.float64)
        if not len(observed):
            return cls(feature_index, feature, observed, math.nan)
        if feature.levels is not None:
            level_indices, counts = np.unique(observed, return_counts=True)
            frequent_levels = level_indices[np.argsort(-counts)[:_MAX_LEVELS]]
            return cls(feature_index, feature, np.sort(frequent_levels), frequent_levels[0])
        if feature.period is not None:
            mean_angle = np.angle(np.exp(1j * math.tau * observed / feature.period).mean())
            grid = np.linspace(0, feature.period, _GRID_POINT_COUNT)
            return cls(feature_index, feature, grid, mean_angle / math.tau % 1 * feature.period)
        low, median, high = np.quantile(observed, [0.001, 0.5, 0.999])
        grid = np.unique(np.linspace(low, high, _GRID_POINT_COUNT))
        return cls(feature_index, feature, grid, median)

    def plot_curves(
        self, axes: Axes, curves: Float64Array, colours: Sequence[str], line_width: float
    ) -> None:
        """Plot each row of `curves` over the grid: as a line, or as dots for a category."""
        grid, levels = self.grid, self.feature.levels
        is_dense = len(curves) > 20
        if levels is None:
            lines = [np.column_stack([grid, curve]) for curve in curves]
            axes.add_collection(
                LineCollection(lines, colors=colours, linewidths=line_width, rasterized=is_dense)
            )
            axes.locator_params(axis="x", nbins=5)
            axes.margins(x=0)
            if (period := self.feature.period) is not None and period % 4 == 0:
                axes.set_xticks(np.linspace(0, period, 5))
        else:
            x = np.arange(len(grid))
            axes.scatter(
                np.tile(x, len(curves)),
                curves.ravel(),
                16 * line_width,
                np.repeat(colours, len(grid)),
                linewidths=0,
                rasterized=is_dense,
            )
            labels = [truncate_label(levels[int(index)], _MAX_LEVEL_LABEL_LENGTH) for index in grid]
            if len(labels) * (max(map(len, labels)) + 1) <= _PANEL_WIDTH_CHARACTERS:
                axes.set_xticks(x, labels)
            else:
                axes.set_xticks(x, labels, rotation=35, ha="right", rotation_mode="anchor")
            axes.set_xlim(-0.5, len(grid) - 0.5)
        axes.set_xlabel(truncate_label(self.feature.name, 40))


def build_sweeps(sample: PlotSample) -> list[FeatureSweep]:
    """Return a sweep for each feature of the sample's model."""
    return [
        FeatureSweep.from_values(index, feature, sample.rows[feature.name].alias("x"))
        for index, feature in enumerate(sample.model.schema.features)
    ]


def select_top_sweeps(
    rule_base: RuleBase, sample: PlotSample, sweeps: list[FeatureSweep], target: str
) -> list[FeatureSweep]:
    """Return the sweeps over which the first fitted unit's `target` has the largest range."""
    units = sample.list_fitted_units(target)[:1]
    candidates = [sweep for sweep in sweeps if len(sweep.grid) > 1]
    response_ranges = [
        np.ptp(_predict_sweep(rule_base, sweeps, sweep, units, target)) for sweep in candidates
    ]
    order = np.argsort(np.negative(response_ranges), kind="stable")
    return [candidates[index] for index in order[:_MAX_PANELS]]


def plot_responses(
    rule_base: RuleBase,
    sample: PlotSample,
    sweeps: list[FeatureSweep],
    plotted_sweeps: list[FeatureSweep],
    target: str,
    unit_colours: UnitColours,
    unit_scales: dict[str, float] | None,
) -> Figure:
    """Plot each unit's prediction along each of `plotted_sweeps`.

    The other features are fixed at the typical values in `sweeps`. With `unit_scales`, each curve
    is a fraction of its unit's scale.
    """
    sampled_units = set(sample.keys["unit"].unique())
    model_units = list(sample.model.units)
    candidates = [unit for unit in model_units if unit in sampled_units] or model_units
    plotted_units = select_plotted_units(candidates, unit_colours)
    neutral_units = [unit for unit in plotted_units if unit not in unit_colours]
    highlighted_units = [unit for unit in plotted_units if unit in unit_colours]
    figure, panels = _create_panels(len(plotted_sweeps), truncate_label(target))
    for sweep, axes in zip(plotted_sweeps, panels, strict=True):
        for units, line_width in ((neutral_units, 0.6), (highlighted_units, 1.5)):
            if units:
                curves = _predict_sweep(rule_base, sweeps, sweep, units, target)
                curves[_find_extrapolated_points(sample, sweep, units)] = np.nan
                if unit_scales:
                    curves = normalize_curves(axes, curves, units, unit_scales)
                sweep.plot_curves(axes, curves, get_colours(units, unit_colours), line_width)
        axes.autoscale_view()
    # Without a minimum range, autoscaling would magnify a negligible effect to fill its panel.
    min_y_range = _MIN_Y_RANGE_FRACTION * max(np.ptp(axes.get_ylim()) for axes in panels)
    for axes in panels:
        low, high = axes.get_ylim()
        padding = max(min_y_range - (high - low), 0) / 2
        axes.set_ylim(low - padding, high + padding)
    return figure


def plot_memberships(
    rule_base: RuleBase, sweeps: list[FeatureSweep], rule_colours: dict[int, str]
) -> Figure:
    """Plot the membership functions of the rules in `rule_colours` along each of `sweeps`."""
    figure, panels = _create_panels(len(sweeps), "membership")
    for sweep, axes in zip(sweeps, panels, strict=True):
        _, input_slice = rule_base.schema.input_slices[sweep.feature_index]
        centres, widths = (
            parameters[list(rule_colours), None, input_slice] for parameters in rule_base.premises
        )
        points = np.zeros((len(sweep.grid), len(rule_base.schema.input_slices)))
        points[:, sweep.feature_index] = sweep.grid
        inputs = rule_base.encode_points(points)[:, input_slice]
        log_memberships = -0.5 * (((inputs - centres) / widths) ** 2).sum(axis=2)
        sweep.plot_curves(axes, np.exp(log_memberships), list(rule_colours.values()), 1.4)
        axes.autoscale_view()
        axes.set_ylim(-0.03, 1.05)
    return figure


def _predict_sweep(
    rule_base: RuleBase,
    sweeps: list[FeatureSweep],
    varied_sweep: FeatureSweep,
    units: list[str],
    target: str,
) -> Float64Array:
    """Return the predictions along `varied_sweep`, with shape (units, grid points)."""
    points = np.tile([sweep.typical_value for sweep in sweeps], (len(varied_sweep.grid), 1))
    points[:, varied_sweep.feature_index] = varied_sweep.grid
    return rule_base.predict_points(points, units, rule_base.schema.targets.index(target))


def _find_extrapolated_points(
    sample: PlotSample, sweep: FeatureSweep, units: list[str]
) -> NDArray[np.bool_]:
    """Return a mask of the grid points more than one step outside each unit's observed range."""
    if sweep.feature.levels is not None or sweep.feature.period is not None:
        return np.zeros((len(units), len(sweep.grid)), bool)
    rows = sample.rows.select(unit=sample.keys["unit"], value=select_column(sweep.feature.name))
    ranges = rows.group_by("unit").agg(low=pl.min("value"), high=pl.max("value"))
    ranges = pl.DataFrame({"unit": units}).join(ranges, "unit", "left", maintain_order="left")
    low, high = (ranges[column].to_numpy()[:, None] for column in ("low", "high"))
    step = sweep.grid[1] - sweep.grid[0]
    is_extrapolated: NDArray[np.bool_] = (sweep.grid < low - step) | (sweep.grid > high + step)
    return is_extrapolated


def _create_panels(panel_count: int, y_label: str) -> tuple[Figure, list[Axes]]:
    column_count = 2 if panel_count in (2, 4) else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    figure = create_figure(FULL_WIDTH_INCHES, 2.9 if row_count == 1 else 2.5 * row_count)
    axes_grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in axes_grid[:, 0]:
        axes.set_ylabel(y_label)
    for axes in axes_grid.flat[panel_count:]:
        axes.remove()
    return figure, list(axes_grid.flat[:panel_count])
