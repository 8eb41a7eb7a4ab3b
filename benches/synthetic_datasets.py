"""Synthetic tables with properties that the accuracy suite lacks, in the layout of baselines.py."""

import numpy as np
import polars as pl


def _build_table(
    unit_indices: np.ndarray, features: dict[str, np.ndarray], y: np.ndarray, is_test: np.ndarray
) -> pl.DataFrame:
    labels = {"split": np.where(is_test, "test", "train"), "unit": unit_indices.astype(str)}
    return pl.DataFrame({**labels, **features, "y": y})


def _name_columns(x: np.ndarray) -> dict[str, np.ndarray]:
    return {f"x{index}": column for index, column in enumerate(x.T)}


def _generate_ar1(
    rng: np.random.Generator, shape: tuple[int, ...], coefficient: float
) -> np.ndarray:
    """Return a unit-variance AR(1) process along the first axis."""
    values = rng.normal(size=shape)
    for step in range(1, shape[0]):
        values[step] = coefficient * values[step - 1] + np.sqrt(1 - coefficient**2) * values[step]
    return values


def generate_daily_profile(seed: int = 0) -> pl.DataFrame:
    """Generate 150,000 low-noise rows of load with daily peaks that vary by weekday and season."""
    rng = np.random.default_rng(seed)
    unit_count, step_count = 3, 50_000
    unit_indices = np.repeat(np.arange(unit_count), step_count)
    steps = np.tile(np.arange(step_count), unit_count)
    hour, day = steps % 96 / 4, steps // 96
    is_weekend, season = day % 7 >= 5, np.cos(2 * np.pi * day / 365)
    temperature_anomaly = np.tile(_generate_ar1(rng, (step_count,), 0.995), unit_count)
    temperature = 12 - 9 * season + 4 * temperature_anomaly

    def compute_peak(centre: np.ndarray, width: float) -> np.ndarray:
        return np.exp(-0.5 * ((hour - centre) / width) ** 2)

    business_hours = 1 / (1 + np.exp(-3 * (hour - 8.5))) - 1 / (1 + np.exp(-3 * (hour - 17)))
    morning_peak = compute_peak(np.where(is_weekend, 10, 7.25), 0.8)
    evening_peak = compute_peak(19.5 - 1.5 * season, 1.1)
    load = 30 + 35 * morning_peak * np.where(is_weekend, 0.5, 1)
    load += (35 + 15 * season) * evening_peak + 20 * business_hours * ~is_weekend
    y = (load + 0.8 * np.maximum(14 - temperature, 0)) * (0.85 + 0.15 * unit_indices)
    features = {
        "hour": hour,
        "weekday": day % 7,
        "day_of_year": day % 365,
        "temperature": temperature,
    }
    return _build_table(unit_indices, features, y + rng.normal(0, 1, len(y)), day % 5 == 4)


def generate_many_small_units(seed: int = 0) -> pl.DataFrame:
    """Generate 139 noisy units with 15 to 150 training rows and 27 features, 21 of them binary."""
    rng = np.random.default_rng(seed)
    unit_count, test_row_count = 139, 40
    train_row_counts = rng.integers(15, 150, unit_count)
    unit_indices = np.repeat(np.arange(unit_count), train_row_counts + test_row_count)
    row_count = len(unit_indices)
    is_test = np.concatenate(
        [np.arange(count + test_row_count) >= count for count in train_row_counts]
    )
    binary_features = rng.random((row_count, 21)) < rng.uniform(0.01, 0.5, 21)
    row_features = rng.normal(size=(row_count, 2))
    unit_features = rng.normal(size=(unit_count, 4))[unit_indices]
    x = np.column_stack([row_features, unit_features, binary_features])
    shared_slopes = rng.normal(0, 2.5, 27) * (rng.random(27) < 0.6)
    slopes = shared_slopes + rng.normal(0, 0.4, (unit_count, 27))
    intercepts = rng.normal(0, 3, unit_count)
    y = (x * slopes[unit_indices]).sum(1) + 3 * x[:, 6] * x[:, 0] + intercepts[unit_indices]
    return _build_table(unit_indices, _name_columns(x), y + rng.normal(0, 9, row_count), is_test)


def generate_arm_joints(seed: int = 0, train_row_count: int = 3000) -> pl.DataFrame:
    """Generate seven distinct, smooth, low-noise functions of 21 features, on different scales."""
    rng = np.random.default_rng(seed)
    latent = _generate_ar1(rng, (train_row_count + 1000, 21), 0.7)
    x = latent @ (np.eye(21) + rng.normal(0, 0.2, (21, 21)))
    hidden = np.sin(x @ rng.normal(0, 0.15, (21, 12)) + rng.uniform(0, 6, 12))
    y = hidden @ rng.normal(size=(12, 7)) + x @ rng.normal(0, 0.4, (21, 7))
    y = (y + rng.normal(0, 0.15, y.shape)) * np.geomspace(20, 1, 7)
    unit_indices = np.repeat(np.arange(7), len(x))
    is_test = np.tile(np.arange(len(x)) >= train_row_count, 7)
    return _build_table(unit_indices, _name_columns(np.tile(x, (7, 1))), y.T.ravel(), is_test)


def generate_drifting_patients(seed: int = 0) -> pl.DataFrame:
    """Generate 42 units that differ mainly in intercept and trend.

    The features are the week and 15 weakly predictive log-normal variables.
    """
    rng = np.random.default_rng(seed)
    unit_indices, week = np.repeat(np.arange(42), 140), np.tile(np.arange(140) / 6, 42)
    row_count = len(unit_indices)
    common_factor = rng.normal(size=(row_count, 1)) + rng.normal(size=(42, 1))[unit_indices]
    x = np.exp(0.4 * common_factor + 0.25 * rng.normal(size=(row_count, 15)))
    intercept, trend, slope_change = rng.normal(size=(3, 42))[:, unit_indices]
    y = 28 + 10 * intercept + (0.1 + 0.25 * trend) * week
    y += 1.5 * slope_change * np.abs(week - 12) / 6
    y += 0.3 * common_factor[:, 0] + rng.normal(0, 0.4, row_count)
    return _build_table(unit_indices, {"week": week, **_name_columns(x)}, y, week >= 18)


TABLE_GENERATORS = {
    "daily_profile": generate_daily_profile,
    "many_small_units": generate_many_small_units,
    "arm_joints": generate_arm_joints,
    "drifting_patients": generate_drifting_patients,
}
