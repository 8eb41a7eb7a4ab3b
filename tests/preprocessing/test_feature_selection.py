"""Selection of the default features, and the check of features for conventional sentinels."""

from datetime import date

import numpy as np
import polars as pl
import pytest

from mtl.errors import MtlError
from mtl.tabular.frames import Table, as_table
from mtl.tabular.preprocessing.feature_selection import select_default_features
from mtl.tabular.preprocessing.sentinel_checks import check_sentinels


def test_default_features_exclude_row_counters_timestamps_text_and_empty_columns():
    row_indices = np.arange(200)
    frame = pl.LazyFrame(
        {
            "unit": row_indices % 2,
            "y": row_indices / 7,
            "speed": np.sin(row_indices),
            "*": [f"{value:.2f}" for value in np.cos(row_indices)],
            "hour": row_indices // 2 % 24,
            "No": row_indices[::-1],
            "step": row_indices // 2,
            "shuffled": np.random.default_rng(0).permutation(row_indices),
            "epoch": 1_700_000_000 + 600 * row_indices,
            "when": "28.01.2014 02:00",
            "day": date(2024, 1, 2),
            "note": ["ok"] * 199 + ["7"],
            "on": True,
            "empty": None,
        }
    )
    selection = select_default_features(Table(frame), ["y"], by="unit")
    assert selection.features == ("speed", "*", "hour", "on")
    assert selection.excluded_columns == {
        **dict.fromkeys(["epoch", "when", "day"], "looks like a date or time"),
        **dict.fromkeys(["No", "step", "shuffled"], "is a row counter"),
        "note": "holds text",
        "empty": "has no values",
    }


@pytest.mark.parametrize("text_count", [1, 80])
def test_numeric_column_with_text_values_raises_until_they_are_declared_null(text_count):
    frame = pl.LazyFrame({"t": [f"{index}.5" for index in range(20)] + ["fault"] * text_count})
    with pytest.raises(MtlError, match='"fault" at row 20'):
        select_default_features(Table(frame))
    assert select_default_features(Table(frame), null_values=["fault"]).features == ("t",)


def make_single_column_table(*value_groups):
    return as_table({"x": np.concatenate(value_groups).astype(float)})


@pytest.mark.parametrize("sentinel_count", [2, 500, 50_000])
@pytest.mark.parametrize(
    ("other_values", "sentinel"),
    [
        (np.linspace(-5, 30, 500), "-999"),
        (np.linspace(-20, 8000, 500), "-999"),
        (np.linspace(0, 2050, 500), "9999"),
        (np.linspace(0, 360, 500), "999"),
        (np.linspace(0, 25, 500), "65535"),
        ([*np.linspace(-5, 30, 500), -273.2, np.nan], "-99.9"),
        ([*np.linspace(-5, 30, 500), -9999], "-999"),
    ],
)
def test_repeated_isolated_sentinel_raises_at_any_frequency(other_values, sentinel, sentinel_count):
    table = make_single_column_table(other_values, [float(sentinel)] * sentinel_count)
    message = f'"x" has the value {sentinel} .*--null-values={sentinel} '
    with pytest.raises(MtlError, match=message):
        check_sentinels(table, ["x"])


def test_sentinel_is_detected_after_float32_rounding():
    with pytest.raises(MtlError, match=r"--null-values=-99\.9 "):
        check_sentinels(make_single_column_table(np.float32([1, 2, 3, -99.9, -99.9])), ["x"])


@pytest.mark.parametrize(
    "value_groups",
    [
        pytest.param((np.linspace(0, 30, 99), [-999]), id="single_occurrence"),
        pytest.param((np.geomspace(2, 700, 500), [999] * 3), id="long_tail"),
        pytest.param((np.linspace(1001, 1030, 99), [999] * 3), id="adjacent_to_range"),
        pytest.param((np.linspace(-1500, 1500, 99), [-999] * 3), id="inside_range"),
        pytest.param(([0] * 960, np.geomspace(0.1, 46, 40)), id="zero_inflated"),
        pytest.param(([-1] * 800, [90] * 200, [99] * 2), id="bimodal"),
        pytest.param((np.linspace(0, 30, 99), [-273.2] * 9), id="unconventional_value"),
    ],
)
def test_sentinel_check_accepts_plausible_extreme_values(value_groups):
    assert check_sentinels(make_single_column_table(*value_groups), ["x"]) is None
