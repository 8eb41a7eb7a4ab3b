"""Prediction intervals, imputation of missing features, and adaptation to new units."""

from functools import cache
from statistics import NormalDist

import numpy as np
import polars as pl
import pytest
from support.metrics import compute_coverage, compute_model_rmse

import mtl


def compute_noise_std(load):
    return 0.3 + 0.3 * np.asarray(load)


def make_heteroscedastic_fleet(rows_per_unit, gains=(1.0, 0.9, 1.1), seed=0, first_unit=0):
    """Return one unit per gain. The noise increases with `load`, and `heat` is a proxy for it."""
    rng = np.random.default_rng(seed)
    unit_indices = np.repeat(np.arange(len(gains)), rows_per_unit)
    load, other = rng.uniform(0, 10, (2, len(unit_indices)))
    heat = 3 * load + rng.normal(0, 2, len(unit_indices))
    unscaled_target = load**2 + 10 * np.sin(other / 2) + rng.normal(0, compute_noise_std(load))
    y = unscaled_target * np.array(gains)[unit_indices]
    unit = unit_indices + first_unit
    return pl.DataFrame({"unit": unit, "load": load, "heat": heat, "other": other, "y": y})


@cache
def get_fleet_model(method_name="auto"):
    method = mtl.Auto(8) if method_name == "auto" else method_name
    return mtl.fit(make_heteroscedastic_fleet(1500), "y", by="unit", method=method)


def predict_intervals(model, frame, level=0.9, **predict_options):
    """Return predictions with intervals, and assert that each interval contains its prediction."""
    predictions = model.predict(frame, interval=level, **predict_options)
    assert predictions["y_pred"].is_between(predictions["y_lower"], predictions["y_upper"]).all()
    return predictions


def compute_width_ratio(predictions, error_stds, level=0.9):
    """Return the mean interval width, relative to that of exact intervals for normal errors."""
    exact_width = 2 * NormalDist().inv_cdf((1 + level) / 2) * np.mean(error_stds)
    return (predictions["y_upper"] - predictions["y_lower"]).to_numpy().mean() / exact_width


# The intervals of "jgda" also have to cover its larger approximation error.
@pytest.mark.parametrize(("method_name", "max_width_ratio"), [("auto", 1.25), ("jgda", 2.0)])
@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_intervals_have_nominal_coverage_and_near_exact_width(method_name, max_width_ratio, level):
    test = make_heteroscedastic_fleet(2000, seed=1)
    predictions = predict_intervals(get_fleet_model(method_name), test, level)
    tolerance = 0.1 * np.sqrt(level * (1 - level)) + 0.003
    assert compute_coverage(test, predictions, "y") == pytest.approx(level, abs=tolerance)
    width_ratio = compute_width_ratio(predictions, compute_noise_std(test["load"]), level)
    assert 0.9 < width_ratio < max_width_ratio


def test_interval_width_increases_with_noise_and_extrapolation():
    frame = pl.DataFrame(
        {"unit": 0, "load": [1.0, 9.0, 1.0], "heat": [3.0, 27.0, 120.0], "other": 5.0}
    )
    with pytest.warns(mtl.MtlWarning, match='"heat" .* 1 row'):
        predictions = predict_intervals(get_fleet_model(), frame)
    widths = predictions["y_upper"] - predictions["y_lower"]
    low_noise_width, high_noise_width, extrapolated_width = widths
    assert high_noise_width == pytest.approx(2 * 1.645 * 3.0, rel=0.3)
    assert low_noise_width < 0.4 * high_noise_width
    assert 2 * low_noise_width < extrapolated_width < np.inf


def test_unit_with_three_rows_gets_pooled_intervals():
    train = make_heteroscedastic_fleet([1000, 1000, 3], gains=(1, 1, 1))
    test = make_heteroscedastic_fleet(1000, gains=(1,), seed=1, first_unit=2)
    predictions = predict_intervals(mtl.fit(train, "y", by="unit", method=mtl.Auto(8)), test)
    assert 0.8 < compute_coverage(test, predictions, "y") < 0.96
    assert 0.85 < compute_width_ratio(predictions, compute_noise_std(test["load"])) < 1.4


@pytest.mark.parametrize("method_name", ["auto", "jgda"])
def test_missing_feature_is_imputed_from_correlated_features(method_name):
    model, test = get_fleet_model(method_name), make_heteroscedastic_fleet(1000, seed=1)
    incomplete = test.with_columns(load=None)
    with pytest.warns(mtl.MtlWarning, match='"load" .* 3,000 rows'):
        assert model.predict(incomplete)["y_pred"].null_count() == test.height
    with pytest.warns(mtl.MtlWarning, match='"load" .* 3,000 rows'):
        imputed_rmse = compute_model_rmse(model, incomplete, missing="infer")
    mean_filled_rmse = compute_model_rmse(model, test.with_columns(load=5.0))
    assert imputed_rmse < 0.6 * mean_filled_rmse


def test_imputation_widens_intervals_of_incomplete_rows_only():
    model, test = get_fleet_model(), make_heteroscedastic_fleet(1000, seed=1)
    is_missing = np.arange(test.height) % 2 == 0
    incomplete = test.with_columns(load=pl.when(~pl.Series(is_missing)).then(pl.col("load")))
    with pytest.warns(mtl.MtlWarning, match='"load" .* 1,500 rows'):
        predictions = predict_intervals(model, incomplete, missing="infer")
    assert predictions.filter(~is_missing).equals(
        model.predict(test.filter(~is_missing), interval=0.9)
    )

    imputed_rows, imputed_predictions = test.filter(is_missing), predictions.filter(is_missing)
    assert 0.86 < compute_coverage(imputed_rows, imputed_predictions, "y") < 0.96
    # Given `heat`, `load` has a standard deviation of 2/3, and dy/dload is 2 * load.
    load = imputed_rows["load"].to_numpy()
    error_stds = np.hypot(2 * load * 2 / 3, compute_noise_std(load))
    assert 0.8 < compute_width_ratio(imputed_predictions, error_stds) < 1.25


def test_row_without_any_feature_is_not_imputed():
    frame = make_heteroscedastic_fleet(1).with_columns(load=None, heat=None, other=None)
    with pytest.warns(mtl.MtlWarning, match="3 of 3 rows"):
        assert get_fleet_model().predict(frame, missing="infer")["y_pred"].null_count() == 3


@pytest.mark.parametrize("gain", [0.8, 0.001])
def test_adapt_fits_new_unit_from_fifty_rows_and_preserves_other_units(gain):
    model = get_fleet_model()
    adapted_model = model.adapt(make_heteroscedastic_fleet(50, (gain,), seed=2, first_unit=7))
    test = make_heteroscedastic_fleet(2000, (gain,), seed=3, first_unit=7)
    noise_stds = gain * compute_noise_std(test["load"])
    assert compute_model_rmse(adapted_model, test) < 1.3 * np.sqrt(np.mean(noise_stds**2))
    predictions = predict_intervals(adapted_model, test)
    assert 0.84 < compute_coverage(test, predictions, "y") < 0.96
    assert 0.8 < compute_width_ratio(predictions, noise_stds) < 1.3

    assert adapted_model.units == ("0", "1", "2", "7")
    assert model.units == ("0", "1", "2")
    existing_units = make_heteroscedastic_fleet(200, seed=1)
    for options in ({}, {"baseline": "fleet"}):
        expected = model.predict(existing_units, interval=0.9, **options)
        assert adapted_model.predict(existing_units, interval=0.9, **options).equals(expected)


def test_adapt_skips_existing_unit_with_warning_unless_replace_is_set():
    model, frame = get_fleet_model(), make_heteroscedastic_fleet(100, gains=(0.7,), seed=2)
    with pytest.warns(mtl.MtlWarning, match="already has unit 0"):
        assert model.adapt(frame).predict(frame).equals(model.predict(frame))
    replaced_rmse = compute_model_rmse(model.adapt(frame, replace=True), frame)
    assert replaced_rmse < 0.2 * compute_model_rmse(model, frame)


def test_adapt_requires_auto_method():
    with pytest.raises(mtl.MtlError, match='method "auto"'):
        get_fleet_model("jgda").adapt(make_heteroscedastic_fleet(10, first_unit=7))
