"""`mtl.uplift` and `mtl uplift`."""

from typing import NamedTuple

import polars as pl
import pytest
from support.cli_runner import run_cli
from support.event_datasets import (
    PLANT_FIT_OPTIONS,
    get_plant_timestamp,
    is_in_period,
    make_plant,
    scale_target,
)

import mtl


class UpliftEstimate(NamedTuple):
    change: float
    lower: float
    upper: float

    @property
    def margin(self):
        return self.upper - self.change


def estimate_uplift(frame, **overrides):
    """Return the uplift of unit B at day 100."""
    options = PLANT_FIT_OPTIONS | {"unit": "B", "at": get_plant_timestamp(100)} | overrides
    result = mtl.uplift(frame, "y", **options)
    assert result.columns == ["change", "lower", "upper"]
    assert result.height == 1
    return UpliftEstimate(*result.row(0))


@pytest.mark.parametrize("units", ["AB", "ABCDEF"])
@pytest.mark.parametrize("gain", [0, 0.05, -0.3])
def test_interval_covers_injected_gain(units, gain):
    frame = scale_target(make_plant(units=units), is_in_period("B", 100, 200), 1 + gain)
    estimate = estimate_uplift(frame)
    assert estimate.lower < gain < estimate.upper
    assert estimate.upper - estimate.lower < 0.25 / len(units)
    assert estimate.change == pytest.approx(gain, abs=0.01)


def test_stops_and_fleet_wide_change_are_not_uplift():
    frame = scale_target(make_plant(), pl.col("time") > get_plant_timestamp(100), 1.1)
    estimate = estimate_uplift(scale_target(frame, is_in_period("B", 120, 140), 0))
    assert -0.03 < estimate.lower < 0 < estimate.upper < 0.03


def test_drift_in_control_units_widens_margin():
    total_drift = pl.col("unit").replace_strict({"A": 0.06, "C": -0.06}, default=0.0)
    start, end = get_plant_timestamp(0), get_plant_timestamp(200)
    factor = 1 + total_drift * (pl.col("time") - start) / (end - start)
    stationary_margin = estimate_uplift(make_plant()).margin
    drift_margin = estimate_uplift(scale_target(make_plant(), pl.lit(True), factor)).margin
    assert drift_margin > 0.03 > 1.5 * stationary_margin


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"unit": "Z"}, 'unit "Z"'),
        ({"at": "June"}, "at must be a date"),
        ({"at": "2030-01-01"}, "has no rows after"),
        ({"at": get_plant_timestamp(195)}, "195 before and 5 after"),
        ({"time": None}, "requires dates"),
        pytest.param(
            {"by": None, "unit": "all"},
            "requires at least two units",
            # Without `by`, the rows of different units are duplicates of each timestamp.
            marks=pytest.mark.filterwarnings("ignore:.*2024-01-01 00:mtl.MtlWarning"),
        ),
    ],
)
def test_uplift_rejects_invalid_arguments(overrides, message):
    with pytest.raises(mtl.MtlError, match=message):
        estimate_uplift(make_plant(), **overrides)


def test_uplift_command_reports_significant_increase(tmp_path):
    table_path = tmp_path / "table.csv"
    scale_target(make_plant(), is_in_period("B", 100, 200), 1.05).write_csv(table_path)
    flags = "--target y --by unit --time time --features x --rules 8 --unit B --at 2024-04-10"
    command = ("uplift", table_path, *flags.split())
    assert "a clear rise" in run_cli(*command).stderr
    output = run_cli(*command, "--json").parse_json()
    assert output["lower"] < 0.05 < output["upper"]
