"""Time EWMA features, neighbours, updates and backtests against their baselines.

usage: time_series_speed.py DIRECTORY [TABLE ...]

DIRECTORY is the same as for time_series.py. Each TABLE must have hourly rows.
"""

import sys
import warnings
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from baselines import compute_mean_rmse, fit_lightgbm
from time_series import COLUMN_ROLES, TIME_FEATURE_OPTIONS, load_dataset
from timer import Call, time_interleaved

import mtl

TIME, UNIT = pl.col("time"), pl.col("unit")
# The half-lives of the EWMAs that are evaluated at the forecast origin, by column.
ORIGIN_HALF_LIVES = {"z": ("18m", "3h", "1d", "7d"), "fleet_mean": ("18m", "1d")}
# The columns that define a seasonal period, by EWMA half-life in periods.
SEASONAL_KEYS = {0.7: ["hour"], 7: ["hour"], 2: ["hour", "weekday"]}
NON_FEATURE_COLUMNS = (
    "unit",
    "time",
    "y",
    "z",
    "target_mean",
    "target_std",
    "fleet_mean",
    "origin",
    "observed_time",
)


def time_calls(*calls: Call, round_count: int = 7) -> list[float]:
    """Return the median duration of each of `calls` in seconds."""
    named_calls = {str(index): call for index, call in enumerate(calls)}
    return list(time_interleaved(named_calls, round_count).values())


def build_ewma_expressions(features: list[str]) -> list[pl.Expr]:
    """Return the EWMAs that `memory=True` computes for hourly rows."""
    return [
        pl.col(name).ewm_mean_by(TIME, half_life=f"{hours}h").over(UNIT).alias(f"{name} {hours}")
        for name in features
        for hours in (1, 6, 48)
    ]


def add_lag_features(table: pl.DataFrame, features: list[str], start: datetime) -> pl.DataFrame:
    """Add the standardised target `z`, and lag features from before each row's last midnight."""
    train_target, z = pl.col("y").filter(start > TIME), pl.col("z")
    table = table.sort(TIME).with_columns(
        target_mean=train_target.mean().over(UNIT), target_std=train_target.std().over(UNIT)
    )
    table = table.with_columns(z=(pl.col("y") - pl.col("target_mean")) / pl.col("target_std"))
    table = table.with_columns(
        *build_ewma_expressions(features),
        fleet_mean=z.mean().over(TIME),
        hour=TIME.dt.hour(),
        weekday=TIME.dt.weekday(),
        origin=TIME.dt.truncate("1d"),
    )
    if start - table["time"][0] >= timedelta(days=365):
        table = table.with_columns(season=TIME.dt.ordinal_day())
    history = table.select(
        UNIT,
        *(pl.col(name).alias(f"{name} at origin") for name in features),
        *(
            pl.col(name)
            .ewm_mean_by(TIME, half_life=half_life)
            .over(UNIT)
            .alias(f"{name} {half_life}")
            for name, half_lives in ORIGIN_HALF_LIVES.items()
            for half_life in half_lives
        ),
        observed_time=TIME,
    )
    table = table.with_columns(
        z.ewm_mean(half_life=half_life).shift().over(UNIT, *keys).alias(f"seasonal {half_life}")
        for half_life, keys in SEASONAL_KEYS.items()
    )
    return table.join_asof(
        history,
        left_on="origin",
        right_on="observed_time",
        by="unit",
        allow_exact_matches=False,
        check_sortedness=False,
    )


def backtest_lightgbm(table: pl.DataFrame, features: list[str], start: datetime) -> list[float]:
    """Return the scores of a pooled model and of per-unit models, both fitted only once."""
    table = add_lag_features(table, features, start).with_columns(unit_id=UNIT.rank("dense"))
    x, z = table.drop(NON_FEATURE_COLUMNS).cast(pl.Float32).to_numpy(), table["z"].to_numpy()
    is_train, unit_ids = (table["time"] < start).to_numpy(), table["unit_id"].to_numpy()
    is_validation = (table["time"] > table.filter(is_train)["time"].quantile(0.85)).to_numpy()

    def fit_and_predict(row_mask: np.ndarray) -> np.ndarray:
        train_mask = row_mask & is_train
        booster = fit_lightgbm(
            x[train_mask],
            z[train_mask],
            is_validation[train_mask],
            categorical_index=x.shape[1] - 1,
        )
        return booster.predict(x[row_mask & ~is_train])

    pooled_predictions = fit_and_predict(np.ones(len(z), bool))
    per_unit_predictions = np.zeros_like(pooled_predictions)
    for unit_id in np.unique(unit_ids):
        per_unit_predictions[unit_ids[~is_train] == unit_id] = fit_and_predict(unit_ids == unit_id)
    test = table.filter(~is_train)
    target_mean, target_std = test["target_mean"].to_numpy(), test["target_std"].to_numpy()
    return [
        compute_mean_rmse(test, target_mean + target_std * predictions)
        for predictions in (pooled_predictions, per_unit_predictions)
    ]


def benchmark_table(path: Path) -> None:
    """Print the baseline's time, mtl's time and their ratio for each comparison on one table."""
    train, test, features = load_dataset(path)
    table, start = pl.concat([train, test]).sort(UNIT, TIME), test["time"].min()
    fit_options = {"features": features, **COLUMN_ROLES}
    fit_model = partial(mtl.fit, train, "y", **fit_options)
    ewma_model, model = fit_model(memory=True), fit_model(**TIME_FEATURE_OPTIONS)
    first_test_day = test.filter(start + timedelta(days=1) > TIME)
    comparisons = {
        "Polars EWMAs vs. predict with memory": time_calls(
            partial(table.select, build_ewma_expressions(features)),
            partial(ewma_model.predict, table),
        ),
        "refit vs. update with one day": [
            *time_calls(partial(fit_model, **TIME_FEATURE_OPTIONS), round_count=1),
            *time_calls(partial(model.update, first_test_day)),
        ],
        "fit without vs. with a time column": time_calls(
            partial(fit_model, time=None), fit_model, round_count=2
        ),
        "LightGBM vs. backtest": time_calls(
            lambda: print("LightGBM scores", backtest_lightgbm(table, features, start)),
            partial(mtl.backtest, table, "y", start=start, **fit_options, **TIME_FEATURE_OPTIONS),
            round_count=1,
        ),
    }
    for name, (baseline_seconds, mtl_seconds) in comparisons.items():
        print(
            f"{path.stem}: {name}: {baseline_seconds:.4f} s, {mtl_seconds:.4f} s, "
            f"{baseline_seconds / mtl_seconds:.2f}",
            flush=True,
        )


def benchmark_neighbours(unit_count: int, step_count: int = 500) -> None:
    """Time `neighbours=True` on a synthetic table in which adjacent units have correlated noise."""
    rng = np.random.default_rng(0)
    x, local_noise = rng.normal(size=(2, unit_count, step_count))
    correlated_noise = sum(np.roll(local_noise, shift, axis=0) for shift in range(5))
    y = x + correlated_noise + rng.normal(size=x.shape)
    unit_indices, steps = np.indices(x.shape)
    table = pl.DataFrame(
        {"unit": unit_indices.ravel(), "time": steps.ravel(), "x": x.ravel(), "y": y.ravel()}
    )
    model = mtl.fit(table, "y", **COLUMN_ROLES, method=mtl.Auto(rules=2))
    (seconds,) = time_calls(partial(model.predict, table, neighbours=True), round_count=3)
    print(
        f"neighbours, {unit_count:,} units: {seconds:.4f} s, "
        f"{seconds / table.height * 1e9:.0f} ns per row"
    )


def main() -> None:
    warnings.simplefilter("ignore", mtl.MtlWarning)
    for table_name in sys.argv[2:] or ("air", "buildings", "farms", "grid_load"):
        benchmark_table(Path(sys.argv[1], f"{table_name}.parquet"))
    for unit_count in (100, 1000):
        benchmark_neighbours(unit_count)


if __name__ == "__main__":
    main()
