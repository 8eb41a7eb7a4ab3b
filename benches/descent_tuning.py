"""Tune the hyperparameters of `Descent` on validation rows taken from the presets' training rows.

    python benches/descent_tuning.py RAW_DATA_DIRECTORY

Hyperparameters that all methods share are selected by their mean score over all methods. Each
method then has the same number of trials for its learning rate. A score is the geometric mean, over
presets and seeds, of the mean per-unit validation RMSE. Test rows are not used.
"""

import sys
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import polars as pl

import mtl
from mtl.tabular.schema import METHODS, resolve_method

type Hyperparameters = dict[str, Any]

PRESET_ARCHIVES = {"wind-dswe": "dswe-wind.zip", "air": "beijing-air.zip", "wind": None}
DESCENT_METHODS = [method for method in METHODS if method != "auto"]
HOURS_PER_WEEK = 168

INITIAL_HYPERPARAMETERS: Hyperparameters = {
    "batch_size": 16,
    "learning_rate": 0.1,
    "least_width": 0.05,
    "penalty": 1e-5,
    "rate_change": 0.05,
    "rate_smoothing": 0.9,
    "rate_bounds": (0.1, 10.0),
}
SHARED_GRIDS: list[list[Hyperparameters]] = [
    [
        {"batch_size": batch_size, "learning_rate": learning_rate * batch_size / 16}
        for batch_size in (8, 16, 32)
        for learning_rate in (0.05, 0.1, 0.2)
    ],
    [{"least_width": width} for width in (0.0125, 0.025, 0.05, 0.1)],
    [{"penalty": penalty} for penalty in (0, 1e-5, 1e-3)],
]


class Run(NamedTuple):
    method: str
    seed: int


class ValidationSplit(NamedTuple):
    fit_options: dict[str, Any]
    descent_options: dict[str, Any]
    train: pl.DataFrame
    validation: pl.DataFrame


def build_method_grid(method: str, learning_rate: float) -> list[Hyperparameters]:
    """Return eight trials that vary the learning rate and, for `jgda`, its adaptation."""
    if method != "jgda":
        return [
            {"learning_rate": round(learning_rate * 2 ** (step / 2), 3)} for step in range(-4, 4)
        ]
    return [
        {
            "learning_rate": learning_rate * factor,
            "rate_change": rate_change,
            "rate_bounds": rate_bounds,
            "rate_smoothing": rate_smoothing,
        }
        for factor in (1, 2)
        for rate_change, rate_smoothing in ((0.02, 0.9), (0.1, 0.5))
        for rate_bounds in ((0.1, 1.0), (0.25, 4.0))
    ]


@cache
def load_validation_split(preset_name: str) -> ValidationSplit:
    """Load a preset and hold out every fifth week of its training rows."""
    archive = PRESET_ARCHIVES[preset_name]
    preset = mtl.presets.load(preset_name, archive and Path(sys.argv[1]) / archive)
    is_validation = pl.int_range(pl.len()).over(preset.fit["by"]) // HOURS_PER_WEEK % 5 == 4
    return ValidationSplit(
        fit_options=preset.fit,
        descent_options=preset.descent,
        train=preset.train.filter(~is_validation),
        validation=preset.train.filter(is_validation),
    )


def compute_validation_rmse(preset_name: str, run: Run, hyperparameters: Hyperparameters) -> float:
    split = load_validation_split(preset_name)
    trainer = resolve_method(run.method, **split.descent_options, **hyperparameters)
    model = mtl.fit(split.train, **split.fit_options, method=trainer, seed=run.seed)
    return model.evaluate(split.validation)["rmse"].mean()


def search_grid(
    defaults: Hyperparameters, grid: list[Hyperparameters], runs: list[Run]
) -> Hyperparameters:
    """Return `defaults` updated with the trial in `grid` that has the lowest score over `runs`."""
    scores = []
    for trial in grid:
        errors = (
            compute_validation_rmse(preset_name, run, defaults | trial)
            for preset_name in PRESET_ARCHIVES
            for run in runs
        )
        scores.append(geometric_mean(errors))
        print(f"  {scores[-1]:.3f}  {trial}", flush=True)
    return defaults | grid[scores.index(min(scores))]


def main() -> None:
    hyperparameters = INITIAL_HYPERPARAMETERS
    for grid in SHARED_GRIDS:
        print("All methods")
        runs = [Run(method, seed) for seed, method in enumerate(DESCENT_METHODS)]
        hyperparameters = search_grid(hyperparameters, grid, runs)
    for method in DESCENT_METHODS:
        print(method)
        grid = build_method_grid(method, hyperparameters["learning_rate"])
        runs = [Run(method, seed) for seed in (10, 11, 12)]
        print("  selected:", search_grid(hyperparameters, grid, runs))


if __name__ == "__main__":
    main()
