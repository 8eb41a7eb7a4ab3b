"""The `wind-dswe` preset: the JGDA paper's two inland turbines, which share one weather mast."""

import polars as pl

from mtl.atomic_write import PathLike
from mtl.presets.preparation import (
    collect_numeric_columns,
    open_downloaded_tables,
    split_complete_rows,
)
from mtl.presets.preset import Preset
from mtl.tabular.frames import Table

_SOURCE = '"Inland Wind Farm Dataset1" from https://zenodo.org/records/5516552'
_TURBINES = ("WT1", "WT2")
_MAST_COLUMNS = ("V", "D", "air density", "I", "S_b")
_POWER_COLUMN = "y (% relative to rated power)"
_ROWS_PER_HOUR = 6


def load_preset(data: PathLike | None) -> Preset:
    """Prepare the preset from the download at `data`."""
    tables = open_downloaded_tables(data, _TURBINES, _SOURCE)
    first_turbine, second_turbine = (
        _collect_turbine_rows(table, turbine)
        for turbine, table in zip(_TURBINES, tables, strict=True)
    )
    # The files have no timestamps and lack different rows, so they are joined on the mast values.
    joined_rows = first_turbine.join(
        second_turbine.select("mast", _TURBINES[1]), on="mast", maintain_order="left"
    )
    hourly_means = _compute_hourly_means(joined_rows)
    frames_by_turbine = {
        turbine: hourly_means.select("hour", *_MAST_COLUMNS, power=turbine) for turbine in _TURBINES
    }
    train, test = split_complete_rows(
        frames_by_turbine, "turbine", train_row_count=6240, test_row_count=480
    )
    return Preset(
        name="wind-dswe",
        train=train,
        test=test,
        fit={
            "target": "power",
            "by": "turbine",
            "features": list(_MAST_COLUMNS),
            "circular": {"D": 360},
            "time": "hour",
        },
        descent={"specific_rules": 7, "shared_rules": 2, "epochs": 100},
        credit="Y. Ding, Data Science for Wind Energy, Inland Wind Farm Dataset1",
        published={"jgda": {"WT1": 7.246, "WT2": 6.753}, "single": {"WT1": 11.959, "WT2": 10.340}},
    )


def _collect_turbine_rows(table: Table, turbine: str) -> pl.DataFrame:
    """Return the complete rows, with the power in the column `turbine` and a unique key `mast`."""
    return (
        collect_numeric_columns(table, [*_MAST_COLUMNS, _POWER_COLUMN])
        .drop_nulls()
        .rename({_POWER_COLUMN: turbine})
        .with_columns(mast=pl.struct(pl.col(_MAST_COLUMNS).round(5)))
        .unique("mast", keep="first", maintain_order=True)
    )


def _compute_hourly_means(rows: pl.DataFrame) -> pl.DataFrame:
    """Average each full group of `_ROWS_PER_HOUR` rows, with a circular mean for the direction."""
    direction = pl.col("D").radians()
    return (
        rows.group_by(hour=pl.int_range(pl.len()) // _ROWS_PER_HOUR, maintain_order=True)
        .agg(pl.exclude("mast", "D"), sine=direction.sin(), cosine=direction.cos())
        .filter(pl.col("V").list.len() == _ROWS_PER_HOUR)
        # The last digit of a grouped mean depends on the thread count, unlike that of a list mean.
        .with_columns(pl.exclude("hour").list.mean())
        .with_columns(D=pl.arctan2("sine", "cosine").degrees() % 360)
    )
