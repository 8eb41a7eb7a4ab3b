"""Compare the accuracy and fit time of the default model and LightGBM, interleaved in one run.

python benches/suite.py SUITE                  SUITE contains the tables and baselines.tsv
python benches/suite.py SUITE --validation     score on rows held out from the training rows
python benches/suite.py SUITE --validation --vary "base_step_count=800 weight_noise=1" ...
python benches/suite.py SUITE --validation --ablation     disable one component at a time
python benches/suite.py --generated            use synthetic tables, which need no data files

Use --validation for design decisions. The test rows are only for reporting.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from baselines import (
    NamedTables,
    PooledLightGBM,
    compute_mean_rmse,
    fit_model,
    make_validation_table,
    read_tables,
    split_train_test,
)
from synthetic_datasets import TABLE_GENERATORS

import mtl


class VariantResult(NamedTuple):
    rmse: float
    cpu_seconds: float


def score_model(model: mtl.Model, test: pl.DataFrame) -> float:
    return compute_mean_rmse(test, model.predict(test)["y_pred"].to_numpy())


def compare_with_lightgbm(
    tables: NamedTables, best_baseline_rmse: dict[str, float], seed_count: int
) -> None:
    """Print each table's RMSE and fit time.

    The ratio is relative to `best_baseline_rmse`, or to pooled LightGBM for a table without an
    entry there.
    """
    instruction_set = mtl._native.get_instruction_set()
    print(f"{mtl.threads()} threads, {instruction_set}, mean of {seed_count} seeds\n")
    print("| Table | Rules | RMSE | Pooled LightGBM | Ratio | Fit (s) | LightGBM fit (s) |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rmse_ratios, speedups = [], []
    for name, table in tables:
        train, test = split_train_test(table)
        scores, rule_counts, mtl_durations, lightgbm_durations = [], set(), [], []
        for seed in range(seed_count):
            mtl_start_time = time.perf_counter()
            model = fit_model(train, seed=seed)
            lightgbm_start_time = time.perf_counter()
            baseline = PooledLightGBM(train, mtl.threads())
            lightgbm_durations.append(time.perf_counter() - lightgbm_start_time)
            mtl_durations.append(lightgbm_start_time - mtl_start_time)
            scores.append(score_model(model, test))
            rule_counts.add(model.training.choice.rules)
        mtl_rmse, lightgbm_rmse = np.mean(scores), compute_mean_rmse(test, baseline.predict(test))
        rmse_ratios.append(mtl_rmse / best_baseline_rmse.get(name, lightgbm_rmse))
        mtl_seconds, lightgbm_seconds = np.median(mtl_durations), np.median(lightgbm_durations)
        speedups.append(lightgbm_seconds / mtl_seconds)
        print(
            f"| `{name}` | {', '.join(map(str, sorted(rule_counts)))} "
            f"| {mtl_rmse:.4g} | {lightgbm_rmse:.4g} | {rmse_ratios[-1]:.3f} "
            f"| {mtl_seconds:.2f} | {lightgbm_seconds:.2f} |",
            flush=True,
        )
    print(
        f"\ngeometric mean ratio {statistics.geometric_mean(rmse_ratios):.3f}, "
        f"{sum(ratio < 1 for ratio in rmse_ratios)} below 1, maximum {max(rmse_ratios):.3f}\n"
        f"geometric mean fit speedup {statistics.geometric_mean(speedups):.2f}, "
        f"{sum(speedup < 1 for speedup in speedups)} below 1"
    )


def parse_variant(overrides: str) -> mtl.Auto:
    """Return the default method with `overrides` of the form `name=value name=value`."""
    pairs = (override.split("=") for override in overrides.split())
    return mtl.Auto(hyperparameters={name: float(value) for name, value in pairs})


ABLATIONS = {
    "No random effects": mtl.Auto(offsets=False),
    "Constant consequents": mtl.Auto(linear=False),
    "No weight noise": parse_variant("weight_noise=0"),
    "No design effect": parse_variant("design_effect_exponent=0"),
    "No extra capacity": parse_variant("high_signal_threshold=1e30 max_growth_rounds=0"),
    "No stronger priors": parse_variant("overfit_error_ratio=1e30"),
    "No override rules": parse_variant("max_override_rules=0"),
    "No full-data ensemble members": parse_variant("full_data_member_count=0"),
}


def evaluate_variant(
    method: str | mtl.Auto, train: pl.DataFrame, test: pl.DataFrame, seed_count: int
) -> VariantResult:
    """Return the mean RMSE and the total CPU time of `method` over `seed_count` seeds."""
    start_cpu_time = time.process_time()
    scores = [
        score_model(fit_model(train, method=method, seed=seed), test) for seed in range(seed_count)
    ]
    return VariantResult(np.mean(scores), time.process_time() - start_cpu_time)


def compare_variants(tables: NamedTables, variants: dict[str, mtl.Auto], seed_count: int) -> None:
    """Print each variant's RMSE and CPU time relative to the default method."""
    print(f"| Table | {' | '.join(variants)} |\n|---|{'--:|' * len(variants)}")
    rmse_ratios, time_ratios = [], []
    for name, table in tables:
        train, test = split_train_test(table)
        default, *results = (
            evaluate_variant(method, train, test, seed_count)
            for method in ("auto", *variants.values())
        )
        rmse_ratios.append([result.rmse / default.rmse for result in results])
        time_ratios.append([result.cpu_seconds / default.cpu_seconds for result in results])
        print(
            f"| `{name}` | {' | '.join(f'{ratio:.3f}' for ratio in rmse_ratios[-1])} |", flush=True
        )
    for title, ratios in (("Error", rmse_ratios), ("Time", time_ratios)):
        means = np.exp(np.log(ratios).mean(axis=0))
        print(f"| {title}, geometric mean | {' | '.join(f'{mean:.3f}' for mean in means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source_group = parser.add_mutually_exclusive_group(required=True)
    source_group.add_argument("suite", nargs="?", type=Path)
    source_group.add_argument("--generated", action="store_true")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--vary", nargs="+", default=[], metavar="OVERRIDES")
    parser.add_argument("--ablation", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", mtl.MtlWarning)

    tables: NamedTables = ((name, generator()) for name, generator in TABLE_GENERATORS.items())
    best_baseline_rmse = {}
    if arguments.suite:
        tables = read_tables(arguments.suite)
        baselines = pl.read_csv(arguments.suite / "baselines.tsv", separator="\t")
        best_baseline_rmse = dict(baselines.select("table", "best").rows())
    if arguments.validation:
        tables = ((name, make_validation_table(table)) for name, table in tables)
        best_baseline_rmse = {}
    variants = {overrides: parse_variant(overrides) for overrides in arguments.vary}
    if arguments.ablation:
        variants |= ABLATIONS
    if variants:
        compare_variants(tables, variants, arguments.seeds)
    else:
        compare_with_lightgbm(tables, best_baseline_rmse, arguments.seeds)


if __name__ == "__main__":
    main()
