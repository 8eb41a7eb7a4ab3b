"""The native model counts null predictions by column and cause."""

import copy

import polars as pl
import pytest
from support.datasets import make_mixed_fleet, replace_values
from support.model_fixtures import get_mixed_model

from mtl.tabular.prediction.diagnostics import DiagnosticLog

NUMERIC_COUNTS = {("load", "missing"): 4, ("load", "absurd"): 1, ("angle", "missing"): 2}
LABEL_COUNTS = {("mode", "unknown"): 2, ("unit", "unknown"): 1, ("unit", "missing"): 1}


@pytest.fixture(scope="module")
def invalid_frame():
    frame = make_mixed_fleet(3000).filter(pl.col("unit") != "C")
    for column, row_indices, value in [
        ("load", [0, 63, 64, 1999], None),
        ("load", [100], 1e9),
        ("angle", [0, 5], -999),
        ("mode", [7, 8], "turbo"),
        ("unit", [9], "Z"),
        ("unit", [10], " "),
    ]:
        frame = replace_values(frame, column, row_indices, value)
    return frame


def count_nulls_by_cause(model, frame, **options):
    """Predict `frame`, and return the number of null rows for each (column, cause)."""
    log = DiagnosticLog(model.schema.roles)
    predictions = copy.replace(model.get_predictor(**options), log=log).predict_frame(frame)
    assert log.row_count == frame.height
    assert log.null_count == frame.height - predictions.drop_nulls().height
    return {(entry.column, entry.cause): entry.rows for entry in log.null_causes}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"unknown": "null"}, NUMERIC_COUNTS | LABEL_COUNTS),
        ({"unknown": "null", "missing": "infer"}, LABEL_COUNTS),
        ({"unknown": "fleet"}, NUMERIC_COUNTS),
        ({"unknown": "null", "baseline": "fleet"}, NUMERIC_COUNTS | {("mode", "unknown"): 2}),
    ],
)
def test_null_rows_are_counted_by_column_and_cause(invalid_frame, options, expected):
    model = get_mixed_model("auto").reading(null_values=[-999])
    assert count_nulls_by_cause(model, invalid_frame, **options) == expected


def test_task_without_training_rows_is_counted_as_untrained():
    counts = count_nulls_by_cause(get_mixed_model("descent"), make_mixed_fleet(90))
    assert counts == {("unit", "untrained"): 30}
