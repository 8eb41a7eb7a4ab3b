"""Parsing of timestamp text, with inference of the one or more formats that a column uses."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.formatting import quote_shell_argument
from mtl.tabular.frames.table import Cell, Table
from mtl.tabular.frames.time_zones import localize_time
from mtl.tabular.frames.two_digit_years import MIN_LOG_ODDS, compute_description_length


class _FieldOrder(NamedTuple):
    """The strftime directives for the three fields of a numeric date."""

    first: str
    second: str
    third: str


_DAY_FIRST = _FieldOrder("%d", "%m", "%y")
_MONTH_FIRST = _FieldOrder("%m", "%d", "%y")
_YEAR_FIRST = _FieldOrder("%y", "%m", "%d")
_ORDERS_BY_DAY_FIRST = {
    None: (_DAY_FIRST, _MONTH_FIRST),
    True: (_DAY_FIRST,),
    False: (_MONTH_FIRST,),
}

# Each date pattern maps to a format template. {0}, {1} and {2} are the directives of a
# `_FieldOrder`, and {3} is the directive that precedes a month name.
_DATE_TEMPLATES = {
    r"\d{4}([-/. ]|\. )\d\d?\1\d\d?": r"%Y\1%m\1%d",
    r"\d\d?([-/. ]|\. )\d\d?\1\d{4}": r"{0}\1{1}\1%Y",
    r"\d\d?([-/. ])\d\d?\1\d\d?": r"{0}\1{1}\1{2}",
    r"\d\d?([-/ ]?)[A-Za-z]{3}\1\d{4}": r"%d\1%b\1%Y",
    r"\d\d?([-/ ]?)[A-Za-z]{3}\1\d\d": r"{3}\1%b\1{2}",
    r"\d\d?([-/ ])[A-Za-z]{4,9}\1\d{4}": r"%d\1%B\1%Y",
    r"\d{4}([-/ ])[A-Za-z]{3}\1\d\d?": r"%Y\1%b\1%d",
    r"[A-Za-z]{3} \d\d?(,?) \d{4}": r"%b %d\1 %Y",
    r"[A-Za-z]{4,9} \d\d?(,?) \d{4}": r"%B %d\1 %Y",
    r"\d{8}": "%Y%m%d",
    r"\d{4}([-/])\d\d": r"%Y\1%m",
}
_TIME_OF_DAY_PATTERN = re.compile(
    r"(?P<prefix>[T_:]|,? +)(?P<hour>\d\d?)(?P<separator>[:.]?)\d\d"
    r"(?P<seconds>(?P=separator)\d\d(\.\d+)?)?(?P<am_pm> ?[AaPp][Mm])?"
    r"(?:(?P<utc> ?(?:UTC|GMT))?(?P<offset> ?(?:Z|[-+]\d\d(?::?\d\d)?))?)"
)
_HOUR_PATTERN = re.compile(r"(?P<prefix>[T_:]|,? +)\d\d?(?P<am_pm> ?[AaPp][Mm])?")
# These two patterns match strftime formats, not timestamps.
_TWO_DIGIT_YEAR_LAST_PATTERN = "%[dm].%[dm].%y|%d.?%b.?%y"
_AMBIGUOUS_ORDER_PATTERN = f"%[dm]. ?%[dm]. ?%Y|{_TWO_DIGIT_YEAR_LAST_PATTERN}"
_PYTHON_OPTION_HINT = "(time_format= in Python)"


@dataclass(frozen=True)
class _TimestampFormat:
    """A strftime format, with support for the time 24:00 and for an hour without minutes."""

    strftime: str
    is_end_of_day: bool = False
    """Whether `strftime` ends in a literal 24:00, which is midnight of the next day."""

    @property
    def has_utc_offset(self) -> bool:
        return bool(re.search("%[#:]*z|%[+]|UTC|GMT", self.strftime))

    def parse_text(self, text: pl.Expr) -> pl.Expr:
        """Return `text` as a Datetime, with null where it does not match this format."""
        strftime, time_zone = self.strftime, "UTC" if self.has_utc_offset else None
        if re.search("%[HI]", strftime) and "%M" not in strftime:
            # Polars cannot parse an hour without a minute.
            text, strftime = text + "|00", strftime + "|%M"
        timestamp = text.str.to_datetime(
            strftime, time_unit="us", time_zone=time_zone, strict=False
        )
        # %Y also accepts a two-digit year, which it would put in the first century.
        timestamp = pl.when(timestamp.dt.year() >= 100).then(timestamp)
        return timestamp + pl.duration(days=1) if self.is_end_of_day else timestamp

    def can_parse(self, example: str) -> bool:
        with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
            return pl.select(self.parse_text(pl.lit(example)).is_not_null()).item() is True
        return False


class _ParseResult(NamedTuple):
    """The timestamps that `formats` yield, and the first cell that none of the formats matches."""

    timestamp: pl.Expr
    formats: list[_TimestampFormat]
    invalid_cell: Cell | None

    def has_format(self, pattern: str) -> bool:
        """Return whether the regex `pattern` occurs in one of the strftime formats."""
        return any(re.search(pattern, time_format.strftime) for time_format in self.formats)


@dataclass(frozen=True)
class TimestampParser:
    """A parser for the timestamp `text` of `table`, which skips the rows where `is_missing`."""

    table: Table
    text: pl.Expr
    is_missing: pl.Expr
    column_name: str
    """The name in messages of the column, or columns, that `text` is built from."""
    time_zone: str | None = None
    """The time zone of the naive timestamps in a column that also has aware ones."""

    def parse_column(self, day_first: bool | None, time_format: str | None = None) -> pl.Expr:
        """Return a Datetime expression that parses every non-missing row, or raise MtlError."""
        if time_format is None:
            return self._infer_timestamps(day_first)
        result = self._collect_formats(partial(_iter_format_variants, time_format))
        if result.invalid_cell is None:
            return result.timestamp
        message = (
            f'{self._describe_cell(result.invalid_cell)}, expected the time format "{time_format}"'
        )
        # The format may be stored in a model, and a later table may use a different one.
        if not result.formats:
            with suppress(MtlError):
                timestamp = self._infer_timestamps(day_first)
                emit_warning(f"{message}. The column's format is unambiguous, and was inferred")
                return timestamp
        raise MtlError(
            f"{message}. Correct the value, or pass another --time-format {_PYTHON_OPTION_HINT}"
        )

    def _infer_timestamps(self, day_first: bool | None) -> pl.Expr:
        """Parse with each field order that `day_first` allows, and require a unique outcome."""
        results = []
        for order in _ORDERS_BY_DAY_FIRST[day_first]:
            result = self._collect_formats(partial(_iter_inferred_formats, order))
            if not (result.invalid_cell or result.has_format(_AMBIGUOUS_ORDER_PATTERN)):
                return result.timestamp
            results.append(result)
        valid_results = [result for result in results if not result.invalid_cell]
        if any(result.has_format(_TWO_DIGIT_YEAR_LAST_PATTERN) for result in results):
            year_first = self._collect_formats(partial(_iter_inferred_formats, _YEAR_FIRST))
            if not year_first.invalid_cell and not valid_results and day_first is None:
                return year_first.timestamp
            if not year_first.invalid_cell and valid_results:
                self._check_year_is_last(
                    valid_results, year_first, is_order_explicit=day_first is not None
                )

        if not valid_results:
            # The order that parses the most rows is the most likely, so its failure is reported.
            invalid_cell = max(result.invalid_cell for result in results if result.invalid_cell)
            raise MtlError(
                f"{self._describe_cell(invalid_cell)}, expected a timestamp with the same day and "
                "month order as the other rows. Use a format such as 2024-01-31 14:00, or specify "
                f"the format with --time-format {_PYTHON_OPTION_HINT}"
            )
        timestamp, alternative = valid_results[0].timestamp, valid_results[-1].timestamp
        if len(valid_results) == 2 and (
            cell := self.table.find_first(self.text, timestamp != alternative)
        ):
            raise MtlError(
                f'the dates in column "{self.column_name}" could be day-first or month-first, such '
                f'as "{cell.text}" at {self.table.describe_row(cell.row_index)}. Pass --day-first '
                "or --month-first (day_first=True or False in Python)"
            )
        return timestamp

    def _check_year_is_last(
        self,
        year_last_results: list[_ParseResult],
        year_first: _ParseResult,
        *,
        is_order_explicit: bool,
    ) -> None:
        """Raise MtlError, or warn for a single date, unless the dates favour a trailing year.

        If `is_order_explicit`, it is sufficient that they do not favour a leading year.
        """
        year_first_length = compute_description_length(self.table, year_first.timestamp)
        year_last_length = min(
            compute_description_length(self.table, result.timestamp) for result in year_last_results
        )
        log_odds = year_first_length - year_last_length
        if log_odds > (-MIN_LOG_ODDS if is_order_explicit else MIN_LOG_ODDS):
            return
        # Rows of a single date sort identically under both orders, and 15-Jan-24 is the default
        # format of spreadsheets.
        is_single_date = not year_first_length
        if is_single_date and year_first.has_format("%b"):
            return
        year_first_format, year_last_format = (
            quote_shell_argument(result.formats[0].strftime)
            for result in (year_first, year_last_results[0])
        )
        cell = self.table.find_first(self.text, ~self.is_missing)
        assert cell is not None
        message = f"{self._describe_cell(cell)}, and its dates could start or end with the year"
        if is_single_date and not year_first.has_format("%y-"):
            emit_warning(
                f"{message}. If the year is first, pass --time-format {year_first_format} "
                f"{_PYTHON_OPTION_HINT}"
            )
            return
        raise MtlError(
            f"{message}. Pass --time-format {year_first_format} if the year is first, or "
            f"--time-format {year_last_format} if it is last {_PYTHON_OPTION_HINT}"
        )

    def _describe_cell(self, cell: Cell) -> str:
        location = self.table.describe_row(cell.row_index)
        return f'column "{self.column_name}" has "{cell.text[:80]}" at {location}'

    def _collect_formats(
        self, iter_candidates: Callable[[str], Iterator[_TimestampFormat]]
    ) -> _ParseResult:
        """Add a format for the first unparsed row until all rows parse or no new format applies."""
        formats: list[_TimestampFormat] = []
        timestamp = pl.lit(None, pl.Datetime("us"))
        while cell := self.table.find_first(self.text, timestamp.is_null() & ~self.is_missing):
            candidate = next(iter_candidates(cell.text), None)
            if candidate is None or candidate in formats:
                break
            formats.append(candidate)
            timestamp = self._coalesce_formats(formats)
        return _ParseResult(timestamp, formats, cell)

    def _coalesce_formats(self, formats: list[_TimestampFormat]) -> pl.Expr:
        """Parse each row with the first of `formats` that matches it."""
        if len({time_format.has_utc_offset for time_format in formats}) == 1:
            return pl.coalesce(time_format.parse_text(self.text) for time_format in formats)
        if (time_zone := self.time_zone) is None:
            raise MtlError(
                f'column "{self.column_name}" of {self.table.name} mixes timestamps with and '
                "without a UTC offset, so their order is undefined. Specify the time zone of those "
                "without an offset with --time-zone (time_zone= in Python)"
            )
        return pl.coalesce(
            time_format.parse_text(self.text).dt.convert_time_zone(time_zone)
            if time_format.has_utc_offset
            else localize_time(time_format.parse_text(self.text), time_zone)
            for time_format in formats
        )


def _iter_inferred_formats(order: _FieldOrder, example: str) -> Iterator[_TimestampFormat]:
    """Yield the formats with the field order `order` whose pattern matches `example`."""
    month_name_prefix = "%y" if order == _YEAR_FIRST else "%d"
    for pattern, template in _DATE_TEMPLATES.items():
        if date_match := re.match(pattern, example):
            date_format = date_match.expand(template).format(*order, month_name_prefix)
            # A date that ends with a four-digit year cannot also start with a two-digit year.
            if not ("%y" in date_format and "%Y" in date_format):
                yield from _append_time_format(date_format, example[date_match.end() :])


def _iter_format_variants(time_format: str, example: str) -> Iterator[_TimestampFormat]:
    """Yield the variants of the explicit `time_format` that parse `example`.

    In order, they are `time_format` itself, its date part with an inferred time of day or with
    none, and ISO 8601.
    """
    # Fractional seconds are ".%f" in Python and "%.f" in Polars.
    time_format = time_format.replace(".%f", "%.f")
    date_format = re.split(r"(?:T|[ ,_]*)%[HIRT]", time_format)[0]
    candidates = [_TimestampFormat(time_format)]
    for date_length in range(len(example[:80]), 0, -1):
        candidates += _append_time_format(date_format, example[date_length:])
    if re.match(r"\d{4}-\d\d-\d\d", example) and not time_format.startswith("%Y-"):
        candidates += _iter_inferred_formats(_DAY_FIRST, example)
    return (candidate for candidate in candidates if candidate.can_parse(example))


def _append_time_format(date_format: str, time_text: str) -> Iterator[_TimestampFormat]:
    """Yield `date_format` extended to match `time_text`, if that is empty or a time of day."""
    if not time_text:
        yield _TimestampFormat(date_format)
    elif re.fullmatch(r"([T_:]|,? +)24(:?00){0,2}", time_text):
        yield _TimestampFormat(date_format + time_text, is_end_of_day=True)
    elif match := _TIME_OF_DAY_PATTERN.fullmatch(time_text):
        directives = ["%I" if match["am_pm"] else "%H", "%M"]
        if match["seconds"]:
            directives.append("%S%.f")
        time_format = match["separator"].join(directives)
        am_pm = re.sub(r"\w+", "%p", match["am_pm"] or "")
        utc_offset = (match["utc"] or "") + re.sub(r"\S+", "%#z", match["offset"] or "")
        yield _TimestampFormat(date_format + match["prefix"] + time_format + am_pm + utc_offset)
    elif match := _HOUR_PATTERN.fullmatch(time_text):
        am_pm = re.sub(r"\w+", "%p", match["am_pm"] or "")
        yield _TimestampFormat(date_format + match["prefix"] + ("%I" if am_pm else "%H") + am_pm)
