"""Pivoting a long table, with a row per time, unit and variable, to a column per variable."""

from collections.abc import Collection, Sequence

import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count
from mtl.tabular.frames import (
    DATE_PATTERN,
    Table,
    find_value_columns,
    is_missing,
    match_columns,
    select_column,
    to_float,
    to_labels,
)

# The NUL prefix prevents a collision between these temporary columns and the table's columns.
_VARIABLE, _VALUE = "\0variable", "\0value"
_OCCURRENCE, _IS_DUPLICATE = "\0occurrence", "\0is_duplicate"

_MAX_VARIABLES = 10_000
# Overlapping exports and DST transitions cause a few values per cell. More indicate a wrong key.
_MAX_MEAN_VALUES_PER_CELL = 4


def pivot_table(table: Table, pivot: Sequence[str], unit_columns: Collection[str]) -> pl.DataFrame:
    """Return a column for each variable in the column `pivot[0]`, with the values of `pivot[1]`.

    The value column is inferred if `pivot` has one element. Values are never lost or aggregated: a
    second value for the same cell goes into an additional row.
    """
    variable_column = table.find_column(pivot[0])
    if pivot[1:]:
        value_columns = [table.find_column(pivot[1])]
    else:
        value_columns = find_value_columns(table.dtypes, variable_column)
    if len(value_columns) != 1 or variable_column in value_columns:
        raise MtlError(
            f"cannot infer the value column of {table.name}. Specify it, as in --pivot "
            f"{variable_column},value (pivot=[...] in mtl.read). Columns: {', '.join(table.dtypes)}"
        )
    id_columns = [name for name in table.dtypes if name not in (variable_column, *value_columns)]
    query = table.frame.select(
        *map(select_column, id_columns),
        to_labels(variable_column, table.dtypes[variable_column]).alias(_VARIABLE),
        select_column(value_columns[0]).alias(_VALUE),
    )
    frame = table.collect(query)
    if null_count := frame[_VARIABLE].null_count():
        emit_warning(
            f"excluded {format_count(null_count, 'row')} of {table.name} with a missing value in "
            f'column "{variable_column}"'
        )
        frame = frame.drop_nulls(_VARIABLE)

    variables = frame[_VARIABLE].unique(maintain_order=True)
    error_prefix = f'cannot pivot column "{variable_column}" of {table.name}'
    if len(variables) > _MAX_VARIABLES:
        raise MtlError(
            f"{error_prefix}: it has {len(variables):,} distinct values, expected at most "
            f"{_MAX_VARIABLES:,}"
        )
    if collisions := set(variables) & set(id_columns):
        raise MtlError(f'{error_prefix}: its value "{min(collisions)}" is already a column name')

    unit_names = [match for name in unit_columns for match in match_columns(name, id_columns)]
    key_columns = _infer_key_columns(frame, id_columns, unit_names)
    if not key_columns or frame.height > _MAX_MEAN_VALUES_PER_CELL * _count_distinct(
        frame, [*key_columns, _VARIABLE]
    ):
        raise MtlError(
            f"{error_prefix}: no columns identify the values that belong in one row. "
            "The table needs a time column, and a unit column if it has several units"
        )
    key_count = _count_distinct(frame, key_columns)
    index_columns = [
        name
        for name in id_columns
        if name in key_columns or _count_distinct(frame, [*key_columns, name]) == key_count
    ]
    if excluded_columns := [f'"{name}"' for name in id_columns if name not in index_columns]:
        emit_warning(
            f"excluded {', '.join(excluded_columns)} from the pivoted table: the values are not "
            "constant within each of its rows"
        )
    wide_frame = _add_occurrence_index(frame, key_columns, table.name).pivot(
        _VARIABLE, index=[*index_columns, _OCCURRENCE], values=_VALUE
    )
    return wide_frame.drop(_OCCURRENCE).with_columns(
        _cast_if_numeric(wide_frame[variable]) for variable in variables
    )


def _add_occurrence_index(
    frame: pl.DataFrame, key_columns: list[str], table_name: str
) -> pl.DataFrame:
    """Add `_OCCURRENCE`, the number of earlier values for the same cell, and drop duplicates.

    Only incomplete rows of duplicates are dropped. A complete duplicate row is kept, because it
    takes the parsed timestamp to distinguish it from the repeated hour of a DST transition.
    """
    key = list(map(select_column, key_columns))
    frame = frame.with_columns(pl.int_range(pl.len()).over(*key, _VARIABLE).alias(_OCCURRENCE))
    if not frame[_OCCURRENCE].max():
        return frame
    is_first = pl.struct(*key, _VARIABLE, _VALUE).is_first_distinct()
    frame = frame.with_columns(~is_first.alias(_IS_DUPLICATE))
    is_incomplete = pl.len().over(*key, _OCCURRENCE) < (pl.col(_OCCURRENCE) == 0).sum().over(key)
    has_only_duplicates = pl.col(_IS_DUPLICATE).all().over(*key, _OCCURRENCE)
    deduplicated_frame = frame.filter(~(is_incomplete & has_only_duplicates))
    if duplicate_count := frame.height - deduplicated_frame.height:
        emit_warning(f"excluded {format_count(duplicate_count, 'duplicate value')} in {table_name}")
    return deduplicated_frame


def _infer_key_columns(
    frame: pl.DataFrame, candidates: list[str], unit_columns: list[str]
) -> list[str]:
    """Greedily select the `candidates` that identify a row of the wide table, such as the time.

    A key column increases the number of cells that share a row with another cell. A row ID, a
    quality flag or a unit of measurement does not.
    """

    def count_merged_cells(columns: list[str]) -> int:
        return _count_distinct(frame, [*columns, _VARIABLE]) - _count_distinct(frame, columns)

    key_columns = list(dict.fromkeys(unit_columns))
    # Values with different timestamps never share a row, even if the result has nulls.
    if date_columns := [
        name for name in candidates if name not in key_columns and _is_date_column(frame[name])
    ]:
        key_columns.append(
            max(date_columns, key=lambda name: count_merged_cells([*key_columns, name]))
        )
    best_score = count_merged_cells(key_columns) if key_columns else 0
    while scores := {
        name: count_merged_cells([*key_columns, name])
        for name in candidates
        if name not in key_columns
    }:
        best_column = max(scores, key=scores.__getitem__)
        if scores[best_column] <= best_score:
            break
        key_columns.append(best_column)
        best_score = scores[best_column]
    return key_columns


def _count_distinct(frame: pl.DataFrame, names: Sequence[str]) -> int:
    return int(frame.select(pl.struct(map(select_column, names)).n_unique()).item())


def _is_date_column(values: pl.Series) -> bool:
    if values.dtype != pl.String:
        return values.dtype.is_temporal()
    sample = values.drop_nulls().head(1000).str.strip_chars()
    return 2 * sample.str.contains(DATE_PATTERN).sum() > len(sample)


def _cast_if_numeric(values: pl.Series) -> pl.Expr:
    """Cast one variable's column to Float64 if it is text only because another variable is."""
    column = select_column(values.name)
    if values.dtype != pl.String:
        return column
    is_valid = to_float(column).is_not_null() | is_missing(column)
    is_numeric = values.to_frame().select(is_valid.all()).item()
    return to_float(column).fill_nan(None) if is_numeric else column
