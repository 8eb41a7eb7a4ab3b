"""Sample weights.

Half of the rows have an intercept of 0 and a weight of 1, and the other half an intercept of 10 and
a weight of 4. The weighted mean intercept is 8, and the unweighted mean is 5.
"""

import numpy as np
import polars as pl
import pytest
from support.cli_runner import run_cli

import mtl
from mtl.sklearn import FuzzyRegressor

TWO_RULES = mtl.Auto(rules=2)


def make_weighted_table(units="AB", row_count=6000):
    rng = np.random.default_rng(0)
    x, group = rng.random(row_count), np.arange(row_count) // 2 % 2
    y = x + 10 * group + rng.normal(0, 0.1, row_count)
    unit = np.resize(list(units), row_count)
    return pl.DataFrame({"unit": unit, "x": x, "w": 1 + 3 * group, "y": y})


def estimate_intercept(model, unit="A"):
    x = np.linspace(0, 1, 21)
    return model.predict_array(x[:, None], unit).mean() - x.mean()


def fit_weighted(frame, method=TWO_RULES):
    return mtl.fit(frame, "y", by="unit", weight="w", method=method)


@pytest.mark.parametrize(
    "method", [TWO_RULES, mtl.Descent(2, 1, epochs=20)], ids=["auto", "descent"]
)
def test_fit_predicts_weighted_mean(method):
    model = fit_weighted(make_weighted_table(), method)
    assert model.features == ("x",)
    assert estimate_intercept(model) == pytest.approx(8, abs=0.3)


def test_streamed_fit_predicts_weighted_mean(limit_training_sample):
    limit_training_sample(600)
    model = fit_weighted(make_weighted_table().lazy())
    assert estimate_intercept(model) == pytest.approx(8, abs=0.1)


def test_adapt_uses_weight_column_of_fit_unless_overridden_or_absent():
    model, new_unit = fit_weighted(make_weighted_table()), make_weighted_table("C")
    assert estimate_intercept(model.adapt(new_unit), "C") == pytest.approx(8, abs=0.3)
    reweighted_model = model.adapt(new_unit.with_columns(v=5 - pl.col("w")), weight="v")
    assert estimate_intercept(reweighted_model, "C") == pytest.approx(2, abs=0.3)
    with pytest.warns(mtl.MtlWarning, match='lacks the weight "w"'):
        unweighted_model = model.adapt(new_unit.drop("w"))
    assert estimate_intercept(unweighted_model, "C") == pytest.approx(5, abs=0.3)


def test_weights_give_same_model_in_cli_assess_and_sklearn(tmp_path):
    frame = make_weighted_table()
    table_path, model_path = tmp_path / "table.csv", tmp_path / "model.mtl"
    frame.write_csv(table_path)
    flags = ("--target", "y", "--by", "unit", "--weight", "w", "--rules", 2)
    run_cli("fit", table_path, *flags, "--out", model_path)
    expected = fit_weighted(frame).arrays()
    for model in (
        mtl.load(model_path),
        mtl.assess(frame, "y", by="unit", weight="w", method=TWO_RULES).refit(),
        FuzzyRegressor(rules=2, by="unit").fit(frame["unit", "x"], frame["y"], frame["w"]).model_,
    ):
        np.testing.assert_equal(model.arrays(), expected)


def test_fit_is_invariant_to_weight_scale_and_zero_weight_rows():
    frame = make_weighted_table(row_count=400)
    expected = fit_weighted(frame).arrays()
    rescaled = frame.with_columns(pl.col("w") * 2.0**-900)
    np.testing.assert_equal(fit_weighted(rescaled).arrays(), expected)
    zero_weight_rows = frame.with_columns(x=1e6, w=pl.lit(0, pl.Int64))
    with pytest.warns(mtl.MtlWarning, match='"w" is 0 in 400 rows'):
        model = fit_weighted(pl.concat([frame, zero_weight_rows]))
    np.testing.assert_equal(model.arrays(), expected)


@pytest.mark.parametrize("invalid_weight", [-1.0, None, float("nan"), float("inf")])
def test_negative_missing_or_infinite_weight_raises(invalid_weight):
    weights = pl.Series([1.0] * 39 + [invalid_weight])
    with pytest.raises(mtl.MtlError, match='"w" is negative, missing or infinite in 1 row,'):
        fit_weighted(make_weighted_table(row_count=40).with_columns(w=weights))


def test_all_zero_weights_raise():
    with pytest.raises(mtl.MtlError, match='"w" is 0 in 40 rows'):
        fit_weighted(make_weighted_table(row_count=40).with_columns(w=0))


def test_weight_must_be_column_name():
    with pytest.raises(mtl.MtlError, match="name of a column"):
        mtl.fit(make_weighted_table(), "y", weight=np.ones(6000))


def test_unknown_objective_raises():
    with pytest.raises(mtl.MtlError, match='objective must be "mean" or "normal"'):
        mtl.fit(make_weighted_table(), "y", objective="median")
