"""Evaluate intervals, missing features and new units on the suite, and predicted probabilities.

python benches/uncertainty.py SUITE [intervals] [missing] [adapt] [chances]
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from baselines import (
    PooledLightGBM,
    compute_mean_rmse,
    fit_model,
    get_feature_names,
    read_tables,
    split_train_test,
)

import mtl

NOMINAL_COVERAGE = 0.9
ADAPTATION_ROW_COUNT = 50


def score_model(model: mtl.Model, test: pl.DataFrame, **predict_options: str) -> float:
    return compute_mean_rmse(test, model.predict(test, **predict_options)["y_pred"].to_numpy())


def compute_interval_score(y: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
    """Return the mean interval score of Gneiting and Raftery (2007): width plus a miss penalty."""
    miss_distance = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return float(np.mean(upper - lower + 2 / (1 - NOMINAL_COVERAGE) * miss_distance))


def compute_conformal_half_width(train: pl.DataFrame) -> float:
    """Return the split conformal half-width, calibrated on the last 20% of each unit's rows."""
    is_calibration = (pl.int_range(pl.len()) >= 0.8 * pl.len()).over("unit")
    calibration_rows = train.filter(is_calibration)
    model = fit_model(train.filter(~is_calibration))
    residuals = model.predict(calibration_rows)["y_pred"] - calibration_rows["y"]
    return float(np.nanquantile(residuals.abs().to_numpy(), NOMINAL_COVERAGE, method="higher"))


def benchmark_intervals(suite_directory: Path) -> None:
    """Compare intervals with two constant widths: split conformal, and an oracle on test rows."""
    print("| Table | Coverage | Score | Conformal score | Gain | Gain over the oracle width |")
    print("|---|--:|--:|--:|--:|--:|")
    gains = []
    for name, table in read_tables(suite_directory):
        train, test = split_train_test(table)
        y = test["y"].to_numpy()
        result = fit_model(train).predict(test, interval=NOMINAL_COVERAGE)
        predictions, lower, upper = result.to_numpy().T
        oracle_half_width = np.quantile(np.abs(y - predictions), NOMINAL_COVERAGE)
        conformal_score, oracle_score = (
            compute_interval_score(y, predictions - half_width, predictions + half_width)
            for half_width in (compute_conformal_half_width(train), oracle_half_width)
        )
        score = compute_interval_score(y, lower, upper)
        conformal_gain, oracle_gain = 1 - score / np.array([conformal_score, oracle_score])
        gains.append((conformal_gain, oracle_gain))
        print(
            f"| `{name}` | {np.mean((lower <= y) & (y <= upper)):.1%} | {score:.4g} "
            f"| {conformal_score:.4g} | {conformal_gain:.0%} | {oracle_gain:.0%} |",
            flush=True,
        )
    print("| Mean | | | | {:.1%} | {:.1%} |\n".format(*np.mean(gains, axis=0)))


def benchmark_missing_features(suite_directory: Path) -> None:
    """Compare `missing="infer"` with mean imputation, removing one feature at a time."""
    train, test = split_train_test(pl.read_parquet(suite_directory / "air12.parquet"))
    model = fit_model(train)
    print(f"With every feature: {score_model(model, test):.2f}\n")
    print("| Missing feature | Inferred | Mean imputation |\n|---|--:|--:|")
    for name in get_feature_names(train):
        null_table, imputed_table = (
            test.with_columns(pl.lit(fill_value, pl.Float64).alias(name))
            for fill_value in (None, train[name].mean())
        )
        inferred_rmse = score_model(model, null_table, missing="infer")
        print(f"| {name} | {inferred_rmse:.2f} | {score_model(model, imputed_table):.2f} |")
    print()


def benchmark_adaptation(suite_directory: Path) -> None:
    """Hold out one unit at a time, and add it with `adapt` from `ADAPTATION_ROW_COUNT` rows."""
    print("| Table | All rows | No rows | Random rows | LightGBM | First rows | LightGBM |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in ("scada", "farms", "air12"):
        train, test = split_train_test(pl.read_parquet(suite_directory / f"{name}.parquet"))
        full_model = fit_model(train)
        scores_by_unit = []
        for (unit,), unit_train in train.group_by("unit", maintain_order=True):
            base_model = fit_model(train.filter(pl.col("unit") != unit))
            unit_test = test.filter(unit=unit)
            rng = np.random.default_rng(0)
            row_indices = np.sort(
                rng.choice(unit_train.height, ADAPTATION_ROW_COUNT, replace=False)
            )
            scores = [
                score_model(full_model, unit_test),
                score_model(base_model, unit_test, unknown="fleet"),
            ]
            for rows in (unit_train[row_indices], unit_train.head(ADAPTATION_ROW_COUNT)):
                scores += [
                    score_model(base_model.adapt(rows), unit_test),
                    compute_mean_rmse(unit_test, PooledLightGBM(rows).predict(unit_test)),
                ]
            scores_by_unit.append(scores)
        cells = (f"{score:.2f}" for score in np.mean(scores_by_unit, axis=0))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def benchmark_probabilities(suite_directory: Path) -> None:
    """Compare the Brier score on a binary target with that of the training base rate."""
    path = suite_directory.parent / "raw" / "landmine.parquet"
    train, test = split_train_test(pl.read_parquet(path))
    probabilities_by_seed = (
        fit_model(train, seed=seed).predict(test)["y_pred"] for seed in range(3)
    )
    brier_score = np.mean(
        [((probabilities - test["y"]) ** 2).mean() for probabilities in probabilities_by_seed]
    )
    baseline_score = ((train["y"].mean() - test["y"]) ** 2).mean()
    print(f"Brier score on landmine: {brier_score:.4f}, and {baseline_score:.4f} for a constant")


BENCHMARKS = {
    "intervals": benchmark_intervals,
    "missing": benchmark_missing_features,
    "adapt": benchmark_adaptation,
    "chances": benchmark_probabilities,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", type=Path)
    parser.add_argument("parts", nargs="*", help="default: all parts")
    arguments = parser.parse_args()
    for name in arguments.parts or BENCHMARKS:
        BENCHMARKS[name](arguments.suite)


if __name__ == "__main__":
    main()
