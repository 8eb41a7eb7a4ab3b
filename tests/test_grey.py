"""Grey relational grades, and the task weights that are derived from them."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.datasets import FARM_ROLES, make_farm, replace_values
from support.warning_capture import expect_column_warning

import mtl


def test_grades_and_weights_match_closed_form():
    # After min-max scaling, y is 0, 1/2, 1. For unit A, the absolute differences from y are
    # 0, 0, 0 for "same" and 1, 0, 1 for "other", so the coefficients 0.5 / (difference + 0.5) are
    # 1, 1, 1 and 1/3, 1, 1/3. For unit B, all differences are 0.
    columns = {
        "unit": [*"AAABBB"],
        "y": [1, 2, 3] * 2,
        "same": [10, 20, 30] * 2,
        "other": [9, 8, 7, 7, 8, 9],
    }
    roles = {"target": "y", "by": "unit", "features": ["same", "other"]}
    assert mtl.grey.relate(columns, **roles).rows() == [
        ("A", "y", "same", 1),
        ("A", "y", "other", pytest.approx(5 / 9)),
        ("B", "y", "same", 1),
        ("B", "y", "other", 1),
    ]
    assert mtl.grey.weights(columns, **roles).rows() == [
        ("A", "y", pytest.approx(7 / 16)),
        ("B", "y", pytest.approx(9 / 16)),
    ]


def test_streamed_table_gives_same_grades(limit_training_sample):
    expected = mtl.grey.relate(make_farm(), "power", **FARM_ROLES)
    limit_training_sample(100)
    assert_frame_equal(mtl.grey.relate(make_farm().lazy(), "power", **FARM_ROLES), expected)


def test_out_of_range_value_is_missing_and_undeclared_sentinel_raises():
    def compute_grades(temperature):
        frame = replace_values(make_farm(), "temperature", [5, 9], temperature)
        return mtl.grey.relate(frame, "power", **FARM_ROLES)

    with expect_column_warning("temperature"):
        assert_frame_equal(compute_grades(-273.2), compute_grades(None))
    with pytest.raises(mtl.MtlError, match="--null-values=-999"):
        compute_grades(-999)


def test_task_without_rows_has_null_grades_and_zero_weight():
    frame = make_farm().with_columns(other=pl.when(turbine="A").then("power"))
    weights = mtl.grey.weights(frame, ["power", "other"], **FARM_ROLES)
    assert weights.row(3) == ("B", "other", 0)
    assert weights["weight"].sum() == pytest.approx(1)
    grades = mtl.grey.relate(frame, ["power", "other"], **FARM_ROLES)
    null_tasks = grades.filter(pl.col("grade").is_null()).select("unit", "target")
    assert null_tasks.rows() == [("B", "other")] * 2


def test_categorical_feature_is_graded_per_level():
    columns = {"mode": ["on", "off", "on"], "y": [5, 0, 5]}
    grades = mtl.grey.relate(columns, "y", features="mode").select("feature", "grade")
    assert grades.rows() == [("mode=off", pytest.approx(1 / 3)), ("mode=on", 1)]


def test_by_and_features_can_be_positional():
    arguments = (make_farm(), "power", "turbine", ["speed"])
    grades = mtl.grey.relate(*arguments)
    assert grades.select("unit", "feature").rows() == [("A", "speed"), ("B", "speed")]
    assert mtl.grey.weights(*arguments)["unit"].to_list() == ["A", "B"]
    model = mtl.fit(*arguments, method=mtl.Auto(2))
    assert (model.units, model.features) == (("A", "B"), ("speed",))
