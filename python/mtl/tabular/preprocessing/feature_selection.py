"""Selection of the default features, for a call without `features`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from mtl.tabular.frames import (
    DATE_PATTERN,
    NUMBER_PATTERN,
    NullValues,
    Table,
    check_numbers,
    find_calendar_columns,
    get_column_null_values,
    is_missing,
    is_text,
    select_column,
    to_float,
    to_labels,
)
from mtl.tabular.preprocessing.row_counters import is_predictive_counter

# The reasons for excluding a column. JSON output contains them.
DATE_REASON = "looks like a date or time"
TEXT_REASON = "holds text"
_COUNTER_REASON = "is a row counter"
_EMPTY_REASON = "has no values"
_ID_REASON = "is a row id"
# A provisional reason for a text column of booleans, which may become a categorical feature.
_BOOLEAN_TEXT = "boolean text"

_SAMPLE_ROWS = 50_000
_BOOLEAN_TOKENS = ("yes", "no", "y", "n", "on", "off", "true", "false", "t", "f")


@dataclass(frozen=True)
class FeatureSelection:
    """The result of `select_default_features`."""

    features: tuple[str, ...]
    excluded_columns: dict[str, str]
    """The reason for each excluded column, such as "holds text"."""
    label_columns: frozenset[str]
    """The text columns that are not numeric, whether they were selected or not."""


def select_default_features(
    table: Table,
    reserved_names: Iterable[str] = (),
    by: str | None = None,
    null_values: NullValues = (),
    targets: Sequence[str] = (),
) -> FeatureSelection:
    """Select the numeric, boolean and digit-label columns other than `by` and `reserved_names`.

    A row counter is selected only if it predicts one of `targets`. A numeric column with a few
    non-numeric cells raises MtlError, because excluding it would silently change the model.
    """
    dtypes = table.dtypes
    skipped_names = {by, *reserved_names}
    names = [name for name in dtypes if name not in skipped_names]
    sample = table.collect(table.frame.head(_SAMPLE_ROWS))
    unit = pl.lit(0) if by is None else to_labels(by, dtypes[by])
    reasons = {name: _find_reason_in_sample(sample, name, unit) for name in names}

    # A numeric column with a finite value in the sample requires no pass over the other rows.
    numeric_sample = sample.select(
        (pl.selectors.numeric() | pl.selectors.boolean()).cast(pl.Float64)
    )
    confirmed_names = {
        column.name for column in numeric_sample if column.alias("value").is_finite().any()
    }
    unconfirmed_names = [
        name for name in names if reasons[name] is None and name not in confirmed_names
    ]
    label_columns = {
        name for name in names if is_text(dtypes[name]) and _has_digit_labels(sample, name)
    }
    if unconfirmed_names:
        cell_counts = table.select(
            _count_cell_types(name, dtypes[name], null_values) for name in unconfirmed_names
        ).row(0)
        for name, counts in zip(unconfirmed_names, cell_counts, strict=True):
            reasons[name] = _find_reason_in_counts(**counts)
    for name in names:
        if reasons[name] == _BOOLEAN_TEXT or (name in label_columns and reasons[name] is None):
            has_duplicates = 2 * sample[name].n_unique() <= sample.height or sample.height < 20
            reasons[name] = None if has_duplicates else _ID_REASON
            label_columns.add(name)
        elif reasons[name] in (TEXT_REASON, _EMPTY_REASON):
            label_columns.add(name)

    numeric_names = [name for name in names if reasons[name] is None and name not in label_columns]
    check_numbers(table, numeric_names, null_values)
    for name in names:
        is_counter = reasons[name] == _COUNTER_REASON and name not in label_columns
        if is_counter and is_predictive_counter(sample, name, unit, targets, numeric_names):
            reasons[name] = None
    features = tuple(name for name in names if reasons[name] is None)
    excluded_columns = {name: reason for name, reason in reasons.items() if reason is not None}
    return FeatureSelection(features, excluded_columns, frozenset(label_columns))


def find_time_candidates(table: Table) -> list[list[str]]:
    """Return each column, or group of calendar columns, that is a possible value of `time`."""
    sample = table.collect(table.frame.head(_SAMPLE_ROWS))
    date_columns = [
        [name]
        for name in sample.columns
        if _find_reason_in_sample(sample, name, pl.lit(0)) == DATE_REASON
    ]
    return [names for names in (*date_columns, find_calendar_columns(sample.columns)) if names]


def _find_reason_in_sample(sample: pl.DataFrame, name: str, unit: pl.Expr) -> str | None:
    """Return any reason to exclude column `name` that its dtype or its first rows show."""
    dtype, values = sample.schema[name], select_column(name)
    if dtype.is_temporal():
        return DATE_REASON
    if is_text(dtype):
        text = values.cast(pl.String).str.strip_chars()
        is_date = text.filter(~is_missing(text)).str.contains(DATE_PATTERN)
        if sample.select(is_date.mean() > 0.5).item():
            return DATE_REASON
        values = to_float(text)
    elif not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
        return f"holds {dtype.base_type()} values"
    rows = sample.select(value=values.cast(pl.Float64), unit=unit).drop_nulls("value")
    value = pl.col("value")
    if rows.height < 3 or not rows.select((value % 1 == 0).all()).item():
        return None
    is_unique = value.n_unique() == pl.len()
    is_monotonic = (value.diff() > 0).all() | (value.diff() < 0).all()
    # Filtering leaves gaps in a counter. A dense range of 20 unique values is not a coincidence,
    # even if it is unsorted.
    is_dense = value.max() - value.min() < 2 * pl.len()
    is_single_counter = is_unique & is_dense & (is_monotonic | (pl.len() >= 20))
    # The counters of concatenated files restart, but far less often than an hour or a day number.
    is_restarting_counter = ((value.diff().abs() == 1).mean() > 0.998) & (value.n_unique() > 366)
    # Unix time in seconds or in milliseconds.
    is_in_unix_range = value.is_between(1e9, 4e9).all() | value.is_between(1e12, 4e12).all()
    tests = {
        "is_counter": is_single_counter | is_restarting_counter,
        "is_unix_time": is_in_unix_range & is_monotonic,
    }
    unit_results = rows.group_by("unit").agg(pl.len(), **tests).filter(pl.col("len") >= 3)
    table_results = rows.select(**tests)
    for test, reason in (("is_unix_time", DATE_REASON), ("is_counter", _COUNTER_REASON)):
        if table_results[test].item() or (unit_results.height and unit_results[test].all()):
            return reason
    return None


def _has_digit_labels(sample: pl.DataFrame, name: str) -> bool:
    """Return whether all cells of column `name` are digits, and at least one has a leading zero."""
    text = select_column(name).cast(pl.String).str.strip_chars()
    cells = text.filter(~is_missing(text))
    is_digit_label = cells.str.contains("^[0-9]+$").all() & cells.str.contains("^0.").any()
    return bool(sample.select(is_digit_label).item())


def _count_cell_types(name: str, dtype: pl.DataType, null_values: NullValues) -> pl.Expr:
    """Return a struct expression with the arguments of `_find_reason_in_counts`."""
    if not is_text(dtype):
        finite_count = select_column(name).cast(pl.Float64).is_finite().sum()
        return pl.struct(number_count=finite_count).alias(name)
    text = select_column(name).cast(pl.String)
    is_number = text.str.strip_chars().str.contains(NUMBER_PATTERN)
    is_other_text = ~is_number & ~is_missing(text, get_column_null_values(name, null_values))
    return pl.struct(
        number_count=is_number.sum(),
        text_count=is_other_text.sum(),
        boolean_count=text.str.strip_chars().str.to_lowercase().is_in(_BOOLEAN_TOKENS).sum(),
        distinct_number_count=pl.when(is_number).then(text).approx_n_unique(),
        distinct_text_count=pl.when(is_other_text).then(text).approx_n_unique(),
    ).alias(name)


def _find_reason_in_counts(
    number_count: int,
    text_count: int = 0,
    boolean_count: int = 0,
    distinct_number_count: int = 0,
    distinct_text_count: int = 0,
) -> str | None:
    """Return any reason to exclude a column with these counts of cells."""
    if number_count == 0 and boolean_count == text_count > 0:
        return _BOOLEAN_TEXT
    if number_count == 0:
        return TEXT_REASON if text_count else _EMPTY_REASON
    # A sensor column is numeric even if most of its cells contain a status such as "offline".
    is_numeric = number_count >= text_count or distinct_number_count > 2 * distinct_text_count
    return None if is_numeric else TEXT_REASON
