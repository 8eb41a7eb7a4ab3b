"""The `ship` preset: the fuel consumption of a fishing vessel's main and auxiliary engines."""

import polars as pl

from mtl.atomic_write import PathLike
from mtl.presets.preparation import (
    collect_numeric_columns,
    open_downloaded_tables,
    split_complete_rows,
)
from mtl.presets.preset import Preset
from mtl.tabular.frames import Table, infer_times

_SOURCE = "DataBioDataset1.zip from https://doi.org/10.5281/zenodo.3563390"
_COLUMN_PREFIXES = {"main": "ME", "auxiliary": "AE"}
_FEATURES = ("inlet_flow", "outlet_flow", "outlet_temp")
_VALUE_COLUMNS = (*_FEATURES, "consumption")
# A period of 15 minutes has 90 rows at the sampling interval of 10 seconds.
_ROWS_PER_PERIOD = 90


def load_preset(data: PathLike | None) -> Preset:
    """Prepare the preset from the download at `data`."""
    (table,) = open_downloaded_tables(data, ["ship_1"], _SOURCE)
    times = infer_times(table, [table.find_column("measurement_time")])
    if times.datetime is not None:
        period = times.datetime.dt.truncate("15m")
    else:
        period = (times.sort_key.rank("ordinal") - 1) // _ROWS_PER_PERIOD
    frames_by_engine = {
        engine: _compute_period_means(table, prefix, period)
        for engine, prefix in _COLUMN_PREFIXES.items()
    }
    train, test = split_complete_rows(
        frames_by_engine, "engine", train_row_count=1700, test_row_count=100
    )
    return Preset(
        name="ship",
        train=train,
        test=test,
        fit={"target": "consumption", "by": "engine", "features": list(_FEATURES), "time": "time"},
        descent={"specific_rules": 6, "shared_rules": 1, "epochs": 400},
        credit="Siltanen and Uriondo Arrue, fishing-vessel sensor data, doi:10.5281/zenodo.3563390",
        published={
            "jgda": {"main": 1.734, "auxiliary": 5.956},
            "single": {"main": 4.323, "auxiliary": 11.181},
        },
    )


def _compute_period_means(table: Table, column_prefix: str, period: pl.Expr) -> pl.DataFrame:
    """Return one engine's means per `period`, excluding incomplete rows and outliers."""
    renames = {f"{column_prefix}_FO_{name}": name for name in _VALUE_COLUMNS}
    return (
        collect_numeric_columns(table, list(renames), period.alias("time"))
        .rename(renames)
        .drop_nulls()
        .filter(_is_inlier(pl.col(name)) for name in _VALUE_COLUMNS)
        .group_by("time")
        .agg(_VALUE_COLUMNS)
        .with_columns(pl.col(_VALUE_COLUMNS).list.mean())
        .sort("time")
    )


def _is_inlier(value: pl.Expr) -> pl.Expr:
    """Accept a value unless it is beyond the 1st or 99th percentile by more than their distance."""
    low, high = value.quantile(0.01), value.quantile(0.99)
    return value.is_between(2 * low - high, 2 * high - low) | (low == high)
