"""Assignment of rows to calendar periods."""

import re
from contextlib import suppress
from datetime import datetime

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames import Table, localize_time
from mtl.tabular.preprocessing import find_time_candidates
from mtl.tabular.schema import ColumnRoles


def get_datetime_expression(
    table: Table, roles: ColumnRoles, purpose: str, *, use_local_time: bool = False
) -> pl.Expr:
    """Return the expression for each row's datetime.

    `purpose` is a plural noun for error messages, such as "events". `use_local_time` is passed to
    `ColumnRoles.parse_times`.
    """
    candidates = [list(roles.time)] if roles.time else find_time_candidates(table)
    if len(candidates) != 1:
        raise MtlError(
            f"{purpose} require a time column, but the model has time=None and {table.name} has "
            f"the candidates {candidates}, expected exactly one. Name the column with --time "
            "(model.reading(time=...) in Python)"
        )
    times = roles.parse_times(table, candidates[0], use_local_time=use_local_time)
    if times.datetime is None:
        raise MtlError(
            f"{purpose} require dates, but {', '.join(candidates[0])} is a counter. Name a date "
            "column with --time, or pass the format of its numbers with --time-format, such as "
            "%Y%m, %s or excel (model.reading(time=..., time_format=...) in Python)"
        )
    return times.datetime


def get_period_expression(table: Table, roles: ColumnRoles, every: str) -> pl.Expr:
    """Return the expression for the start of each row's period, in local time."""
    _check_period_length(every)
    # Midnight of 1 June at +02:00 belongs to June, although in UTC it is still May.
    time = get_datetime_expression(table, roles, "periods", use_local_time=True)
    (dtype,) = table.frame.select(time).collect_schema().dtypes()
    time_zone = dtype.time_zone if isinstance(dtype, pl.Datetime) else None
    day_ends = pl.Series([datetime(2000, 1, 1), datetime(2000, 1, 1, 23, 59, 59)])
    if time_zone is None or day_ends.dt.truncate(every).n_unique() > 1:
        return time.dt.truncate(every)
    # A DST transition at midnight makes the start of a day ambiguous or non-existent.
    start = time.dt.replace_time_zone(None).dt.truncate(every)
    return pl.coalesce(
        localize_time(start, time_zone), localize_time(start.dt.offset_by("1h"), time_zone)
    )


def _check_period_length(every: str) -> None:
    if isinstance(every, str) and re.search("[1-9]", every):
        with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
            pl.Series([datetime(2000, 1, 1)]).dt.truncate(every)
            return
    raise MtlError(f"every must be a duration such as 6h, 1d, 1w, 1mo or 1y, got {every!r}")


def format_periods(starts: pl.Series) -> pl.Series:
    """Format the `starts` of periods, omitting the time of day if each is the start of a day."""
    if starts.dt.replace_time_zone(None).n_unique() < starts.n_unique():
        # Only the UTC offset distinguishes the hour that is repeated at the end of DST.
        return starts.dt.to_string("%F %T%:z")
    are_day_starts = (starts.dt.offset_by("-1s").dt.date() != starts.dt.date()).all()
    return starts.dt.to_string("%F" if are_day_starts else "%F %T")
