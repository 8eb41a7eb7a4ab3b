"""Measure the detection accuracy of `Model.events`, and its time and memory against `evaluate`."""

import argparse
import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import scale_dataset
from event_datasets import COLUMN_ROLES, generate_wind_fleet, load_real_dataset, scale_target
from memory import read_peak_mib, reset_peak_memory

import mtl

DERATING_DURATION = timedelta(weeks=10)
DATE_TOLERANCE = timedelta(days=14)
# The keys are relative standard deviations, and the values are correlation times in hours.
NOISE_GRID = {0.05: (6,), 0.1: (6, 24, 96)}
LOSS_DURATIONS_DAYS = (14, 30, 70, 180)
LOSS_FRACTIONS = (0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5)
TEN_MINUTE_ROWS_PER_YEAR = 52_560


class DeratingResult(NamedTuple):
    is_detected: bool
    has_correct_dates: bool
    has_correct_size: bool


def compare_operator_losses(data_directory: Path, model: mtl.Model, table: pl.DataFrame) -> None:
    """Compare the monthly shortfall of stops and data gaps with the operator's reported losses."""
    daily_losses = pl.read_csv(
        data_directory / "raw/la-haute-borne-2014-losses.csv", try_parse_dates=True
    )
    reported_losses = daily_losses.group_by(month=pl.col("day").dt.month()).agg(pl.sum("lost_kwh"))
    downtime = model.events(table, per="1h").filter(pl.col("kind").is_in(["stopped", "no data"]))
    estimated_losses = downtime.group_by(month=pl.col("start").dt.month()).agg(pl.sum("shortfall"))
    monthly_losses = reported_losses.join(estimated_losses, "month", "left").fill_null(0)
    reported_kwh, estimated_kwh = monthly_losses["lost_kwh"], monthly_losses["shortfall"]
    print(
        f"reported losses: {estimated_kwh.sum():,.0f} of {reported_kwh.sum():,.0f} kWh detected, "
        f"monthly correlation {np.corrcoef(estimated_kwh, reported_kwh)[0, 1]:.3f}"
    )


def detect_derating(model: mtl.Model, table: pl.DataFrame, unit: str, month: int) -> DeratingResult:
    """Reduce the target of `unit` by 5% from the first day of `month`, and score the detection."""
    start = table["time"].dt.truncate("1y").dt.offset_by(f"{month - 1}mo")[0]
    end = start + DERATING_DURATION
    is_derated = (pl.col("unit") == unit) & pl.col("time").is_between(start, end, "left")
    shifts = model.events(scale_target(table, is_derated, 0.95)).filter(
        pl.col("shortfall") > 0,
        pl.col("start") < end,
        pl.col("end") > start,
        kind="shift",
        unit=unit,
    )
    if shifts.is_empty():
        return DeratingResult(is_detected=False, has_correct_dates=False, has_correct_size=False)
    shift = shifts.top_k(1, by="shortfall").row(0, named=True)
    date_error = max(abs(shift["start"] - start), abs(shift["end"] - start - DERATING_DURATION))
    expected_shortfall = 0.05 * table.filter(is_derated)["y"].sum()
    return DeratingResult(
        is_detected=True,
        has_correct_dates=date_error <= DATE_TOLERANCE,
        has_correct_size=abs(shift["shortfall"] / expected_shortfall - 1) <= 1 / 3,
    )


def evaluate_deratings(name: str, model: mtl.Model, table: pl.DataFrame, months: list[int]) -> None:
    """Inject one derating for each unit and start month, and print the detection counts."""
    results = [
        detect_derating(model, table, unit, month) for month in months for unit in model.units
    ]
    detected_count, correct_date_count, correct_size_count = np.sum(results, axis=0)
    correct_count = sum(result.has_correct_dates and result.has_correct_size for result in results)
    baseline_shift_count = model.events(table).filter(kind="shift").height
    print(
        f"{name}: of {len(results)} deratings, {detected_count} detected, "
        f"{correct_date_count} with correct dates, {correct_size_count} with correct size, "
        f"{correct_count} with both; {baseline_shift_count} shifts in the unmodified table"
    )


def evaluate_outages(model: mtl.Model, table: pl.DataFrame) -> None:
    """Compare the detected stops with the rows of zero output at an irradiance over 0.1 kW/m²."""
    stops = model.events(table).filter(kind="stopped").sort("start")
    rows_with_stops = table.sort("time").join_asof(
        stops, left_on="time", right_on="start", by="unit", check_sortedness=False
    )
    daylight_rows = rows_with_stops.filter(pl.col("irradiation") > 0.1)
    is_in_stop = (daylight_rows["time"] < daylight_rows["end"]).fill_null(False)
    is_zero = daylight_rows["y"] == 0
    recall, precision = is_in_stop.filter(is_zero).mean(), is_zero.filter(is_in_stop).mean()
    print(
        f"pv_outages: recall {recall:.1%} of {is_zero.sum():,} daylight rows with zero output, "
        f"precision {precision:.1%}"
    )


def run_real_benchmark(data_directory: Path) -> None:
    """Evaluate each real dataset with a model that is fitted before any loss is injected."""
    for name in ("la-haute-borne", "sdwpf", "pv_outages"):
        table, fit_options = load_real_dataset(data_directory, name)
        model = mtl.fit(table, "y", objective="normal", **fit_options)
        if name == "pv_outages":
            evaluate_outages(model, table)
            continue
        if name == "la-haute-borne":
            compare_operator_losses(data_directory, model, table)
        evaluate_deratings(name, model, table, [5, 7, 9] if name == "sdwpf" else [2, 4, 6, 8, 10])


def compute_detection_rate(
    model: mtl.Model, yearly_tables: list[pl.DataFrame], day_count: int, loss_fraction: float
) -> float:
    """Inject a loss into 10 units, and return the fraction in which a shift is detected."""
    unit_index = pl.col("unit").str.slice(1).cast(pl.Int64)
    # In each of two years, a quarter of the units have the loss, each with a different start date.
    start = pl.datetime(2023, 1, 15) + pl.duration(days=unit_index * (330 - day_count) // 20)
    end = start + timedelta(day_count)
    overlaps_loss = (pl.col("start") < end) & (pl.col("end") > start) & (pl.col("shortfall") > 0)
    detected_count = 0
    for year_index, table in enumerate(yearly_tables[:2]):
        is_affected_unit = unit_index % 4 == year_index
        has_loss = is_affected_unit & pl.col("time").is_between(start, end)
        events = model.events(scale_target(table, has_loss, 1 - loss_fraction))
        shifts = events.filter(is_affected_unit, overlaps_loss, kind="shift")
        detected_count += shifts["unit"].n_unique()
    return detected_count / 10


def find_min_detectable_loss(
    model: mtl.Model, yearly_tables: list[pl.DataFrame], day_count: int
) -> float | None:
    """Return the smallest of `LOSS_FRACTIONS` that is detected in 9 of 10 units, if any."""
    for loss_fraction in LOSS_FRACTIONS:
        if compute_detection_rate(model, yearly_tables, day_count, loss_fraction) >= 0.9:
            return loss_fraction
    return None


def run_synthetic_benchmark() -> None:
    """Print the false positive rates over 200 unit-years, and the minimum detectable losses."""
    print(
        "noise, correlation hours | false shifts, other false events per unit-year "
        f"| minimum detectable loss over {LOSS_DURATIONS_DAYS} days"
    )
    for noise_fraction, correlation_times in NOISE_GRID.items():
        for correlation_hours in correlation_times:
            train, *yearly_tables = (
                generate_wind_fleet(20, noise_fraction, correlation_hours, seed)
                for seed in range(11)
            )
            model = mtl.fit(train.gather_every(5), "y", objective="normal", **COLUMN_ROLES)
            is_shift = pl.concat(map(model.events, yearly_tables))["kind"] == "shift"
            false_positive_rates = is_shift.sum() / 200, (~is_shift).sum() / 200
            min_losses = [
                find_min_detectable_loss(model, yearly_tables, day_count)
                for day_count in LOSS_DURATIONS_DAYS
            ]
            print((noise_fraction, correlation_hours), false_positive_rates, min_losses)


def run_speed_benchmark(directory: Path, unit_count: int) -> None:
    """Time `events` and `evaluate` on a year of 10-minute rows in time-ordered Parquet files."""
    paths = scale_dataset.write_files(directory, unit_count * TEN_MINUTE_ROWS_PER_YEAR, unit_count)
    table = pl.scan_parquet(paths)
    model = mtl.fit(
        table.head(300_000),
        "power",
        objective="normal",
        method=mtl.Auto(rules=16),
        **scale_dataset.COLUMN_ROLES,
    )
    for method in (model.events, model.evaluate):
        baseline_mib = reset_peak_memory()
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        method(table)
        seconds = time.perf_counter() - start_time
        cpu_seconds = time.process_time() - start_cpu_time
        print(
            f"{method.__name__}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, "
            f"{read_peak_mib() - baseline_mib:.0f} MiB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--real", type=Path, metavar="DATA", help="the directory with raw/, suite/ and timed/"
    )
    parser.add_argument("--generated", action="store_true", help="use synthetic wind fleets")
    parser.add_argument(
        "--speed", type=Path, metavar="DIRECTORY", help="the directory for 2.5 GB of Parquet files"
    )
    parser.add_argument("--units", type=int, default=1000, help="the unit count for --speed")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", mtl.MtlWarning)
    if arguments.real:
        run_real_benchmark(arguments.real)
    if arguments.generated:
        run_synthetic_benchmark()
    if arguments.speed:
        run_speed_benchmark(arguments.speed, arguments.units)


if __name__ == "__main__":
    main()
