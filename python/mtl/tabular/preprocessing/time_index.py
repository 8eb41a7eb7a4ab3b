"""Conversion of a table's time columns to timestamps that match the clock of the fit."""

from copy import replace
from typing import NamedTuple

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames import Table, TimeExpressions, select_column
from mtl.tabular.schema import Clock, ColumnRoles

TIME_KEY_COLUMN = "\0time_key"
"""The timestamp column of prepared rows. The NUL prefix avoids collisions with user columns."""
LOCAL_TIME_COLUMN = "\0local_time"
"""The local time column of prepared rows, which exists only for calendar features."""


class TimeIndex(NamedTuple):
    """The parsed time columns of a table."""

    times: TimeExpressions
    columns: list[pl.Expr]
    """The expressions for any `LOCAL_TIME_COLUMN`, and then for `TIME_KEY_COLUMN`."""
    clock: Clock | None
    """None if the timestamps are ordinal, so that their differences are not durations."""


def build_time_index(table: Table, roles: ColumnRoles) -> TimeIndex:
    """Parse the columns `roles.time`. If `roles` has no clock yet, infer it from `table`."""
    model_clock = roles.clock
    if model_clock and model_clock.time_zone and not roles.parse_options.time_zone:
        parse_options = replace(roles.parse_options, time_zone=model_clock.time_zone)
        roles = replace(roles, parse_options=parse_options)
    times, column_names = roles.parse_times(table, roles.time), " and ".join(roles.time)
    table_clock = _infer_clock(table, roles, times)
    if (clock := model_clock or table_clock) is None and (roles.memory or roles.calendar):
        raise MtlError(
            "memory and calendar require time (--time) to be a date and time or one counter, got "
            f"{column_names}, whose values are ordinal and do not define the intervals between rows"
        )
    if model_clock and (table_clock is None or table_clock.is_datetime != model_clock.is_datetime):
        if table.find_first(times.sort_key, times.sort_key.is_not_null()) is not None:
            raise _build_clock_mismatch_error(model_clock, column_names)
        # The type of an all-null time column is unknown, so it matches any clock.
        columns = [times.sort_key.alias(LOCAL_TIME_COLUMN)] if roles.calendar else []
        return TimeIndex(times, [*columns, times.sort_key.alias(TIME_KEY_COLUMN)], model_clock)
    if roles.calendar and times.datetime is None:
        raise MtlError(
            f"calendar requires dates, but {column_names} is a counter. Name a column of dates, or "
            "give the format of its numbers with --time-format, such as %s (time_format= in Python)"
        )

    def build_local_time() -> pl.Expr:
        local_times = times
        if times.local_time is None:
            local_times = roles.parse_times(table, roles.time, use_local_time=True)
        local_time = local_times.local_time
        if local_time is None:
            local_time = local_times.datetime
        assert local_time is not None
        return local_time.dt.replace_time_zone(None).dt.epoch("us").cast(pl.Float64)

    # A model that was fitted on naive timestamps compares zoned ones by their local time.
    is_local_key = clock and table_clock and clock.is_naive and not table_clock.is_naive
    time_key = build_local_time() if is_local_key else times.sort_key
    columns = [build_local_time().alias(LOCAL_TIME_COLUMN)] if roles.calendar else []
    return TimeIndex(times, [*columns, time_key.alias(TIME_KEY_COLUMN)], clock)


def _infer_clock(table: Table, roles: ColumnRoles, times: TimeExpressions) -> Clock | None:
    if not times.is_interval_scale:
        return None
    if times.datetime is None:
        return Clock(is_datetime=False)
    time_columns = map(select_column, roles.resolve_columns(table, roles.time))
    dtypes = table.frame.select(time_columns).collect_schema()
    column_zones = (dtype.time_zone for dtype in dtypes.values() if isinstance(dtype, pl.Datetime))
    time_zone = roles.parse_options.time_zone or next(column_zones, None)
    is_naive = time_zone is None and times.local_time is not None
    return Clock(is_datetime=True, time_zone=time_zone, is_naive=is_naive)


def _build_clock_mismatch_error(model_clock: Clock, column_names: str) -> MtlError:
    expected_type = "dates" if model_clock.is_datetime else "one counter"
    hint = "Name another column with --time"
    if model_clock.is_datetime:
        hint += ", or give the format of its numbers with --time-format, such as excel or %s"
    return MtlError(
        f"the model was fitted with {expected_type} as its time, but {column_names} does not "
        f"contain {expected_type}. {hint} (model.reading in Python)"
    )
