"""Each preset loads its source files and splits them into training and test rows."""

import shutil
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import mtl
from mtl import presets


def count_rows_by(frame, column):
    return dict(frame.group_by(column).len().iter_rows())


def test_wind_is_bundled_and_split_by_year():
    preset = presets.load("wind")
    assert preset.train["time"].dt.year().unique().to_list() == [2014]
    assert preset.test["time"].dt.year().unique().to_list() == [2015]
    assert preset.train.height + preset.test.height == 69_682
    assert preset.fit["features"] == ["wind_speed", "wind_direction", "temperature"]


def test_dswe_aligns_turbines_by_mast_readings_and_averages_hourly(tmp_path):
    row_index = pl.int_range(41_000)
    first_turbine = pl.select(
        **{
            "V": row_index / 100,
            "D": 350 + 20 * (row_index % 2) - 360 * (row_index % 2),
            "air density": 1.2,
            "I": 0.1,
            "S_b": 0.2,
            "y (% relative to rated power)": row_index,
        }
    )
    first_turbine.write_csv(tmp_path / "Inland Wind Farm Dataset1(WT1).csv")
    second_turbine = first_turbine.slice(6).with_columns(pl.col("V") + 1e-9, pl.last() * 2)
    second_turbine.write_csv(tmp_path / "Inland Wind Farm Dataset1(WT2).csv")
    preset = presets.load("wind-dswe", tmp_path)
    assert count_rows_by(preset.train, "turbine") == {"WT1": 6240, "WT2": 6240}
    assert count_rows_by(preset.test, "turbine") == {"WT1": 480, "WT2": 480}
    # The first common hour consists of rows 6 to 11.
    assert preset.train.filter(hour=0)["power"].to_list() == [8.5, 17]
    # The circular mean of 350° and 10° is 0°.
    assert preset.train["D"].radians().cos().min() == pytest.approx(1)


def test_air_reads_complete_rows_of_three_stations_from_nested_archives(tmp_path):
    timestamp = pl.lit(datetime(2013, 3, 1)) + pl.duration(hours=pl.int_range(6801))
    frame = pl.select(
        **{field: getattr(timestamp.dt, field)() for field in ("year", "month", "day", "hour")},
        **dict.fromkeys(["PM10", "SO2", "NO2", "CO", "O3", "TEMP", "DEWP", "WSPM"], 1),
        **{"PM2.5": pl.int_range(6801).replace(0, None), "RAIN": None},
    )
    csv_directory, archive_directory = tmp_path / "csv", tmp_path / "archives"
    csv_directory.mkdir()
    for station in ("Changping", "Dongsi", "Huairou", "Tiantan"):
        frame.write_csv(csv_directory / f"PRSA_Data_{station}_2013.csv", null_value="NA")
    shutil.make_archive(archive_directory / "PRSA", "zip", csv_directory)
    preset = presets.load("air", shutil.make_archive(tmp_path / "air", "zip", archive_directory))
    stations = preset.descent["specific_rules"]
    assert len(stations) == 3
    assert count_rows_by(preset.train, "station") == dict.fromkeys(stations, 6400)
    assert preset.test.filter(station="Tiantan")["PM2.5"].to_list() == list(range(6401, 6801))


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_ship_averages_each_engine_over_15_minutes_without_outliers(tmp_path, has_timestamps):
    rows_per_interval = 90
    row_indices = np.arange(1801 * rows_per_interval)
    start = datetime(2019, 5, 1)
    timestamps = pl.datetime_range(start, start + timedelta(days=19), "10s", eager=True)
    time_column = timestamps[: len(row_indices)] if has_timestamps else row_indices
    columns = {"measurement_time": time_column}
    for engine, base_value in (("ME", 100), ("AE", 10)):
        for quantity in ("consumption", "inlet_flow", "outlet_flow", "outlet_Temp"):
            columns[f"{engine}_FO_{quantity}"] = base_value + row_indices // rows_per_interval % 5
    columns["ME_FO_consumption"][3] = 1_000_000
    pl.DataFrame(columns).write_csv(tmp_path / "ship_1.csv")
    preset = presets.load("ship", tmp_path)
    assert count_rows_by(preset.train, "engine") == {"main": 1700, "auxiliary": 1700}
    assert count_rows_by(preset.test, "engine") == {"main": 100, "auxiliary": 100}
    assert preset.train.filter(engine="main")["consumption"][:3].to_list() == [100, 101, 102]


def test_unknown_preset_or_missing_data_raises(tmp_path):
    with pytest.raises(mtl.MtlError, match='"sea", expected one of wind, wind-dswe, ship, air'):
        presets.load("sea")
    with pytest.raises(mtl.MtlError, match=r"zenodo.*--data"):
        presets.load("ship")
    (tmp_path / "other.csv").write_text("x\n1\n")
    with pytest.raises(mtl.MtlError, match='no table with "Tiantan"'):
        presets.load("air", tmp_path)
