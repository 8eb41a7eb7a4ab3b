"""Column lookup, and the conversion of a column to labels or numbers."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from mtl import MtlError
from mtl.tabular.frames import (
    as_table,
    check_numbers,
    find_column,
    select_column,
    to_labels,
    to_numbers,
)


def convert_column(build_expression, values, *arguments):
    # Polars would treat the name "^x$" as a regular expression that selects the column "x".
    frame = pl.DataFrame({"^x$": values, "x": 0})
    return frame.select(build_expression("^x$", frame.dtypes[0], *arguments))["^x$"].to_list()


@pytest.mark.parametrize("constructor", [pl.DataFrame, pl.LazyFrame, pd.DataFrame, pa.table, dict])
def test_polars_pandas_arrow_and_dict_tables_are_accepted(constructor):
    assert as_table(constructor({"a": [1, 2]})).collect().rows() == [(1,), (2,)]


def test_pandas_conversion_keeps_named_index_and_mixed_type_column():
    frame = pd.DataFrame({"unit": ["a", "b", "c"], "x": [1.5, "fault", None]}).set_index("unit")
    assert as_table(frame).collect().rows() == [("a", "1.5"), ("b", "fault"), ("c", None)]


@pytest.mark.parametrize("value", ["farm.csv", np.zeros((2, 2)), None, pl.Series([1])])
def test_non_table_input_raises(value):
    with pytest.raises(MtlError, match="expected a Polars, pandas or Arrow table"):
        as_table(value)


def test_column_lookup_ignores_case_and_whitespace_if_match_is_unique():
    assert find_column("power", ["time", " Power "]) == " Power "
    assert find_column("power", ["Power", "power"]) == "power"
    with pytest.raises(MtlError, match='matches "Power" or "POWER"'):
        find_column("power", ["Power", "POWER"])
    with pytest.raises(MtlError, match=r'Did you mean "power"\? Columns: time, power'):
        find_column("powr", ["time", "power"])


@pytest.mark.parametrize("name", ["*", "^a.*$", "^($", "a.b [c], d"])
def test_column_name_is_not_treated_as_regex(name):
    frame = pl.DataFrame({"a": [0], name: [1]})
    assert frame.select(select_column(name)).to_dict(as_series=False) == {name: [1]}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["01", " 1 ", "", "NA"], ["01", "1", None, "NA"]),
        ([1, None], ["1", None]),
        ([1.0, 1.5, float("nan")], ["1", "1.5", None]),
        ([Decimal("10.00"), Decimal("1.50")], ["10", "1.5"]),
        (pl.Series(["1"], dtype=pl.Categorical), ["1"]),
        (pl.Series(["1"], dtype=pl.Enum(["0", "1"])), ["1"]),
        ([True], ["true"]),
        ([date(2024, 1, 2)], ["2024-01-02"]),
    ],
)
def test_labels_are_consistent_across_dtypes(values, expected):
    assert convert_column(to_labels, values) == expected


@pytest.mark.parametrize(
    ("values", "null_values", "expected"),
    [
        ([" 1.5 ", "−2", "1e3", "#N/A", "", "null", "TRUE"], [], [1.5, -2, 1000, *[None] * 3, 1]),
        (["-999.0", "Sensor fault", "1"], [-999, "sensor fault"], [None, None, 1]),
        ([-999, 3], ["-999", "fault"], [None, 3]),
        (pl.Series([-99.9, 2], dtype=pl.Float32), [-99.9], [None, 2]),
        ([Decimal("1.25")], [], [1.25]),
        ([True, None], [], [1, None]),
        (pl.Series(["7"], dtype=pl.Categorical), [], [7]),
    ],
)
def test_numbers_are_converted_from_each_dtype(values, null_values, expected):
    assert convert_column(to_numbers, values, null_values) == expected


def test_non_numeric_value_raises_instead_of_becoming_null():
    with pytest.raises(MtlError, match='--null-values="fault"'):
        convert_column(to_numbers, ["1", "fault"])
    with pytest.raises(MtlError, match='"x" has the text "fault" at row 1'):
        check_numbers(as_table({"x": ["1", "fault"]}), ["x"])
    with pytest.raises(MtlError, match="has dtype Date, expected numbers"):
        convert_column(to_numbers, [date(2024, 1, 2)])
