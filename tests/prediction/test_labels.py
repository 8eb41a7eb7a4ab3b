"""All interfaces convert a unit value of any dtype to the same label."""

from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from support.cli_runner import run_cli
from support.datasets import make_farm
from support.model_fixtures import fit_farm

import mtl
from mtl.sklearn import FuzzyRegressor


class LabelCase(NamedTuple):
    values: pl.Series
    labels: tuple[str, str]


DATETIMES = [datetime(2024, 1, 2), datetime(2024, 1, 3, 4, 5, 6, 7000)]
DATETIME_LABELS = ("2024-01-02 00:00:00.000000", "2024-01-03 04:05:06.007000")
LABEL_CASES = {
    "string": LabelCase(pl.Series([" 01", "1.0 "]), ("01", "1.0")),
    "categorical": LabelCase(pl.Series(["a", "b "], dtype=pl.Categorical), ("a", "b")),
    "enum": LabelCase(pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])), ("a", "b")),
    "int8": LabelCase(pl.Series([-1, 7], dtype=pl.Int8), ("-1", "7")),
    "uint64": LabelCase(pl.Series([0, 2**64 - 1], dtype=pl.UInt64), ("0", str(2**64 - 1))),
    "float16": LabelCase(pl.Series([1.0, 1.1], dtype=pl.Float16), ("1", "1.0996094")),
    "float32": LabelCase(pl.Series([1.0, 1.1], dtype=pl.Float32), ("1", "1.1")),
    "float64": LabelCase(pl.Series([1.0, 1.1]), ("1", "1.1")),
    "extreme float64": LabelCase(pl.Series([1e-7, 1e21]), ("1e-7", "1e+21")),
    "small float32": LabelCase(pl.Series([1.5e-6, 1e-5], dtype=pl.Float32), ("1.5e-6", "0.00001")),
    "decimal": LabelCase(pl.Series([Decimal("1.50"), Decimal("10.00")]), ("1.5", "10")),
    "boolean": LabelCase(pl.Series([False, True]), ("false", "true")),
    "date": LabelCase(
        pl.Series([date(2024, 1, 2), date(2024, 1, 3)]), ("2024-01-02", "2024-01-03")
    ),
    "time": LabelCase(pl.Series([time(3), time(4, 5)]), ("03:00:00", "04:05:00")),
    **{
        time_unit: LabelCase(pl.Series(DATETIMES, dtype=pl.Datetime(time_unit)), DATETIME_LABELS)
        for time_unit in ("ms", "us", "ns")
    },
    "time zone": LabelCase(
        pl.Series([timestamp.replace(tzinfo=UTC) for timestamp in DATETIMES]),
        tuple(f"{label}+00:00" for label in DATETIME_LABELS),
    ),
}


def make_two_unit_farm(unit_values):
    """Return 40 rows for each of two `unit_values`. The second unit has twice the power."""
    frame = make_farm(40).with_columns(unit_values.gather([0] * 40 + [1] * 40).alias("turbine"))
    return frame.with_columns(pl.col("power") * (1 + pl.int_range(80) // 40))


@pytest.mark.parametrize("case_name", LABEL_CASES)
def test_all_interfaces_format_unit_labels_identically(case_name, tmp_path):
    values, labels = LABEL_CASES[case_name]
    frame = make_two_unit_farm(values)
    model = fit_farm(frame)
    assert set(model.units) == set(model.evaluate(frame)["unit"]) == set(labels)
    expected = model.predict(make_two_unit_farm(pl.Series(labels))).to_numpy()
    assert np.isfinite(expected).all()

    pandas_frame = pd.DataFrame(frame.to_arrow().to_pandas(date_as_object=True))
    for table in (frame, frame.lazy(), pandas_frame):
        assert_array_equal(model.predict(table), expected)
    assert_array_equal(frame.select(model.expr()), expected)
    assert_array_equal(model.explain(frame)["prediction"], expected[:, 0])

    # NumPy has no time zones, and Python has no 16-bit or 32-bit floats.
    unit_series = frame["turbine"]
    unit_arrays = [pandas_frame["turbine"].to_numpy()]
    if case_name != "time zone":
        unit_arrays.append(unit_series.to_numpy())
    unit_lists = [] if unit_series.dtype in (pl.Float32, pl.Float16) else [unit_series.to_list()]
    x = frame.select(model.features).to_numpy()
    for units in (
        unit_series,
        pandas_frame["turbine"],
        *unit_arrays,
        *map(list, unit_arrays),
        *unit_lists,
    ):
        assert_array_equal(model.predict_array(x, units), expected)
    for units in (*unit_arrays, *unit_lists):
        for row_index, label in zip((0, 40), labels, strict=True):
            assert model.predict_array(x, units[row_index])[row_index] == expected[row_index]
            assert model.rules(units[row_index]).equals(model.rules(label))
    with pytest.warns(mtl.MtlWarning, match="already has unit"):
        assert model.adapt(frame).units == model.units
    rule_counts = {unit_arrays[0][0]: 1, unit_arrays[0][40]: 2}
    assert mtl.Descent(specific_rules=rule_counts).get_specific_rule_counts(labels) == [1, 2]

    model_path, data_path = tmp_path / "farm.mtl", tmp_path / "farm.parquet"
    model.save(model_path)
    frame.write_parquet(data_path)
    scores = run_cli("evaluate", model_path, data_path, "--json").parse_json()
    assert {task["unit"] for task in scores["tasks"]} == set(labels)


def test_sklearn_estimator_formats_float32_units_identically():
    frame = make_two_unit_farm(pl.Series([1.0, 1.1]))
    x = frame.select("turbine", "speed").to_numpy().astype(np.float32)
    assert FuzzyRegressor(rules=2, by=0).fit(x, frame["power"]).model_.units == ("1", "1.1")


@pytest.mark.parametrize("case_name", ["ms", "ns", "small float32"])
def test_dtype_specific_labels_of_first_release_match(case_name):
    values = LABEL_CASES[case_name].values
    # Model files of the first release store the result of a plain cast to string.
    legacy_frame = make_two_unit_farm(values.cast(pl.String))
    model = fit_farm(legacy_frame)
    assert model.predict(make_two_unit_farm(values)).equals(model.predict(legacy_frame))
