"""Measure the accuracy of time features, neighbours and forecasts, and coverage under drift.

usage: time_series.py DIRECTORY [TABLE ...]

DIRECTORY contains Parquet tables with `split`, `unit`, `time`, `y` and feature columns, and
`baselines.tsv` with LightGBM's score in each scenario. A score is the mean per-unit test RMSE.
"""

import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from baselines import compute_mean_rmse, split_train_test

import mtl

SCENARIOS = ("memory", "neighbours", "forecast")
COLUMN_ROLES: dict[str, Any] = {"by": "unit", "time": "time"}
TIME_FEATURE_OPTIONS: dict[str, Any] = {"memory": True, "calendar": True}


class TimeSeriesDataset(NamedTuple):
    train: pl.DataFrame
    test: pl.DataFrame
    features: list[str]


def load_dataset(path: Path) -> TimeSeriesDataset:
    train, test = (table.drop("split") for table in split_train_test(pl.read_parquet(path)))
    features = [name for name in train.columns if name not in ("unit", "time", "y")]
    return TimeSeriesDataset(train, test, features)


def format_weekly_coverage(model: mtl.Model, test: pl.DataFrame) -> list[str]:
    """Return the coverage of 90% intervals, as text, when `model` is updated after each week.

    The three values are for `predict`, `predict` with neighbours, and `forecast`.
    """
    (target,) = model.targets
    covered_counts = []
    week_index = (pl.col("time") - pl.col("time").min()).dt.total_days() // 7
    for rows in test.sort("time").with_columns(week=week_index).partition_by("week"):
        results = (
            model.predict(rows, 0.9),
            model.predict(rows, 0.9, neighbours=True),
            model.forecast(rows, 0.9),
        )
        covered_counts.append([rows[target].is_between(*result[:, 1:]).sum() for result in results])
        model = model.update(rows)
    return [f"{coverage:.1%}" for coverage in np.sum(covered_counts, axis=0) / test.height]


def main(directory: Path, table_names: list[str]) -> None:
    """Print a Markdown row for each of `table_names`, or for every table if it is empty."""
    baselines = pl.read_csv(directory / "baselines.tsv", separator="\t")
    rmse_ratios: dict[str, list[float]] = {scenario: [] for scenario in SCENARIOS}
    print("| Table |", " | ".join(SCENARIOS), "| Coverage: predict | neighbours | forecast |")
    for baseline in baselines.rows(named=True):
        name = baseline["table"]
        if table_names and name not in table_names:
            continue
        train, test, features = load_dataset(directory / f"{name}.parquet")
        fit_options = {"features": features, **COLUMN_ROLES}
        model = mtl.fit(train, "y", **fit_options, **TIME_FEATURE_OPTIONS)
        results = {
            "memory": test.hstack(model.predict(test, missing="infer")),
            "neighbours": test.hstack(model.predict(test, missing="infer", neighbours=True)),
        }
        if baseline["lightgbm_forecast"] is not None:
            results["forecast"] = mtl.backtest(
                pl.concat([train, test]),
                "y",
                start=test["time"].dt.truncate("1d").min(),
                every=timedelta(days=1),
                missing="infer",
                **fit_options,
                **TIME_FEATURE_OPTIONS,
            )
        rmse_cells = dict.fromkeys(SCENARIOS, "")
        for scenario, result in results.items():
            rmse = compute_mean_rmse(result, result["y_pred"].to_numpy())
            rmse_ratios[scenario].append(rmse / baseline[f"lightgbm_{scenario}"])
            rmse_cells[scenario] = f"{rmse:.4g} ({rmse_ratios[scenario][-1]:.2f})"
        cells = [*rmse_cells.values(), *format_weekly_coverage(model, test)]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        if name == "stations":
            model = mtl.fit(train, "y", **fit_options, memory=True, calendar="US")
            rmse = compute_mean_rmse(test, model.predict(test)["y_pred"].to_numpy())
            print(f'With calendar="US": {rmse:.4g}')
    wind = mtl.presets.load("wind")
    coverage_cells = format_weekly_coverage(mtl.fit(wind.train, **wind.fit), wind.test)
    print(f"| Preset `wind` | | | | {' | '.join(coverage_cells)} |")
    mean_cells = (
        f"{np.exp(np.log(ratios).mean()):.3f}" if ratios else "" for ratios in rmse_ratios.values()
    )
    print(f"| Geometric mean | {' | '.join(mean_cells)} | | | |")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mtl.MtlWarning)
    main(Path(sys.argv[1]), sys.argv[2:])
