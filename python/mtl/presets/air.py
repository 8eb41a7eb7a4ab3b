"""The `air` preset: hourly PM2.5 concentrations at three stations in Beijing."""

import polars as pl

from mtl.atomic_write import PathLike
from mtl.presets.preparation import (
    collect_numeric_columns,
    open_downloaded_tables,
    split_complete_rows,
)
from mtl.presets.preset import Preset
from mtl.tabular.frames import Table, infer_times

_SOURCE = '"Beijing Multi-Site Air Quality" from https://archive.ics.uci.edu/dataset/501'
_STATIONS = ("Tiantan", "Huairou", "Changping")
_FEATURES = ("PM10", "SO2", "NO2", "CO", "O3", "TEMP", "DEWP", "WSPM")


def load_preset(data: PathLike | None) -> Preset:
    """Prepare the preset from the download at `data`."""
    tables = open_downloaded_tables(data, _STATIONS, _SOURCE)
    frames_by_station = dict(zip(_STATIONS, map(_collect_hourly_rows, tables), strict=True))
    train, test = split_complete_rows(
        frames_by_station, "station", train_row_count=6400, test_row_count=400
    )
    return Preset(
        name="air",
        train=train,
        test=test,
        fit={"target": "PM2.5", "by": "station", "features": list(_FEATURES), "time": "time"},
        descent={
            "specific_rules": {"Tiantan": 6, "Huairou": 5, "Changping": 5},
            "shared_rules": 1,
            "epochs": 200,
        },
        credit="S. Chen, Beijing Multi-Site Air Quality, UCI data set 501, CC BY 4.0",
        published={
            "jgda": {"Tiantan": 20.571, "Huairou": 17.827, "Changping": 16.852},
            "single": {"Tiantan": 22.838, "Huairou": 19.791, "Changping": 16.510},
        },
    )


def _collect_hourly_rows(table: Table) -> pl.DataFrame:
    time_columns = list(map(table.find_column, ("year", "month", "day", "hour")))
    timestamp = infer_times(table, time_columns).datetime
    assert timestamp is not None
    rows = collect_numeric_columns(table, [*_FEATURES, "PM2.5"], timestamp.alias("time"))
    return rows.sort("time", maintain_order=True)
