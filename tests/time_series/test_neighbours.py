"""Predictions that are conditioned on the concurrent residuals of other units."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from support.datasets import shuffle_rows
from support.metrics import compute_coverage, compute_model_rmse, compute_prediction_rmse
from support.model_fixtures import ModelWithData, get_series_model_with_data
from support.time_series_datasets import (
    SERIES_FIT_OPTIONS,
    get_series_timestamp,
    make_hourly_fleet,
    select_days,
)
from support.warning_filters import ignore_no_neighbour_warning, ignore_outlier_warning

import mtl

SHARED_STD = 4


@cache
def get_correlated_model_with_data(unit_count=5, objective="mean"):
    """Return a model of 40 days of units that share an error, and the next 20 days of data."""
    frame = make_hourly_fleet(60, unit_count, shared_std=SHARED_STD)
    model = mtl.fit(select_days(frame, 0, 40), "load", objective=objective, **SERIES_FIT_OPTIONS)
    return ModelWithData(model, select_days(frame, 40, 60))


def replace_load(frame, predicate, value):
    return frame.with_columns(load=pl.when(predicate).then(value).otherwise("load"))


def compute_conditional_std(neighbour_count):
    """Return the exact error std of one unit, given the residuals of `neighbour_count` others."""
    return np.sqrt(1 + 1 / (1 / SHARED_STD**2 + neighbour_count))


def compute_mean_width(predictions):
    return (predictions["load_upper"] - predictions["load_lower"]).mean()


@pytest.mark.parametrize("unit_count", [2, 5, 40])
def test_error_and_interval_match_exact_conditional_distribution(unit_count):
    model, test = get_correlated_model_with_data(unit_count)
    predictions = model.predict(test, 0.9, neighbours=True)
    conditional_std = compute_conditional_std(unit_count - 1)
    rmse = compute_prediction_rmse(test, predictions, "load")
    assert rmse == pytest.approx(conditional_std, rel=0.08)
    assert compute_coverage(test, predictions, "load") == pytest.approx(0.9, abs=0.04)

    mean_width = compute_mean_width(predictions)
    assert mean_width == pytest.approx(2 * 1.645 * conditional_std, rel=0.15)
    width_ratio = mean_width / compute_mean_width(model.predict(test, 0.9))
    assert width_ratio == pytest.approx(conditional_std / compute_conditional_std(0), rel=0.2)


def test_uncorrelated_units_do_not_degrade_predictions_or_intervals():
    frame = make_hourly_fleet(25, 60)
    train, test = select_days(frame, 0, 10), select_days(frame, 10, 25)
    model = mtl.fit(train, "load", **SERIES_FIT_OPTIONS)
    predictions = model.predict(test, 0.9, neighbours=True)
    rmse = compute_prediction_rmse(test, predictions, "load")
    assert rmse < 1.02 * compute_model_rmse(model, test)
    assert 0.87 < compute_coverage(test, predictions, "load") < 0.93
    assert compute_mean_width(predictions) == pytest.approx(2 * 1.645, rel=0.1)


@pytest.mark.parametrize("unit_count", [5, 40])
@pytest.mark.parametrize("value", [None, 0.0, 130.0, 1e12])
def test_prediction_is_independent_of_target_of_same_unit(unit_count, value):
    model, test = get_correlated_model_with_data(unit_count)
    is_modified = test["unit"] == "U1"
    expected = model.predict(test, 0.9, neighbours=True)
    predictions = model.predict(replace_load(test, is_modified, value), 0.9, neighbours=True)
    assert predictions.filter(is_modified).equals(expected.filter(is_modified))


def test_prediction_is_independent_of_later_rows_and_row_order():
    model, frame = get_series_model_with_data()
    is_outage = (pl.col("unit") == "U0") & (pl.col("time") >= get_series_timestamp(79.95))
    test = replace_load(select_days(frame, 70, 100), is_outage, 0.0)
    test = pl.concat([test, test.gather_every(9).with_columns(pl.col("load") + 3)])
    expected = model.predict(test, 0.9, neighbours=True)

    shuffled, inverse_permutation = shuffle_rows(test)
    assert model.predict(shuffled, 0.9, neighbours=True)[inverse_permutation].equals(expected)
    is_early = test["time"] < get_series_timestamp(80)
    early_predictions = model.predict(test.filter(is_early), 0.9, neighbours=True)
    assert early_predictions.equals(expected.filter(is_early))


def test_prediction_uses_any_subset_of_neighbours():
    model, test = get_correlated_model_with_data()
    subset = test.filter(np.random.default_rng(0).random(test.height) < 0.6)
    with pytest.warns(mtl.MtlWarning, match="of 1,462 rows"):
        predictions = model.predict(subset, 0.9, neighbours=True)
    assert compute_prediction_rmse(subset, predictions, "load") < 1.7
    assert compute_coverage(subset, predictions, "load") == pytest.approx(0.9, abs=0.04)
    neighbour_counts = subset.select(pl.len().over("time") - 1).to_numpy()
    exact_width = 2 * 1.645 * compute_conditional_std(neighbour_counts).mean()
    assert compute_mean_width(predictions) == pytest.approx(exact_width, rel=0.15)


def test_prediction_without_neighbours_is_unconditional():
    model, test = get_correlated_model_with_data()
    single_unit = test.filter(unit="U2")
    with pytest.warns(mtl.MtlWarning, match="480 of 480 rows had no running neighbour"):
        predictions = model.predict(single_unit, 0.9, neighbours=True)
    assert predictions.equals(model.predict(single_unit, 0.9))


@ignore_outlier_warning
@pytest.mark.parametrize("objective", ["mean", "normal"])
@pytest.mark.parametrize(
    ("unit_count", "faulty_count", "output_fraction"),
    [pytest.param(2, 1, 0, marks=ignore_no_neighbour_warning), (4, 2, 0), (5, 1, 0.8), (40, 8, 0)],
)
def test_stopped_or_derated_units_do_not_bias_other_units(
    objective, unit_count, faulty_count, output_fraction
):
    model, test = get_correlated_model_with_data(unit_count, objective)
    is_faulty = test["unit"].is_in([f"U{index}" for index in range(faulty_count)])
    faulty_test = replace_load(test, is_faulty, output_fraction * pl.col("load"))
    predictions = model.predict(faulty_test, neighbours=True).filter(~is_faulty)
    healthy_rows = test.filter(~is_faulty)
    reference_rmse = compute_model_rmse(model, healthy_rows, neighbours=True)
    assert compute_prediction_rmse(healthy_rows, predictions, "load") < 1.05 * reference_rmse


def test_predict_expr_evaluate_and_explain_are_consistent():
    model, test = get_correlated_model_with_data()
    expected = model.predict(test, neighbours=True)
    assert model.predict(test.lazy(), neighbours=True).equals(expected)
    query = test.lazy().select(model.expr(neighbours=True))
    assert query.collect(engine="streaming").equals(expected)
    pooled_rmse = model.evaluate(test, neighbours=True)["rmse"].pow(2).mean() ** 0.5
    assert pooled_rmse == pytest.approx(compute_prediction_rmse(test, expected, "load"))
    contributions = model.explain(test, neighbours=True).select(
        "^contribution_.*$", "others", "clipping", "neighbours"
    )
    np.testing.assert_allclose(contributions.sum_horizontal(), expected["load_pred"], rtol=1e-5)


def test_neighbours_improve_each_target_of_descent_model():
    anticorrelated_load = make_hourly_fleet(30, shared_std=-4)["load"]
    frame = make_hourly_fleet(30, shared_std=4)
    frame = frame.with_columns(other=pl.col("load") + anticorrelated_load * 3)
    options = SERIES_FIT_OPTIONS | {"method": mtl.Descent(epochs=20)}
    model = mtl.fit(frame, ["other", "load"], **options)
    conditional_rmses = model.evaluate(frame, neighbours=True)["rmse"]
    assert (conditional_rmses < 0.8 * model.evaluate(frame, neighbours=False)["rmse"]).all()


def test_neighbours_require_target_and_time_columns():
    model, test = get_correlated_model_with_data()
    with pytest.raises(mtl.MtlError, match='target column "load"'):
        model.predict(test.drop("load"), neighbours=True)
    with pytest.raises(mtl.MtlError, match="needs each row's time"):
        model.predict_array([[0.0, 0.5]], "U0", neighbours=True)
    model_without_time = mtl.fit(test, "load", **SERIES_FIT_OPTIONS | {"time": None})
    with pytest.raises(mtl.MtlError, match=r"neighbours .* time=None"):
        model_without_time.predict(test, neighbours=True)
