"""`Model.forecast`, `mtl.backtest`, and the CLI commands for time series."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.cli_runner import run_cli
from support.datasets import shuffle_rows
from support.metrics import compute_coverage, compute_prediction_rmse, compute_rmse
from support.model_fixtures import get_series_model_with_data
from support.time_series_datasets import (
    SERIES_FIT_OPTIONS,
    get_series_timestamp,
    make_hourly_fleet,
    select_days,
)
from support.warning_filters import ignore_short_history_warning

import mtl

TIME_FEATURE_OPTIONS = {"memory": True, "calendar": True}
FIT_FLAGS = ("--target", "load", "--by", "unit", "--time", "time", "--rules", "4")
PERSISTENT_STD = 5


def run_backtest(frame, **overrides):
    return mtl.backtest(frame, "load", **SERIES_FIT_OPTIONS | overrides)


@pytest.fixture(scope="module")
def ar1_backtest():
    frame = make_hourly_fleet(160, persistent_std=PERSISTENT_STD)
    return run_backtest(frame, start=get_series_timestamp(80), interval=0.9, quantiles=[0.1])


def compute_kalman_rmse(horizon):
    """Return the steady-state forecast RMSE for an AR(1) state with unit observation noise."""
    state_variance, decay = PERSISTENT_STD**2, 0.97**2
    one_step_variance = state_variance
    for _ in range(100):
        filtered_variance = one_step_variance / (one_step_variance + 1)
        one_step_variance = decay * filtered_variance + state_variance * (1 - decay)
    explained_variance = (state_variance - one_step_variance) * decay ** (horizon - 1)
    return np.sqrt(state_variance - explained_variance + 1)


@pytest.mark.parametrize("horizon", [1, 6, 24])
def test_forecast_error_and_interval_match_kalman_filter(ar1_backtest, horizon):
    forecasts, optimal_rmse = ar1_backtest.filter(horizon=horizon), compute_kalman_rmse(horizon)
    rmse = compute_rmse(forecasts["load"], forecasts["load_pred"])
    assert rmse == pytest.approx(optimal_rmse, rel=0.12)
    assert compute_coverage(forecasts, forecasts, "load") == pytest.approx(0.9, abs=0.06)
    mean_width = (forecasts["load_upper"] - forecasts["load_lower"]).mean()
    assert mean_width == pytest.approx(2 * 1.645 * optimal_rmse, rel=0.2)


def test_intervals_widen_with_horizon_and_quantiles_are_calibrated(ar1_backtest):
    mean_width = (pl.col("load_upper") - pl.col("load_lower")).mean()
    widths = ar1_backtest.group_by("horizon").agg(width=mean_width).sort("horizon")["width"]
    assert widths.is_sorted()
    assert widths[-1] > 2 * widths[0]
    assert (ar1_backtest["load"] < ar1_backtest["load_q10"]).mean() == pytest.approx(0.1, abs=0.03)


def test_forecast_includes_daily_cycle_of_residuals():
    frame = make_hourly_fleet(50, daily_std=6)
    train, test = select_days(frame, 0, 49), select_days(frame, 49, 50)
    model = mtl.fit(train, "load", **SERIES_FIT_OPTIONS)
    forecast_rmse = compute_prediction_rmse(test, model.forecast(test.drop("load")), "load")
    assert forecast_rmse < 0.3 * compute_prediction_rmse(test, model.predict(test), "load")


@ignore_short_history_warning
def test_forecast_equals_prediction_in_training_period_and_at_long_horizons():
    model, frame = get_series_model_with_data()
    train = select_days(frame, 0, 70)
    with pytest.warns(mtl.MtlWarning, match="8,400 of 8,400 rows are not after"):
        assert model.forecast(train, 0.9).equals(model.predict(train, 0.9))
    distant_rows = train.with_columns(pl.col("time") + timedelta(days=700))
    assert_frame_equal(model.forecast(distant_rows), model.predict(distant_rows))


def test_backtest_equals_forecast_and_update_loop():
    model, frame = get_series_model_with_data()
    frame = select_days(frame, 0, 74)
    daily_forecasts = []
    for day in range(70, 74):
        day_rows = select_days(frame, day, day + 1)
        daily_forecasts.append(day_rows.hstack(model.forecast(day_rows, 0.9)))
        model = model.update(day_rows)
    expected = pl.concat(daily_forecasts).sort("unit", "time")

    start = get_series_timestamp(70)
    result = run_backtest(frame, start=start, interval=0.9, **TIME_FEATURE_OPTIONS)
    assert result.columns == [*expected.columns, "origin", "horizon", "load_naive"]
    assert_frame_equal(result.select(expected.columns), expected, abs_tol=1e-3)
    assert result["load_naive"].equals(select_days(frame, 69, 73)["load"])
    assert (result["origin"] + (result["horizon"] - 1) * timedelta(hours=1)).equals(result["time"])


def test_backtest_is_independent_of_targets_after_origin_and_of_row_order():
    frame = make_hourly_fleet(30, lagged_std=3, persistent_std=3)
    options = {"start": "2023-01-22", "every": "2d", **TIME_FEATURE_OPTIONS}
    original = run_backtest(frame, **options)
    level_shift = 50 * (pl.col("time") >= get_series_timestamp(24))
    shifted_frame, _ = shuffle_rows(frame.with_columns(pl.col("load") + level_shift))
    shifted = run_backtest(shifted_frame, **options).sort("unit", "time")
    expected = select_days(original, 20, 26)["load_pred"]
    assert select_days(shifted, 20, 26)["load_pred"].equals(expected)
    assert not shifted["load_pred"].equals(original["load_pred"])


def test_backtest_accepts_integer_time_gaps_and_new_unit():
    time = pl.col("time")
    frame = (
        make_hourly_fleet(30, persistent_std=3)
        .with_columns(time=pl.int_range(pl.len()).over("unit"))
        .filter((pl.col("unit") != "U4") | (time > 550), ~time.is_between(600, 660))
    )
    with (
        pytest.warns(mtl.MtlWarning, match="9 of 744 rows"),
        pytest.warns(mtl.MtlWarning, match="unit U4"),
    ):
        result = run_backtest(frame, start=500, every=12)
    assert result.select(frame.columns).equals(frame.filter(time >= 500))
    after_gap = result.filter(time > 670)
    assert compute_rmse(after_gap["load"], after_gap["load_pred"]) < 2.6


@pytest.mark.parametrize(
    ("sampling_interval", "every", "start"),
    [("1mo", "6mo", "2030-01-01"), ("1d", "6d", "2023-03-23")],
)
def test_horizon_counts_calendar_months_and_days_of_varying_length(sampling_interval, every, start):
    first_time, last_time = get_series_timestamp(-1), get_series_timestamp(4000)
    times = pl.datetime_range(
        first_time, last_time, sampling_interval, time_zone="Europe/Paris", eager=True
    )
    frame = make_hourly_fleet(4, unit_count=1).with_columns(time=times.head(96))
    result = run_backtest(frame, start=start, every=every)
    assert result["horizon"].head(12).to_list() == 2 * [1, 2, 3, 4, 5, 6]


def test_backtest_detects_target_sentinel_that_first_occurs_after_start():
    is_sentinel = (pl.col("time") > get_series_timestamp(22)) & (pl.int_range(pl.len()) % 50 == 0)

    def backtest_with_sentinel(sentinel):
        load = pl.when(is_sentinel).then(sentinel).otherwise("load")
        frame = make_hourly_fleet(30).with_columns(load=load)
        return run_backtest(frame, start=get_series_timestamp(20))

    with pytest.raises(mtl.MtlError, match="--null-values load=-999"):
        backtest_with_sentinel(-999)
    with pytest.warns(mtl.MtlWarning, match="4321 in 19 rows"):
        assert backtest_with_sentinel(4321)["load_naive"].max() < 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "2030-01-01"}, "the table's first time, 2023-01-02"),
        ({"start": "soon"}, "start must be a date"),
        ({"every": "daily"}, "every must be a duration"),
        ({"every": "0d"}, "every must be positive"),
        ({"time": None}, "requires datetimes"),
    ],
)
def test_invalid_backtest_argument_raises(options, message):
    with pytest.raises(mtl.MtlError, match=message):
        run_backtest(make_hourly_fleet(10), **{"start": get_series_timestamp(5)} | options)


def test_time_series_commands_match_library(tmp_path):
    frame = get_series_model_with_data().frame
    new_rows, test = select_days(frame, 70, 80), select_days(frame, 80, 82)
    train_path, update_path, test_path, model_path = (
        tmp_path / name for name in ("train.csv", "update.csv", "test.csv", "model.mtl")
    )
    select_days(frame, 0, 70).write_csv(train_path)
    new_rows.write_csv(update_path)
    test.write_csv(test_path)

    suggestions = run_cli("fit", train_path, *FIT_FLAGS).stderr
    assert "--memory would help" in suggestions
    assert "--calendar would help" in suggestions
    suggestions = run_cli("fit", "--calendar", train_path, *FIT_FLAGS, "--memory").stderr
    assert "would help" not in suggestions

    time_flags = ("--calendar", "US", "--memory")
    assert run_cli("fit", train_path, *FIT_FLAGS, *time_flags, "--out", model_path).exit_code == 0
    model = mtl.load(model_path).update(new_rows)
    assert "holiday" in [feature.name for feature in model.schema.features]
    update_result = run_cli("update", model_path, update_path, "--out", model_path, "--json")
    assert update_result.parse_json()["values"] == 1200
    for arguments, expected in (
        (["forecast"], model.forecast(test)),
        (["predict", "--neighbours"], model.predict(test, neighbours=True)),
    ):
        predictions = run_cli(*arguments, model_path, test_path).parse_csv()
        assert_frame_equal(predictions.select("load_pred"), expected)
    explanation = run_cli("explain", model_path, test_path, "--row", 30, "--neighbours").stdout
    assert "neighbours" in explanation


def test_backtest_command_reports_scores_by_horizon_and_writes_plot(tmp_path):
    table_path, output_path, plot_path = (
        tmp_path / name for name in ("fleet.csv", "forecasts.parquet", "scores.svg")
    )
    make_hourly_fleet(40, persistent_std=4).write_csv(table_path)
    backtest_flags = ("--start", "2023-02-01", "--interval", 0.9, "--quantiles", "0.1,0.9")
    output_flags = ("--out", output_path, "--plot", plot_path, "--json")
    result = run_cli("backtest", table_path, *FIT_FLAGS, *backtest_flags, *output_flags)

    scores = result.parse_json()["scores"]
    assert [score["horizon"] for score in scores] == [*range(1, 25), None]
    forecasts = pl.read_parquet(output_path).with_columns(pl.col("load").cast(float))
    for metric, column in (("rmse", "load_pred"), ("naive_rmse", "load_naive")):
        expected = compute_rmse(forecasts["load"], forecasts[column])
        assert scores[-1][metric] == pytest.approx(expected)
    assert 0 < scores[0]["pinball"] < scores[23]["pinball"]
    assert "seasonal naive" in plot_path.read_text(encoding="utf-8")
