"""Measure the coverage of `mtl.uplift` without an effect, and its power for an injected gain."""

import argparse
import warnings
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from event_datasets import (
    COLUMN_ROLES,
    EventDataset,
    generate_wind_fleet,
    load_real_dataset,
    scale_target,
)

import mtl

# The (year, month) of each intervention, by dataset.
INTERVENTION_MONTHS = {
    "hourly": [(2014, 7), (2015, 1), (2015, 7)],
    "10-minute": [(2014, 4), (2014, 7), (2014, 10)],
}


class Intervention(NamedTuple):
    table: pl.DataFrame
    unit: str
    start: datetime


def evaluate_interventions(
    name: str, interventions: list[Intervention], gain: float, fit_options: dict[str, Any]
) -> None:
    """Estimate each uplift twice: on the unmodified table, and with `gain` injected."""
    null_results, gain_results = [], []
    for table, unit, start in interventions:
        is_treated = (pl.col("unit") == unit) & (pl.col("time") >= start)
        treated_table = scale_target(table, is_treated, 1 + gain)
        options = {"unit": unit, "at": start, **fit_options}
        null_results.append(mtl.uplift(table, "y", **options).row(0))
        gain_results.append(mtl.uplift(treated_table, "y", **options).row(0))
    null_estimates, null_lower, null_upper = np.transpose(null_results)
    _, gain_lower, _ = np.transpose(gain_results)
    print(
        f"{name}: of {len(interventions)} intervals, "
        f"{((null_lower < 0) & (null_upper > 0)).sum()} include 0 without a gain and "
        f"{(gain_lower > 0).sum()} detect a gain of {gain:.0%}; "
        f"median margin {np.median(null_upper - null_estimates):.1%}"
    )


def main(data_directory: Path | None) -> None:
    """Evaluate the bundled two-year wind farm, its 10-minute rows if given, and synthetic data."""
    wind = mtl.presets.load("wind")
    hourly_table = wind.train.vstack(wind.test).rename({"turbine": "unit", "power": "y"})
    datasets = {
        "hourly": EventDataset(hourly_table, {**COLUMN_ROLES, "circular": ["wind_direction"]})
    }
    if data_directory is not None:
        datasets["10-minute"] = load_real_dataset(data_directory, "la-haute-borne")
    for name, (table, fit_options) in datasets.items():
        interventions = [
            Intervention(table, unit, datetime(year, month, 1, tzinfo=UTC))
            for unit in table["unit"].unique().sort()
            for year, month in INTERVENTION_MONTHS[name]
        ]
        evaluate_interventions(name, interventions, 0.08, fit_options)
    interventions = [
        Intervention(generate_wind_fleet(4, 0.05, 6, seed), "T1", datetime(2023, 7, 2))
        for seed in range(20)
    ]
    fit_options = {**COLUMN_ROLES, "method": mtl.Auto(rules=8)}
    evaluate_interventions("synthetic", interventions, 0.02, fit_options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the directory that contains raw/")
    warnings.simplefilter("ignore", mtl.MtlWarning)
    main(parser.parse_args().data)
