"""`Model.evaluate`: metrics for each task and for each period."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.datasets import make_farm, replace_values
from support.model_fixtures import fit_farm

import mtl
from mtl.tabular.frames import Table
from mtl.tabular.metrics import format_periods

DERATED_TURBINE = "R80736"


@pytest.fixture(scope="module")
def wind_preset():
    return mtl.presets.load("wind")


def derate_turbine(frame, start):
    """Return `frame` with the power of `DERATED_TURBINE` reduced by 10% from `start` onwards."""
    is_derated = (pl.col("turbine") == DERATED_TURBINE) & (pl.col("time") >= start)
    return frame.with_columns(pl.col("power") * pl.when(is_derated).then(0.9).otherwise(1))


def compute_monthly_relative(model, frame, **options):
    """Return the `relative` metric of `DERATED_TURBINE` for each month."""
    scores = model.evaluate(frame, "1mo", **options)
    return scores.filter(unit=DERATED_TURBINE)["relative"].to_numpy()


def make_two_day_farm(utc_midpoint, time_zone):
    """Return 49 hourly rows that are centred on `utc_midpoint`, with times in `time_zone`."""
    midpoint = datetime.fromisoformat(utc_midpoint).replace(tzinfo=UTC)
    day = timedelta(days=1)
    timestamps = pl.datetime_range(midpoint - day, midpoint + day, "1h", eager=True)
    frame = make_farm(len(timestamps), "A")
    return frame.with_columns(time=timestamps.dt.convert_time_zone(time_zone))


def test_metrics_match_their_definitions(farm_model):
    frame = make_farm(seed=1)
    power = pl.col("power")
    error = pl.col("power_pred") - power
    expected = (
        frame.hstack(farm_model.predict(frame, interval=0.8))
        .group_by(unit="turbine", target=pl.lit("power"), maintain_order=True)
        .agg(
            rows=pl.len().cast(pl.Int64),
            rmse=(error**2).mean().sqrt(),
            mae=error.abs().mean(),
            r2=1 - (error**2).mean() / power.var(ddof=0),
            bias=error.mean(),
            coverage=power.is_between("power_lower", "power_upper").mean(),
        )
    )
    assert_frame_equal(farm_model.evaluate(frame, interval=0.8), expected)
    assert_frame_equal(farm_model.evaluate(frame), expected.drop("coverage"))


def test_metrics_are_invariant_to_batch_size_and_row_order(farm_model, monkeypatch):
    frame = make_farm(seed=1)
    expected = farm_model.evaluate(frame, "1d")

    def iter_small_batches(_table, query, *_args, **_kwargs):
        return query.collect().iter_slices(37)

    monkeypatch.setattr(Table, "iter_batches", iter_small_batches)
    shuffled = frame.sample(fraction=1, shuffle=True, seed=0).lazy()
    assert_frame_equal(farm_model.evaluate(shuffled, "1d"), expected)


def test_r2_is_stable_under_large_target_offset(farm_model):
    frame = make_farm().with_columns(pl.col("power") + 1e9)
    r2 = fit_farm(frame).evaluate(frame)["r2"].to_numpy()
    expected_r2 = farm_model.evaluate(make_farm())["r2"]
    assert 1 - r2 == pytest.approx(1 - expected_r2, rel=0.2)


def test_each_target_is_scored_on_its_non_null_rows():
    # The second target has the same name as a column of the result.
    frame = replace_values(make_farm().with_columns(rows=-pl.col("power")), "rows", range(50), None)
    model = fit_farm(frame, ["power", "rows"])
    with pytest.warns(mtl.MtlWarning, match='"rows" is missing in 50 rows'):
        scores = model.evaluate(frame)
    assert scores.select("unit", "target", "rows").rows() == [
        ("A", "power", 200),
        ("A", "rows", 150),
        ("B", "power", 200),
        ("B", "rows", 200),
    ]
    assert scores["rmse"].max() < 40
    with pytest.warns(mtl.MtlWarning, match="lacks power"):
        assert_frame_equal(model.evaluate(frame.drop("power").tail(200)), scores.tail(1))


def test_unit_without_scored_rows_has_null_metrics(farm_model):
    frame = make_farm(5, ["A", "C"])
    with pytest.warns(mtl.MtlWarning, match="unknown label in 5 rows"):
        scores = farm_model.evaluate(frame, unknown="null")
    assert scores.row(1) == ("C", "power", 0, None, None, None, None)
    assert farm_model.evaluate(frame, unknown="fleet")["rows"].to_list() == [5, 5]


def test_constant_target_has_null_r2(farm_model):
    scores = farm_model.evaluate(make_farm().with_columns(power=0.1))
    assert scores["r2"].to_list() == [None, None]


@pytest.mark.parametrize(
    ("frame", "every", "message"),
    [
        (make_farm().drop("power"), None, '"power" not found'),
        (make_farm().clear(), None, "has no rows"),
        (make_farm().with_columns(speed=None), None, '"speed" is missing in 400 rows'),
        (make_farm(units=["C"]), None, 'unknown unit "C"'),
        (replace_values(make_farm(), "power", [3, 9], -9999), None, "--null-values=-9999"),
        (make_farm(), "monthly", "such as 6h"),
        (make_farm(), "0d", "such as 6h"),
        (make_farm().with_columns(time=1), "1d", "time is a counter"),
    ],
)
def test_evaluate_rejects_invalid_input(farm_model, frame, every, message):
    with pytest.raises(mtl.MtlError, match=message) as error_info:
        farm_model.evaluate(frame.lazy(), every)
    assert "expression" not in str(error_info.value)


def test_periods_use_local_time_of_each_timestamp(farm_model):
    timestamps = ["2024-05-31T23:30:00+02:00", "2024-06-01T00:30:00+02:00", "2024-06-30T23:30:00Z"]
    frame = make_farm(3, ["A"]).with_columns(time=pl.Series(timestamps))
    scores = farm_model.evaluate(frame, "1mo")
    assert scores["period"].to_list() == [datetime(2024, 5, 1), datetime(2024, 6, 1)]
    assert scores["actual"].to_list() == [frame["power"][0], frame["power"][1:].sum()]


def test_time_column_is_inferred_only_if_unambiguous():
    model = fit_farm(make_farm(), time=None)
    frame = make_farm(48)
    assert model.evaluate(frame, "1d")["rows"].to_list() == [24] * 4

    ambiguous_frame = frame.with_columns(exported=datetime(2025, 1, 1))
    with pytest.raises(mtl.MtlError, match="--time"):
        model.evaluate(ambiguous_frame, "1d")
    assert model.reading(time="time").evaluate(ambiguous_frame, "1d").height == 4


def test_derating_lowers_relative_only_after_its_start(wind_preset):
    with pytest.warns(mtl.MtlWarning, match="outliers"):
        model = mtl.fit(wind_preset.train, **wind_preset.fit, method=mtl.Auto(rules=8))
    derated_frame = derate_turbine(wind_preset.test, datetime(2015, 7, 1, tzinfo=UTC))
    baseline = compute_monthly_relative(model, wind_preset.test)
    derated = compute_monthly_relative(model, derated_frame)
    assert np.array_equal(derated[:6], baseline[:6])
    assert np.median(derated[6:]) < 0.93 < derated[:6].min()
    assert (derated[6:] / baseline[6:]).max() < 0.95


def test_derating_in_training_data_is_visible_only_with_fleet_baseline(wind_preset):
    start = datetime(2000, 1, 1, tzinfo=UTC)
    train = derate_turbine(wind_preset.train, start)
    test = derate_turbine(wind_preset.test, start)
    with pytest.warns(mtl.MtlWarning, match="outliers"):
        model = mtl.fit(train, **wind_preset.fit, method=mtl.Auto(rules=8))
    relative_to_unit = compute_monthly_relative(model, test)
    relative_to_fleet = compute_monthly_relative(model, test, baseline="fleet")
    assert np.median(relative_to_unit) == pytest.approx(1, abs=0.03)
    assert np.median(relative_to_fleet) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(("date", "hour_count"), [("2023-11-05", 25), ("2023-03-12", 23)])
def test_dst_transition_at_midnight_does_not_split_day(farm_model, date, hour_count):
    scores = farm_model.evaluate(make_two_day_farm(f"{date} 12:00", "America/Havana"), "1d")
    assert scores["rows"][1] == hour_count
    assert format_periods(scores["period"])[1] == date


def test_repeated_dst_hour_has_distinct_labels(farm_model):
    scores = farm_model.evaluate(make_two_day_farm("2023-10-29 12:00", "Europe/Paris"), "1h")
    assert format_periods(scores["period"]).n_unique() == 49


def test_saved_model_retains_time_format_and_time_zone(tmp_path):
    frame = make_farm(48, "A").with_columns(pl.col("time").dt.to_string("%y/%m/%d %H:%MZ"))
    model_path = tmp_path / "model.mtl"
    fit_farm(frame, time_format="%y/%m/%d %H:%M%#z", time_zone="+05:30").save(model_path)
    scores = mtl.load(model_path).evaluate(frame, "1d")
    assert scores["rows"].to_list() == [19, 24, 5]
    assert format_periods(scores["period"])[0] == "2024-01-01"
