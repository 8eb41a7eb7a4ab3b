"""Canonical string labels for units and category levels.

Every interface formats labels with `format_label`, so that a value has the same label in each.
"""

import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames.columns import is_text, select_column
from mtl.tabular.frames.numbers import NullValues, get_column_null_values, get_numeric_sentinels
from mtl.tabular.frames.text_patterns import to_float


def format_label(value: Any) -> str:
    """Return the label of `value` without padding, or "" if `value` is missing.

    A string is only stripped, so "01" differs from "1". The numbers 1 and 1.0 both become "1".
    This function does not call Polars, so it is safe in a forked process and its result does not
    depend on the Polars version.
    """
    match value:
        case str():
            return value.strip()
        case np.ndarray() if not value.ndim:
            return format_label(value[()])
        case np.generic():
            return format_label(_convert_numpy_scalar(value))
        case bytes():
            return value.decode(errors="replace").strip()
        case _ if value is None or (value != value) is True:
            return ""
        case bool():
            return str(value).lower()
        case float() if _is_int64(value):
            return str(int(value))
        case float() if 1e-5 <= abs(value) < 2**63:
            return np.format_float_positional(value)
        case float():
            return np.format_float_scientific(value, trim="-", exp_digits=1)
        case Decimal():
            return re.sub(r"(\.[0-9]*[1-9])0+$|\.0+$", r"\1", f"{value:f}")
        case datetime():
            return value.isoformat(" ", "microseconds")
        case time():
            return value.isoformat("seconds")
    return str(value)


def _is_int64(value: float) -> bool:
    return value.is_integer() and -(2**63) <= value < 2**63


def _convert_numpy_scalar(value: np.generic) -> Any:
    if isinstance(value, np.float32 | np.float16) and not _is_int64(float(value)):
        # A direct cast to float64 would turn 1.1 into 1.100000023841858.
        return float(str(np.float32(value)))
    if isinstance(value, np.datetime64) and value.dtype != "datetime64[D]":
        value = value.astype("datetime64[us]")
    return float(value) if isinstance(value, np.floating) else value.item()


def normalize_stored_label(label: str) -> str:
    """Convert a label from a model file to the form that `format_label` returns.

    In files of release 0.1.0, the labels of small floats and of timestamps depend on the column's
    dtype, and the Unicode normal form of a label from a file name depends on the file system.
    """
    label = unicodedata.normalize("NFC", label)
    if re.fullmatch(r"-?0\.00000[0-9]+", label):
        return format_label(float(label))
    return re.sub(r"(?<=:\d\d\.)(\d{3}|\d{9})\b", lambda digits: f"{digits[0]}000"[:6], label)


def to_labels(name: str, dtype: pl.DataType) -> pl.Expr:
    """Apply `format_label` to the column `name`, with null in place of an empty label."""
    if dtype.is_nested() or dtype in (pl.Object, pl.Binary, pl.Duration):
        raise MtlError(
            f'column "{name}" has dtype {dtype}, expected labels: strings, numbers, booleans, '
            "dates or times"
        )
    if dtype.is_integer() or dtype == pl.Null:
        return select_column(name).cast(pl.String)
    if is_text(dtype):
        text = select_column(name).cast(pl.String).str.strip_chars()
        return pl.when(text != "").then(text)
    return select_column(name).map_batches(_format_labels, pl.String, is_elementwise=True)


def _format_labels(batch: pl.Series) -> pl.Series:
    values = batch.alias("value")
    unique_values = values.unique()
    # NumPy scalars keep the precision of the dtype, on which the label of a float depends.
    scalars = unique_values.to_numpy() if values.dtype.is_float() else unique_values.to_list()
    labels = pl.Series([format_label(scalar) or None for scalar in scalars], dtype=pl.String)
    return values.replace_strict(unique_values, labels) if len(values) else labels


def to_categories(name: str, dtype: pl.DataType, null_values: NullValues) -> pl.Expr:
    """Return `to_labels` of the column `name`, with null in place of its `null_values`."""
    labels = to_labels(name, dtype)
    if not (null_values := get_column_null_values(name, null_values)):
        return labels
    text_sentinels = [value.strip() for value in null_values if isinstance(value, str)]
    numeric_sentinels = get_numeric_sentinels(null_values, np.float64)
    is_sentinel = labels.is_in(text_sentinels)
    is_sentinel |= to_float(labels).is_in(numeric_sentinels).fill_null(False)
    return pl.when(~is_sentinel).then(labels)


def sort_naturally(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort `labels` in natural order, in which T2 precedes T10."""

    def get_sort_key(label: str) -> tuple[str, str]:
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), label), label

    return tuple(sorted(labels, key=get_sort_key))
