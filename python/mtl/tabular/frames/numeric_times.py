"""Times encoded as numbers: packed digits (2023030100, 2300), Unix time and Excel serial dates."""

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames.table import Table

UNIX_TIME_FORMAT = "%s"
"""The time format for seconds since 1970."""
EXCEL_SERIAL_FORMAT = "excel"
"""The time format for a spreadsheet's days since 1900."""

# This range covers the years 1989 to 2100. A smaller number is as likely to be a counter.
_MIN_UNIX_SECONDS, _MAX_UNIX_SECONDS = 6e8, 4.1e9
_UNIX_EPOCH_EXCEL_SERIAL = 25_569
# These packed formats, with their digit counts, overlap Unix time in seconds or milliseconds. Only
# an explicit time format resolves the ambiguity.
_AMBIGUOUS_FORMAT_WIDTHS = {
    "%y%m%d%H%M": 10,
    "%d%m%y%H%M": 10,
    "%d%m%Y%H": 10,
    "%y%m%d%H%M%S": 12,
}
# Fewer distinct Unix timestamps than this could all match a packed format by coincidence.
_MIN_DISTINCT_MATCHES = 5


def parse_numeric_timestamps(
    table: Table, number: pl.Expr, time_format: str | None
) -> pl.Expr | None:
    """Return the Datetime that `number` encodes, or None if the column is a counter."""
    if time_format == EXCEL_SERIAL_FORMAT:
        # A serial date has at most 15 significant digits, so 14:00:00 may be stored as 13:59:59.99.
        seconds = ((number - _UNIX_EPOCH_EXCEL_SERIAL) * 86_400).round()
        return _from_unix_time(seconds, 1).dt.replace_time_zone(None)

    first_cell = table.find_first(number, number.is_not_null())
    first_value = float(first_cell.text) if first_cell else 0
    digit_count = len(f"{first_value:.0f}")
    if time_format is None and digit_count in (8, 10, 12, 14):
        timestamp = _parse_packed_timestamp(number, digit_count - 8)
        if not table.find_first(number, number.is_not_null() & timestamp.is_null()):
            return timestamp
        # 2023030100 is also a valid Unix time, but most Unix times are not valid packed digits.
        if table.select(timestamp.count() > number.count() / 2).item():
            return None

    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        if _MIN_UNIX_SECONDS <= first_value / ticks_per_second <= _MAX_UNIX_SECONDS:
            max_seconds = table.select(number.abs().max()).item() / ticks_per_second
            is_unix_time = max_seconds < 10 * _MAX_UNIX_SECONDS and (
                time_format or ticks_per_second > 1e3 or not _has_ambiguous_format(table, number)
            )
            return _from_unix_time(number, ticks_per_second) if is_unix_time else None
    return _from_unix_time(number, 1) if time_format == UNIX_TIME_FORMAT else None


def _has_ambiguous_format(table: Table, number: pl.Expr) -> bool:
    """Return whether all values match one format of `_AMBIGUOUS_FORMAT_WIDTHS`, as 2303011400."""
    digits = number.cast(pl.Int64, strict=False).cast(pl.String)
    for time_format, width in _AMBIGUOUS_FORMAT_WIDTHS.items():
        # Polars cannot parse an hour without a minute.
        text = digits.str.zfill(width) + "|00"
        format_suffix = "|%M" if time_format[-1] == "H" else "|00"
        timestamp = text.str.to_datetime(time_format + format_suffix, strict=False)
        is_valid = timestamp.dt.year().is_between(1970, 2099).fill_null(False)
        if not table.find_first(number, number.is_not_null() & ~is_valid):
            return bool(table.select(number.n_unique()).item() >= _MIN_DISTINCT_MATCHES)
    return False


def _from_unix_time(number: pl.Expr, ticks_per_second: float) -> pl.Expr:
    microseconds = (number * (1e6 / ticks_per_second)).round().cast(pl.Int64, strict=False)
    return microseconds.cast(pl.Datetime("us", "UTC"))


def _parse_packed_timestamp(number: pl.Expr, time_digit_count: int) -> pl.Expr:
    """Parse YYYYMMDD followed by the first `time_digit_count` digits of HHMMSS."""
    integer = pl.when(number % 1 == 0).then(number.cast(pl.Int64, strict=False))
    date_digits, time_digits = integer // 10**time_digit_count, integer % 10**time_digit_count
    date = date_digits.cast(pl.String).str.to_datetime("%Y%m%d", time_unit="us", strict=False)
    date = pl.when(date_digits.is_between(18000101, 21991231)).then(date)
    microseconds = _parse_hhmmss(time_digits * 10 ** (6 - time_digit_count))
    return date + pl.duration(microseconds=microseconds)


def _parse_hhmmss(digits: pl.Expr) -> pl.Expr:
    """Return microseconds since midnight, or null where `digits` is not a valid time of day."""
    hours, minutes, seconds = digits // 10_000, digits // 100 % 100, digits % 100
    is_valid = digits.is_between(0, 240_000) & (minutes < 60) & (seconds < 60) & (digits % 1 == 0)
    return pl.when(is_valid).then(((hours * 60 + minutes) * 60 + seconds) * 1e6).cast(pl.Int64)


def parse_packed_time_of_day(
    table: Table, number: pl.Expr, name: str, *, is_hour_column: bool
) -> pl.Expr | None:
    """Return microseconds since midnight, or None unless every `number` is HHMM or HHMMSS."""
    max_value = table.select(number.max()).item()
    if max_value is None or max_value < 100:
        return None
    microseconds = _parse_hhmmss(number * (100 if max_value < 10_000 else 1))
    invalid_cell = table.find_first(number, number.is_not_null() & microseconds.is_null())
    # An hour column may hold elapsed hours, such as a forecast lead time, but not over 1000.
    if invalid_cell and is_hour_column and max_value > 1000:
        raise MtlError(
            f'column "{name}" has {invalid_cell.text.removesuffix(".0")} at '
            f"{table.describe_row(invalid_cell.row_index)}, expected a time of day such as 2300, "
            "as in its other rows. Correct the value"
        )
    return None if invalid_cell else microseconds
