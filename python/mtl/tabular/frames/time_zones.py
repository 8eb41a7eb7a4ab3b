"""Time zones: IANA names for fixed UTC offsets, which Polars mostly lacks, and DST transitions."""

import re
import zoneinfo
from contextlib import AbstractContextManager, suppress

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames.columns import select_column
from mtl.tabular.frames.polars_config import set_environment_default

# The Etc/GMT zones cover only whole hours. These zones have had a constant offset for decades.
_FRACTIONAL_OFFSET_ZONES = {
    "-09:30": "Pacific/Marquesas",
    "+04:30": "Asia/Kabul",
    "+05:30": "Asia/Kolkata",
    "+05:45": "Asia/Kathmandu",
    "+06:30": "Asia/Yangon",
    "+09:30": "Australia/Darwin",
}
_UTC_OFFSET_PATTERN = re.compile(r"(?:UTC|GMT)?([-+])(\d\d?):?(\d\d)?")


def resolve_time_zone(time_zone: str) -> str | None:
    """Return the IANA name for a time zone name or a fixed UTC offset, or None if there is none."""
    if offset_match := _UTC_OFFSET_PATTERN.fullmatch(time_zone):
        sign, hours, minutes = offset_match[1], int(offset_match[2]), offset_match[3] or "00"
        if minutes != "00":
            return _FRACTIONAL_OFFSET_ZONES.get(f"{sign}{hours:02}:{minutes}")
        # The sign in an Etc/GMT name is inverted: positive is west of Greenwich.
        time_zone = f"Etc/GMT{-int(f'{sign}{hours}'):+}" if hours else "UTC"
    with suppress(KeyError, ValueError, OSError):
        return zoneinfo.ZoneInfo(time_zone).key
    return None


def check_time_zone(time_zone: object) -> str:
    """Return the IANA name for `time_zone`, or raise MtlError if Polars cannot use it."""
    if isinstance(time_zone, str) and (iana_name := resolve_time_zone(time_zone.strip())):
        with suppress(pl.exceptions.PolarsError):
            pl.Series(dtype=pl.Datetime).dt.replace_time_zone(iana_name)
            return iana_name
    raise MtlError(
        "time_zone must be a time zone name or UTC offset such as Europe/Paris, UTC or +01:00, "
        f"got {time_zone!r}"
    )


def allow_unknown_time_zones() -> AbstractContextManager[None]:
    """Let Polars load unknown time zones. Apply `normalize_time_zones` within the same block."""
    return set_environment_default("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")


def normalize_time_zones(schema: pl.Schema) -> list[pl.Expr]:
    """Return a cast for each fixed-offset column to an IANA zone of that offset, or else to UTC.

    The casts preserve the absolute timestamps.
    """
    return [
        select_column(name)
        .to_physical()
        .cast(pl.Datetime(dtype.time_unit, resolve_time_zone(time_zone) or "UTC"))
        for name, dtype in schema.items()
        if isinstance(dtype, pl.Datetime)
        and _UTC_OFFSET_PATTERN.fullmatch(time_zone := dtype.time_zone or "")
    ]


def localize_time(local_time: pl.Expr, time_zone: str) -> pl.Expr:
    """Localize `local_time`. An ambiguous time is the earlier one, and a nonexistent one null."""
    return local_time.dt.replace_time_zone(time_zone, ambiguous="earliest", non_existent="null")


def is_ambiguous_time(local_times: pl.Series, time_zone: str | None) -> pl.Series:
    """Return whether each local time occurs twice in `time_zone`, or in any zone if it is None."""
    return _is_in_transition(local_times, time_zone, include_nonexistent=False)


def is_dst_transition(local_times: pl.Series, time_zone: str | None) -> pl.Series:
    """Return whether each local time is ambiguous, as in `is_ambiguous_time`, or nonexistent."""
    return _is_in_transition(local_times, time_zone, include_nonexistent=True)


def _is_in_transition(
    local_times: pl.Series, time_zone: str | None, *, include_nonexistent: bool
) -> pl.Series:
    # A timestamp may label the end of its interval, so the preceding millisecond is tested too.
    quarter_hours = pl.concat([local_times, local_times.dt.offset_by("-1ms")]).dt.truncate("15m")
    unique_times, transition_times = quarter_hours.unique(), quarter_hours.clear()
    for zone_name in [time_zone] if time_zone else zoneinfo.available_timezones():
        with suppress(pl.exceptions.PolarsError):
            earliest, latest = (
                unique_times.dt.replace_time_zone(zone_name, ambiguous=policy, non_existent="null")
                for policy in ("earliest", "latest")
            )
            is_transition = (earliest != latest).fill_null(include_nonexistent)
            transition_times.append(unique_times.filter(is_transition))
    mask = quarter_hours.is_in(transition_times.implode())
    return mask.head(len(local_times)) | mask.tail(len(local_times))
