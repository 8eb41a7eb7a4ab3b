"""`Model.evaluate`: the integration of rates with `per`, and the `relative` metric."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support.cli_runner import run_cli
from support.datasets import make_farm
from support.model_fixtures import fit_farm

import mtl
from mtl.tabular.metrics.leave_one_out import compute_leave_one_out_medians

START = datetime(2024, 1, 1)


@pytest.fixture(scope="module")
def model():
    return fit_farm(make_farm(units="ABCD"))


def make_constant_power(minutes, unit="A"):
    """Return a row of 60 kW at each of `minutes` after `START`, so that one minute is 1 kWh."""
    timestamps = [START + timedelta(minutes=float(minute)) for minute in minutes]
    return make_farm(len(timestamps), unit).with_columns(time=pl.Series(timestamps), power=60.0)


@pytest.mark.parametrize(
    ("minutes", "expected_energy"),
    [
        pytest.param(np.arange(0, 600, 10), 600, id="regular"),
        pytest.param(np.r_[0:300:10, 900:1200:10], 600, id="gap"),
        pytest.param(np.r_[0:1200:60, 1200:1500:10], 1500, id="sampling_interval_change"),
        pytest.param(np.r_[0, 10, 30, 40, 80, 90, 120], 70, id="subsampled"),
        pytest.param(np.r_[0:600:10] + np.resize([0, 0.2, -0.3], 60), 600, id="jitter"),
        pytest.param(
            np.r_[0:300:10, 100],
            310,
            id="duplicate_timestamp",
            marks=pytest.mark.filterwarnings("ignore:rows of one unit and time disagree"),
        ),
    ],
)
def test_rate_is_integrated_over_sampled_time(model, minutes, expected_energy):
    frame = make_constant_power(minutes).sample(fraction=1, shuffle=True, seed=0)
    energy = model.evaluate(frame, per="1h")["actual"].item()
    assert energy == pytest.approx(expected_energy, abs=0.5)


def test_sampling_interval_is_per_unit_with_external_sort(model, force_external_sort):
    force_external_sort(100, block_rows=50)
    frame = pl.concat(
        [
            make_constant_power(range(0, 2880, 10), "A"),
            make_constant_power(range(0, 2880, 60), "B"),
            make_constant_power([0], "C"),
        ]
    ).sort("time")
    sums = model.evaluate(frame, "1d")
    integrals = model.evaluate(frame, "1d", per="1h")
    assert integrals["actual"].to_list() == pytest.approx([1440, 1440, 1440, 1440, 10])
    assert (sums["predicted"] / integrals["predicted"]).to_list() == pytest.approx([6, 6, 1, 1, 6])
    assert integrals["rmse"].equals(sums["rmse"])


@pytest.mark.parametrize("per", ["1mo", "0h", "hour", "-1h", 1, timedelta(0), "9" * 30 + "h"])
def test_per_must_be_fixed_positive_duration(model, per):
    with pytest.raises(mtl.MtlError, match="per must be a fixed duration"):
        model.evaluate(make_farm(), per=per)


def test_per_rejects_single_timestamp(model):
    with pytest.raises(mtl.MtlError, match="has a single timestamp"):
        model.evaluate(make_farm(1), per="1h")


def test_evaluate_command_integrates_with_per(model, tmp_path):
    model.save(model_path := tmp_path / "model.mtl")
    make_constant_power(range(0, 600, 10)).write_csv(table_path := tmp_path / "table.csv")
    output = run_cli("evaluate", model_path, table_path, "--per", "1h", "--json").parse_json()
    task = output["tasks"][0]
    assert (task["actual"], task["relative"]) == (600, None)


@pytest.mark.parametrize("units", ["AB", "ABCD"])
def test_relative_equals_derating_factor(model, units):
    frame = make_farm(720, units, seed=1)
    frame = frame.with_columns(pl.col("power") * pl.when(turbine="B").then(0.9).otherwise(1))
    assert model.evaluate(frame, "1mo")["relative"][1] == pytest.approx(0.9, abs=0.004)


@pytest.mark.parametrize("unit_count", range(1, 8))
@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Mean of empty")
def test_leave_one_out_median_matches_numpy(unit_count):
    rng = np.random.default_rng(unit_count)
    shape = (unit_count, 200)
    values = np.where(rng.random(shape) < 0.3, np.nan, rng.integers(0, 5, shape))
    expected = [
        np.nanmedian(np.delete(values, unit_index, axis=0), axis=0)
        for unit_index in range(unit_count)
    ]
    np.testing.assert_array_equal(compute_leave_one_out_medians(values), expected)
