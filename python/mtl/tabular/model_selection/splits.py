"""Train/test splits, which by default hold out the latest rows of each unit."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from itertools import compress
from typing import Any, Unpack

import numpy as np
import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames import Table, as_table, select_column
from mtl.tabular.metrics import ScoreResult, compute_scores
from mtl.tabular.model import Model
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    ColumnNames,
    RoleArguments,
    TrainingSet,
    build_training_set,
    prepare_training_set,
)
from mtl.tabular.schema import ColumnRoles, ExcludedRows

# A table of up to this many cells is collected once. A larger one stays lazy.
_MAX_COLLECTED_CELLS = 16_000_000
# The approximate number of histogram bins, over all units, in each pass of the threshold search.
_HISTOGRAM_BINS = 1_000_000


@dataclass(frozen=True)
class Split:
    """A validated table, its training rows and its test rows."""

    full: TrainingSet
    train: TrainingSet
    """Has only the category levels and targets that occur in its rows."""
    test: Table
    """May lack a unit, or have a category level that `train` lacks."""

    def score_model(
        self, model: Model, interval: float | None = None, quantiles: Sequence[float] = ()
    ) -> ScoreResult:
        """Score `model` on the test rows, with one row per task even if it has no test rows."""
        predictor = model.get_predictor(interval, quantiles=quantiles, unknown="null")
        result = compute_scores(predictor, self.test)
        tasks = self.full.schema.to_task_frame()
        scores = tasks.join(result.scores, on=tasks.columns, how="left", maintain_order="left")
        return result._replace(scores=scores.with_columns(pl.col("rows").fill_null(0)))


def split_from_tables(
    train: Any, test: Any, target: ColumnNames, **roles: Unpack[RoleArguments]
) -> Split:
    """Return the split that consists of two tables with the same columns."""
    train, test = as_table(train), as_table(test)
    all_rows = pl.concat([train.frame, test.frame], how="diagonal_relaxed")
    full_set = prepare_training_set(all_rows, target, **roles)
    return Split(full_set, build_training_set(train, full_set.roles), test)


def split_by_time(full_set: TrainingSet, test_fraction: float = 0.2) -> Split:
    """Hold out the last `test_fraction` of each unit's usable rows, by time or else by position.

    Rows with the same timestamp are not separated, and every unit keeps at least one training row.
    """
    if not 0 < test_fraction < 1:
        raise MtlError(f"test_fraction must be between 0 and 1, got {test_fraction!r}")
    rows, unit = full_set.history_table.frame, full_set.roles.unit_expression
    has_time = bool(full_set.roles.time)
    if full_set.usable_row_count * len(full_set.table.dtypes) <= _MAX_COLLECTED_CELLS:
        rows = full_set.collect_sorted(rows).lazy()
    rows = rows if has_time else rows.with_row_index(TIME_KEY_COLUMN)
    is_usable = pl.lit(True) if full_set.usable_filter is None else full_set.usable_filter
    times = rows.filter(is_usable).select(unit=unit, time=pl.col(TIME_KEY_COLUMN).cast(pl.Float64))
    thresholds = _find_thresholds(full_set.table.with_frame(times), test_fraction)
    is_test = pl.col(TIME_KEY_COLUMN) >= _look_up_unit_values(unit, thresholds, "threshold")
    train_rows, test_rows = (
        rows.filter(mask).drop([] if has_time else TIME_KEY_COLUMN) for mask in (~is_test, is_test)
    )

    train_counts = dict(thresholds.select("unit", "train_count").rows())
    unit_row_counts = {label: train_counts[label] for label in full_set.unit_row_counts}
    train_table, history = full_set.table.with_frame(train_rows), None
    total_row_count = sum(train_counts.values())
    if full_set.history is not None:
        history, train_table = train_table, train_table.with_frame(train_rows.filter(is_usable))
        total_row_count = history.select(pl.len()).item()
    train_set = TrainingSet(
        train_table,
        _drop_empty_targets(train_table, full_set.roles),
        unit_row_counts,
        total_row_count,
        incomplete=_count_missing_features(train_table, full_set),
        history=history,
    )
    return Split(full_set, train_set, mask_unusable_targets(full_set, test_rows))


def mask_unusable_targets(training_set: TrainingSet, rows: pl.LazyFrame | None = None) -> Table:
    """Return `rows`, by default the whole history, with null targets in the unusable rows."""
    rows = training_set.history_table.frame if rows is None else rows
    if (is_usable := training_set.usable_filter) is not None:
        rows = rows.with_columns(
            pl.when(is_usable).then(select_column(name)) for name in training_set.roles.targets
        )
    return training_set.table.with_frame(rows)


def _count_missing_features(table: Table, full_set: TrainingSet) -> tuple[ExcludedRows, ...]:
    """Count the missing feature values in `table`, which is a subset of `full_set`."""
    names = [exclusion.column for exclusion in full_set.incomplete]
    expressions = (full_set.roles.has_value(name).not_().sum() for name in names)
    counts = table.select(expressions).row(0) if names else ()
    return tuple(
        ExcludedRows(name, "missing", count)
        for name, count in zip(names, counts, strict=True)
        if count
    )


def _drop_empty_targets(table: Table, roles: ColumnRoles) -> ColumnRoles:
    """Return `roles` without the targets whose values are all in the held-out rows."""
    if len(roles.targets) == 1:
        return roles
    expressions = (select_column(name).is_finite().any() for name in roles.targets)
    has_values = table.select(expressions).row(0)
    targets, bounds = compress(roles.targets, has_values), compress(roles.bounds, has_values)
    return replace(roles, targets=tuple(targets), bounds=tuple(bounds))


def _find_thresholds(times: Table, test_fraction: float) -> pl.DataFrame:
    """Return each unit's first test timestamp as `threshold`, and its `train_count`.

    A sort would hold the table in memory. Instead, each pass builds a histogram, and narrows the
    search to the bin with the first test row, until that bin has a single timestamp.
    """
    unit, time, low, high = map(pl.col, ("unit", "time", "low", "high"))
    count, preceding, total, desired = map(pl.col, ("count", "preceding", "total", "desired"))
    bin_statistics = {"low": time.min(), "high": time.max(), "count": pl.len().cast(pl.Int64)}
    bins = times.collect(times.frame.group_by(unit).agg(**bin_statistics))
    desired_train_count = (count - (count * test_fraction).round().cast(pl.Int64)).clip(1)
    unit_counts = bins.select(unit, total=count, desired=desired_train_count)
    bins = bins.with_columns(preceding=pl.lit(0, pl.Int64))
    bins_per_unit = max(_HISTOGRAM_BINS // bins.height, 64)
    while bins.select((low < high).any()).item():
        start, end = (
            _look_up_unit_values(unit, bins, "low"),
            _look_up_unit_values(unit, bins, "high"),
        )
        bin_index = ((time - start) / (end - start) * bins_per_unit).fill_nan(0).cast(pl.Int64)
        groups = times.frame.filter(time.is_between(start, end)).group_by(unit, bin=bin_index)
        bins = (
            times.collect(groups.agg(**bin_statistics))
            .join(bins.select(unit, preceding).join(unit_counts, on="unit"), on="unit")
            .sort("bin")
            .with_columns(preceding=preceding + count.cum_sum().over(unit) - count)
            .filter(preceding <= desired)
            .unique("unit", keep="last")
        )
    bins = bins.select(unit, low, count, preceding).join(unit_counts, on="unit")
    # The rows of the final bin go to the side that brings the training count closer to `desired`.
    inclusive_count = preceding + count
    is_closer = (desired - preceding <= inclusive_count - desired) | (inclusive_count == total)
    is_test_bin = (preceding > 0) & (desired < total) & is_closer
    next_timestamps = pl.Series(np.nextafter(bins["low"].to_numpy(), np.inf))
    return bins.select(
        unit,
        threshold=pl.when(is_test_bin).then(low).otherwise(next_timestamps),
        train_count=pl.when(is_test_bin).then(preceding).otherwise(inclusive_count),
    )


def _look_up_unit_values(unit: pl.Expr, table: pl.DataFrame, column_name: str) -> pl.Expr:
    return unit.replace_strict(table["unit"], table[column_name], default=None)
