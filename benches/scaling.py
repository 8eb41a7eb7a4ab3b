"""Measure a fit's time and memory with ten times the rows, units, features or category levels.

python benches/scaling.py
"""

import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import polars as pl

import mtl

BASE_SIZES = {"rows": 30_000, "units": 100, "features": 8, "levels": 100}


class FitCost(NamedTuple):
    cpu_seconds: float
    peak_increase_mib: float


def measure_fit(sizes: dict[str, int]) -> FitCost:
    """Fit a synthetic table with the dimensions in `sizes`, which has the keys of `BASE_SIZES`."""
    row_count, unit_count = sizes["rows"], sizes["units"]
    feature_count, level_count = sizes["features"], sizes["levels"]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, feature_count))
    unit_indices = np.arange(row_count) % unit_count
    level_indices = rng.integers(level_count, size=row_count)
    effects = (
        rng.normal(size=unit_count)[unit_indices] + rng.normal(size=level_count)[level_indices]
    )
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + effects + rng.normal(0, 0.5, row_count)
    table = pl.DataFrame(x).with_columns(
        unit=unit_indices, level=pl.Series(level_indices).cast(pl.String), y=y
    )
    feature_names = [*table.columns[:feature_count], "level"]

    warnings.simplefilter("ignore", mtl.MtlWarning)
    # A warm-up fit excludes lazy imports from the measurement.
    mtl.fit(table.head(200), "y", features=feature_names[:1])
    baseline_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_cpu_time = time.process_time()
    mtl.fit(table, "y", by="unit", features=feature_names)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return FitCost(time.process_time() - start_cpu_time, (peak_kib - baseline_kib) / 1024)


def main() -> None:
    base_title = ", ".join(f"{size:,} {dimension}" for dimension, size in BASE_SIZES.items())
    cases = {base_title: BASE_SIZES} | {
        f"{10 * size:,} {dimension}": BASE_SIZES | {dimension: 10 * size}
        for dimension, size in BASE_SIZES.items()
    }
    print("| Table | CPU seconds | MiB |\n|---|--:|--:|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for title, sizes in cases.items():
            cost = pool.submit(measure_fit, sizes).result()
            print(
                f"| {title} | {cost.cpu_seconds:.2f} | {cost.peak_increase_mib:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
