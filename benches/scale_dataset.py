"""A synthetic wind fleet of any size, as Parquet files.

Power follows a physical power curve that no rule base can represent exactly. The rated power,
cut-in speed, steepness, yaw error and wake sector vary by turbine. Rows are in time order, so every
batch contains every turbine, which is the slowest order for `mtl`.
"""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

FEATURES = [
    "speed",
    "direction",
    "temperature",
    "pressure",
    "humidity",
    "turbulence",
    "shear",
    "yaw",
]
COLUMN_ROLES: dict[str, Any] = {"by": "turbine", "time": "time", "features": FEATURES}
ROWS_PER_FILE = 1_000_000


def generate_rows(start_index: int, row_count: int, unit_count: int) -> pl.DataFrame:
    """Generate `row_count` rows from `start_index`. Column `truth` is the noise-free power."""
    rng = np.random.default_rng([1, start_index])
    steps, unit_indices = np.divmod(np.arange(start_index, start_index + row_count), unit_count)
    unit_effects = np.random.default_rng(0).standard_normal((6, unit_count), np.float32)
    speed_effect, wake_effect, yaw_effect, width_effect, midpoint_effect, rating_effect = (
        unit_effects[:, unit_indices]
    )
    normal = rng.standard_normal((7, row_count), np.float32)
    uniform = rng.random((3, row_count), np.float32)
    x = {
        "speed": (8.5 + 0.5 * speed_effect) * np.sqrt(-np.log1p(-uniform[0])),
        "direction": 360 * uniform[1],
        "temperature": 11 + 8 * normal[0],
        "pressure": 1005 + 12 * normal[1],
        "humidity": 30 + 70 * uniform[2],
        "turbulence": 0.12 * np.exp(0.3 * normal[2]),
        "shear": 0.2 + 0.08 * normal[3],
        "yaw": 8 * normal[4],
    }
    density = x["pressure"] / (x["temperature"] + 273) * (1 - 1e-4 * x["humidity"]) / 3.52
    wake_angle = np.radians(x["direction"] - 220 - 25 * wake_effect)
    wake_factor = 1 - 0.08 * np.exp(2 * np.cos(wake_angle) - 2)
    effective_speed = x["speed"] * np.cbrt(density) * np.cos(np.radians(x["yaw"] - 3 * yaw_effect))
    effective_speed *= wake_factor * (1 + 0.15 * (x["shear"] - 0.2))
    logistic_width = (1.1 + 0.08 * width_effect) * (0.7 + 2.5 * x["turbulence"])
    load_factor = 1 / (1 + np.exp((8.5 + 0.3 * midpoint_effect - effective_speed) / logistic_width))
    true_power = (2000 + 100 * rating_effect) * load_factor
    noise = (20 + 300 * load_factor * (1 - load_factor)) * normal[5]
    unit_labels = pl.Series("turbine", [f"T{index:04}" for index in range(unit_count)])
    return pl.DataFrame(
        {
            "time": pl.Series(1_600_000_000_000 + 600_000 * steps).cast(pl.Datetime("ms")),
            "turbine": unit_labels[unit_indices],
            **{name: pl.Series(values, dtype=pl.Float32) for name, values in x.items()},
            "power": true_power + noise,
            "truth": true_power,
        }
    )


def write_files(directory: Path, row_count: int, unit_count: int) -> list[Path]:
    """Return the files that contain the first `row_count` rows, writing those that do not exist."""
    output_directory = directory / str(unit_count)
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for file_index, start_index in enumerate(range(0, row_count, ROWS_PER_FILE)):
        path = output_directory / f"{file_index:05}.parquet"
        if not path.exists():
            temporary_path = path.with_suffix(".tmp")
            generate_rows(start_index, ROWS_PER_FILE, unit_count).drop("truth").write_parquet(
                temporary_path, compression="snappy"
            )
            temporary_path.rename(path)
        paths.append(path)
    return paths
