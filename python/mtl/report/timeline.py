"""The report's timeline: the total shortfall per period, above the events of each unit."""

from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from mtl.figures import TEXT_COLOUR, create_figure, truncate_label
from mtl.report.charts import FULL_WIDTH_INCHES
from mtl.report.losses import CATEGORY_STYLES, GAIN_CATEGORIES, TargetLosses
from mtl.report.plot_sample import ReportPeriod
from mtl.tabular.inspection import format_number
from mtl.tabular.schema import Float64Array

MAX_TIMELINE_UNITS = 20

_MICROSECONDS_PER_DAY = 86_400e6
_MAX_BOX_HALF_HEIGHT = 0.42


class _BarPeriod(NamedTuple):
    """The period that one bar sums over."""

    duration: str
    """A Polars duration string."""
    label: str
    max_time_range: timedelta
    """The longest time range for which this period is used."""


_BAR_PERIODS = (
    _BarPeriod("1h", "hour", timedelta(days=3)),
    _BarPeriod("1d", "day", timedelta(days=70)),
    _BarPeriod("1w", "week", timedelta(days=250)),
    _BarPeriod("1mo", "month", timedelta(days=2200)),
    _BarPeriod("1y", "year", timedelta.max),
)


def plot_timeline(losses: TargetLosses, time_range: ReportPeriod | None, measure: str) -> Figure:
    """Plot `losses` over at least `time_range`. Each unit with a large total gets a row."""
    events = losses.categorized_events
    start, end = events.select(pl.min("start"), pl.max("end")).row(0)
    if time_range is not None:
        start, end = min(start, time_range.start), max(end, time_range.end)
    unit_totals = losses.unit_totals.filter(pl.col("unit").is_in(events["unit"].implode()))
    rank = pl.sum_horizontal("lost", "no data", "gained").rank("ordinal", descending=True)
    units = unit_totals.filter(rank <= MAX_TIMELINE_UNITS)["unit"]
    events_height = 0.2 + len(units) * (0.36 if len(units) < 8 else 0.22)
    figure = create_figure(FULL_WIDTH_INCHES, 2.4 + events_height)
    totals_axes, events_axes = figure.subplots(2, sharex=True, height_ratios=[2, events_height])
    _plot_period_totals(totals_axes, events, start, end, measure)
    _plot_event_boxes(events_axes, events.filter(pl.col("unit").is_in(units.implode())), units)
    events_axes.xaxis_date()
    return figure


def _to_epoch_days(timestamps: pl.Series) -> Float64Array:
    """Return `timestamps` in Matplotlib's date coordinates."""
    return (timestamps.dt.epoch("us") / _MICROSECONDS_PER_DAY).to_numpy()


def _plot_period_totals(
    axes: Axes, events: pl.DataFrame, start: datetime, end: datetime, measure: str
) -> None:
    """Plot the shortfall in each period from `start` to `end` as bars, stacked by category."""
    period = next(period for period in _BAR_PERIODS if end - start <= period.max_time_range)
    outer_starts = pl.Series([start, end - timedelta(microseconds=1)]).dt.truncate(period.duration)
    last_edge = outer_starts.dt.offset_by(period.duration)[1]
    edges = _to_epoch_days(
        pl.datetime_range(outer_starts[0], last_edge, period.duration, eager=True)
    )
    widths = np.diff(edges)
    loss_stack, gain_stack = np.zeros((2, len(widths)))
    for category, style in CATEGORY_STYLES.items():
        category_events = events.filter(category=category).drop_nulls("shortfall")
        starts, ends = (_to_epoch_days(category_events[column]) for column in ("start", "end"))
        # An event's shortfall is distributed uniformly over its duration.
        daily_rates = category_events["shortfall"].to_numpy() / np.maximum(ends - starts, 1e-9)
        totals = np.diff([daily_rates @ (np.clip(edge, starts, ends) - starts) for edge in edges])
        stack = gain_stack if category in GAIN_CATEGORIES else loss_stack
        if totals.any():
            axes.bar(edges[:-1] + widths / 2, totals, 0.86 * widths, stack, color=style.colour)
        stack += totals
    axes.axhline(0, color=TEXT_COLOUR, linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set(xlim=edges[[0, -1]], ylabel=f"{truncate_label(measure, 18)} short, by {period.label}")
    axes.locator_params(axis="y", nbins=5)
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda value, _: format_number(value, abs(value) / 1e4))
    )
    axes.grid(axis="x", visible=False)


def _plot_event_boxes(axes: Axes, events: pl.DataFrame, units: pl.Series) -> None:
    """Plot each event as a box in its unit's row, with a height that grows with its shortfall."""
    magnitude = pl.col("shortfall").abs().fill_null(0)
    max_magnitude = magnitude.filter(~pl.col("kind").is_in(["shift", "no data"])).max().fill_null(0)
    relative_height = (magnitude / max_magnitude).sqrt().fill_nan(0).clip(0.12, 1)
    events = events.with_columns(
        unit_index=pl.col("unit").cast(pl.Enum(units)).to_physical(),
        half_height=pl.when(kind="shift")
        .then(_MAX_BOX_HALF_HEIGHT)
        .otherwise(_MAX_BOX_HALF_HEIGHT * relative_height),
    )
    # Shifts are drawn first and translucent, so that they do not cover the other events.
    for category in ("up", "down", "no data", "high", "low", "stopped"):
        category_events = events.filter(category=category)
        left, right = (_to_epoch_days(category_events[column]) for column in ("start", "end"))
        y = category_events["unit_index"].to_numpy()
        half_heights = category_events["half_height"].to_numpy()
        low, high = y - half_heights, y + half_heights
        corners = np.transpose([(left, low), (right, low), (right, high), (left, high)], (2, 0, 1))
        # The outline keeps an event visible even if it is narrower than a pixel.
        is_shift = category in ("up", "down")
        box_style = {"alpha": 0.35, "linewidths": 0} if is_shift else {"linewidths": 0.9}
        boxes = PolyCollection(
            list(corners),
            color=CATEGORY_STYLES[category].colour,
            rasterized=category_events.height > 300,
        )
        axes.add_collection(boxes, autolim=False).set(**box_style)
    axes.set_yticks(range(len(units)), [truncate_label(unit, 18) for unit in units])
    axes.set_ylim(len(units) - 0.4, -0.6)
