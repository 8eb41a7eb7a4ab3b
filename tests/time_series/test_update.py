"""Online updates with `Model.update`."""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from support.datasets import shuffle_rows
from support.metrics import compute_coverage, compute_model_rmse, compute_prediction_rmse
from support.model_fixtures import SAVED_MODEL_DIRECTORY, ModelWithData, get_series_model_with_data
from support.time_series_datasets import (
    SERIES_FIT_OPTIONS,
    get_series_timestamp,
    make_hourly_fleet,
    select_days,
)
from support.warning_filters import OUTLIER_PATTERN, ignore_outlier_warning, ignore_warning

import mtl

LOAD, TIME, UNIT = pl.col("load"), pl.col("time"), pl.col("unit")
UNIT_INDEX = UNIT.str.tail(1).cast(int)

# The table that is stored with the version 1 model has a null in its feature `load`.
ignore_missing_load_warning = ignore_warning('"load" is missing')

PREDICTORS = {
    "predict": lambda model, frame: model.predict(frame, 0.9),
    "neighbours": lambda model, frame: model.predict(frame, 0.9, neighbours=True),
    "forecast": lambda model, frame: model.forecast(frame, 0.9),
}


class UpdateResult(NamedTuple):
    model: mtl.Model
    predictions: pl.DataFrame


def fit_series(frame, target="load", **overrides):
    return mtl.fit(frame, target, **SERIES_FIT_OPTIONS | overrides)


@cache
def get_stationary_model_with_data(objective="mean"):
    """Return 200 days of data with white noise only, and a model of the first 40 days."""
    frame = make_hourly_fleet(200)
    return ModelWithData(fit_series(select_days(frame, 0, 40), objective=objective), frame)


def update_weekly(model, frame, start_day, end_day, predict=PREDICTORS["predict"]):
    """Predict each week and then update with it. The predictions include the input columns."""
    weekly_predictions = []
    for day in range(start_day, end_day, 7):
        week = select_days(frame, day, day + 7)
        weekly_predictions.append(week.hstack(predict(model, week)))
        model = model.update(week)
    return UpdateResult(model, pl.concat(weekly_predictions))


def has_equal_arrays(left_model, right_model):
    right_arrays = right_model.arrays()
    return all(
        np.array_equal(array, right_arrays[name], equal_nan=True)
        for name, array in left_model.arrays().items()
    )


@ignore_outlier_warning
@pytest.mark.parametrize("objective", ["mean", "normal"])
@pytest.mark.parametrize(
    "changed_load",
    [LOAD + 10, LOAD * 0.9, LOAD + 4 * pl.col("temp") - 15 * pl.col("flow")],
    ids=["intercept", "scale", "slopes"],
)
def test_update_tracks_change_in_one_unit_and_preserves_other_units(objective, changed_load):
    model, frame = get_stationary_model_with_data(objective)
    frame = frame.with_columns(load=pl.when(UNIT == "U0").then(changed_load).otherwise(LOAD))
    test = select_days(frame, 180, 200)
    weekly_model = update_weekly(model, frame, 40, 180).model
    batch_model = model.update(select_days(frame, 40, 180))
    for updated_model in (weekly_model, batch_model):
        unit_rmses = updated_model.evaluate(test)["rmse"]
        assert unit_rmses[0] < 1.4
        assert unit_rmses[1:].max() < 1.08


def test_update_relaxes_inferred_upper_bound_but_not_explicit_bounds():
    frame = make_hourly_fleet(130, 3).with_columns(load=LOAD - 5 * UNIT_INDEX)
    clipped_train = select_days(frame, 0, 40).with_columns(LOAD.clip(upper_bound=112))
    new_rows, test = select_days(frame, 40, 120), select_days(frame, 120, 130)
    unbounded_model = fit_series(clipped_train).update(new_rows)
    assert unbounded_model.predict(test)["load_pred"].max() > 128
    bounded_model = fit_series(clipped_train, bounds=(0, 112)).update(new_rows)
    assert bounded_model.predict(test)["load_pred"].max() == 112


def test_update_advances_ewma_state_through_rows_without_target():
    model, frame = get_series_model_with_data()
    new_rows = select_days(frame, 70, 80)
    with (
        pytest.warns(mtl.MtlWarning, match="U0, U1, U2, U3, U4"),
        pytest.warns(mtl.MtlWarning, match='"load" .* 1,200 rows'),
    ):
        updated_model = model.update(new_rows.with_columns(load=None))
    test = select_days(frame, 70, 100)
    expected = model.predict(test).filter(test["time"] >= get_series_timestamp(80))
    assert updated_model.predict(select_days(frame, 80, 100)).equals(expected)

    start = get_series_timestamp(0)
    assert updated_model.period == model.period == (start, get_series_timestamp(70 - 1 / 24))
    assert updated_model.update(new_rows).period == (start, get_series_timestamp(80 - 1 / 24))


def test_update_is_idempotent_and_independent_of_row_order():
    model, frame = get_series_model_with_data()
    updated_model = model.update(select_days(frame, 70, 77))
    assert not has_equal_arrays(updated_model, model)
    with pytest.warns(mtl.MtlWarning, match="excluded 9,240 rows from the period"):
        assert has_equal_arrays(updated_model.update(select_days(frame, 0, 77)), updated_model)
    shuffled, _ = shuffle_rows(select_days(frame, 60, 77))
    with pytest.warns(mtl.MtlWarning, match="1,200 rows"):
        assert has_equal_arrays(model.update(shuffled), updated_model)
    with pytest.warns(mtl.MtlWarning, match="no rows"):
        assert has_equal_arrays(model.update(frame.clear()), model)


@ignore_outlier_warning
@pytest.mark.parametrize("objective", ["mean", "normal"])
@pytest.mark.parametrize("is_outage", [UNIT == "U0", pl.lit(True)], ids=["one_unit", "all_units"])
def test_update_excludes_outage(objective, is_outage):
    model, frame = get_stationary_model_with_data(objective)
    outage_load = pl.when(is_outage).then(0.0).otherwise(LOAD)
    with pytest.warns(mtl.MtlWarning, match="excluded the target"):
        updated_model = model.update(select_days(frame, 40, 47).with_columns(load=outage_load))
    test = select_days(frame, 47, 60)
    for predictions in (updated_model.predict(test, 0.9), updated_model.forecast(test, 0.9)):
        assert compute_prediction_rmse(test, predictions, "load") < 1.05
        assert compute_coverage(test, predictions, "load") == pytest.approx(0.9, abs=0.03)
        mean_width = (predictions["load_upper"] - predictions["load_lower"]).mean()
        assert mean_width == pytest.approx(2 * 1.645, rel=0.15)


def test_update_with_low_wind_rows_preserves_power_curve_and_coverage():
    preset = mtl.presets.load("wind")
    with pytest.warns(mtl.MtlWarning, match=OUTLIER_PATTERN):
        model = mtl.fit(preset.train, **preset.fit, method=mtl.Auto(rules=6))
    low_wind_rows = preset.test.head(720).with_columns(pl.col("wind_speed") / 20, power=-1.0)
    initial_scores = model.evaluate(preset.test, interval=0.9).row(0, named=True)
    updated_model = model.update(low_wind_rows)
    updated_scores = updated_model.evaluate(preset.test, interval=0.9).row(0, named=True)
    assert updated_scores["rmse"] < 1.02 * initial_scores["rmse"]
    assert updated_scores["coverage"] == pytest.approx(initial_scores["coverage"], abs=0.02)
    # The coverage of this measured data is about 0.8, which is below the nominal level.
    assert 0.72 < updated_scores["coverage"] < 0.95


def test_update_adds_new_unit_with_ewma_state_and_neighbours():
    frame = get_series_model_with_data().frame
    model = fit_series(select_days(frame, 0, 60).filter(UNIT != "U4"), memory=True, calendar=True)
    with pytest.warns(mtl.MtlWarning, match="added unit U4"):
        model = model.update(select_days(frame, 60, 80))
    test = select_days(frame, 80, 100)
    assert model.evaluate(test)["rmse"][4] < 2.8
    assert model.evaluate(test, neighbours=True)["rmse"][4] < 1.9


@pytest.mark.parametrize("predictor_name", PREDICTORS)
@pytest.mark.parametrize(("initial_std", "final_std"), [(1, 3), (3, 0)])
def test_intervals_track_change_in_noise_variance(predictor_name, initial_std, final_std):
    frame = make_hourly_fleet(200, shared_std=1)
    extra_noise = pl.Series(np.random.default_rng(2).normal(size=frame.height))
    extra_std = pl.when(TIME.lt(get_series_timestamp(40))).then(initial_std).otherwise(final_std)
    frame = frame.with_columns(LOAD + extra_noise * extra_std)
    model = fit_series(select_days(frame, 0, 40))
    predictions = update_weekly(model, frame, 40, 194, PREDICTORS[predictor_name]).predictions
    assert compute_coverage(predictions, predictions, "load") == pytest.approx(0.9, abs=0.025)

    # The white noise and the shared error each contribute a variance of 1.
    marginal_width = 2 * 1.645 * np.sqrt(2 + final_std**2)
    mean_width = (predictions["load_upper"] - predictions["load_lower"]).mean()
    assert 0.8 < mean_width / marginal_width < 1.3


def test_update_supports_two_targets_without_unit_column():
    frame = make_hourly_fleet(120, 1).with_columns(other=LOAD * 2).drop("unit")
    model = fit_series(select_days(frame, 0, 30), ["load", "other"], by=None)
    shifted = frame.with_columns(LOAD + 10)
    scores = model.update(select_days(shifted, 30, 110)).evaluate(select_days(shifted, 110, 120))
    assert scores["rmse"].to_list() == pytest.approx([1, 2], rel=0.15)


def test_update_requires_time_column_and_auto_method():
    frame = make_hourly_fleet(10)
    with pytest.raises(mtl.MtlError, match="fitted without a time"):
        fit_series(frame, time=None).update(frame)
    with pytest.raises(mtl.MtlError, match='method "auto"'):
        fit_series(frame, method=mtl.Descent(epochs=1)).update(frame)


@ignore_outlier_warning
@pytest.mark.parametrize("objective", ["mean", "normal"])
@pytest.mark.parametrize(("scale", "first_day_availability"), [(1, 0), (3, 1), (3, 0)])
def test_update_fits_new_unit_of_any_scale_that_starts_with_outage(
    objective, scale, first_day_availability
):
    model, frame = get_stationary_model_with_data(objective)
    is_first_day = TIME.lt(get_series_timestamp(41))
    availability = pl.when(is_first_day).then(first_day_availability).otherwise(1)
    new_unit = frame.filter(unit="U0").with_columns(LOAD * scale * availability, unit=pl.lit("new"))
    with pytest.warns(mtl.MtlWarning, match="unit new"):
        model = model.update(select_days(new_unit, 40, 41))
    model = update_weekly(model, new_unit, 41, 69).model
    assert model.evaluate(select_days(new_unit, 69, 80))["rmse"].item() < 1.5 * scale


@pytest.mark.parametrize(
    "unmetered_value", [pytest.param(None, marks=ignore_warning("168 of 168 rows")), 0.0]
)
def test_update_fits_newly_metered_target_and_preserves_other_target(unmetered_value):
    scale = 1 + UNIT_INDEX**2
    has_meter = (UNIT != "U2") | TIME.ge(get_series_timestamp(40))
    heat = pl.when(has_meter).then(scale * LOAD).otherwise(unmetered_value)
    frame = make_hourly_fleet(70, 3).with_columns(heat=heat)
    model = fit_series(select_days(frame, 0, 40), ["load", "heat"])
    test = select_days(frame, 63, 70).filter(unit="U2")
    updated_model = model.update(select_days(frame, 40, 41))
    assert compute_model_rmse(updated_model, test) < 1.01 * compute_model_rmse(model, test)
    # The noise in `heat` of unit U2 has a standard deviation of 5.
    assert update_weekly(updated_model, frame, 41, 62).model.evaluate(test)["rmse"][1] < 6.5


@ignore_missing_load_warning
def test_version_1_model_supports_forecast_after_first_update():
    model = mtl.load(SAVED_MODEL_DIRECTORY / "auto-1.mtl").reading(time="count")
    frame = pl.concat([pl.read_csv(SAVED_MODEL_DIRECTORY / "auto-1.csv")] * 20).with_row_index(
        "count"
    )
    absent_targets = [target for target in model.targets if target not in frame.columns]
    frame = frame.rename({f"{target}_pred": target for target in absent_targets})
    with pytest.raises(mtl.MtlError, match="Pass rows to update"):
        model.forecast(frame)

    updated_model, test = model.update(frame.head(200)), frame.tail(40)
    assert updated_model.period == (0, 199)
    assert updated_model.forecast(test).null_count().equals(model.predict(test).null_count())


@ignore_missing_load_warning
def test_model_without_sampling_interval_accepts_single_row_updates():
    initial_model = mtl.load(SAVED_MODEL_DIRECTORY / "auto-1.mtl").reading(time="count")
    frame = (
        pl.read_csv(SAVED_MODEL_DIRECTORY / "auto-1.csv").filter(unit="A").drop_nulls("flow_pred")
    )
    frame = frame.with_columns(flow=pl.col("flow_pred") + 1, heat="heat_pred")
    model = initial_model
    for time_index in range(100):
        model = model.update(frame[time_index % frame.height].with_columns(count=time_index))
    shift = model.predict(frame)["flow_pred"] - initial_model.predict(frame)["flow_pred"]
    assert 0.2 < shift.mean() < 1
