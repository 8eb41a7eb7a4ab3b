"""Removal of duplicate rows, as from overlapping exports, and detection of conflicting rows.

The key of a row is its unit and its timestamp. If the timestamps of each unit are strictly
monotonic, one pass proves that all keys are unique. Otherwise, the rows with equal keys are
compared by their hashes, in partitions of bounded size.
"""

import math
from collections.abc import Iterator, Sequence
from copy import replace
from typing import NamedTuple

import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count, format_list
from mtl.tabular.frames import (
    ROW_INDEX_COLUMN,
    Table,
    TimeExpressions,
    is_ambiguous_time,
    select_column,
    to_labels,
)
from mtl.tabular.preprocessing.feature_selection import find_time_candidates
from mtl.tabular.schema import DEFAULT_UNIT, ColumnRoles

_BATCH_ROWS = 250_000
_MAX_PARTITION_ROWS = 8_000_000
_MAX_LISTED_CONFLICTS = 5
_KEY_COLUMNS = ("unit", "time_key")


def drop_duplicate_rows(
    table: Table,
    roles: ColumnRoles,
    values: Sequence[pl.Expr],
    times: TimeExpressions | None = None,
    *,
    row_count: int = 1,
    quiet: bool = False,
) -> Table:
    """Return `table` without the rows whose unit, timestamp and `values` equal an earlier row's.

    Every call that aggregates or trains does this after validation, because the result cannot map
    its rows to line numbers. Passing `times` and `row_count` avoids recomputation, and `quiet`
    suppresses the warnings.
    """
    if table.is_deduplicated:
        return table
    table = replace(table, is_deduplicated=True)
    time_columns = _find_time_columns(table, roles)
    if not time_columns:
        return table
    times = times or _parse_or_hash_times(table, roles, time_columns)
    by = None
    if roles.by is not None and table.has_columns(roles.by):
        by = table.find_column(roles.by)
    unit = pl.lit(DEFAULT_UNIT) if by is None else to_labels(by, table.dtypes[by])
    keys = table.with_frame(table.frame.select(unit=unit, time_key=times.sort_key).drop_nulls())
    overlap = keys.accumulate(_OverlapAccumulator, _BATCH_ROWS, row_count, lambda _: None)
    if overlap.start > overlap.end:
        return table

    time_text = pl.concat_str(map(select_column, time_columns), separator=" ")
    hashable_columns = [
        select_column(name) for name, dtype in table.dtypes.items() if dtype != pl.Object
    ]
    local_time = pl.lit(None, pl.Datetime("us")) if times.local_time is None else times.local_time
    comparison_columns = {
        "unit": unit,
        "time_key": times.sort_key,
        "value_hash": _hash_columns(values),
        "row_hash": _hash_columns(hashable_columns),
        "local_time": local_time,
    }
    indexed_table, partition_flags = None, []
    for has_repeated_key in _iter_repeated_key_filters(table, unit, times, overlap):
        indexed_table = indexed_table or table.with_row_index()
        query = indexed_table.frame.filter(has_repeated_key)
        rows = indexed_table.collect_shards(query.select(ROW_INDEX_COLUMN, **comparison_columns))
        partition_flags.append(_flag_duplicates(rows, table, times, roles))
    if indexed_table is None:
        return table

    duplicate_indices, conflict_indices = _classify_rows(
        pl.concat(partition_flags), overlap.row_count
    )
    if len(duplicate_indices) and not quiet:
        emit_warning(
            f"excluded {format_count(len(duplicate_indices), 'duplicate row')} of {table.name}, "
            "with the same unit, time and values as an earlier row"
        )
    if len(conflict_indices) and not quiet and roles.time and table.has_columns(*roles.time):
        key_text = time_text if by is None else pl.format("{} at {}", unit, time_text)
        _warn_conflicts(conflict_indices, indexed_table, key_text)
    if not len(duplicate_indices):
        return table
    is_retained = ~pl.col(ROW_INDEX_COLUMN).is_in(duplicate_indices.implode())
    return indexed_table.with_frame(indexed_table.frame.filter(is_retained).drop(ROW_INDEX_COLUMN))


def _find_time_columns(table: Table, roles: ColumnRoles) -> list[str]:
    """Return the columns `roles.time`, or else the first time candidate of `table`, if any.

    Without timestamps, equal rows may be separate events, so they are not duplicates.
    """
    if roles.time and table.has_columns(*roles.time):
        return roles.resolve_columns(table, roles.time)
    candidates = table.frame.select(pl.selectors.temporal() | pl.selectors.string())
    candidates = candidates.drop(pl.selectors.duration() | pl.selectors.time())
    if not candidates.collect_schema():
        return []
    return next(iter(find_time_candidates(table.with_frame(candidates))), [])


def _parse_or_hash_times(
    table: Table, roles: ColumnRoles, time_columns: list[str]
) -> TimeExpressions:
    try:
        return roles.parse_times(table, time_columns)
    except MtlError:
        # The caller does not require valid timestamps, so compare the raw values. A hash of 53
        # bits is exact in Float64.
        raw_hash = _hash_columns(list(map(select_column, time_columns)))
        return TimeExpressions((raw_hash // 2**11).cast(pl.Float64))


def _hash_columns(columns: Sequence[pl.Expr]) -> pl.Expr:
    return pl.struct(column.alias(str(index)) for index, column in enumerate(columns)).hash()


class _OverlapState(NamedTuple):
    row_count: int
    start: float
    end: float
    unit_ranges: pl.DataFrame
    """The `first` and the `last` time key of each `unit`."""


class _OverlapAccumulator:
    """Finds the time range, from `start` to `end`, that contains all repeated keys.

    It covers each unit's batches that are not strictly monotonic, and the overlaps between a
    unit's batches. It is empty if `start` exceeds `end`.
    """

    def __init__(self) -> None:
        self.row_count, self.start, self.end = 0, math.inf, -math.inf
        self._unit_ranges = pl.DataFrame(schema={"unit": pl.String, "first": float, "last": float})

    def add(self, batch: pl.DataFrame, start_index: int) -> None:
        time_key = pl.col("time_key")
        is_monotonic = (time_key.diff() > 0).all() | (time_key.diff() < 0).all()
        unit_ranges = batch.group_by("unit").agg(
            first=time_key.min(), last=time_key.max(), is_monotonic=is_monotonic
        )
        self._extend_range(unit_ranges.filter(~pl.col("is_monotonic")))
        self.merge(
            _OverlapState(batch.height, math.inf, -math.inf, unit_ranges.drop("is_monotonic"))
        )

    def get_state(self) -> _OverlapState:
        return _OverlapState(self.row_count, self.start, self.end, self._unit_ranges)

    def merge(self, state: _OverlapState) -> None:
        self.row_count += state.row_count
        self.start, self.end = min(self.start, state.start), max(self.end, state.end)
        intersections = self._unit_ranges.join(state.unit_ranges, on="unit").select(
            first=pl.max_horizontal("first", "first_right"),
            last=pl.min_horizontal("last", "last_right"),
        )
        self._extend_range(intersections.filter(pl.col("first") <= pl.col("last")))
        unit_ranges = pl.concat([self._unit_ranges, state.unit_ranges])
        self._unit_ranges = unit_ranges.group_by("unit").agg(
            pl.col("first").min(), pl.col("last").max()
        )

    def _extend_range(self, ranges: pl.DataFrame) -> None:
        if ranges.height:
            start, end = ranges.select(pl.col("first").min(), pl.col("last").max()).row(0)
            self.start, self.end = min(self.start, start), max(self.end, end)


def _iter_repeated_key_filters(
    table: Table, unit: pl.Expr, times: TimeExpressions, overlap: _OverlapAccumulator
) -> Iterator[pl.Expr]:
    """Yield, for each partition with a repeated key, a filter for the rows with such a key."""
    key_hash = _hash_columns([unit, times.sort_key])
    is_in_overlap = times.sort_key.is_between(overlap.start, overlap.end)
    row_count = overlap.row_count
    if row_count > _MAX_PARTITION_ROWS:
        shard_counts = table.collect_shards(table.frame.select(is_in_overlap.sum()))
        row_count = int(shard_counts.to_series().sum())
    partition_count = math.ceil(row_count / _MAX_PARTITION_ROWS)
    # Detecting a DST transition requires the adjacent hours, so a local day is never split.
    partition_time = times.sort_key if times.local_time is None else times.local_time.dt.date()
    partition = _hash_columns([unit, partition_time]) % partition_count
    for partition_index in range(partition_count):
        is_candidate = is_in_overlap & unit.is_not_null()
        if partition_count > 1:
            is_candidate &= partition == partition_index
        query = table.frame.filter(is_candidate).select(key_hash)
        hashes = table.collect_shards(query).to_series().sort()
        if len(repeated_hashes := hashes.filter(hashes == hashes.shift()).unique()):
            yield key_hash.is_in(repeated_hashes.implode())


def _flag_duplicates(
    rows: pl.DataFrame, table: Table, times: TimeExpressions, roles: ColumnRoles
) -> pl.DataFrame:
    """Compare each of `rows` with the earlier rows that have the same key.

    `has_same_values` and `is_identical` flag a repeated `value_hash` and `row_hash`. `is_conflict`
    flags the other rows beyond a key's expected count, and `is_first_conflict` one of them per key.
    """
    rows = rows.sort(ROW_INDEX_COLUMN)
    ambiguous_keys = _find_ambiguous_keys(rows, table, times, roles.parse_options.time_zone)
    rows = rows.join(ambiguous_keys, on=_KEY_COLUMNS, how="left", maintain_order="left")
    expected_count = pl.col("expected_count").fill_null(1)

    def is_duplicate(hash_column: str) -> pl.Expr:
        is_repeated = ~pl.struct(*_KEY_COLUMNS, hash_column).is_first_distinct()
        # Both rows of an ambiguous hour are retained even if they are equal, as is common at night.
        allowed_count = expected_count - (~is_repeated).sum().over(_KEY_COLUMNS).cast(pl.Int32)
        return is_repeated & (is_repeated.cum_sum().over(_KEY_COLUMNS) > allowed_count)

    rows = rows.with_columns(
        has_same_values=is_duplicate("value_hash"), is_identical=is_duplicate("row_hash")
    )
    is_distinct = ~pl.col("has_same_values")
    rank = is_distinct.cum_sum().over(_KEY_COLUMNS)
    return rows.select(
        ROW_INDEX_COLUMN,
        "value_hash",
        "has_same_values",
        "is_identical",
        is_conflict=is_distinct & (rank > expected_count),
        is_first_conflict=is_distinct & (rank == expected_count + 1),
    )


def _find_ambiguous_keys(
    rows: pl.DataFrame, table: Table, times: TimeExpressions, time_zone: str | None
) -> pl.DataFrame:
    """Return the keys whose local time repeats when DST ends, with an `expected_count` of 2."""
    local_time = pl.col("local_time")
    key_counts = rows.group_by(_KEY_COLUMNS).agg(local_time.first(), pl.len())
    peaks = key_counts = key_counts.drop_nulls("local_time")
    # If an entire day is duplicated, so are the adjacent hours. DST repeats only one hour.
    for offset in ("1h", "-1h"):
        adjacent_counts = key_counts.select(
            "unit", local_time.dt.offset_by(offset), adjacent_count="len"
        )
        peaks = peaks.join(adjacent_counts, on=["unit", "local_time"], how="left")
        is_peak = pl.col("len") > pl.col("adjacent_count").fill_null(1)
        peaks = peaks.filter(is_peak).drop("adjacent_count")
    if (
        peaks.is_empty()
        or times.local_time is None
        or not table.find_first(times.local_time, times.local_time.dt.hour() > 0)
    ):
        return peaks.clear().select(*_KEY_COLUMNS, expected_count=2)
    is_ambiguous = is_ambiguous_time(peaks["local_time"], time_zone)
    return peaks.filter(is_ambiguous).select(*_KEY_COLUMNS, expected_count=2)


class _RowClassification(NamedTuple):
    duplicate_indices: pl.Series
    conflict_indices: pl.Series
    """The index of one row for each key whose rows have different values."""


def _classify_rows(flags: pl.DataFrame, row_count: int) -> _RowClassification:
    """Select the duplicates and conflicts among `row_count` rows; see `_flag_duplicates`."""
    row_indices, has_same_values = flags[ROW_INDEX_COLUMN], flags["has_same_values"]
    conflict_indices = row_indices.filter(flags["is_first_conflict"])
    if 4 * flags["is_conflict"].sum() < row_count - has_same_values.sum():
        return _RowClassification(row_indices.filter(has_same_values), conflict_indices)
    # Keys commonly have several rows, so a duplicate must be equal in every column. If the values
    # have so low a cardinality that they repeat by coincidence, no row is a duplicate.
    value_hashes = flags["value_hash"].filter(~has_same_values)
    if value_hashes.n_unique() < 0.9 * len(value_hashes):
        return _RowClassification(row_indices.clear(), conflict_indices)
    return _RowClassification(row_indices.filter(flags["is_identical"]), conflict_indices)


def _warn_conflicts(conflict_indices: pl.Series, indexed_table: Table, key_text: pl.Expr) -> None:
    listed_indices = conflict_indices.sort().head(_MAX_LISTED_CONFLICTS)
    query = indexed_table.frame.filter(pl.col(ROW_INDEX_COLUMN).is_in(listed_indices.implode()))
    keys = indexed_table.collect_shards(query.select(key_text)).to_series().to_list()
    # `format_list` only counts the entries beyond its limit.
    placeholders = [""] * (len(conflict_indices) - len(keys))
    emit_warning(
        f"rows of one unit and time disagree in {indexed_table.name}: "
        f"{format_list([*keys, *placeholders], _MAX_LISTED_CONFLICTS)}. All are retained. Remove "
        "the outdated rows or, if they belong to different units, name the unit column with --by "
        "(by=)"
    )
