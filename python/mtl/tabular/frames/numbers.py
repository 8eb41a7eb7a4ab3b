"""Conversion of columns to Float64.

Every conversion is elementwise, so its result does not depend on how the table is batched.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np
import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames.columns import is_text, match_columns, select_column
from mtl.tabular.frames.table import Table
from mtl.tabular.frames.text_patterns import NUMBER_PATTERN, is_missing, to_float

NullValue = float | str | tuple[str, float | str]
"""A missing-value sentinel for all columns, or a `(column, sentinel)` pair for one column."""
NullValues = Sequence[NullValue]

_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


def get_float_representations(value: float, storage_dtype: Any = np.float32) -> set[float]:
    """Return `value` and its rounding to `storage_dtype`, omitting non-finite results.

    For example, a float32 column stores -99.9 as -99.90000152...
    """
    with np.errstate(over="ignore"):
        return set(filter(math.isfinite, (value, float(storage_dtype(value)))))


def get_column_null_values(
    name: str, null_values: NullValues, columns: Collection[str] = ()
) -> list[float | str]:
    """Return the sentinels in `null_values` that apply to the column `name`.

    If the table's `columns` are passed, a `(column, sentinel)` pair may differ from `name` in case
    or padding.
    """
    return [
        entry[1] if isinstance(entry, tuple) else entry
        for entry in null_values
        if not isinstance(entry, tuple)
        or entry[0] == name
        or match_columns(entry[0], columns) == [name]
    ]


def get_numeric_sentinels(null_values: NullValues, storage_dtype: Any = np.float32) -> list[float]:
    """Return the sorted numeric sentinels that apply to all columns, as the Rust core takes them.

    Each sentinel is included both exactly and rounded to `storage_dtype`.
    """
    sentinels: set[float] = set()
    for value in null_values:
        if not isinstance(value, tuple):
            with suppress(ValueError):
                sentinels |= get_float_representations(float(value), storage_dtype)
    return sorted(sentinels)


def to_numbers(name: str, dtype: pl.DataType, null_values: NullValues = ()) -> pl.Expr:
    """Convert the column `name` to Float64, with null for `MISSING_TOKENS` and `null_values`.

    NaN and infinities are preserved. Any other non-numeric text raises MtlError when the query
    runs. Call `check_numbers` first for an error that includes the line number.
    """
    null_values = get_column_null_values(name, null_values)
    if is_text(dtype):

        def parse_batch(batch: pl.Series) -> pl.Series:
            cast_values = batch.cast(pl.Float64, strict=False)
            if cast_values.null_count() == batch.null_count():
                return cast_values
            text, frame = pl.col("text"), batch.to_frame("text")
            invalid_rows = frame.filter(_is_invalid_number(text, null_values))
            if invalid_rows.height:
                raise _build_invalid_number_error(name, invalid_rows.item(0, 0))
            return frame.select(_parse_number(text)).to_series()

        strings = select_column(name).cast(pl.String)
        values = strings.map_batches(parse_batch, pl.Float64, is_elementwise=True)
    elif dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        values = select_column(name).cast(pl.Float64)
    else:
        raise MtlError(
            f'column "{name}" has dtype {dtype}, expected numbers. Convert or exclude the column'
        )
    storage_dtype = np.float16 if dtype == pl.Float16 else np.float32
    sentinels = get_numeric_sentinels(null_values, storage_dtype)
    return values.replace(sentinels, None) if sentinels else values


def check_numbers(table: Table, names: Iterable[str], null_values: NullValues = ()) -> None:
    """Raise MtlError, with the row's location, if a column in `names` has non-numeric text.

    Only text columns are scanned.
    """
    text_columns = {
        name: select_column(name).cast(pl.String) for name in names if is_text(table.dtypes[name])
    }
    if not text_columns:
        return
    for name, message in table.ambiguity_errors.items():
        if not text_columns.keys().isdisjoint(match_columns(name, table.dtypes)):
            raise MtlError(message)
    sentinels = {
        name: get_column_null_values(name, null_values, table.dtypes) for name in text_columns
    }

    def has_invalid_number(name: str, text: pl.Expr) -> pl.Expr:
        # A plain cast accepts nearly every cell, so only the rest go through the slower parser.
        uncastable_text = text.filter(text.cast(pl.Float64, strict=False).is_null())
        return _is_invalid_number(uncastable_text, sentinels[name]).any()

    invalid_flags = table.select(starmap(has_invalid_number, text_columns.items())).row(0)
    for (name, text), is_invalid in zip(text_columns.items(), invalid_flags, strict=True):
        if is_invalid and (
            cell := table.find_first(text, _is_invalid_number(text, sentinels[name]))
        ):
            raise _build_invalid_number_error(name, cell.text, table.describe_row(cell.row_index))


def _parse_number(text: pl.Expr) -> pl.Expr:
    token = text.str.strip_chars().str.to_lowercase()
    boolean_value = token.replace_strict(_BOOLEAN_VALUES, default=None, return_dtype=pl.Float64)
    return to_float(text).fill_null(boolean_value)


def _is_invalid_number(text: pl.Expr, null_values: NullValues) -> pl.Expr:
    """Return whether each cell is neither a number, a boolean nor a missing value."""
    return _parse_number(text).is_null() & ~is_missing(text, null_values)


def _build_invalid_number_error(name: str, text: str, location: str | None = None) -> MtlError:
    text = text.strip()[:80]
    location_suffix = f" at {location}" if location else ""
    if "," in text and re.match(NUMBER_PATTERN, text):
        hint = (
            "The comma may be a decimal mark or a thousands separator: specify the decimal mark "
            'with --decimal "," or --decimal "." (decimal= in mtl.read)'
        )
    else:
        hint = (
            f'If it denotes a missing value, pass --null-values="{text}" '
            "(null_values= in Python); otherwise correct it"
        )
    return MtlError(
        f'column "{name}" has the text "{text}"{location_suffix}, expected a number. {hint}'
    )
