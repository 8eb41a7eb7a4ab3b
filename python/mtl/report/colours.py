"""The choice of the units that a target's charts highlight, and of their colours."""

from collections.abc import Iterable

import polars as pl

from mtl.figures import PALETTE
from mtl.tabular.frames import sort_naturally

NEUTRAL_COLOUR = "#aab4be"
"""The colour of every unit that is not highlighted."""
BELOW_FLEET_COLOUR = "#c8401e"
ABOVE_FLEET_COLOUR = "#0072b2"

_LARGE_FLEET_PALETTE = ("#c8401e", "#e69f00", "#6a4c93", "#0072b2", "#009e73")
_MAX_NEUTRAL_UNITS = 250

type UnitColours = dict[str, str]
"""The colour of each highlighted unit."""


def assign_unit_colours(ranking: pl.DataFrame, units_with_events: Iterable[str]) -> UnitColours:
    """Return a colour for each unit of a small fleet, or for a few units of a large one.

    In a large fleet, the units that deviate significantly come first, and then `units_with_events`.
    """
    if ranking.height <= len(PALETTE):
        return dict(zip(sort_naturally(ranking["unit"]), PALETTE, strict=False))
    outlier_units = ranking.filter(pl.col("below") | pl.col("above")).sort(-pl.col("gap").abs())
    ranked_units = set(ranking["unit"])
    candidates = dict.fromkeys(
        [*outlier_units["unit"], *(unit for unit in units_with_events if unit in ranked_units)]
    )
    return dict(zip(candidates, _LARGE_FLEET_PALETTE, strict=False))


def select_plotted_units(units: list[str], unit_colours: UnitColours) -> list[str]:
    """Subsample the neutral `units`, and append the highlighted ones so that they draw on top."""
    neutral_units = [unit for unit in units if unit not in unit_colours]
    stride = len(neutral_units) // _MAX_NEUTRAL_UNITS + 1
    return neutral_units[::stride] + [unit for unit in units if unit in unit_colours]


def get_colours(units: Iterable[str], unit_colours: UnitColours) -> list[str]:
    """Return the colour of each of `units`, which is neutral unless the unit is highlighted."""
    return [unit_colours.get(unit, NEUTRAL_COLOUR) for unit in units]
