"""Accuracy of the default settings on general tabular data with known regression functions."""

import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from support.metrics import compute_coverage, compute_model_rmse
from support.warning_filters import (
    OUTLIER_PATTERN,
    ignore_outlier_warning,
    ignore_short_history_warning,
)

import mtl


@pytest.fixture
def rng():
    return np.random.default_rng(15)


def make_three_unit_table(**columns):
    """Return `columns` with the rows assigned to the units 0, 1 and 2 in rotation."""
    return pl.DataFrame(columns).with_columns(unit=pl.int_range(pl.len()) % 3)


def fit_table(frame, **fit_options):
    return mtl.fit(frame, "y", by="unit" if "unit" in frame.columns else None, **fit_options)


def predict_target(model, frame):
    return model.predict(frame)["y_pred"].to_numpy()


def predict_points(model, unit=0, **features):
    return predict_target(model, pl.DataFrame({"unit": unit} | features))


def compute_pump_curve(speed):
    return 100 / (1 + np.exp(5 - 1.2 * speed))


def make_pump(rng, unit, row_count, scale=1.0, intercept=0.0, max_speed=10):
    """Return one unit whose target increases with `speed` and saturates at 100 times `scale`."""
    speed = rng.uniform(0, max_speed, row_count)
    flow = compute_pump_curve(speed) + rng.normal(0, 1.5, row_count)
    return pl.DataFrame({"unit": unit, "speed": speed, "y": intercept + scale * flow})


@pytest.fixture(scope="module")
def pump_fleet():
    rng = np.random.default_rng(1)
    return pl.concat(make_pump(rng, f"P{index}", 600, 1 + index / 50) for index in range(5))


@pytest.fixture(scope="module")
def pump_model(pump_fleet):
    return fit_table(pump_fleet)


SKEWED_TARGET_GENERATORS = {
    "snow": lambda rng, x: (rng.random(len(x)) < 0.3 * x) * rng.exponential(12, len(x)),
    "repairs": lambda rng, x: (1 + x) * rng.pareto(2.5, len(x)),
    "faults": lambda rng, x: rng.poisson(0.05 + 0.3 * x**2),
    "closed_days": lambda rng, x: (rng.random(len(x)) > 0.2) * rng.normal(300 + 90 * x, 5),
    "total_losses": lambda rng, x: np.where(
        rng.random(len(x)) < 0.005, 9e4, (rng.random(len(x)) < x / 4) * rng.gamma(2, 900, len(x))
    ),
}


@pytest.mark.parametrize("target_name", SKEWED_TARGET_GENERATORS)
def test_predictions_sum_to_total_of_skewed_target(target_name, rng):
    x = rng.random(4000)
    frame = make_three_unit_table(x=x, y=SKEWED_TARGET_GENERATORS[target_name](rng, x))
    predicted_total = predict_target(fit_table(frame), frame).sum()
    assert predicted_total == pytest.approx(frame["y"].sum(), rel=0.02)


@pytest.mark.parametrize("outlier_std", [0, 1e7], ids=["constant", "varying"])
def test_out_of_range_target_values_are_excluded_and_counted(outlier_std, rng):
    x = rng.uniform(0, 5, 2000)
    y = 20 - 2 * x + rng.normal(0, 0.5, 2000)
    y[::100] = 4e8 + rng.normal(0, outlier_std, 20)
    with pytest.warns(mtl.MtlWarning, match='("y" has the value .*|the target) in 20 rows'):
        model = fit_table(make_three_unit_table(x=x, y=y))
    assert predict_points(model, x=[2.0]) == pytest.approx(16, abs=0.2)
    assert model.training.choice.outliers == 20


def test_boolean_target_gives_calibrated_probability(rng):
    x = rng.uniform(-2, 2, 5000)
    probability = 0.05 + 0.9 / (1 + np.exp(-3 * x))
    frame = make_three_unit_table(x=x, y=rng.random(5000) < probability)
    model = fit_table(frame)
    assert compute_model_rmse(model, frame.with_columns(truth=probability), "truth") < 0.03
    assert all(0 <= prediction <= 1 for prediction in predict_points(model, x=[-4.0, 4.0]))
    assert model.evaluate(frame)["bias"].abs().max() < 0.02


@pytest.mark.parametrize("noise_std", [0, 0.05])
@pytest.mark.parametrize(
    "x", [np.linspace(-1, 1, 1500), np.arange(1500) / 750], ids=["centred", "nonnegative"]
)
def test_units_with_opposite_slopes_are_both_fitted(x, noise_std, rng):
    unit = np.arange(1500) % 2
    frame = pl.DataFrame({"unit": unit, "x": x, "truth": x * (1 - 2 * unit)})
    train = frame.with_columns(y=pl.col("truth") + rng.normal(0, noise_std, 1500))
    assert compute_model_rmse(fit_table(train, features=["x"]), frame, "truth") < 0.02


@ignore_outlier_warning
@ignore_short_history_warning
def test_poorly_identified_unit_scales_do_not_destabilise_random_effects(rng):
    unit, x = np.repeat([0, 1], 150), rng.normal(size=300)
    y = (50 + x) * (1 + 3 * unit) + rng.normal(0, 0.1, 300)
    frame = pl.DataFrame({"unit": unit, "t": np.arange(300) % 150, "x": x, "y": y, "on": x > 0.5})
    options = {"by": "unit", "time": "t", "memory": True, "method": mtl.Auto(rules=2)}
    for seed in range(25):
        model = mtl.fit(frame, ["on", "y"], objective="normal", seed=seed, **options)
        assert model.evaluate(frame).filter(target="y")["rmse"].max() < 0.2


def test_constant_fleet_function_keeps_unit_scales_bounded(rng):
    unit, x = np.arange(1500) % 2, rng.normal(size=1500)
    frame = pl.DataFrame({"unit": unit, "x": x, "y": x * (1 - 2 * unit)})
    for seed in range(5):
        model = fit_table(frame, method=mtl.Auto(rules=4), seed=seed)
        assert model.arrays()["network.scales"][:, 1].max() < 2
        assert compute_model_rmse(model, frame) < 0.01


def test_noiseless_lookup_table_is_not_treated_as_duplicate_rows(rng):
    band = rng.integers(5, size=1500)
    y = np.array([1.0, 5, 2, 9, 3])[band]
    frame = pl.DataFrame({"unit": np.arange(1500) % 30, "band": band, "y": y})
    model = fit_table(frame, features=["band"], categorical=["band"])
    assert compute_model_rmse(model, frame) < 0.05


def test_linear_trend_is_extrapolated_within_its_interval(rng):
    x = rng.uniform(20, 40, 2000)
    model = fit_table(make_three_unit_table(x=x, y=90 - 2 * x + rng.normal(0, 1, 2000)))
    predictions = model.predict(pl.DataFrame({"unit": 0, "x": [5.0, 55.0]}), interval=0.9)
    # Each point is 15 outside the training range. Its interval allows for a trend that ends at the
    # boundary, so the half-width is approximately the extrapolated change.
    extrapolated_change = 2 * 15
    for (prediction, lower, upper), expected in zip(predictions.rows(), (80, -20), strict=True):
        assert prediction == pytest.approx(expected, abs=5)
        assert lower < expected < upper
        assert (upper - lower) / 2 < 1.25 * extrapolated_change


def test_saturated_function_is_extrapolated_as_constant(pump_model):
    predictions = predict_points(pump_model, "P0", speed=[12.0, 15.0])
    assert predictions == pytest.approx([100, 100], rel=0.06)


def test_prediction_is_not_clipped_to_training_range_of_unit(pump_fleet, rng):
    model = fit_table(pl.concat([pump_fleet, make_pump(rng, "idle", 600, max_speed=4)]))
    assert predict_points(model, "idle", speed=[9.0]) == pytest.approx(100, rel=0.08)


@pytest.mark.parametrize("row_count", [10, 200])
def test_low_speed_rows_of_new_unit_are_no_worse_than_fleet_baseline(
    pump_fleet, pump_model, row_count, rng
):
    # The error of one small sample has a high variance, so the errors are aggregated over the
    # range of scales in the fleet.
    baseline_rmses, adapted_rmses, refitted_rmses = [], [], []
    for scale in np.linspace(1, 1.08, 9):
        train = make_pump(rng, "new", row_count, scale, max_speed=2.5)
        test = make_pump(rng, "new", 1000, scale)
        baseline_rmses.append(compute_model_rmse(pump_model, test, unknown="fleet"))
        adapted_rmses.append(compute_model_rmse(pump_model.adapt(train), test))
        refitted_rmses.append(compute_model_rmse(fit_table(pl.concat([pump_fleet, train])), test))
    for rmses in (adapted_rmses, refitted_rmses):
        assert np.mean(rmses) < 1.1 * np.mean(baseline_rmses)
        assert np.max(rmses) < 1.25 * np.max(baseline_rmses)


@pytest.mark.parametrize(("scale", "intercept"), [(0.3, 0), (1.4, 0), (5, 0), (1, 70)])
@pytest.mark.parametrize("unit", ["new", "P2"])
def test_adapt_estimates_unit_scale_and_intercept(pump_model, unit, scale, intercept, rng):
    model = pump_model.adapt(make_pump(rng, unit, 300, scale, intercept), replace=True)
    test = make_pump(rng, unit, 1000, scale, intercept)
    assert compute_model_rmse(model, test) < 1.3 * 1.5 * scale


def test_four_row_units_of_different_scales_have_bounded_relative_error(rng):
    scales = 10 ** rng.uniform(0, 4, 60)

    def make_table(rows_per_unit):
        unit = np.repeat(np.arange(60), rows_per_unit)
        x = rng.uniform(2, 3, len(unit))
        y = scales[unit] * x * rng.normal(1, 0.03, len(unit))
        return pl.DataFrame({"unit": unit, "x": x, "y": y})

    test, train = make_table(20), make_table(4)
    relative_errors = predict_target(fit_table(train), test) / test["y"].to_numpy() - 1
    assert np.abs(relative_errors).max() < 0.5


def test_rare_regime_that_depends_on_feature_is_fitted(rng):
    x, z = rng.normal(size=(2, 6000))
    y = z - 40 * (x < -2.3) + rng.normal(0, 0.3, 6000)
    model = fit_table(make_three_unit_table(x=x, z=z, y=y))
    assert predict_points(model, x=[-2.8, -1.5], z=0.0) == pytest.approx([-40, 0], abs=5)


def test_fit_uses_rows_with_missing_features(rng):
    x = rng.normal(size=(2000, 20))
    complete = pl.DataFrame(x).with_columns(y=x[:, :3].sum(1) + rng.normal(0, 0.2, 2000))
    incomplete = pl.DataFrame(np.where(rng.random(x.shape) < 0.15, np.nan, x))
    with pytest.warns(mtl.MtlWarning, match="lack a feature are used for training"):
        model = fit_table(incomplete.with_columns(complete["y"]))
    assert model.training.rows == (2000,)
    assert len(model.training.incomplete) == 20
    assert compute_model_rmse(model, complete) < 0.3


def test_adapt_accepts_unit_with_all_null_feature(rng):
    def make_unit(unit, intercept):
        x, z = rng.normal(size=(2, 400))
        return pl.DataFrame({"unit": unit, "x": x, "z": z, "y": intercept + 3 * x + z / 10})

    fleet_model = fit_table(pl.concat(make_unit(str(index), index / 5) for index in range(4)))
    with pytest.warns(mtl.MtlWarning, match='"z" .* 400 rows'):
        model = fleet_model.adapt(make_unit("new", 4).with_columns(z=None))
    assert model.training.rows[-1] == 400
    assert compute_model_rmse(model, make_unit("new", 4)) < 0.3


def test_default_features_include_predictive_counters_and_flags(rng):
    age = np.tile(np.arange(150), 12)
    is_coated, is_wet = rng.random((2, 1800)) < 0.4
    frame = pl.DataFrame(
        {
            "unit": np.repeat(np.arange(12), 150),
            "age": age,
            "coated": is_coated,
            "wet": np.where(is_wet, "yes", "no"),
            "y": (age - 50) ** 2 / 1000 + 3 * is_coated - 2 * is_wet + rng.normal(0, 0.2, 1800),
        }
    ).with_row_index("n")
    with pytest.warns(mtl.MtlWarning, match='Excluded: "n" is a row counter'):
        model = fit_table(frame)
    assert model.features == ("age", "coated", "wet")
    assert compute_model_rmse(model, frame) < 0.25


@pytest.mark.parametrize("level_count", [12, 3000])
def test_zero_padded_digits_are_categorical(level_count, rng):
    effects = rng.normal(size=level_count)

    def make_table():
        level_indices = rng.permutation(12_000) % level_count
        x = rng.normal(size=12_000)
        y = effects[level_indices] + x + rng.normal(0, 0.2, 12_000)
        return pl.DataFrame({"zip": np.char.zfill(level_indices.astype(str), 5), "x": x, "y": y})

    train, test = make_table(), make_table()
    assert compute_model_rmse(fit_table(train, method=mtl.Auto(rules=2)), test) < 0.3


def test_feature_that_is_constant_except_in_one_row_gets_no_slope(rng):
    x = rng.random(1500)
    y = 2 * x + rng.normal(0, 0.05, 1500)
    valve = np.where(np.arange(1500) == 900, 49.9, 50.0)
    model = fit_table(make_three_unit_table(x=x, valve=valve, y=y))
    assert predict_points(model, x=[0.5], valve=[45.0]) == pytest.approx(1, abs=0.05)


def test_triplicated_table_does_not_cause_overfitting(rng):
    def make_table(row_count):
        x = rng.uniform(-3, 3, row_count)
        truth = np.abs(x)
        return make_three_unit_table(x=x, truth=truth, y=truth + rng.normal(0, 0.7, row_count))

    train, test = make_table(240), make_table(2000)
    original_rmse, triplicated_rmse = (
        compute_model_rmse(fit_table(pl.concat([train] * copy_count), features="x"), test, "truth")
        for copy_count in (1, 3)
    )
    assert triplicated_rmse < 1.1 * original_rmse


def test_two_relevant_features_are_fitted_among_150(rng):
    def make_table():
        x = rng.normal(size=(2000, 150))
        y = 3 * np.tanh(x[:, 70]) + x[:, 9] ** 2 + rng.normal(0, 0.3, 2000)
        return pl.DataFrame(x).with_columns(y=y)

    train, test = make_table(), make_table()
    assert compute_model_rmse(fit_table(train), test) < 0.5


def test_interval_from_thirty_rows_reaches_high_nominal_coverage(rng):
    def make_table(row_count):
        x = rng.random(row_count)
        return pl.DataFrame({"x": x, "y": x + rng.normal(0, 0.1, row_count)})

    coverages, widths = [], []
    for _ in range(8):
        model, test = fit_table(make_table(30)), make_table(2000)
        predictions = model.predict(test, interval=0.999)
        coverages.append(model.evaluate(test, interval=0.999)["coverage"].item())
        widths.append((predictions["y_upper"] - predictions["y_lower"]).mean())
    assert np.mean(coverages) > 0.995
    assert min(coverages) > 0.98
    # The level exceeds the resolution of 30 residuals, so the extrapolated tail is conservative.
    exact_width = 2 * 3.29 * 0.1
    assert exact_width < np.mean(widths) < 4.5 * exact_width


@pytest.mark.parametrize(
    ("bounds", "expected"), [(None, 0), ((None, None), -5), ((None, 9), -5), ((-2, None), -2)]
)
def test_inferred_lower_bound_applies_unless_bounds_are_specified(bounds, expected, rng):
    x = rng.uniform(0.3, 10, 2000)
    y = np.maximum(x + rng.normal(0, 0.7, 2000), 0)
    model = fit_table(make_three_unit_table(x=x, y=y), bounds=bounds, method=mtl.Auto(rules=1))
    assert predict_points(model, x=[-5.0]) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize("bounds", [(None, 60), (30, None), (30, 60)])
def test_bounds_inside_target_range_clip_without_biasing_predictions(pump_fleet, bounds):
    speeds = np.array([1.0, 3.9, 4.2, 9.0])
    predictions = predict_points(fit_table(pump_fleet, bounds=bounds), "P0", speed=speeds)
    assert predictions == pytest.approx(np.clip(compute_pump_curve(speeds), *bounds), abs=3)


def test_predicted_total_includes_rare_large_losses(rng):
    x, is_loss = rng.random(4000), rng.random(4000) < 0.03
    y = np.where(is_loss, -rng.lognormal(6, 1, 4000), rng.normal(40 + 30 * x, 3))
    frame = make_three_unit_table(x=x, y=y)
    predicted_total = predict_target(fit_table(frame), frame).sum()
    assert predicted_total == pytest.approx(frame["y"].sum(), rel=0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_DATA as enforced by Linux")
@pytest.mark.parametrize(
    ("limit_gib", "feature_count", "expected_output"), [(2, 5, "fitted"), (1, 30, "GiB is free")]
)
def test_many_small_units_fit_within_memory_limit_or_raise(
    limit_gib, feature_count, expected_output
):
    script = f"""
import resource; resource.setrlimit(resource.RLIMIT_DATA, ({limit_gib} << 30,) * 2)
import mtl, numpy as np, polars as pl
mtl.set_threads(2)
x = np.random.default_rng(0).normal(size=(120_000, {feature_count}))
frame = pl.DataFrame(x).with_columns(unit=np.arange(120_000) // 2, y=np.abs(x[:, 0]) + x[:, 1])
try:
    mtl.fit(frame, "y", by="unit")
    print("fitted")
except mtl.MtlError as error:
    print(error)
"""
    environment = os.environ | {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert expected_output in process.stdout.decode(), process.stderr.decode()


def make_rare_events(rng, row_count):
    x = rng.normal(size=(row_count, 3))
    probability = 1 / (1 + np.exp(6 - 1.5 * x[:, 0]))
    y = rng.random(row_count) < probability
    return make_three_unit_table(a=x[:, 0], b=x[:, 1], c=x[:, 2], truth=probability, y=y)


def make_claims(rng, row_count):
    """Return rare lognormal claims with a mean size of 1, so `truth` is the claim probability."""
    x = rng.normal(size=(row_count, 3))
    probability = 1 / (1 + np.exp(4 - x[:, 0]))
    y = (rng.random(row_count) < probability) * rng.lognormal(-0.5, 1, row_count)
    return make_three_unit_table(a=x[:, 0], b=x[:, 1], c=x[:, 2], truth=probability, y=y)


def compute_relative_rmse(train, test):
    """Return the RMSE against `truth` of a fit to `train`, relative to the best constant's RMSE."""
    model = fit_table(train, features=["a", "b", "c"])
    return compute_model_rmse(model, test, "truth") / test["truth"].std()


@pytest.mark.parametrize(
    ("row_count", "mean_limit", "max_limit"), [(2000, 1.0, 1.25), (20_000, 0.5, 0.5)]
)
def test_rare_event_probability_is_more_accurate_than_base_rate(
    rng, row_count, mean_limit, max_limit
):
    test = make_rare_events(rng, 20_000)
    errors = [compute_relative_rmse(make_rare_events(rng, row_count), test) for _ in range(3)]
    assert np.mean(errors) < mean_limit
    assert np.max(errors) < max_limit


def test_rare_large_claims_are_not_overfitted(rng):
    test = make_claims(rng, 20_000)
    errors = [compute_relative_rmse(make_claims(rng, 10_000), test) for _ in range(3)]
    assert np.mean(errors) < 0.6
    assert np.max(errors) < 0.8


def test_adapt_on_rows_below_cut_in_speed_is_no_worse_than_fleet_baseline():
    preset = mtl.presets.load("wind")
    is_new_unit = pl.col("turbine") == "R80736"
    fleet_rows, test = preset.train.filter(~is_new_unit), preset.test.filter(is_new_unit)
    fleet_model = mtl.fit(fleet_rows, "power", by="turbine", features=["wind_speed"])
    baseline_rmse = fleet_model.evaluate(test, unknown="fleet")["rmse"].item()
    low_wind_rows = preset.train.filter(is_new_unit, pl.col("wind_speed") < 3.3)
    for offset in range(0, 600, 20):
        model = fleet_model.adapt(low_wind_rows.slice(offset, 5 + offset % 3 * 15))
        assert model.evaluate(test)["rmse"].item() < 1.15 * baseline_rmse


def make_solar_fleet(rng, row_count, daylight_hours):
    """Return hourly rows whose target is 0 at night and has 4% multiplicative noise by day."""
    row_indices = np.arange(row_count)
    sun = np.where(row_indices // 3 % 24 < daylight_hours, rng.uniform(0.1, 1, row_count), 0)
    truth = 500 * sun * (1 + 0.3 * (row_indices % 3))
    return make_three_unit_table(sun=sun, truth=truth, y=truth * rng.normal(1, 0.04, row_count))


@ignore_outlier_warning
@pytest.mark.parametrize("objective", ["mean", "normal"])
@pytest.mark.parametrize("daylight_hours", [5, 12])
def test_zero_night_rows_do_not_degrade_daytime_fit_or_intervals(rng, objective, daylight_hours):
    train, test = make_solar_fleet(rng, 6000, daylight_hours), make_solar_fleet(rng, 6000, 24)
    model = fit_table(train, features=["sun"], objective=objective)
    assert compute_model_rmse(model, test, "truth") < 5

    predictions = model.predict(test, 0.9)
    assert 0.86 < compute_coverage(test, predictions, "y") < 0.95
    exact_width = 2 * 1.645 * 0.04 * test["truth"].mean()
    assert 0.9 < (predictions["y_upper"] - predictions["y_lower"]).mean() / exact_width < 1.7


def test_normal_objective_excludes_outages_in_majority_of_high_irradiance_rows(rng):
    frame = make_solar_fleet(rng, 6000, 24)
    is_outage = (pl.col("unit") == 1) & (pl.col("sun") > 0.6) & pl.Series(rng.random(6000) < 0.8)
    train = frame.with_columns(y=pl.when(is_outage).then(0).otherwise("y"))
    with pytest.warns(mtl.MtlWarning, match=OUTLIER_PATTERN):
        model = fit_table(train, features=["sun"], objective="normal")
    assert compute_model_rmse(model, frame, "truth") < 8


@ignore_outlier_warning
def test_normal_objective_does_not_exclude_scheduled_closure_as_downtime(rng):
    unit, day, x = np.arange(5600) % 8, np.arange(5600) // 8 % 7, rng.normal(size=5600)
    truth = (100 + 10 * x + 8 * day) * ((unit > 0) | (day < 6))
    frame = pl.DataFrame({"unit": unit, "day": day, "x": x, "y": truth * rng.normal(1, 0.05, 5600)})
    model = fit_table(frame, categorical=["day"], objective="normal")
    assert abs(predict_target(model, frame.filter(unit=0, day=6)).mean()) < 5


def test_short_heavy_tailed_panel_is_fitted_better_than_by_unit_means(rng):
    unit = np.repeat(np.arange(500), 6)
    x, intercept = rng.normal(size=3000), rng.normal(1.6, 0.35, 500)[unit]
    noise = 0.15 * rng.normal(size=3000) - (rng.random(3000) < 0.03) * rng.uniform(1, 5, 3000)
    frame = pl.DataFrame({"unit": unit, "x": x, "truth": intercept + 0.1 * x + noise.mean()})
    frame = frame.with_columns(y=pl.col("truth") + (noise - noise.mean()))
    unit_mean_rmse = frame.select((pl.col("y").mean().over("unit") - pl.col("truth")).std()).item()
    assert compute_model_rmse(fit_table(frame, features=["x"]), frame, "truth") < unit_mean_rmse
