"""`Model.events` and `mtl events` on synthetic plants with injected faults."""

from datetime import UTC, date, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.cli_runner import run_cli
from support.event_datasets import (
    PLANT_FIT_OPTIONS,
    get_plant_timestamp,
    is_in_period,
    make_plant,
    scale_target,
)
from support.model_fixtures import get_plant_model

import mtl

EVENT_COLUMNS = [
    "unit",
    "target",
    "kind",
    "start",
    "end",
    "rows",
    "expected",
    "actual",
    "shortfall",
    "margin",
]
# `margin` is a 95% margin of error, so about one case in 20 falls outside it. Such a case is
# checked against this multiple of `margin`, which is three standard errors.
TAIL_MARGIN_FACTOR = 1.5

# A fit with objective="normal" may exclude a few rows of noise, depending on the instruction set.
ignore_outlier_warning = pytest.mark.filterwarnings("ignore:.*outliers:mtl.MtlWarning")


def fit_normal_model(frame, target="y", **options):
    return mtl.fit(frame, target, objective="normal", **PLANT_FIT_OPTIONS, **options)


def get_single_event(events):
    assert events.height == 1, events
    return events.row(0, named=True)


def sum_column(frame, column, predicate):
    return frame.filter(predicate)[column].sum()


def compute_boundary_error(event, start_day, end_day):
    """Return the sum of the absolute errors of the `start` and `end` of `event`."""
    start, end = get_plant_timestamp(start_day), get_plant_timestamp(end_day)
    return abs(event["start"] - start) + abs(event["end"] - end)


def assert_shortfall(event, true_shortfall, *, rel, max_relative_margin, margin_factor=1):
    """Assert that the shortfall of `event` is accurate and that its margin is valid and narrow.

    The error must be within `margin_factor` times the margin. `rel` bounds the error, and
    `max_relative_margin` bounds the margin, both as fractions of `true_shortfall`.
    """
    assert event["shortfall"] == pytest.approx(true_shortfall, abs=margin_factor * event["margin"])
    assert event["shortfall"] == pytest.approx(true_shortfall, rel=rel)
    assert 0 < event["margin"] < max_relative_margin * abs(true_shortfall)


def make_faulty_plant():
    """Return a plant with a spike in unit C, and a stop, a dip and a gap within a shift in A."""
    frame = scale_target(make_plant(), is_in_period("A", 50, 120), 0.9)
    frame = scale_target(frame, is_in_period("A", 60, 61), 0)
    frame = scale_target(frame, is_in_period("A", 70, 70.5), 0.4)
    frame = scale_target(frame, is_in_period("C", 10, 10.5), 1.6)
    return frame.filter(~is_in_period("A", 80, 82))


@pytest.mark.parametrize("plant_kind", ["wind", "solar", "temperature"])
@pytest.mark.parametrize("units", ["A", "ABCD"])
@ignore_outlier_warning
def test_fault_free_plant_has_no_events(plant_kind, units):
    events = get_plant_model(plant_kind, units).events(make_plant(plant_kind, units))
    assert events.is_empty()
    assert events.columns == EVENT_COLUMNS
    assert events.schema["start"] == pl.Datetime("us")


@pytest.mark.parametrize(("kind", "factor"), [("stopped", 0), ("low", 0.6), ("high", 1.5)])
@pytest.mark.parametrize("units", ["A", "ABCD"])
def test_short_fault_has_correct_interval_and_shortfall(kind, factor, units):
    frame, is_faulty = make_plant(units=units), is_in_period("A", 30, 32)
    events = get_plant_model(units=units).events(scale_target(frame, is_faulty, factor))
    event = get_single_event(events)
    fault_free_total = sum_column(frame, "y", is_faulty)
    assert (event["unit"], event["kind"]) == ("A", kind)
    assert compute_boundary_error(event, 30, 32) <= timedelta(hours=1)
    assert event["actual"] == pytest.approx(factor * fault_free_total, rel=0.03)
    assert_shortfall(
        event,
        (1 - factor) * fault_free_total,
        rel=0.1,
        max_relative_margin=0.04 / abs(1 - factor),
        margin_factor=TAIL_MARGIN_FACTOR if units == "ABCD" else 1,
    )


# `max_margin_fraction` is a fraction of the unit's fault-free total during the shift.
@pytest.mark.parametrize(
    ("units", "max_margin_fraction", "margin_factor"),
    [("A", 0.018, 1), ("AB", 0.02, 1), ("ABC", 0.012, TAIL_MARGIN_FACTOR), ("ABCD", 0.012, 1)],
)
@pytest.mark.parametrize("factor", [0.95, 0.5, 1.1])
def test_step_change_is_single_shift_of_affected_unit(
    units, max_margin_fraction, margin_factor, factor
):
    frame, is_faulty = make_plant(units=units), is_in_period("A", 60, 130)
    events = get_plant_model(units=units).events(scale_target(frame, is_faulty, factor))
    event = get_single_event(events)
    assert (event["unit"], event["kind"]) == ("A", "shift")
    assert compute_boundary_error(event, 60, 130) <= timedelta(days=7)
    assert_shortfall(
        event,
        (1 - factor) * sum_column(frame, "truth", is_faulty),
        rel=0.25,
        max_relative_margin=max_margin_fraction / abs(1 - factor),
        margin_factor=margin_factor,
    )


@pytest.mark.parametrize("start_day", [0, 30, 150])
def test_shift_can_extend_to_end_of_table(start_day):
    frame, is_faulty = make_plant(), is_in_period("B", start_day, 200)
    event = get_single_event(get_plant_model().events(scale_target(frame, is_faulty, 0.92)))
    assert abs(event["start"] - get_plant_timestamp(start_day)) <= timedelta(days=3)
    assert event["end"] == get_plant_timestamp(200)
    true_shortfall = 0.08 * sum_column(frame, "truth", is_faulty)
    assert_shortfall(event, true_shortfall, rel=0.1, max_relative_margin=0.17)


@pytest.mark.parametrize(("start_day", "end_day"), [(0, 60), (60, 130), (100, 200)])
@ignore_outlier_warning
def test_shift_in_training_data_has_full_shortfall(start_day, end_day):
    is_faulty = is_in_period("B", start_day, end_day)
    frame = scale_target(make_plant(), is_faulty, 0.92)
    event = get_single_event(fit_normal_model(frame).events(frame))
    true_shortfall = 0.08 * sum_column(frame, "truth", is_faulty)
    assert_shortfall(event, true_shortfall, rel=0.12, max_relative_margin=0.15)


def test_gradual_drift_is_single_shift():
    loss_fraction = 0.15 * ((pl.col("time") - get_plant_timestamp(50)) / timedelta(150)).clip(0)
    frame = scale_target(make_plant(), pl.col("unit") == "B", 1 - loss_fraction)
    event = get_single_event(get_plant_model().events(frame))
    true_shortfall = frame.filter(unit="B").select((loss_fraction * pl.col("truth")).sum()).item()
    assert event["end"] == get_plant_timestamp(200)
    # The event starts about 30 days after the drift, and `margin` excludes the loss of those days.
    assert_shortfall(event, true_shortfall, rel=0.12, max_relative_margin=0.11, margin_factor=1.25)


def test_fleet_wide_change_is_not_shift():
    frame = scale_target(make_plant(), pl.col("time") > get_plant_timestamp(100), 0.97)
    assert get_plant_model().events(frame).is_empty()


@ignore_outlier_warning
def test_temperature_shift_is_additive():
    offset = is_in_period("C", 50, 100).cast(float)
    frame = make_plant("temperature").with_columns(pl.col("y") - offset)
    event = get_single_event(get_plant_model("temperature").events(frame))
    assert event["kind"] == "shift"
    assert_shortfall(event, 50 * 24, rel=0.1, max_relative_margin=0.16)


@pytest.mark.parametrize(
    "null_columns", [None, ["y"], ["x"], ["x", "y"]], ids=["absent_rows", "y", "x", "x_and_y"]
)
def test_gap_has_estimated_total(null_columns):
    frame, is_in_gap = make_plant(), is_in_period("D", 20, 25)
    if null_columns is None:
        events = get_plant_model().events(frame.filter(~is_in_gap))
    else:
        incomplete_frame = frame.with_columns(
            pl.when(~is_in_gap).then(column).alias(column) for column in null_columns
        )
        with pytest.warns(mtl.MtlWarning, match=f'"{null_columns[0]}".* 120 rows'):
            events = get_plant_model().events(incomplete_frame)
    event = get_single_event(events)
    assert (event["kind"], event["rows"]) == ("no data", 120)
    assert (event["start"], event["end"]) == (get_plant_timestamp(20), get_plant_timestamp(25))

    true_total = sum_column(frame, "truth", is_in_gap)
    observed_total = sum_column(frame, "y", is_in_gap) if null_columns == ["x"] else 0
    assert event["expected"] == pytest.approx(true_total, rel=0.05)
    assert event["actual"] == pytest.approx(observed_total)
    assert event["shortfall"] == pytest.approx(true_total - observed_total, abs=event["margin"])
    assert event["margin"] < 0.06 * true_total


@pytest.mark.parametrize(("start_day", "end_day"), [(0, 200), (0, 10), (190, 200), (0.5, 200)])
def test_gap_can_extend_to_table_boundaries(start_day, end_day):
    frame, is_in_gap = make_plant(), is_in_period("D", start_day, end_day)
    event = get_single_event(get_plant_model().events(frame.filter(~is_in_gap)))
    assert event["unit"] == "D"
    assert compute_boundary_error(event, start_day, end_day) == timedelta(0)
    true_shortfall = sum_column(frame, "truth", is_in_gap)
    assert_shortfall(event, true_shortfall, rel=0.02, max_relative_margin=0.05)


def test_fleet_wide_gap_has_null_shortfall():
    start, end = get_plant_timestamp(20), get_plant_timestamp(50)
    frame = make_plant().filter(~pl.col("time").is_between(start, end, closed="left"))
    with pytest.warns(mtl.MtlWarning, match="2,880 rows without data cannot be estimated"):
        events = get_plant_model().events(frame)
    assert events["rows"].to_list() == [720] * 4
    assert events["shortfall"].null_count() == 4


@pytest.mark.parametrize("is_logged", [pl.lit(True), pl.col("x") > 0], ids=["always", "daytime"])
def test_nights_neither_split_nor_create_solar_events(is_logged):
    is_stopped, is_in_gap = is_in_period("A", 10, 13), is_in_period("B", 20, 22)
    frame = scale_target(make_plant("solar"), is_stopped, 0).filter(is_logged)
    stop, gap = get_plant_model("solar").events(frame.filter(~is_in_gap)).to_dicts()
    assert stop["kind"] == "stopped"
    assert stop["start"].date() == get_plant_timestamp(10).date()
    assert stop["end"].date() == get_plant_timestamp(12).date()
    stop_total = sum_column(frame, "truth", is_stopped)
    assert_shortfall(stop, stop_total, rel=0.03, max_relative_margin=0.045)
    assert gap["rows"] == frame.filter(is_in_gap).height
    gap_total = sum_column(frame, "truth", is_in_gap)
    assert_shortfall(gap, gap_total, rel=0.05, max_relative_margin=0.11)


def test_unlogged_weekends_and_longer_sampling_interval_are_not_gaps():
    frame = make_plant().filter(pl.col("time").dt.weekday() < 6)
    frame = frame.filter((pl.col("unit") != "B") | (pl.col("time").dt.hour() % 2 == 0))
    assert get_plant_model().events(frame).is_empty()


def test_irregular_sampling_reports_only_exceptionally_long_gaps():
    frame, rng = make_plant(), np.random.default_rng(0)
    sampling_rates = {"A": 0.004, "B": 0.02, "C": 0.05, "D": 0.1}
    probabilities = frame["unit"].replace_strict(sampling_rates).to_numpy()
    jitter = pl.duration(seconds=pl.Series(rng.integers(3600, size=frame.height)))
    is_sampled = rng.random(frame.height) < probabilities
    frame = frame.with_columns(pl.col("time") + jitter).filter(is_sampled)
    assert "no data" not in get_plant_model().events(frame)["kind"]

    events = get_plant_model().events(frame.filter(~is_in_period("D", 50, 90)))
    gap = get_single_event(events.filter(kind="no data"))
    assert get_plant_timestamp(48) < gap["start"] < get_plant_timestamp(51)
    assert get_plant_timestamp(90) < gap["end"] < get_plant_timestamp(92)


@pytest.mark.parametrize("time_zone", [None, "Europe/Paris"])
def test_dst_transition_in_naive_local_time_is_not_gap(time_zone):
    local_time = pl.col("time").dt.convert_time_zone("Europe/Paris").dt.replace_time_zone(None)
    gap_start = get_plant_timestamp(50)
    frame = make_plant(day_count=310).with_columns(local_time).filter(pl.col("time") != gap_start)
    with pytest.warns(mtl.MtlWarning, match="4 rows without data"):
        events = get_plant_model().reading(time_zone=time_zone).events(frame)
    assert events["start"].dt.replace_time_zone(None).to_list() == [gap_start] * 4


@ignore_outlier_warning
def test_temperature_below_zero_is_low_not_stopped():
    train = make_plant("temperature", seed=99).with_columns(pl.col("y") + 12)
    test = make_plant("temperature").with_columns(pl.col("y") + 12 - 15 * is_in_period("A", 20, 22))
    event = get_single_event(fit_normal_model(train).events(test))
    assert (event["kind"], event["rows"]) == ("low", 48)


def test_staggered_timestamps_are_not_gaps():
    offset = pl.duration(minutes=15 * (pl.col("unit").rank("dense") - 1))
    frame = make_plant(day_count=20).with_columns(pl.col("time") + offset)
    assert get_plant_model().events(frame).is_empty()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "time_options", [{}, {"memory": True, "calendar": True}], ids=["row_wise", "time_features"]
)
@pytest.mark.parametrize("target", [pl.col("y"), pl.lit(5.0)], ids=["varying", "constant"])
@ignore_outlier_warning
@pytest.mark.filterwarnings("ignore:72 of 2,160 rows:mtl.MtlWarning")
def test_stop_and_absent_unit_are_detected_by_any_model(time_options, target):
    frame = make_plant(day_count=30).with_columns(y=target)
    model = fit_normal_model(frame, **time_options)
    faulty_frame = scale_target(frame, is_in_period("A", 3, 4), 0).filter(pl.col("unit") != "D")
    gap, stop = model.events(faulty_frame).to_dicts()
    assert (stop["kind"], stop["rows"]) == ("stopped", 24)
    true_shortfall = frame.filter(unit="D")["y"].sum()
    # The margin of a constant target is 0, so the tolerance includes float32 rounding.
    assert gap["shortfall"] == pytest.approx(true_shortfall, abs=gap["margin"], rel=1e-5)
    assert gap["margin"] < 0.05 * true_shortfall


def test_nested_events_count_each_row_once():
    frame = make_faulty_plant()
    events = get_plant_model().events(frame)
    assert events["kind"].to_list() == ["high", "shift", "stopped", "low", "no data"]

    unit_events = events.filter(unit="A")
    shift_start, shift_end = unit_events["start"][0], unit_events["end"][0]
    is_in_shift = pl.col("time").is_between(shift_start, shift_end, closed="left")
    shift_total = frame.filter(is_in_shift, unit="A")["y"].sum()
    assert unit_events["rows"].sum() == (shift_end - shift_start) / timedelta(hours=1)
    assert unit_events["actual"].sum() == pytest.approx(shift_total)


def test_events_are_invariant_to_row_order_batch_size_and_duplicates(
    force_external_sort, set_table_batch_rows
):
    frame = make_faulty_plant().filter(pl.col("unit") != "D")
    expected = get_plant_model().events(frame)
    force_external_sort(1000)
    set_table_batch_rows(997)
    shuffled = pl.concat([frame, frame.head(3000)]).sample(fraction=1, shuffle=True, seed=0)
    with pytest.warns(mtl.MtlWarning, match="3,000"):
        events = get_plant_model().events(shuffled.lazy())
    assert_frame_equal(events, expected, check_exact=True)


def test_per_converts_sums_to_integrals():
    sums = get_plant_model().events(make_faulty_plant())
    integrals = get_plant_model().events(make_faulty_plant(), "1d")
    for column in ("expected", "actual", "shortfall", "margin"):
        assert (integrals[column] * 24).to_list() == pytest.approx(sums[column].to_list())


@ignore_outlier_warning
def test_events_are_per_target_and_follow_unknown_option():
    frame = make_plant().with_columns(z=pl.col("y") / 2)
    model = fit_normal_model(frame.filter(pl.col("unit") != "B"), ["y", "z"])
    faulty_frame = scale_target(frame, is_in_period("A", 5, 6) | is_in_period("B", 7, 8), 0)
    with pytest.warns(mtl.MtlWarning, match='"unit".* 4,800 rows'):
        known_unit_events = model.events(faulty_frame, unknown="null")
    assert known_unit_events.select("unit", "target").rows() == [("A", "y")]
    stops = model.events(faulty_frame, unknown="fleet").filter(kind="stopped")
    assert stops["unit"].to_list() == ["A", "B"]


@pytest.mark.parametrize("hour_count", [2, 24])
def test_stop_is_detected_in_short_table(hour_count):
    frame = scale_target(make_plant(), is_in_period("A", 0, 1), 0)
    frame = frame.filter(pl.col("time") < get_plant_timestamp(hour_count / 24))
    assert get_single_event(get_plant_model().events(frame))["rows"] == hour_count


def test_since_uses_time_zone_of_table():
    model = get_plant_model()
    frame = scale_target(make_plant(), is_in_period("A", 30, 31), 0)
    frame = frame.with_columns(pl.col("time").dt.replace_time_zone("Asia/Tokyo"))
    event_end_in_utc = get_plant_timestamp(30.625).replace(tzinfo=UTC)
    for event_end in ("2024-02-01", date(2024, 2, 1), event_end_in_utc):
        assert model.events(frame, since=event_end).is_empty()
    assert get_single_event(model.events(frame, since="2024-01-31T23:59"))["rows"] == 24
    with pytest.warns(mtl.MtlWarning, match="has no row since 2030"):
        model.events(frame, since="2030-01-01")


def test_events_rejects_invalid_input():
    frame = make_plant(day_count=5)
    with pytest.raises(mtl.MtlError, match='objective="normal"'):
        mtl.fit(frame, "y", **PLANT_FIT_OPTIONS).events(frame)
    with pytest.raises(mtl.MtlError, match="since must be a date"):
        get_plant_model().events(frame, since="yesterday")
    with pytest.raises(mtl.MtlError, match="no row with a unit and a timestamp"):
        get_plant_model().events(frame.clear())
    with pytest.raises(mtl.MtlError, match='column "unit" not found'):
        get_plant_model().events(frame.drop("unit"), baseline="fleet")
    with pytest.raises(mtl.MtlError, match="events require dates"):
        get_plant_model().events(frame.with_columns(time=pl.int_range(pl.len())))


def test_events_command_reads_directory_and_check_fails_only_on_recent_events(tmp_path):
    get_plant_model().save(model_path := tmp_path / "model.mtl")
    (export_directory := tmp_path / "exports").mkdir()
    for (month,), month_frame in make_faulty_plant().group_by(pl.col("time").dt.month()):
        month_frame.write_csv(export_directory / f"{month}.csv")
    command = ("events", model_path, export_directory)

    result = run_cli(*command, "--since", "2024-03-20", "--check", "--per", "1h")
    assert result.exit_code == 1
    assert "no data: 1 event, y short by" in result.stderr
    assert [line.split()[2] for line in result.stdout.splitlines()] == ["kind", "shift", "no"]

    assert run_cli(*command, "--since", "2024-06-01", "--check") == (0, "", "No events.\n")
    assert len(run_cli(*command, "--json").parse_json()["events"]) == 5

    output_path = tmp_path / "events.csv"
    assert run_cli(*command, "--check", "--out", output_path).exit_code == 1
    assert pl.read_csv(output_path).columns == EVENT_COLUMNS
