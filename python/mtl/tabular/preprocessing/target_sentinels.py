"""Classification of a target's isolated repeated values as sentinels or as real values."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl import _native
from mtl.tabular.schema import IsolatedValue

# A more common value is one of the target's ordinary outcomes, as a lost stake is.
_MOST_SHARE = 0.25
# A side has a long tail if it reaches this many times as far from the median as the other does.
# Amounts such as a total loss then repeat up to so many ranges beyond it.
_LONG_TAIL, _TAIL_RANGES = 4, 100
# A witness foretells a value if on its rows it is this many deviations off, or this much narrower.
_SHIFT, _NARROWING = 1.0, 0.3
_STANDARD_ERRORS = 4


def find_target_sentinels(
    target: pl.Series, covariates: Sequence[pl.Series], real_values: Collection[float]
) -> list[IsolatedValue]:
    """Return the isolated repeated values of `target` that none of `covariates` predicts.

    `covariates` are numeric or label columns. 0 and the `real_values` are never sentinels.
    """
    values = target.to_numpy()
    repeats = [each for each in _native.find_isolated_values(values) if each.gap > 1]
    if not repeats:
        return []
    rest = values[np.isfinite(values) & ~np.isin(values, [each.value for each in repeats])]
    low, middle, high = np.quantile(rest, [0.001, 0.5, 0.999])

    def is_code(repeat: IsolatedValue) -> bool:
        own, other = (high, low) if repeat.value > middle else (low, high)
        in_tail = abs(own - middle) > _LONG_TAIL * abs(other - middle) and repeat.gap < _TAIL_RANGES
        is_common = repeat.row_count > _MOST_SHARE * (len(rest) + repeat.row_count)
        if (
            repeat.value in (0, *real_values)
            or in_tail
            or (is_common and repeat.gap < _TAIL_RANGES)
        ):
            return False
        return not any(_foretells(column, values == repeat.value) for column in covariates)

    return list(filter(is_code, repeats))


def _foretells(witness: pl.Series, rows: NDArray[np.bool_]) -> bool:
    if not witness.dtype.is_numeric():
        labels = pl.DataFrame({"label": witness, "hit": rows})
        return bool(labels.select((pl.col("hit").mean().over("label") > 0.9).sum()).item() > 2)
    values = witness.to_numpy()
    own, others = (values[side & np.isfinite(values)] for side in (rows, ~rows))
    if len(own) < 2 or not len(others):
        return False
    # A run of rows, such as one outage, is one event.
    events = np.count_nonzero(np.diff(rows, prepend=False) & rows)
    with np.errstate(all="ignore"):
        shift, narrowing = abs(own.mean() - others.mean()) / others.std(), own.std() / others.std()
    is_off = shift > max(_SHIFT, _STANDARD_ERRORS / np.sqrt(events))
    # Rows that all have a flag's usual value are narrow too.
    return bool(is_off or (0 < narrowing < _NARROWING and events > 2 * _STANDARD_ERRORS))
