"""Calendar features: the hour of day, the day of week and year, and a country's holidays.

A day number is the number of days since the Unix epoch.
"""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.errors import MtlError
from mtl.tabular.schema import DAY_MICROSECONDS, Feature, Float64Array, TimeFeatureConfig

# Model files store the names of the calendar components and of their levels.
HOUR_OF_DAY = "hour of day"
DAY_OF_YEAR = "day of year"
_DAY_OF_WEEK = "day of week"
_DAY_TYPE = "kind of day"
_HOLIDAY = "holiday"
_WEEKDAY_LEVELS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_DAY_TYPE_LEVELS = ("working day", "day off")
_NO_HOLIDAY_LEVEL = "none"

MIN_LEVEL_COUNTS = {HOUR_OF_DAY: 0, _DAY_OF_WEEK: 7, DAY_OF_YEAR: 0, _DAY_TYPE: 2, _HOLIDAY: 1}
"""The minimum number of levels of each calendar component."""

_EPOCH = date(1970, 1, 1)
# The day numbers of the years 1700 to 2300. Dates outside this range are clipped to it.
_DAY_NUMBER_RANGE = (-98_615, 120_895)
# This offset prevents an integer hour or day from matching a declared sentinel, such as 0.
_SENTINEL_EPSILON = 1e-9


def select_calendar_features(
    sampling_interval: float,
    time_range: tuple[float, float],
    country: str | None,
    target_count: int,
) -> Iterator[Feature]:
    """Yield the calendar components that are estimable at this interval and over this range."""
    start, end = time_range
    day_count = (end - start + sampling_interval) / DAY_MICROSECONDS
    if sampling_interval < 0.9 * DAY_MICROSECONDS and day_count >= 2:
        yield Feature(HOUR_OF_DAY, 24.0)
    if sampling_interval < 6 * DAY_MICROSECONDS and day_count >= 14:
        yield Feature(_DAY_OF_WEEK, levels=_WEEKDAY_LEVELS)
    if sampling_interval < 100 * DAY_MICROSECONDS and day_count >= 350:
        yield Feature(DAY_OF_YEAR, 365.25)
    if country is not None and sampling_interval < 6 * DAY_MICROSECONDS:
        day_range = np.clip(np.floor_divide(time_range, DAY_MICROSECONDS), *_DAY_NUMBER_RANGE)
        first_day, last_day = day_range.astype(int).tolist()
        yield Feature(_DAY_TYPE, levels=_DAY_TYPE_LEVELS)
        if names := set(_load_holiday_calendar(country, first_day, last_day).day_names.values()):
            levels = (_NO_HOLIDAY_LEVEL, *sorted(names))
            yield Feature(_HOLIDAY, levels=levels, effects=target_count)


def iter_calendar_columns(
    local_times: Float64Array, time_config: TimeFeatureConfig, features: Sequence[Feature]
) -> Iterator[pl.Series]:
    """Yield a column for each of `features`, which correspond to `time_config.calendar`."""
    is_missing = np.isnan(local_times)
    if has_missing := bool(is_missing.any()):
        fill_value = 0 if is_missing.all() else np.nanmin(local_times)
        local_times = np.where(is_missing, fill_value, local_times)
    fractional_days = local_times * (1 / DAY_MICROSECONDS)
    row_days = np.floor(fractional_days + 1e-10)
    day_range = [row_days.min(), row_days.max()] if len(local_times) else [0, 0]
    first_day, last_day = np.clip(day_range, *_DAY_NUMBER_RANGE).astype(int)
    # A component that depends only on the date is computed once per day, and then gathered.
    day_numbers = np.arange(first_day, last_day + 1)
    day_indices = _to_index_series(row_days.clip(first_day, last_day) - first_day)
    for component, feature in zip(time_config.calendar, features, strict=True):
        if component == HOUR_OF_DAY:
            time_of_day = local_times - row_days * DAY_MICROSECONDS
            values = pl.Series(time_of_day * (24 / DAY_MICROSECONDS) + _SENTINEL_EPSILON)
        else:
            country = time_config.country or ""
            values = _compute_daily_values(component, feature, day_numbers, country)[day_indices]
        values = values.alias(feature.name)
        yield values.set(pl.Series(is_missing), None) if has_missing else values


def check_country(country: str) -> None:
    """Raise MtlError unless the `holidays` package supports `country`."""
    _load_holiday_calendar(country, 0, 0)


def _compute_daily_values(
    component: str, feature: Feature, day_numbers: NDArray[np.int64], country: str
) -> pl.Series:
    """Return the value of `component` for each of the consecutive `day_numbers`."""
    if component == DAY_OF_YEAR:
        dates = day_numbers.astype("datetime64[D]")
        elapsed_days = (dates - dates.astype("datetime64[Y]")).astype(float)
        return pl.Series(elapsed_days + 1 + _SENTINEL_EPSILON)
    weekdays, levels = (day_numbers + _EPOCH.weekday()) % 7, feature.levels or ()
    if component == _DAY_OF_WEEK:
        return _build_level_series(levels)[_to_index_series(weekdays)]
    calendar = _load_holiday_calendar(country, int(day_numbers[0]), int(day_numbers[-1]))
    if component == _DAY_TYPE:
        is_weekend = np.isin(weekdays, calendar.weekend_weekdays)
        is_weekend &= ~np.isin(day_numbers, calendar.weekend_workdays)
        level_indices = (is_weekend | np.isin(day_numbers, calendar.holidays)).astype(int)
    else:
        # A holiday without a level gets `_NO_HOLIDAY_LEVEL`, but its day type is still "day off".
        index_by_level = {level: index for index, level in enumerate(levels)}
        level_indices = np.zeros(len(day_numbers), int)
        for day_number, name in calendar.day_names.items():
            level_indices[day_number - day_numbers[0]] = index_by_level.get(name, 0)
    return _build_level_series(levels)[_to_index_series(level_indices)]


def _to_index_series(indices: NDArray[Any]) -> pl.Series:
    """Return `indices` as UInt32. Indexing with that avoids the query that `gather` runs."""
    return pl.Series(indices.astype(np.uint32))


@lru_cache(maxsize=16)
def _build_level_series(levels: tuple[str, ...]) -> pl.Series:
    return pl.Series(levels, dtype=pl.Enum(levels))


class _HolidayCalendar(NamedTuple):
    holidays: list[int]
    """The day numbers of the holidays."""
    day_names: dict[int, str]
    """The level of each holiday and each adjacent day, by day number."""
    weekend_weekdays: list[int]
    """The weekdays of the weekend, with Monday as 0."""
    weekend_workdays: list[int]
    """The day numbers of the weekend days that are working days in exchange for a holiday."""


@lru_cache(maxsize=16)
def _load_holiday_calendar(country: str, first_day: int, last_day: int) -> _HolidayCalendar:
    import holidays

    country_code, _, subdivision = country.partition("-")
    start, end = (_EPOCH + timedelta(day_number) for day_number in (first_day - 1, last_day + 1))
    try:
        country_holidays = holidays.country_holidays(
            country_code, subdivision or None, range(start.year, end.year + 1), language="en_US"
        )
    except NotImplementedError as error:
        raise MtlError(
            f'calendar="{country}" is an unknown country or region ({error}). Pass a code such as '
            '"US", "DE" or "DE-BY", or True for a calendar without holidays'
        ) from None
    holiday_names = {(day - _EPOCH).days: name for day, name in sorted(country_holidays.items())}
    adjacent_names = {
        day_number + offset: f"{prefix} {name}"
        for offset, prefix in ((-1, "the day before"), (1, "the day after"))
        for day_number, name in holiday_names.items()
    }
    return _HolidayCalendar(
        holidays=list(holiday_names),
        day_names={
            day_number: name
            for day_number, name in (adjacent_names | holiday_names).items()
            if first_day <= day_number <= last_day
        },
        weekend_weekdays=sorted(country_holidays.weekend),
        weekend_workdays=[(day - _EPOCH).days for day in country_holidays.weekend_workdays],
    )
