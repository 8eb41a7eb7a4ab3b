"""The default trainer, on synthetic fleets with known regression functions."""

import numpy as np
import polars as pl
import pytest
from support.warning_filters import OUTLIER_PATTERN, ignore_outlier_warning

import mtl

RATED_POWER = 2050.0
FEATURES = ["speed", "temperature"]


def compute_power_curve(speed):
    return RATED_POWER / (1 + np.exp(-0.8 * (speed - 9)))


def make_turbines(rows_per_unit, gains=(1.0, 1.0, 1.0), seed=0):
    """Return one turbine per gain. The column `truth` is `power` without its noise."""
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(len(gains)), rows_per_unit)
    gain = np.array(gains)[unit]
    speed = 8 * rng.weibull(2, len(unit))
    power = (compute_power_curve(speed) + rng.normal(0, 30, len(unit))) * gain
    return pl.DataFrame(
        {
            "unit": unit,
            "speed": speed,
            "temperature": rng.normal(10, 7, len(unit)),
            "power": power,
            "truth": compute_power_curve(speed) * gain,
        }
    )


def fit_turbines(frame, target="power", **fit_options):
    return mtl.fit(frame, target, by="unit", features=FEATURES, **fit_options)


def compute_unit_rmses(model, frame, prediction_column="power_pred", **predict_options):
    """Return the RMSE against `truth` of each unit, in the order of the unit labels."""
    errors = model.predict(frame, **predict_options)[prediction_column] - frame["truth"]
    mean_squares = frame.select("unit", mse=errors**2).group_by("unit").mean().sort("unit")
    return mean_squares["mse"].sqrt().to_numpy()


def test_fit_recovers_power_curve_and_reports_rule_count_and_progress():
    progress_fractions = []
    model = fit_turbines(make_turbines(800), progress=progress_fractions.append)
    assert compute_unit_rmses(model, make_turbines(500, seed=1)).max() < 10
    assert model.training.choice.rules == len(model.arrays()["network.centres"])
    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1


def test_linear_target_selects_few_rules():
    noise = pl.col("power") - pl.col("truth")
    frame = make_turbines(300).with_columns(power=noise + 40 * pl.col("speed"))
    assert fit_turbines(frame).training.choice.rules <= 4


def test_increasing_function_is_extrapolated_up_to_bounds():
    train = make_turbines(600).filter(pl.col("speed") < 10)
    high_speeds = pl.DataFrame({"unit": 0, "speed": [12.0, 18.0, 25.0, 35.0], "temperature": 10.0})
    unbounded_model = fit_turbines(train, method=mtl.Auto(rules=4))
    bounded_model = fit_turbines(train, bounds=(0, RATED_POWER), method=mtl.Auto(rules=4))

    with pytest.warns(mtl.MtlWarning, match='"speed" .* 2 rows'):
        unbounded = unbounded_model.predict(high_speeds)
    with pytest.warns(mtl.MtlWarning, match='"speed" .* 2 rows'):
        bounded = bounded_model.predict(high_speeds, interval=0.9)
    assert unbounded["power_pred"].min() > train["power"].max()
    assert train["power"].max() < bounded["power_pred"].max() <= RATED_POWER
    assert bounded["power_upper"].max() <= RATED_POWER
    assert bounded["power_lower"].min() >= 0


def test_pooling_halves_error_of_unit_with_fifteen_rows():
    gains = (1.0, 0.95, 0.9)
    train, test = make_turbines([800, 800, 15], gains), make_turbines(500, gains, seed=1)
    pooled_rmse = compute_unit_rmses(fit_turbines(train), test)[2]
    unpooled_rmse = compute_unit_rmses(fit_turbines(train.filter(unit=2)), test.filter(unit=2))[0]
    assert pooled_rmse < 0.5 * unpooled_rmse


def test_relative_error_is_independent_of_unit_scale():
    gains = (0.001, 1.0, 1.0)
    model = fit_turbines(make_turbines(800, gains))
    relative_rmses = compute_unit_rmses(model, make_turbines(500, gains, seed=1)) / gains
    assert relative_rmses.max() < 12


def test_targets_share_rules_and_null_target_excludes_row_from_its_task_only():
    sparse_power = pl.when(pl.int_range(pl.len()) % 10 == 0).then(pl.col("power"))
    train, test = make_turbines(600).with_columns(sparse=sparse_power), make_turbines(500, seed=1)
    model = fit_turbines(train, ["power", "sparse"], method=mtl.Auto(rules=8))
    assert model.training.rows == (600, 60) * 3
    assert model.arrays()["network.consequents"].shape[:2] == (2, 8)
    assert compute_unit_rmses(model, test).max() < 12
    assert compute_unit_rmses(model, test, "sparse_pred").max() < 40


@pytest.mark.parametrize("outage_length", [1, 60])
def test_normal_objective_excludes_spikes_and_downtime(outage_length):
    rng = np.random.default_rng(2)
    train, test = make_turbines(1200), make_turbines(500, seed=1)
    power = train["power"].clip(0).to_numpy(writable=True)
    power[np.repeat(rng.random(train.height // outage_length) < 0.12, outage_length)] = 0
    power[rng.random(train.height) < 0.01] = 20_000

    with pytest.warns(mtl.MtlWarning, match=OUTLIER_PATTERN):
        model = fit_turbines(train.with_columns(power=power), objective="normal")
    assert compute_unit_rmses(model, test).max() < 15
    assert 150 < model.training.choice.outliers < 0.13 * train.height
    assert model.predict(test)["power_pred"].max() < 1.1 * RATED_POWER


def test_fleet_baseline_is_mean_of_units():
    model = fit_turbines(make_turbines(800, gains=(1.0, 0.9, 0.8)), method=mtl.Auto(rules=8))
    average_unit = make_turbines(500, gains=(0.9,), seed=1)
    assert compute_unit_rmses(model, average_unit, baseline="fleet")[0] < 15


def test_sharp_low_noise_profile_is_not_underfitted():
    row_indices = np.arange(20_000)
    hour, day = row_indices % 96 / 4, row_indices // 96
    is_weekend = day % 7 >= 5
    morning_peak = 40 * np.exp(-(((hour - 7 - 3 * is_weekend) / 0.7) ** 2))
    evening_plateau = 20 * (hour > 17) * (hour < 22)
    noise = np.random.default_rng(0).normal(0, 0.5, len(row_indices))
    load = (morning_peak + evening_plateau) * (1 + 0.4 * np.cos(day / 58)) + noise
    frame = pl.DataFrame({"hour": hour, "weekday": day % 7, "day": day, "load": load})
    model = mtl.fit(frame.filter(day % 5 != 4), "load", features=["hour", "weekday", "day"])
    assert model.evaluate(frame.filter(day % 5 == 4))["rmse"].item() < 0.7


def test_model_depends_on_seed_but_not_on_thread_count():
    frame = make_turbines(300)
    try:
        mtl.set_threads(1)
        serial_arrays = fit_turbines(frame).arrays()
        mtl.set_threads(2)
        parallel_arrays = fit_turbines(frame).arrays()
        reseeded_arrays = fit_turbines(frame, seed=1).arrays()
    finally:
        mtl.set_threads(None)
    assert all(np.array_equal(serial_arrays[name], parallel_arrays[name]) for name in serial_arrays)
    assert not np.array_equal(serial_arrays["network.centres"], reseeded_arrays["network.centres"])


@ignore_outlier_warning
def test_rare_cut_out_regime_is_not_excluded_as_downtime():
    cut_out = pl.col("power", "truth") * (pl.col("speed") < 16)
    model = fit_turbines(make_turbines(1200).with_columns(cut_out), objective="normal")
    high_speeds = make_turbines(4000, seed=1).with_columns(cut_out).filter(pl.col("speed") > 17)
    assert compute_unit_rmses(model, high_speeds).max() < 0.1 * RATED_POWER


def test_seasonality_is_learned_from_day_index_feature():
    row_indices = np.arange(365 * 24)
    hour, day = row_indices % 24, row_indices // 24
    noise = np.random.default_rng(0).normal(0, 1, len(row_indices))
    load = (20 + 10 * np.sin(hour / 3.82)) * (1 + 0.5 * np.sin(day / 29)) + noise
    frame = pl.DataFrame({"hour": hour, "day": day, "load": load})
    train, test = frame.filter(day % 5 != 4), frame.filter(day % 5 == 4)
    models = (mtl.fit(train, "load", features=["hour", "day"], seed=seed) for seed in range(3))
    rmses = [model.evaluate(test)["rmse"].item() for model in models]
    # Most seeds give about 1.06, but some give 1.16, and so can another instruction set.
    assert np.median(rmses) < 1.1
    assert max(rmses) < 1.25
