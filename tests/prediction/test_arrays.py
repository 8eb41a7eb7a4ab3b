"""`Model.predict_array` accepts any memory layout and any container of unit labels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from support.datasets import INTERLEAVED_ROLES, make_interleaved_fleet, to_feature_array
from support.warning_capture import expect_row_warning

import mtl


def to_unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def to_record_field(x):
    records = np.zeros(len(x), [("x", x.dtype, x.shape[1]), ("flag", "u1")])
    records["x"] = x
    return records["x"]


LAYOUTS = {
    "C": lambda x: x,
    "Fortran": np.asfortranarray,
    "strided rows": lambda x: np.repeat(x, 2, axis=0)[::2],
    "strided columns": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "column slice": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "negative strides": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": to_unaligned,
    "record field": to_record_field,
}

UNIT_CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "strided array": lambda units: np.repeat(units, 2)[::2],
    "object array": lambda units: np.array(units, object),
    "Polars": pl.Series,
    "pandas": lambda units: pd.Series(units, index=range(5, len(units) + 5)),
    "pandas categorical": pd.Categorical,
    "Arrow": pa.array,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_same_values_in_input_dtype(two_target_model, frame, layout, dtype):
    x = LAYOUTS[layout](to_feature_array(frame, dtype))
    expected = two_target_model.predict(frame).to_numpy().astype(dtype)
    for row_count in (0, 1, 17, 300):
        actual = two_target_model.predict_array(x[:row_count], frame["unit"][:row_count])
        assert_array_equal(actual, expected[:row_count], strict=True)


def test_broadcast_rows_are_accepted(model):
    row = np.array([[8.0, 90.0, 50.0]])
    actual = model.predict_array(np.broadcast_to(row, (100, 3)), np.broadcast_to("A", 100))
    assert_array_equal(actual, np.repeat(model.predict_array(row, "A"), 100, axis=0))


def test_integer_lists_and_masked_arrays_are_accepted(model):
    x = [[8, 90, 50], [3, 10, 20]]
    expected = model.predict_array(np.array(x, float), "A")
    assert_array_equal(model.predict_array(x, "A"), expected, strict=True)
    expected[1] = np.nan
    for features, units, missing_column in [
        (np.ma.masked_equal(x, 10), "A", "direction"),
        ([x[0], [3, None, 20]], "A", "direction"),
        (x, np.ma.masked_equal(["A", "07"], "07"), "unit"),
    ]:
        with expect_row_warning(1, 2, missing_column):
            assert_array_equal(model.predict_array(features, units), expected)


@pytest.mark.parametrize(
    "labels", [("A", "Øst ☀", "north-sea-turbine-17"), ("a", "ab", "é"), (5, 10, 99)]
)
def test_units_are_accepted_in_any_container(labels):
    frame = make_interleaved_fleet(300, units=labels)
    model = mtl.fit(frame, "power", method=mtl.Auto(rules=2), **INTERLEAVED_ROLES)
    containers = dict(UNIT_CONTAINERS)
    if isinstance(labels[0], int):
        for dtype in ("i1", "u2", "i4", "u4", "u8", ">i8", "f8", "U2", "S2"):
            containers[dtype] = lambda units, dtype=dtype: np.array(units).astype(dtype)
    else:
        containers["StringDType"] = lambda units: np.array(units, np.dtypes.StringDType())
    for table in (frame, frame.sort("unit")):
        for container_name, make_container in containers.items():
            units = make_container(table["unit"].to_list())
            actual = model.predict_array(to_feature_array(table), units)
            assert_array_equal(actual, model.predict(table), err_msg=container_name)
    unit_frame = frame.filter(unit=labels[1])
    for scalar_label in (labels[1], np.array(labels)[1], np.array(labels[1])):
        actual = model.predict_array(to_feature_array(unit_frame), scalar_label)
        assert_array_equal(actual, model.predict(unit_frame))


@pytest.mark.parametrize(
    "units",
    [
        ["A", None],
        ["A", np.nan],
        np.array(["A", ""]),
        pl.Series(["A", None]),
        pd.Series(["A", pd.NA], dtype="string"),
    ],
)
def test_missing_unit_gives_nan(model, units):
    with expect_row_warning(1, 2, "unit"):
        predictions = model.predict_array([[8, 90, 50]] * 2, units)
    assert np.isnan(predictions[:, 0]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("x", "unit", "message"),
    [
        (np.zeros(3), "A", r"shape \(rows, 3\) for speed, direction, load"),
        (np.zeros((3, 2)), "A", r"got \(3, 2\)"),
        (np.zeros((2, 3), complex), "A", "real numbers"),
        ([["a", "b", "c"]], "A", "real numbers"),
        ([[1, 2, 3], [1]], "A", "real numbers"),
        (pl.DataFrame(np.zeros((2, 3))), "A", "call predict"),
        (np.zeros((2, 3)), None, "unit is None.*Pass unit="),
        (np.zeros((2, 3)), ["A"] * 3, "unit has 3 labels, expected 2"),
        (np.zeros((2, 3)), [["A"], ["A"]], "one label or one label per row"),
        (np.zeros((2, 3)), ["A", ["A"]], "one label or one label per row"),
    ],
)
def test_invalid_arguments_raise(model, x, unit, message):
    with pytest.raises(mtl.MtlError, match=message):
        model.predict_array(x, unit)
