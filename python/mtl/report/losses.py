"""The first section of the report: the losses in total, by unit and by event."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from mtl.tabular.events import aggregate_events
from mtl.tabular.frames import sort_naturally


class CategoryStyle(NamedTuple):
    """How the report displays a category of events."""

    label: str
    colour: str


CATEGORY_STYLES = {
    "stopped": CategoryStyle("Stopped", "#c8401e"),
    "low": CategoryStyle("Low interval", "#e69f00"),
    "down": CategoryStyle("Lasting drop", "#6a4c93"),
    "no data": CategoryStyle("No data", "#8d99a5"),
    "high": CategoryStyle("High interval", "#0072b2"),
    "up": CategoryStyle("Lasting rise", "#56b4e9"),
}
"""The categories are the event kinds, with "shift" split by direction into "down" and "up"."""
LOSS_CATEGORIES = ("stopped", "low", "down")
GAIN_CATEGORIES = ("high", "up")

_MAX_LISTED_UNITS = 1000
_MAX_LISTED_EVENTS = 12


@dataclass(frozen=True, kw_only=True)
class LossSummary:
    """The values that `losses.html` displays. Each dict of a unit is a row of `unit_totals`."""

    totals: dict[str, Any]
    event_count: int
    unknown_shortfall_count: int
    categories: list[str]
    """The categories that have at least one event."""
    units: list[dict[str, Any]]
    has_unlisted_units: bool
    max_no_data_unit: dict[str, Any]
    max_gain_unit: dict[str, Any]
    largest_events: list[dict[str, Any]]
    starts_are_dates: bool
    """Whether every event starts at midnight."""


@dataclass(frozen=True)
class TargetLosses:
    """The losses of one target."""

    events: pl.DataFrame
    """The target's rows of `Model.events`."""
    scores: pl.DataFrame
    """The target's rows of `evaluate_table`, including the sums."""

    @cached_property
    def categorized_events(self) -> pl.DataFrame:
        """The events with a `category` and a `duration`, and with naive local timestamps."""
        direction = pl.when(pl.col("shortfall") > 0).then(pl.lit("down")).otherwise(pl.lit("up"))
        return self.events.with_columns(
            pl.col("start", "end").dt.replace_time_zone(None),
            category=pl.when(kind="shift").then(direction).otherwise("kind"),
            duration=pl.col("end") - pl.col("start"),
        )

    @cached_property
    def unit_totals(self) -> pl.DataFrame:
        """Each unit's shortfall by category, and `lost` and `gained`, by descending `lost`."""
        units = sort_naturally({*self.scores["unit"].drop_nulls(), *self.events["unit"]})
        category_totals = (
            aggregate_events(self.categorized_events, "unit", "category")
            .group_by("unit")
            .agg(
                pl.col("shortfall").filter(category=category).sum().alias(category)
                for category in CATEGORY_STYLES
            )
        )
        unit_scores = self.scores.select("unit", "predicted", "relative")
        return (
            pl.DataFrame({"unit": units}, {"unit": pl.String})
            .join(category_totals, "unit", "left", maintain_order="left")
            .join(unit_scores, "unit", "left", maintain_order="left")
            .with_columns(pl.col(*CATEGORY_STYLES, "predicted").fill_null(0.0))
            .with_columns(
                lost=pl.sum_horizontal(LOSS_CATEGORIES), gained=-pl.sum_horizontal(GAIN_CATEGORIES)
            )
            .sort("lost", "no data", "gained", descending=True, maintain_order=True)
        )

    @cached_property
    def _events_by_magnitude(self) -> pl.DataFrame:
        return self.categorized_events.sort(
            pl.col("shortfall").abs(), descending=True, nulls_last=True, maintain_order=True
        )

    def list_units_with_events(self) -> list[str]:
        """Return the units with an event other than a data gap, largest event first."""
        anomalies = self._events_by_magnitude.filter(pl.col("kind") != "no data")
        return anomalies["unit"].unique(maintain_order=True).to_list()

    def build_summary(self) -> LossSummary:
        """Return the values for the template."""
        unit_totals, events = self.unit_totals, self.categorized_events
        return LossSummary(
            totals=unit_totals.drop("unit").sum().row(0, named=True),
            event_count=events.height,
            unknown_shortfall_count=events["shortfall"].null_count(),
            categories=[name for name in CATEGORY_STYLES if name in events["category"]],
            units=unit_totals.head(_MAX_LISTED_UNITS).to_dicts(),
            has_unlisted_units=unit_totals.height > _MAX_LISTED_UNITS,
            max_no_data_unit=unit_totals.sort("no data", maintain_order=True).row(-1, named=True),
            max_gain_unit=unit_totals.sort("gained", maintain_order=True).row(-1, named=True),
            largest_events=self._events_by_magnitude.head(_MAX_LISTED_EVENTS).to_dicts(),
            starts_are_dates=(events["start"] == events["start"].dt.truncate("1d")).all(),
        )
