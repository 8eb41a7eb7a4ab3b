"""Compare a six-rule summary with its model by test error, fidelity and time.

python benches/summary.py [SUITE]   Uses the wind preset and the tables in SUITE.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import polars as pl
from baselines import compute_mean_rmse, get_feature_names, read_tables, split_train_test

import mtl


def evaluate_summary(
    name: str, train: pl.DataFrame, test: pl.DataFrame, **fit_options: Any
) -> float:
    """Print a Markdown row, and return the ratio of the summary's test RMSE to the model's."""
    fit_start_time = time.perf_counter()
    model = mtl.fit(train, **fit_options)
    summary_start_time = time.perf_counter()
    summary = model.summary()
    time_ratio = (time.perf_counter() - summary_start_time) / (summary_start_time - fit_start_time)

    summary_predictions = summary.predict(test).to_series()
    model_predictions = model.predict(test).to_series()
    results = test.select(
        unit=model.by,
        y=model.targets[0],
        prediction=model_predictions,
        difference=summary_predictions - model_predictions,
    )
    summary_rmse = compute_mean_rmse(results, summary_predictions.to_numpy())
    rmse_ratio = summary_rmse / compute_mean_rmse(results, model_predictions.to_numpy())
    centred_prediction = pl.col("prediction") - pl.mean("prediction").over("unit")
    test_fidelity = results.select(
        1 - (pl.col("difference") ** 2).sum() / (centred_prediction**2).sum()
    ).item()
    print(
        f"| {name} | {rmse_ratio:.3f} | {summary.fidelity:.3f} | {test_fidelity:.3f} "
        f"| {time_ratio:.2f} |"
    )
    return rmse_ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", type=Path)
    suite_directory = parser.parse_args().suite
    wind = mtl.presets.load("wind")
    warnings.simplefilter("ignore", mtl.MtlWarning)
    print("| Table | RMSE / model RMSE | Reported fidelity | Test fidelity | Time / fit time |")
    print("|---|--:|--:|--:|--:|")
    evaluate_summary("The `wind` preset", wind.train, wind.test, **wind.fit)
    rmse_ratios = [
        evaluate_summary(
            f"`{name}`",
            *split_train_test(table),
            target="y",
            by="unit",
            features=get_feature_names(table),
        )
        for name, table in (read_tables(suite_directory) if suite_directory else ())
    ]
    print(f"\n{sum(ratio <= 1.05 for ratio in rmse_ratios)} of {len(rmse_ratios)} tables within 5%")


if __name__ == "__main__":
    main()
