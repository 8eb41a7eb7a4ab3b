"""The `objective` argument.

The target is 100 + 50x in normal operation and 0 in 10% of the rows. Averaged over x, the expected
prediction is 125 under "normal" and 0.9 × 125 under "mean".
"""

from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from support.cli_runner import run_cli

import mtl
from mtl.sklearn import FuzzyRegressor

pytestmark = pytest.mark.parametrize(("objective", "expected"), [("mean", 112.5), ("normal", 125)])

TWO_RULES = mtl.Auto(rules=2)


def make_downtime_table(units="AB", row_count=3000):
    rng = np.random.default_rng(0)
    x = rng.random(row_count)
    is_running = np.arange(row_count) // 2 % 10 > 0
    y = is_running * (100 + 50 * x + rng.normal(0, 2, row_count))
    return pl.DataFrame({"unit": np.resize(list(units), row_count), "x": x, "y": y})


def compute_mean_prediction(model, unit="A"):
    return model.predict_array(np.linspace(0, 1, 21)[:, None], unit).mean()


def expect_excluded_rows(objective, row_count):
    """Return a context that expects a warning about `row_count` rows, under "normal" only."""
    if objective == "normal":
        return pytest.warns(mtl.MtlWarning, match=f" {row_count} rows")
    return nullcontext()


def test_objective_gives_same_model_in_library_cli_and_sklearn(objective, expected, tmp_path):
    frame = make_downtime_table()
    with expect_excluded_rows(objective, 300):
        model = mtl.fit(frame, "y", by="unit", objective=objective, method=TWO_RULES)
    assert compute_mean_prediction(model) == pytest.approx(expected, rel=0.01)

    table_path, model_path = tmp_path / "table.parquet", tmp_path / "model.mtl"
    frame.write_parquet(table_path)
    flags = ("--target", "y", "--by", "unit", "--objective", objective, "--rules", 2)
    run_cli("fit", table_path, *flags, "--out", model_path)
    regressor = FuzzyRegressor(rules=2, by="unit", objective=objective)
    with expect_excluded_rows(objective, 300):
        regressor.fit(frame["unit", "x"], frame["y"])
    for other_model in (mtl.load(model_path), regressor.model_):
        assert other_model.training.objective == objective
        np.testing.assert_equal(other_model.arrays(), model.arrays())


def test_objective_applies_to_streamed_fit_and_adapt(objective, expected, limit_training_sample):
    limit_training_sample(600)
    scan = make_downtime_table().lazy()
    with expect_excluded_rows(objective, 300):
        model = mtl.fit(scan, "y", by="unit", objective=objective, method=TWO_RULES)
    assert compute_mean_prediction(model) == pytest.approx(expected, rel=0.01)

    with expect_excluded_rows(objective, 60):
        adapted_model = model.adapt(make_downtime_table("C", 600))
    assert compute_mean_prediction(adapted_model, "C") == pytest.approx(expected, rel=0.02)
