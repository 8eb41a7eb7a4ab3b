"""The validation step that is common to all calls that train on a table.

A prepared row has the columns of `prepare_columns`. It is usable if it passes `is_usable`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count, format_list
from mtl.tabular.frames import (
    Accumulator,
    ProgressCallback,
    Table,
    as_table,
    check_numbers,
    select_column,
    sort_naturally,
)
from mtl.tabular.preprocessing.arguments import (
    MAX_LEVELS,
    MAX_TASKS,
    ColumnNames,
    RoleArguments,
    assign_roles,
)
from mtl.tabular.preprocessing.duplicates import drop_duplicate_rows
from mtl.tabular.preprocessing.feature_selection import TEXT_REASON
from mtl.tabular.preprocessing.sentinel_checks import check_sentinels
from mtl.tabular.preprocessing.time_index import TIME_KEY_COLUMN, TimeIndex, build_time_index
from mtl.tabular.preprocessing.weights import normalize_weights
from mtl.tabular.schema import (
    WEIGHT_COLUMN,
    ColumnRoles,
    ExcludedRows,
    Feature,
    Schema,
    format_exclusions,
)

# A categorical feature with more levels is target-encoded.
_MAX_ONE_HOT_LEVELS = 32
_BATCH_VALUES = 2_000_000


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The usable rows of a table as a lazy query, with the results of their validation."""

    table: Table
    """The usable prepared rows, in their original order."""
    roles: ColumnRoles
    unit_row_counts: dict[str, int]
    """The number of usable rows of each unit."""
    total_row_count: int
    """The number of rows, usable or not."""
    dropped: tuple[ExcludedRows, ...] = ()
    excluded_columns: dict[str, str] = field(default_factory=dict)
    """The reason for each column that the default feature selection excluded."""
    incomplete: tuple[ExcludedRows, ...] = ()
    """The missing feature values of usable rows."""
    history: Table | None = None
    """With `memory`, all rows that have a unit and a timestamp. None if every row is usable."""

    @property
    def history_table(self) -> Table:
        """The rows over which the EWMAs are computed, including those without a target."""
        return self.history or self.table

    @property
    def usable_filter(self) -> pl.Expr | None:
        """The filter for the usable rows of `history_table`, or None if all are usable."""
        return None if self.history is None else is_usable(self.roles, self.roles.targets)

    @property
    def usable_row_count(self) -> int:
        """The number of usable rows."""
        return sum(self.unit_row_counts.values())

    @cached_property
    def schema(self) -> Schema:
        """The model schema. The first access reads the rows to find the categorical levels."""
        roles = self.roles
        return Schema(
            roles.targets,
            tuple(map(self._build_feature, roles.features)),
            roles.by,
            tuple(self.unit_row_counts),
            roles.time,
            roles.day_first,
            roles.null_values,
            roles.bounds,
            roles.parse_options,
            roles.clock,
        )

    def _build_feature(self, name: str) -> Feature:
        if name not in self.roles.categorical:
            return Feature(name, self.roles.periods.get(name))
        query = self.table.frame.select(select_column(name)).drop_nulls().unique()
        shard_levels = self.table.collect_shards(query.head(MAX_LEVELS + 1)).to_series()
        levels = shard_levels.unique().to_list()
        if len(levels) > MAX_LEVELS:
            raise MtlError(
                f'column "{name}" has over {MAX_LEVELS:,} distinct labels, which exceeds the limit '
                "for a categorical feature. Group them, convert them to numbers, or exclude it"
            )
        if not levels:
            raise _build_empty_column_error(name)
        effect_count = len(self.roles.targets) if len(levels) > _MAX_ONE_HOT_LEVELS else 0
        return Feature(name, None, sort_naturally(levels), effect_count)

    def format_warnings(self) -> list[str]:
        """Return the warnings about excluded columns and dropped rows."""
        messages = []
        if reasons := [f'"{name}" {reason}' for name, reason in self.excluded_columns.items()]:
            messages.append(f"Excluded: {'; '.join(reasons)}.")
        if TEXT_REASON in self.excluded_columns.values():
            messages[-1] += " Text is a categorical feature if features= (--features) names it."
        if dropped_count := self.total_row_count - self.usable_row_count:
            messages.append(
                f"Dropped {dropped_count:,} of {format_count(self.total_row_count, 'row')} as "
                f"incomplete:{format_exclusions(self.dropped)}"
            )
            if len(self.roles.targets) > 1:
                messages[-1] += "\nA row that lacks only some targets is still used for the others."
        return messages

    def emit_warnings(self) -> None:
        """Emit each message of `format_warnings`."""
        for message in self.format_warnings():
            emit_warning(message)

    def with_rows(self, query: pl.LazyFrame) -> Self:
        """Return a copy that reads the same rows from `query`, such as a cached one."""
        return replace(self, table=self.table.with_frame(query))

    def iter_batches(
        self, rows: pl.LazyFrame, values: Sequence[pl.Expr]
    ) -> Iterator[tuple[NDArray[np.uint32], pl.DataFrame]]:
        """Yield the unit indices and `values` of batches of cleaned `rows`. Skip unknown units."""
        unit_dtype = pl.Enum(list(self.unit_row_counts))
        unit_index = self.roles.unit_expression.cast(unit_dtype, strict=False).to_physical()
        value_columns = (value.alias(str(index)) for index, value in enumerate(values))
        query = rows.select(*value_columns, unit=unit_index.cast(pl.UInt32)).drop_nulls("unit")
        batch_size = _BATCH_VALUES // max(len(values), self.schema.input_count)
        for batch in self.table.iter_batches(query, batch_size):
            yield batch["unit"].to_numpy(), batch.drop("unit")

    def accumulate[A: Accumulator](
        self, create_accumulator: Callable[[], A], batch_size: int, progress: ProgressCallback
    ) -> A:
        """Return an accumulator of all usable rows, which are added `batch_size` at a time."""
        return self.table.accumulate(
            create_accumulator, batch_size, self.usable_row_count, progress
        )

    def collect_sorted(self, query: pl.LazyFrame | None = None) -> pl.DataFrame:
        """Collect all rows or those of `query`, check them for sentinels, and sort them by time."""
        rows, roles = self.table.collect(query), self.roles
        check_sentinels(
            Table(rows.lazy()), roles.numeric_columns, roles.parse_options, roles.targets
        )
        return self.sort_by_time(rows)

    def sort_by_time(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` in time order within each unit."""
        roles = self.roles
        if not roles.time:
            return rows
        time_key = pl.col(TIME_KEY_COLUMN)
        unit_columns = [] if roles.by is None else [select_column(roles.by)]
        intervals = time_key.diff().over(unit_columns) if unit_columns else time_key.diff()
        if rows.select((intervals > 0).all()).item():
            return rows
        if rows.select(pl.struct(time_key, *unit_columns).n_unique()).item() < rows.height:
            # Break ties by value, so that the result does not depend on the order of the file.
            return rows.sort(time_key, *map(select_column, rows.columns[:-1]))
        return rows.sort(time_key)


class PreparedColumns(NamedTuple):
    """The result of `prepare_columns`."""

    columns: list[pl.Expr]
    """The cleaned columns, then any `WEIGHT_COLUMN`, then the columns of any `time_index`."""
    time_index: TimeIndex | None


def prepare_training_set(
    frame: Any, target: ColumnNames, **arguments: Unpack[RoleArguments]
) -> TrainingSet:
    """Validate `frame` and the roles of its columns, and return its training set."""
    table = as_table(frame)
    roles, excluded_columns = assign_roles(table, target, arguments)
    training_set = build_training_set(table, roles)
    for missing_values in training_set.incomplete:
        if missing_values.rows == training_set.usable_row_count:
            raise _build_empty_column_error(missing_values.column)
    return replace(training_set, excluded_columns=excluded_columns)


def _build_empty_column_error(name: str) -> MtlError:
    return MtlError(f'column "{name}" has no value in any training row. Remove it from features')


def prepare_columns(table: Table, roles: ColumnRoles) -> PreparedColumns:
    """Validate the columns in `roles`, and return the expressions that prepare rows of `table`."""
    columns = roles.clean_columns(table)
    check_numbers(table, roles.resolve_columns(table, roles.numeric_columns), roles.null_values)
    if roles.weight is not None:
        columns.append(normalize_weights(table, roles.weight).alias(WEIGHT_COLUMN))
    time_index = build_time_index(table, roles) if roles.time else None
    return PreparedColumns(columns + (time_index.columns if time_index else []), time_index)


def _build_validity_masks(roles: ColumnRoles) -> dict[str, pl.Expr]:
    """Return, for each column of prepared rows, an expression that is true for a valid value."""
    masks = {name: roles.has_value(name) for name in (*roles.input_columns, *roles.targets)}
    if roles.weight is not None:
        masks[WEIGHT_COLUMN] = select_column(WEIGHT_COLUMN) > 0
    if roles.time:
        masks[TIME_KEY_COLUMN] = pl.col(TIME_KEY_COLUMN).is_not_null()
    return masks


def is_usable(roles: ColumnRoles, targets: Sequence[str]) -> pl.Expr:
    """Return an expression that is true for the prepared rows that are usable for `targets`.

    Such a row has its unit, its timestamp, a positive weight, at least one feature, and at least
    one of `targets`.
    """
    masks = _build_validity_masks(roles)
    required_names = (roles.by, WEIGHT_COLUMN, TIME_KEY_COLUMN)
    has_required = (masks[name] for name in required_names if name in masks)
    # `roles.features` is empty for a model with only calendar features.
    column_groups = filter(None, (roles.features, targets))
    has_any = (pl.any_horizontal(masks[name] for name in group) for group in column_groups)
    return pl.all_horizontal(*has_required, *has_any)


class _RowCounts(NamedTuple):
    """The results of the counting pass over prepared rows."""

    total: int
    usable: int
    usable_by_unit: pl.DataFrame
    """The columns `unit` and `usable`. Rows without a unit count under null."""
    usable_by_target: list[int]
    dropped: tuple[ExcludedRows, ...]
    incomplete: tuple[ExcludedRows, ...]


def _count_rows(table: Table, prepared_rows: pl.LazyFrame, roles: ColumnRoles) -> _RowCounts:
    """Count the usable `prepared_rows` and their missing values, in one pass."""
    masks, usable = _build_validity_masks(roles), is_usable(roles, roles.targets)
    # The flags are named by index, because a user column could be named "unit" or "usable". The
    # features come first in `masks`, so they have the same index in both.
    flags = {f"missing {index}": ~mask for index, mask in enumerate(masks.values())}
    for index, name in enumerate(roles.features):
        flags[f"incomplete {index}"] = usable & ~masks[name]
    for index, name in enumerate(roles.targets):
        flags[f"usable {index}"] = is_usable(roles, [name])
    query = prepared_rows.select(unit=roles.unit_expression, usable=usable, **flags)
    shard_counts = table.collect_shards(query.group_by("unit").agg(pl.all().sum(), pl.len()))
    unit_counts = shard_counts.group_by("unit").agg(pl.all().cast(pl.Int64).sum())
    totals = unit_counts.drop("unit").sum().row(0, named=True)

    display_names = {TIME_KEY_COLUMN: " and ".join(roles.time), WEIGHT_COLUMN: roles.weight or ""}
    dropped = tuple(
        ExcludedRows(
            display_names.get(name, name),
            "weightless" if name == WEIGHT_COLUMN else "missing",
            row_count,
        )
        for index, name in enumerate(masks)
        if (row_count := totals[f"missing {index}"] - totals.get(f"incomplete {index}", 0))
    )
    incomplete = tuple(
        ExcludedRows(name, "missing", row_count)
        for index, name in enumerate(roles.features)
        if (row_count := totals[f"incomplete {index}"])
    )
    return _RowCounts(
        total=totals["len"] or 0,
        usable=totals["usable"],
        usable_by_unit=unit_counts.select("unit", "usable"),
        usable_by_target=[totals[f"usable {index}"] for index in range(len(roles.targets))],
        dropped=dropped,
        incomplete=incomplete,
    )


def build_training_set(
    table: Table, roles: ColumnRoles, *, allow_empty: bool = False
) -> TrainingSet:
    """Prepare, deduplicate and count the rows of `table`.

    Unless `allow_empty` is true, each target must have a usable row.
    """
    columns, time_index = prepare_columns(table, roles)
    roles = replace(roles, clock=time_index.clock) if time_index else roles
    prepared_rows = table.frame.select(columns)
    counts = _count_rows(table, prepared_rows, roles)
    if not counts.total and not allow_empty:
        raise MtlError(f"{table.name} has no rows, expected at least one to train on")
    times = time_index.times if time_index else None
    deduplicated = drop_duplicate_rows(table, roles, columns, times, row_count=counts.total)
    if deduplicated.frame is not table.frame:
        return build_training_set(deduplicated, roles, allow_empty=allow_empty)
    for target, usable_count in zip(roles.targets, counts.usable_by_target, strict=True):
        if not (usable_count or allow_empty):
            raise MtlError(
                f'none of the {counts.total:,} rows can be used to train target "{target}":'
                f"{format_exclusions(counts.dropped)}"
            )
    if (task_count := counts.usable_by_unit.height * len(roles.targets)) > MAX_TASKS:
        raise MtlError(
            f'{task_count:,} tasks (units of "{roles.by}" times targets) exceed the limit of '
            f"{MAX_TASKS:,}. Check that the column identifies units, or fit subsets of the fleet"
        )
    row_counts = dict(counts.usable_by_unit.drop_nulls("unit").rows())
    if empty_units := sort_naturally(unit for unit, count in row_counts.items() if not count):
        emit_warning(f"excluded unit {format_list(empty_units, 10)}: no usable row has a target")
    row_counts = {unit: row_counts[unit] for unit in sort_naturally(row_counts) if row_counts[unit]}

    usable_rows, history = prepared_rows, None
    if counts.usable != counts.total:
        usable_rows = prepared_rows.filter(is_usable(roles, roles.targets))
        if roles.memory:
            masks = _build_validity_masks(roles)
            has_keys = (masks[name] for name in (roles.by, TIME_KEY_COLUMN) if name in masks)
            history = deduplicated.with_frame(prepared_rows.filter(has_keys))
    return TrainingSet(
        deduplicated.with_frame(usable_rows),
        roles,
        row_counts,
        counts.total,
        counts.dropped,
        incomplete=counts.incomplete,
        history=history,
    )


def list_units(table: Table, roles: ColumnRoles) -> list[str]:
    """Return the distinct unit labels of `table`."""
    labels = table.frame.select(roles.clean_columns(table)).select(roles.unit_expression)
    return table.collect(labels.drop_nulls().unique()).to_series().to_list()


def report_out_of_range(roles: ColumnRoles, counts: Sequence[int]) -> tuple[ExcludedRows, ...]:
    """Warn of the values that the encoder excluded, and return them. `counts` is per feature."""
    exclusions = tuple(
        ExcludedRows(name, "absurd", row_count)
        for name, row_count in zip(roles.features, counts, strict=False)
        if row_count
    )
    for exclusion in exclusions:
        emit_warning(
            f'column "{exclusion.column}" is out of range in '
            f"{format_count(exclusion.rows, 'row')}. These values are excluded as sensor faults. "
            "If they are real, declare the most extreme one in real_values (--real-values)"
        )
    return exclusions
