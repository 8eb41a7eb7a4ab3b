"""Inference of timestamps from one or more columns."""

from datetime import UTC, date, datetime, time, timedelta

import polars as pl
import pytest

from mtl import MtlError, MtlWarning
from mtl.tabular.frames import as_table, infer_times

TIMESTAMP = datetime(2024, 1, 31, 14, 30)
DAILY_TIMESTAMPS = [datetime(2023, 3, 1, 14, 30) + timedelta(days=day) for day in range(60)]


def parse_timestamps(columns, **options):
    frame = pl.DataFrame(columns)
    time_columns = infer_times(as_table(frame), frame.columns, **options)
    return frame.select(time_columns.datetime).to_series().to_list()


def make_dates(count, interval="1d", start=datetime(2023, 3, 1)):
    return pl.datetime_range(start, datetime(2060, 1, 1), interval, eager=True).head(count)


def format_daily_timestamps(time_format):
    return [timestamp.strftime(time_format) for timestamp in DAILY_TIMESTAMPS]


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31 14:30",
        " 2024-01-31T14:30:00.000 ",
        "2024/1/31 14:30:00",
        "31.01.2024 14:30",
        "1/31/2024 2:30 PM",
        "1/31/2024, 2:30:00pm",
        "31-Jan-2024 14:30",
        "31 January 2024 14.30",
        "Jan 31, 2024 14:30",
        "20240131T143000",
        "31 01 2024 14:30",
        "31. 1. 2024 14:30",
        "2024 01 31 14:30",
        "2024-Jan-31 14:30",
        "202401311430",
        "20240131143000",
    ],
)
def test_timestamp_format_is_inferred(text):
    assert parse_timestamps({"t": [None, "NA", text]}) == [None, None, TIMESTAMP]


def test_single_date_with_two_digit_year_is_parsed_as_year_last_with_warning():
    with pytest.warns(MtlWarning, match="--time-format .%y/%m/%d %H:%M"):
        timestamps = parse_timestamps({"t": [None, "NA", "31/01/24 14:30"]})
    assert timestamps == [None, None, TIMESTAMP]


@pytest.mark.parametrize(
    "columns",
    [
        {"t": [TIMESTAMP]},
        {"d": [date(2024, 1, 31)], "t": [time(14, 30)]},
        {"t": ["14:30"], "d": ["31.01.2024"]},
        {"d": ["2024-01-31 00:00:00"], "t": ["14:30:00"]},
        {"d": ["2024-01-31"], "Hour": [14.5]},
        {"d": ["2024-01-31"], "hour": ["1430"]},
        {"d": [20240131], "clock": [1430]},
        {"d": [20240131], "clock": [143000]},
        {"d": [20240131], "t": ["14:30"]},
        {"d": [date(2024, 1, 31)], "t": [timedelta(hours=14.5)]},
        {"year": [24], "month": [1], "day": [31], "t": ["14:30"]},
        {"year": [2024], "doy": [31], "hhmm": [1430]},
        {"day": [31], "month": ["01"], "Year": [2024], "hour": [14], "min": [30]},
    ],
)
def test_columns_combine_into_one_timestamp(columns):
    assert parse_timestamps(columns) == [TIMESTAMP]


def test_column_may_mix_formats():
    texts = ["31/01/2024", "31/01/2024 14:30", "31/01/24 14:30:00", "30/01/2024 24:00"]
    midnight = datetime(2024, 1, 31)
    assert parse_timestamps({"t": texts}) == [midnight, TIMESTAMP, TIMESTAMP, midnight]


def test_utc_offsets_disambiguate_repeated_hour_at_end_of_dst():
    texts = [
        "2024-10-27T02:30:00+02:00",
        "2024-10-27 02:00+0100",
        "2024-10-27T01:30Z",
        "2024-10-27 02:00:00 UTC",
    ]
    assert parse_timestamps({"t": texts}) == [
        datetime(2024, 10, 27, hour, minute, tzinfo=UTC)
        for hour, minute in [(0, 30), (1, 0), (1, 30), (2, 0)]
    ]


def test_unambiguous_last_row_resolves_day_order_for_every_batch():
    frame = pl.DataFrame({"t": ["01/02/2024"] * 5000 + ["01/13/2024"]})
    time_columns = infer_times(as_table(frame), ["t"])
    assert frame.head(1).select(time_columns.datetime).item() == datetime(2024, 1, 2)


def test_ambiguous_day_order_requires_day_first():
    columns = {"t": ["01/02/2024", "02/02/2024"]}
    with pytest.raises(MtlError, match="--day-first or --month-first"):
        parse_timestamps(columns)
    assert parse_timestamps(columns, day_first=True)[0] == datetime(2024, 2, 1)
    assert parse_timestamps(columns, day_first=False)[0] == datetime(2024, 1, 2)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"t": ["2024-01-31", "soon"]}, '"soon" at row 1'),
        ({"t": ["2024-01-31", "2024-02-30"]}, '"2024-02-30" at row 1'),
        ({"t": ["13/01/2024", "01/13/2024"]}, '"01/13/2024" at row 1'),
        ({"t": ["2024-01-31 10:00", "2024-01-31 11:00Z"]}, "offset"),
        ({"t": ["24-01-31"]}, "start or end with the year"),
        ({"d": ["2024-01-31"] * 2, "hour": [2300, 2360]}, "2360 at row 1"),
        ({"t": ["14:30"]}, "time must be a timestamp.*got the columns t$"),
        ({"year": [2024], "month": [2], "day": [30]}, "are 2024-2-30, expected a valid date"),
    ],
)
def test_invalid_timestamp_raises(columns, message):
    with pytest.raises(MtlError, match=message):
        parse_timestamps(columns)


@pytest.mark.parametrize(
    "columns",
    [
        {"n": ["10", "9", "100"]},
        {"year": [2024, 2023, 2024], "week": [1, 52, 2]},
        {"d": ["2024-01-02", "2024-01-01", "2024-01-02"], "period": [1, 48, 2]},
        {"month": ["2024-02", "2023-12", "2024-10"]},
    ],
)
def test_counter_columns_sort_numerically(columns):
    frame = pl.DataFrame(columns)
    sort_key = infer_times(as_table(frame), frame.columns).sort_key
    assert frame.select(sort_key.arg_sort()).to_series().to_list() == [1, 0, 2]


@pytest.mark.parametrize("offset", ["", "Z", "+02", "-0330", " +02:00", " UTC", " GMT+02:00"])
def test_local_time_ignores_utc_offset(offset):
    texts = [f"2024-01-31T14:30:00.000{offset}", f"31 Jan 2024 2:30 PM{offset}", "2024-01-31"]
    expected = [TIMESTAMP, TIMESTAMP, datetime(2024, 1, 31)]
    assert parse_timestamps({"t": texts}, use_local_time=True) == expected


@pytest.mark.parametrize("separator", "/.- ")
@pytest.mark.parametrize(
    "dates",
    [
        make_dates(3),
        make_dates(63),
        make_dates(2000),
        make_dates(50, "1w"),
        make_dates(99, "1mo", datetime(2015, 1, 1)),
    ],
)
def test_leading_two_digit_year_requires_time_format(dates, separator):
    time_format = separator.join(["%y", "%m", "%d"]) + " %H:%M"
    columns = {"t": dates.dt.to_string(time_format)}
    with pytest.raises(MtlError, match=f"--time-format .{time_format}. if the year is first"):
        parse_timestamps(columns)
    assert parse_timestamps(columns, time_format=time_format) == dates.to_list()


def test_day_first_does_not_parse_leading_two_digit_year_as_day():
    # With the day and the year swapped, these two months would span thirty years.
    with pytest.raises(MtlError, match="--time-format"):
        parse_timestamps({"t": make_dates(63).dt.to_string("%y/%m/%d")}, day_first=True)


@pytest.mark.parametrize("time_format", ["%d/%m/%y", "%m/%d/%y", "%d-%m-%y"])
@pytest.mark.parametrize(
    "dates", [make_dates(20), make_dates(63), make_dates(2000), make_dates(50, "1w")]
)
def test_trailing_two_digit_year_is_inferred(dates, time_format):
    assert parse_timestamps({"t": dates.dt.to_string(time_format)}) == dates.to_list()


@pytest.mark.parametrize("ticks_per_second", [1, 1e3, 10**6, 10**9])
def test_unix_time_is_parsed_at_each_resolution(ticks_per_second):
    expected = [TIMESTAMP.replace(tzinfo=UTC)]
    assert parse_timestamps({"t": [1706711400 * ticks_per_second]}) == expected


def test_packed_digits_are_timestamps_only_if_every_row_is_valid():
    expected = [datetime(2024, 1, 31, 1), datetime(2024, 2, 1)]
    assert parse_timestamps({"t": [2024013101, 2024013124]}) == expected
    frame = pl.DataFrame({"t": [2024013101, 2024013102, 2024013199]})
    assert infer_times(as_table(frame), ["t"]).datetime is None


@pytest.mark.parametrize(
    ("columns", "time_format"),
    [
        ({"t": ["Wed 31 Jan 14h30 2024"]}, "%a %d %b %Hh%M %Y"),
        ({"t": ["24/01/31 14:30:00.000"]}, "%y/%m/%d %H:%M:%S.%f"),
        ({"t": ["24/01/31 14:30"]}, "%y/%m/%d"),
        ({"t": [2401311430]}, "%y%m%d%H%M"),
        ({"d": [240131], "hour": [1430]}, "%y%m%d"),
        ({"d": ["24/01/31"], "t": ["14:30"]}, "%y/%m/%d %H:%M"),
        ({"t": [45322.60416666]}, "excel"),
        ({"t": [TIMESTAMP]}, "%y/%m/%d"),
        ({"t": ["2024-01-31 14:30"]}, "%y/%m/%d %H:%M"),
    ],
)
def test_explicit_format_applies_except_to_datetime_and_iso_values(columns, time_format):
    assert parse_timestamps(columns, time_format=time_format) == [TIMESTAMP]


def test_format_mismatch_error_names_value_row_and_format():
    with pytest.raises(MtlError, match=r'"01/13/2024" at row 1.*"%d/%m/%Y"'):
        parse_timestamps({"t": ["01/12/2024", "01/13/2024"]}, time_format="%d/%m/%Y")


def test_time_zone_localizes_naive_timestamps_and_converts_aware_ones():
    columns = {"t": ["2024-01-31 14:30", "2024-01-31T13:30Z"]}
    timestamps = parse_timestamps(columns, time_zone="Europe/Paris", use_local_time=True)
    assert [timestamp.isoformat() for timestamp in timestamps] == ["2024-01-31T14:30:00+01:00"] * 2


def test_nonexistent_local_time_raises():
    with pytest.raises(MtlError, match=r"2024-03-31 02:30.* does not exist"):
        parse_timestamps({"t": ["2024-03-31 02:30"]}, time_zone="Europe/Paris")


@pytest.mark.parametrize("time_format", ["%y%m%d%H%M", "%d%m%y%H%M"])
def test_packed_two_digit_year_is_not_parsed_as_unix_time(time_format):
    columns = {"t": format_daily_timestamps(time_format)[14:]}
    assert infer_times(as_table(columns), ["t"]).datetime is None
    assert parse_timestamps(columns, time_format=time_format) == DAILY_TIMESTAMPS[14:]


def test_two_digit_year_before_month_name_is_not_parsed_as_day():
    assert parse_timestamps({"t": format_daily_timestamps("%d-%b-%y %H:%M")}) == DAILY_TIMESTAMPS
    with pytest.raises(MtlError, match="%y-%b-%d"):
        parse_timestamps({"t": format_daily_timestamps("%y-%b-%d %H:%M")})


@pytest.mark.parametrize(
    ("header", "time_format"),
    [("YY MM DD hh mm", None), ("Jahr Monat Tag Stunde Minute", "%Y %m %d %H %M")],
)
def test_field_columns_are_identified_by_name_or_by_format(header, time_format):
    fields = zip(*(timestamp.timetuple()[:5] for timestamp in DAILY_TIMESTAMPS), strict=True)
    columns = dict(zip(header.split(), fields, strict=True))
    assert parse_timestamps(columns, time_format=time_format) == DAILY_TIMESTAMPS


@pytest.mark.parametrize("time_format", ["%d-%b-%y", "%d/%m/%y"])
@pytest.mark.parametrize(
    "dates",
    [
        pytest.param(make_dates(200, "1w", datetime(2024, 5, 24)), id="weekly"),
        pytest.param(make_dates(70, "1mo", datetime(2015, 1, 15)), id="monthly"),
        pytest.param(make_dates(70, "1mo", datetime(2015, 1, 1)).dt.month_end(), id="month ends"),
        pytest.param(make_dates(230).gather([*range(15), *range(215, 230)]), id="two blocks"),
        pytest.param(make_dates(2500).sample(30, seed=0), id="irregular"),
    ],
)
def test_sparse_dates_parse_with_trailing_year_and_raise_with_leading_year(dates, time_format):
    assert parse_timestamps({"t": dates.dt.to_string(time_format)}) == dates.to_list()
    year_first_format = "%y" + time_format[2:-2] + "%d"
    with pytest.raises(MtlError, match="start or end with the year"):
        parse_timestamps({"t": dates.dt.to_string(year_first_format)})


def test_monthly_dates_within_one_year_require_day_first():
    # The intervals between these dates are the same whether the year is first or last.
    dates = make_dates(6, "1mo")
    columns = {"t": dates.dt.to_string("%d-%b-%y")}
    with pytest.raises(MtlError, match="start or end with the year"):
        parse_timestamps(columns)
    assert parse_timestamps(columns, day_first=True) == dates.to_list()
