"""Inference of a sort key and, if possible, a timestamp from one or more time columns."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames.columns import is_text, select_column
from mtl.tabular.frames.numbers import NullValues, check_numbers, get_column_null_values, to_numbers
from mtl.tabular.frames.numeric_times import (
    EXCEL_SERIAL_FORMAT,
    UNIX_TIME_FORMAT,
    parse_numeric_timestamps,
    parse_packed_time_of_day,
)
from mtl.tabular.frames.table import Table
from mtl.tabular.frames.text_patterns import NUMBER_PATTERN, is_missing
from mtl.tabular.frames.time_zones import localize_time
from mtl.tabular.frames.timestamps import TimestampParser

# The column names of each calendar field, from the most to the least significant field.
_FIELD_NAME_PATTERNS = {
    "year": "year|yr|yyyy|yy",
    "month": "month|mon|mo",
    "day": "day|dy|dd",
    "day of year": "doy|jday|yday|day.?of.?year|julian.?day",
    "hour": "hour|hr|hh",
    "minute": "minute|min|mi|mn|mm",
    "second": "second|sec|ss",
}
_MICROSECONDS_PER_FIELD = {"hour": 3_600_000_000, "minute": 60_000_000, "second": 1_000_000}
# Capture groups would make the search several times slower.
_UTC_OFFSET_PATTERN = r" ?(?:UTC|GMT|(?:(?:UTC|GMT) ?)?(?:Z|[-+][0-9]{2}(?::?[0-9]{2})?))$"


@dataclass(frozen=True)
class TimeExpressions:
    """Elementwise expressions that are valid on any batch of the table that they describe."""

    sort_key: pl.Expr
    """A Float64 that orders the rows by time, and is null where the time is missing."""
    datetime: pl.Expr | None = None
    """The timestamp (in UTC if the text has offsets), or None if the columns are counters."""
    local_time: pl.Expr | None = None
    """The timestamp as written, if it has no UTC offset and so may repeat at a DST transition."""
    is_interval_scale: bool = True
    """Whether differences of `sort_key` are durations. They are not for a year and a week."""


class _ColumnKind(Enum):
    DATE = auto()
    """A date, with or without a time of day."""
    TIME_OF_DAY = auto()
    NUMERIC = auto()


class _NumericDate(NamedTuple):
    """The date that numeric columns encode, if any, and the columns that are not part of it."""

    timestamp: pl.Expr | None
    remaining_columns: dict[str, pl.Expr]


class _ZonedTime(NamedTuple):
    """A timestamp in the requested time zone, and its original value if that is naive."""

    timestamp: pl.Expr
    local_time: pl.Expr | None


def infer_times(
    table: Table,
    names: Sequence[str],
    day_first: bool | None = None,
    null_values: NullValues = (),
    *,
    use_local_time: bool = False,
    time_format: str | None = None,
    time_zone: str | None = None,
) -> TimeExpressions:
    """Infer the format of the time columns, and validate every row of `table` against it.

    Args:
        table: The table that contains the time columns.
        names: The exact names of the time columns.
        day_first: Whether the day precedes the month. None infers the order.
        null_values: The sentinels for missing values.
        use_local_time: Whether to ignore UTC offsets in text, which yields local times. It has no
            effect if `time_zone` is set.
        time_format: A strftime format, `UNIX_TIME_FORMAT` or `EXCEL_SERIAL_FORMAT`. None infers
            it.
        time_zone: The time zone of the result, which is also assumed for naive timestamps.
    """
    null_values = [
        value for name in names for value in get_column_null_values(name, null_values, table.dtypes)
    ]
    kinds = {name: _classify_column(table, name, null_values) for name in names}
    is_numeric_format = time_format in (UNIX_TIME_FORMAT, EXCEL_SERIAL_FORMAT)
    text_format, numeric_format = (None, time_format) if is_numeric_format else (time_format, None)
    formatted_names: Sequence[str] = []
    if text_format and _ColumnKind.DATE not in kinds.values() and not find_calendar_columns(names):
        # The format applies to the first column, or to all columns if each holds one field.
        formatted_names = names if len(names) > 2 else names[:1]
        kinds = {name: kinds[name] for name in names if name not in formatted_names}
        kinds[names[0]] = _ColumnKind.DATE
    date_names, time_of_day_names, numeric_names = (
        [name for name in kinds if kinds[name] is kind]
        for kind in (_ColumnKind.DATE, _ColumnKind.TIME_OF_DAY, _ColumnKind.NUMERIC)
    )
    numeric_columns = _convert_numeric_columns(table, numeric_names, null_values)

    timestamp, is_text_date = None, False
    if not date_names:
        timestamp, numeric_columns = _extract_numeric_date(table, numeric_columns, numeric_format)
    elif len(date_names) == 1:
        dtype = table.dtypes[date_names[0]]
        if formatted_names:
            timestamp = pl.concat_str(map(select_column, formatted_names), separator=" ")
        else:
            timestamp = select_column(date_names[0])
        if dtype == pl.Date:
            timestamp = timestamp.cast(pl.Datetime("us"))
        is_text_date = dtype not in (pl.Date, pl.Datetime)
    if timestamp is None and not date_names and not time_of_day_names:
        sort_key = _build_composite_key(table, list(numeric_columns.values()))
        return TimeExpressions(sort_key.alias("key"), is_interval_scale=len(numeric_columns) < 2)
    if timestamp is None or len(time_of_day_names) > 1:
        raise MtlError(
            "time must be a timestamp, a date and a time of day, columns named year, month, day "
            f"and hour, or a counter, got the columns {', '.join(names)}"
        )
    if is_text_date or time_of_day_names:
        columns = [timestamp, *map(select_column, time_of_day_names)]
        texts = [column.cast(pl.String).str.strip_chars() for column in columns]
        parser = TimestampParser(
            table,
            text=_join_timestamp_text(texts, strip_offset=use_local_time and time_zone is None),
            is_missing=pl.any_horizontal(is_missing(text, null_values) for text in texts),
            column_name=" and ".join(names),
            time_zone=time_zone,
        )
        timestamp = parser.parse_column(day_first, text_format)

    time_of_day = _compute_time_of_day(table, numeric_columns)
    if time_of_day is not None:
        timestamp = timestamp + time_of_day
    timestamp, local_time = _apply_time_zone(table, timestamp, time_zone)
    if numeric_columns and time_of_day is None:
        # A period of unknown duration, such as the half hour of the day, only breaks ties.
        seconds = timestamp.dt.epoch("ms") / 1000
        sort_key = _build_composite_key(table, [seconds, *numeric_columns.values()])
        return TimeExpressions(
            sort_key.alias("key"), timestamp.alias("datetime"), is_interval_scale=False
        )
    sort_key = timestamp.dt.epoch("us").cast(pl.Float64)
    return TimeExpressions(sort_key.alias("key"), timestamp.alias("datetime"), local_time)


def find_calendar_columns(names: Sequence[str]) -> list[str]:
    """Return the `names` of calendar fields from year to second, or [] if they form no date."""
    date_columns = _find_date_fields(names)
    if not date_columns:
        return []
    columns_by_field = {
        field: name
        for name in names
        if name not in date_columns.values() and (field := _match_field(name))
    }
    columns_by_field |= date_columns
    return [columns_by_field[field] for field in _FIELD_NAME_PATTERNS if field in columns_by_field]


def _find_date_fields(names: Sequence[str]) -> dict[str, str]:
    """Map each date field to its column, or return {} without a year and a month or day of year."""
    columns_by_field = {
        field: name
        for name in names
        if (field := _match_field(name)) and field not in _MICROSECONDS_PER_FIELD
    }
    # In the header YY,MM,DD,hh,mm, the first "mm" is the month and the second is the minute.
    month_names = [name for name in names if name.strip().lower() == "mm"]
    if "day" in columns_by_field and month_names:
        columns_by_field.setdefault("month", month_names[0])
    if "year" not in columns_by_field or not columns_by_field.keys() & {"month", "day of year"}:
        return {}
    if "month" in columns_by_field:
        columns_by_field.pop("day of year", None)
    return columns_by_field


def _match_field(name: str) -> str | None:
    """Return the calendar field that the column name `name` denotes, if any."""
    singular_name = name.strip().lower().removesuffix("s") if len(name) > 2 else name.lower()
    for field, pattern in _FIELD_NAME_PATTERNS.items():
        if re.fullmatch(pattern, singular_name):
            return field
    return None


def _classify_column(table: Table, name: str, null_values: NullValues) -> _ColumnKind:
    """Classify a column by its dtype or, if it is text, by its first non-missing value."""
    if not is_text(dtype := table.dtypes[name]):
        if dtype in (pl.Date, pl.Datetime):
            return _ColumnKind.DATE
        return _ColumnKind.TIME_OF_DAY if dtype == pl.Time else _ColumnKind.NUMERIC
    text = select_column(name).cast(pl.String).str.strip_chars()
    cell = table.find_first(text, ~is_missing(text, null_values))
    if cell is None or re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", cell.text):
        return _ColumnKind.NUMERIC
    if re.match(r"[0-9]{1,2}:[0-9]{2}", cell.text):
        return _ColumnKind.TIME_OF_DAY
    return _ColumnKind.DATE


def _convert_numeric_columns(
    table: Table, names: list[str], null_values: NullValues
) -> dict[str, pl.Expr]:
    """Convert each column to finite Float64 values or null. A Duration becomes microseconds."""
    schema = table.dtypes
    check_numbers(table, [name for name in names if schema[name] != pl.Duration], null_values)
    # A numeric sentinel such as 9999 is for measurements, and is a valid value of a counter.
    text_sentinels = [value for value in null_values if not re.match(NUMBER_PATTERN, str(value))]

    def convert_column(name: str) -> pl.Expr:
        if schema[name] == pl.Duration:
            values = select_column(name).dt.total_microseconds()
        else:
            values = to_numbers(name, schema[name], text_sentinels)
        return pl.when(values.is_finite()).then(values.cast(pl.Float64))

    return {name: convert_column(name) for name in names}


def _extract_numeric_date(
    table: Table, columns: dict[str, pl.Expr], time_format: str | None
) -> _NumericDate:
    """Build a date from the calendar fields among `columns`, or else from the first column."""
    date_names, timestamp = list(columns)[:1], None
    if columns_by_field := _find_date_fields(list(columns)):
        date_names = list(columns_by_field.values())
        fields = {field: columns[name] for field, name in columns_by_field.items()}
        timestamp = _build_date(table, fields)
    elif date_names:
        timestamp = parse_numeric_timestamps(table, columns[date_names[0]], time_format)
    if timestamp is None:
        return _NumericDate(None, columns)
    remaining_columns = {name: columns[name] for name in columns if name not in date_names}
    return _NumericDate(timestamp, remaining_columns)


def _build_date(table: Table, fields: dict[str, pl.Expr]) -> pl.Expr:
    """Combine calendar `fields` into a Datetime, and raise MtlError if a row is not a date."""
    year = fields["year"]
    # A two-digit year follows the convention of %y, which maps it to 1969 through 2068.
    year += pl.when(year < 69).then(2000).when(year < 100).then(1900).otherwise(0)
    if "month" in fields:
        date_format, components = "%Y-%m-%d", [year, fields["month"], fields.get("day", pl.lit(1))]
    else:
        date_format, components = "%Y-%j", [year, fields["day of year"]]
    integers = (component.cast(pl.Int64, strict=False) for component in components)
    text = pl.concat_str(integers, separator="-")
    date = text.str.to_datetime(date_format, time_unit="us", strict=False)
    if cell := table.find_first(text, text.is_not_null() & date.is_null()):
        raise MtlError(
            f"the year, month and day at {table.describe_row(cell.row_index)} are {cell.text}, "
            "expected a valid date. Correct the values"
        )
    return date


def _join_timestamp_text(texts: Sequence[pl.Expr], *, strip_offset: bool) -> pl.Expr:
    """Return the timestamp text from `texts`: a timestamp, or a date and a time of day."""
    text = texts[0]
    if len(texts) == 2:
        # Spreadsheets and pandas represent a date as a timestamp at midnight.
        text = text.str.replace(r"[T ]00:00(:00(\.0+)?)?(Z|[-+][0-9:]+)?$", "") + " " + texts[1]
    if strip_offset:
        # The last field of a date without a time, such as "-31", also matches the offset pattern.
        has_time = text.str.contains(":", literal=True)
        text = pl.when(has_time).then(text.str.replace(_UTC_OFFSET_PATTERN, "")).otherwise(text)
    return text


def _compute_time_of_day(table: Table, columns: dict[str, pl.Expr]) -> pl.Expr | None:
    """Return the Duration that `columns` add to a date, or None if their time unit is unknown."""
    fields = {_match_field(name): values for name, values in columns.items()}
    if len(columns) == 1:
        ((name, values),) = columns.items()
        if table.dtypes[name] == pl.Duration:
            return select_column(name)
        if fields.keys() <= {None, "hour"}:
            microseconds = parse_packed_time_of_day(
                table, values, name, is_hour_column="hour" in fields
            )
            if microseconds is not None:
                return pl.duration(microseconds=microseconds)
    has_duplicate_field = len(fields) < len(columns)
    if not columns or has_duplicate_field or not fields.keys() <= _MICROSECONDS_PER_FIELD.keys():
        return None
    terms = (
        fields[field] * scale for field, scale in _MICROSECONDS_PER_FIELD.items() if field in fields
    )
    microseconds = pl.sum_horizontal(terms, ignore_nulls=False)
    return pl.duration(microseconds=microseconds.cast(pl.Int64, strict=False))


def _apply_time_zone(table: Table, timestamp: pl.Expr, time_zone: str | None) -> _ZonedTime:
    """Convert an aware `timestamp` to `time_zone`, or localize a naive one in it."""
    (dtype,) = table.frame.select(timestamp).collect_schema().dtypes()
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        if time_zone is not None:
            timestamp = timestamp.dt.convert_time_zone(time_zone)
        return _ZonedTime(timestamp, None)
    if time_zone is None:
        return _ZonedTime(timestamp, timestamp)
    aware_timestamp = localize_time(timestamp, time_zone)
    is_nonexistent = timestamp.is_not_null() & aware_timestamp.is_null()
    if cell := table.find_first(timestamp.dt.to_string("%F %T"), is_nonexistent):
        raise MtlError(
            f"the local time {cell.text} at {table.describe_row(cell.row_index)} does not exist in "
            f"time zone {time_zone}, because of a DST transition. If the table uses standard time "
            "all year, pass its UTC offset, such as --time-zone +01:00"
        )
    return _ZonedTime(aware_timestamp, timestamp)


def _build_composite_key(table: Table, columns: list[pl.Expr]) -> pl.Expr:
    """Return one number that sorts rows lexicographically by `columns`, such as year and week."""
    sort_key = columns[0]
    for column in columns[1:]:
        value_range = table.select(column.max() - column.min()).item() or 0
        sort_key = sort_key * (math.floor(value_range) + 1) + column
    return sort_key
