"""EWMA features (`memory=`) and calendar features (`calendar=`)."""

import pickle
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.datasets import shuffle_rows
from support.metrics import compute_model_rmse, compute_prediction_rmse
from support.model_fixtures import get_series_model_with_data
from support.time_series_datasets import (
    SERIES_FIT_OPTIONS,
    get_series_timestamp,
    make_hourly_fleet,
    select_days,
)
from support.warning_filters import (
    ignore_outlier_warning,
    ignore_short_history_warning,
    ignore_warning,
)

import mtl
from mtl.tabular.frames import Table
from mtl.tabular.inspection.explanation import build_explanation_query
from mtl.tabular.preprocessing.time_features import materialize_time_features
from mtl.tabular.training import time_feature_dataset

EWMA_FEATURE = "mean temp of the last 6 hours"
TIME = pl.col("time")


def fit_series(frame, **overrides):
    return mtl.fit(frame, "load", **SERIES_FIT_OPTIONS | overrides)


def compute_time_features(model, frame):
    _, features = materialize_time_features(model, Table(frame.lazy()))
    return features.collect()


@pytest.fixture
def limit_partition_size(monkeypatch):
    """A function that limits the number of values for which time features are computed at once."""
    return lambda max_values: monkeypatch.setattr(
        time_feature_dataset, "_PARTITION_VALUES", max_values
    )


@pytest.mark.parametrize(
    ("option", "component"), [("memory", "lagged_std"), ("calendar", "daily_std")]
)
def test_time_features_reduce_error_to_noise_level(option, component):
    frame = make_hourly_fleet(**{component: 6})
    train, test = select_days(frame, 0, 70), select_days(frame, 70, 100)
    assert compute_model_rmse(fit_series(train), test) > 4
    assert compute_model_rmse(fit_series(train, **{option: True}), test) < 1.1


@ignore_outlier_warning
def test_mean_objective_tracks_recent_level_shift_and_normal_objective_does_not():
    level_shift = 6 * TIME.ge(get_series_timestamp(75))
    frame = make_hourly_fleet(110, 3).with_columns(pl.col("load") - level_shift)
    train, test = select_days(frame, 0, 100), select_days(frame, 100, 110)
    mean_bias, normal_bias = (
        fit_series(train, calendar=True, objective=objective).evaluate(test)["bias"].mean()
        for objective in ("mean", "normal")
    )
    assert abs(mean_bias) < 2
    assert 4 < normal_bias < 6.5


def test_ewma_matches_polars_on_irregular_timestamps():
    model, frame = get_series_model_with_data()
    irregular = frame.filter(pl.int_range(pl.len()).mod(11).is_in([0, 1, 3, 6, 10]))
    irregular = irregular.with_columns(TIME + timedelta(days=1000))
    features = (
        compute_time_features(model, irregular)
        .with_columns(expected=pl.col("temp").ewm_mean_by("time", half_life="6h").over("unit"))
        .filter(TIME.gt(get_series_timestamp(1020)))
    )
    np.testing.assert_allclose(features[EWMA_FEATURE], features["expected"], atol=1e-9)


def test_ewma_continues_from_end_of_training_data():
    model, frame = get_series_model_with_data()
    with pytest.warns(mtl.MtlWarning, match="120 of 12,000 rows had too little history"):
        expected = model.predict(frame).filter(frame["time"] >= get_series_timestamp(70))
    assert model.predict(select_days(frame, 70, 100)).equals(expected)
    with pytest.warns(mtl.MtlWarning, match="120 of 1,200 rows had too little history"):
        model.predict(select_days(frame, 90, 100))


@ignore_short_history_warning
def test_prediction_is_independent_of_later_rows_targets_and_row_order():
    model, frame = get_series_model_with_data()

    def predict_with_imputation(test):
        with pytest.warns(mtl.MtlWarning, match='"temp" was imputed'):
            return model.predict(test, missing="infer")

    tied_rows = frame.gather_every(7).with_columns(pl.col("temp") + 1, flow=None)
    frame = pl.concat(
        [frame, tied_rows, tied_rows.with_columns(temp=None, flow=0.5)], how="vertical_relaxed"
    )
    expected = predict_with_imputation(frame)
    shuffled, inverse_permutation = shuffle_rows(frame)
    assert predict_with_imputation(shuffled.drop("load"))[inverse_permutation].equals(expected)
    for cutoff_day in (30, 80):
        is_early = frame["time"] < get_series_timestamp(cutoff_day)
        assert predict_with_imputation(frame.filter(is_early)).equals(expected.filter(is_early))


def test_fit_is_independent_of_training_row_order():
    model, frame = get_series_model_with_data()
    shuffled_train, _ = shuffle_rows(select_days(frame, 0, 70))
    shuffled_model = fit_series(shuffled_train, memory=True, calendar=True)
    test = select_days(frame, 70, 80)
    assert_frame_equal(shuffled_model.predict(test), model.predict(test), abs_tol=0.5)


def test_out_of_range_value_is_excluded_from_ewma():
    model, frame = get_series_model_with_data()
    test = select_days(frame, 70, 72).filter(unit="U0")

    def replace_temperature(value):
        is_unchanged = TIME.ne(get_series_timestamp(71))
        return test.with_columns(pl.when(is_unchanged).then("temp").otherwise(value))

    with pytest.warns(
        mtl.MtlWarning, match='null in 1 of 48 rows:\n  "temp" is out of range[^\n]*$'
    ):
        predictions = model.predict(replace_temperature(-273.2))
    with pytest.warns(mtl.MtlWarning, match='"temp" .* 1 row'):
        assert predictions.equals(model.predict(replace_temperature(None)))
    assert compute_prediction_rmse(test, predictions, "load") < 4


def test_training_rows_without_target_contribute_to_ewma():
    frame = make_hourly_fleet(60, lagged_std=6)
    noon_load = pl.when(TIME.dt.hour() == 12, TIME.lt(get_series_timestamp(50))).then("load")
    with pytest.warns(mtl.MtlWarning, match='"load" .* 6,950 rows'):
        model = fit_series(frame.with_columns(noon_load), memory=True)
    # The training table contains the features of these rows too. The saved EWMA state must end at
    # the last target value, so that they can be predicted.
    test = frame.filter(TIME.gt(get_series_timestamp(49) + timedelta(hours=12)))
    assert compute_model_rmse(model, test) < 1.5


@ignore_short_history_warning
def test_each_unknown_unit_has_separate_ewma_state():
    model, frame = get_series_model_with_data()
    test = frame.with_columns(TIME + timedelta(days=1000))
    unknown_units = test.with_columns(unit="new " + pl.col("unit"))
    expected = model.predict(test, baseline="fleet")
    assert_frame_equal(model.predict(unknown_units, unknown="fleet"), expected, abs_tol=1e-3)


def test_time_state_round_trips_through_model_file_and_pickle(tmp_path):
    model, frame = get_series_model_with_data()
    test = select_days(frame, 70, 100)
    model.save(tmp_path / "model.mtl")
    for loaded_model in (mtl.load(tmp_path / "model.mtl"), pickle.loads(pickle.dumps(model))):
        assert loaded_model.forecast(test, 0.9).equals(model.forecast(test, 0.9))


def test_predict_expr_explain_and_evaluate_are_consistent():
    model, frame = get_series_model_with_data()
    test = select_days(frame, 70, 100)
    expected = model.predict(test)
    for equivalent_input in (test.lazy(), test.to_pandas(), test.with_columns(TIME.cast(str))):
        assert model.predict(equivalent_input).equals(expected)

    is_last_day = test["time"] >= get_series_timestamp(99)
    query = test.lazy().with_columns(model.expr()).filter(TIME.ge(get_series_timestamp(99)))
    last_day_predictions = query.collect(engine="streaming")["load_pred"]
    assert last_day_predictions.equals(expected["load_pred"].filter(is_last_day))
    explained_predictions = model.explain(test)["prediction"].to_numpy()
    assert explained_predictions == pytest.approx(expected["load_pred"], rel=1e-5)
    pooled_rmse = model.evaluate(test)["rmse"].pow(2).mean() ** 0.5
    assert pooled_rmse == pytest.approx(compute_prediction_rmse(test, expected, "load"))
    assert model.features == ("temp", "flow")


def test_predict_array_and_export_reject_model_with_time_features(tmp_path):
    model = get_series_model_with_data().model
    with pytest.raises(mtl.MtlError, match="needs each row's time"):
        model.predict_array([[0.0, 0.5]], "U0")
    with pytest.raises(mtl.MtlError, match="without time features, got memory=True"):
        model.export(tmp_path / "model.sql", table="rows")


def test_repr_rules_and_report_show_time_feature_names():
    model, frame = get_series_model_with_data()
    assert EWMA_FEATURE in repr(model)
    assert "hour of day" in str(model.rules()["premise"][0].to_list())
    assert EWMA_FEATURE in mtl.report.html(model, select_days(frame, 70, 100), neighbours=True)


def test_assess_and_compare_use_time_features():
    frame = get_series_model_with_data().frame
    options = {"by": "unit", "time": "time", "memory": True, "calendar": True}
    scores = mtl.assess(frame, "load", method=SERIES_FIT_OPTIONS["method"], **options).scores
    assert max(scores["rmse"].max(), scores["linear_rmse"].max()) < 3
    methods = {"auto": mtl.Auto(rules=2), "single": mtl.Descent(epochs=1)}
    comparison = mtl.compare(select_days(frame, 0, 20), "load", methods=methods, seeds=1, **options)
    assert np.abs(comparison.errors("auto")[0]).mean() < 3


def test_calendar_features_use_local_time_across_dst_transition():
    times = pl.datetime_range(
        datetime(2023, 2, 1), datetime(2023, 4, 30), "1h", eager=True, time_zone="Europe/Paris"
    )
    frame = pl.DataFrame({"time": times, "x": np.random.default_rng(0).normal(size=len(times))})
    frame = frame.with_columns(load=pl.col("x") + 9 * (TIME.dt.hour() * np.pi / 12).sin())
    winter, summer = frame.head(1200), frame.tail(600)
    model = mtl.fit(winter, "load", time="time", calendar=True, method=mtl.Auto(rules=2))
    expected = model.predict(summer)
    assert compute_prediction_rmse(summer, expected, "load") < 0.2
    for equivalent_time in (
        TIME.dt.convert_time_zone("UTC"),
        TIME.dt.replace_time_zone(None),
        TIME.dt.to_string("%FT%T%:z"),
    ):
        assert model.predict(summer.with_columns(equivalent_time)).equals(expected)


def test_effect_of_moveable_holiday_is_fitted():
    rng = np.random.default_rng(0)
    dates = pl.date_range(date(2015, 1, 1), date(2020, 12, 31), eager=True)
    day = pl.col("day").dt
    is_thanksgiving = (day.month() == 11) & (day.weekday() == 4) & day.day().is_between(22, 28)
    frame = pl.DataFrame({"day": dates, "x": rng.normal(size=len(dates))})
    frame = frame.join(pl.DataFrame({"unit": [1, 2, 3]}), how="cross")
    noise = pl.Series(rng.normal(size=frame.height))
    frame = frame.with_columns(
        load=100 + pl.col("x") - 30 * (day.weekday() > 5) - 60 * is_thanksgiving + noise
    )
    model = mtl.fit(frame.filter(day.year() < 2020), "load", "unit", time="day", calendar="US")
    assert compute_model_rmse(model, frame.filter(day.year() == 2020)) < 1.5


def test_zero_sentinel_does_not_apply_to_hour_of_day_and_null_time_warns():
    frame = make_hourly_fleet(20, daily_std=5)
    model = fit_series(frame, calendar=True, null_values=[0])
    assert model.predict(frame)["load_pred"].null_count() == 0
    with pytest.warns(mtl.MtlWarning, match='"time" is missing in 5 rows'):
        model.predict(frame.with_columns(pl.when(TIME.ne(get_series_timestamp(3))).then("time")))


def test_integer_time_supports_memory_but_not_calendar():
    frame = make_hourly_fleet(40, lagged_std=6)
    frame = frame.with_columns(time=pl.int_range(pl.len()).over("unit"))
    model = fit_series(frame.filter(TIME < 700), memory=True)
    assert compute_model_rmse(model, frame.filter(TIME >= 700)) < 1.1
    assert model.period == (0, 699)
    with pytest.raises(mtl.MtlError, match="calendar requires dates"):
        fit_series(frame, calendar=True)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_streamed_fit_matches_ewma_state_and_accuracy_of_in_memory_fit(
    limit_training_sample, limit_partition_size, is_shuffled
):
    # The cached model must be fitted before the limits are lowered.
    model, frame = get_series_model_with_data()
    limit_training_sample(3000, batch_rows=1000)
    limit_partition_size(20_000)
    train, test = select_days(frame, 0, 70), select_days(frame, 70, 100)
    train = shuffle_rows(train)[0] if is_shuffled else train.sort("time")
    streamed_model = fit_series(train.lazy(), memory=True, calendar=True)
    expected_state = model.arrays()["past.traces"]
    np.testing.assert_array_equal(streamed_model.arrays()["past.traces"], expected_state)
    for options in ({}, {"neighbours": True}):
        in_memory_rmse = compute_model_rmse(model, test, **options)
        assert compute_model_rmse(streamed_model, test, **options) < 1.07 * in_memory_rmse


def test_adapt_initialises_ewma_state_of_new_unit():
    model, frame = get_series_model_with_data()
    new_unit = frame.filter(unit="U1").with_columns(unit=pl.lit("new"))
    adapted_model = model.adapt(select_days(new_unit, 50, 70))
    assert compute_model_rmse(adapted_model, select_days(new_unit, 70, 100)) < 2.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": True, "time": None}, "memory requires timestamps"),
        ({"memory": [1, 6]}, "memory must be True or False"),
        ({"calendar": "Atlantis"}, "is an unknown country"),
        ({"calendar": 7}, "calendar must be True"),
    ],
)
def test_invalid_memory_or_calendar_argument_raises(options, message):
    with pytest.raises(mtl.MtlError, match=message):
        fit_series(make_hourly_fleet(20), **options)


@ignore_warning('"load" is missing')
@pytest.mark.parametrize("has_test_table", [False, True], ids=["holdout", "test_table"])
def test_holdout_scores_use_ewma_of_rows_without_target(has_test_table):
    sparse_load = pl.when(TIME.dt.hour() % 6 == 0).then("load")
    train, test = make_hourly_fleet(60, lagged_std=6).with_columns(sparse_load), None
    if has_test_table:
        train, test = select_days(train, 0, 48), select_days(train, 48, 60)
    method = SERIES_FIT_OPTIONS["method"]
    options = {"by": "unit", "time": "time", "memory": True, "test": test}
    scores = mtl.assess(train, "load", method=method, **options).scores
    comparison = mtl.compare(train, "load", methods={"a": method}, seeds=1, **options)
    rmses = [*scores["rmse"], *scores["linear_rmse"], *comparison.scores()["train_rmse"]]
    assert rmses == pytest.approx([1] * 15, abs=0.3)
    assert comparison.scores()["test_rmse"].to_list() == pytest.approx(scores["rmse"].to_list())


@pytest.mark.parametrize("by", ["rule", "feature"])
@pytest.mark.parametrize("neighbours", [False, True])
def test_explanation_of_selected_rows_uses_history_but_predicts_only_those_rows(by, neighbours):
    model, frame = get_series_model_with_data()
    test, row_indices = select_days(frame, 70, 72).reverse(), [3, 100]
    predictor = model.get_predictor(neighbours=neighbours).with_log()
    query = build_explanation_query(predictor, Table(test.lazy()), by, row_indices=row_indices)
    expected = model.explain(test, by=by, neighbours=neighbours)[row_indices]
    assert_frame_equal(query.collect(), expected)
    assert predictor.log.row_count == len(row_indices)


@ignore_short_history_warning
@pytest.mark.parametrize("time_zone", [None, "UTC", "America/Santiago"])
@pytest.mark.parametrize("time_unit", ["ms", "us", "ns"])
def test_datetimes_and_iso_strings_give_equal_predictions(time_zone, time_unit):
    time = TIME.dt.cast_time_unit(time_unit)
    if time_zone is not None:
        time = time.dt.replace_time_zone("UTC").dt.convert_time_zone(time_zone)
    frame = make_hourly_fleet(100, 2, daily_std=6).with_columns(time)
    model = fit_series(frame, method=mtl.Auto(rules=2), memory=True, calendar=True)
    test = frame.with_columns(pl.when(pl.int_range(pl.len()) != 5).then("time"))
    with pytest.warns(mtl.MtlWarning, match='"time" .* 1 row'):
        datetime_predictions = model.predict(test)
    with pytest.warns(mtl.MtlWarning, match='"time" .* 1 row'):
        string_predictions = model.predict(test.with_columns(TIME.dt.to_string("iso")))
    assert_frame_equal(datetime_predictions, string_predictions)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_calendar_supports_table_without_features(limit_training_sample, tmp_path, is_streamed):
    if is_streamed:
        limit_training_sample(3000)
    frame = make_hourly_fleet()
    noise = pl.Series(np.random.default_rng(0).normal(size=frame.height))
    is_working_hour = TIME.dt.hour().is_between(8, 17) & (TIME.dt.weekday() < 6)
    frame = frame.select("unit", "time", load=20 + 10 * is_working_hour + noise)
    train, test = select_days(frame, 0, 70), select_days(frame, 70, 100)
    roles = {"by": "unit", "time": "time"}
    with pytest.raises(mtl.MtlError, match=r"no feature.*calendar=True"):
        mtl.fit(train, "load", **roles)
    with pytest.raises(mtl.MtlError, match="no input to train on"):
        mtl.fit(select_days(frame, 0, 1), "load", **roles, calendar=True)
    with pytest.raises(mtl.MtlError, match="no feature to grade"):
        mtl.grey.relate(train, "load", **roles, calendar=True)

    mtl.fit(train.lazy(), "load", **roles, calendar=True).save(tmp_path / "model.mtl")
    model = mtl.load(tmp_path / "model.mtl")
    assert model.features == ()
    assert compute_prediction_rmse(test, model.predict(test.drop("load")), "load") < 1.3
    forecast_rows = select_days(frame, 77, 79)
    forecasts = model.update(select_days(frame, 70, 77)).forecast(forecast_rows.drop("load"))
    assert compute_prediction_rmse(forecast_rows, forecasts, "load") < 1.3
    contributions = model.explain(forecast_rows, by="feature")
    assert contributions.columns[4:] == ["hour of day", "day of week"]


def test_misspelled_keyword_argument_raises_with_suggestion():
    model, frame = get_series_model_with_data()
    with pytest.raises(TypeError, match="Did you mean 'neighbours'"):
        model.predict(frame, neighbors=True)
