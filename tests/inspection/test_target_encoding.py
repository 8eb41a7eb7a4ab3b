"""A high-cardinality category is target-encoded, and every consumer of a model supports that."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import mtl

RNG = np.random.default_rng(0)
LEVEL_INDICES = RNG.integers(0, 50, 3000)
X = RNG.normal(size=3000)
LEVEL_EFFECTS = RNG.normal(size=(2, 50))
FRAME = pl.DataFrame(
    {
        "part": [f"p{index}" for index in LEVEL_INDICES],
        "x": X,
        "a": 3 * LEVEL_EFFECTS[0, LEVEL_INDICES] + X,
        "b": LEVEL_EFFECTS[1, LEVEL_INDICES] - X,
    }
)
ROLES = {"target": ["a", "b"], "features": ["part", "x"]}


@pytest.fixture(scope="module")
def model():
    return mtl.fit(FRAME, **ROLES, method=mtl.Auto(rules=3))


def test_model_predicts_explains_and_round_trips(model, tmp_path):
    # The targets have no noise.
    assert model.evaluate(FRAME)["rmse"].max() < 0.02
    expected = model.predict(FRAME)
    assert_allclose(model.explain(FRAME)["prediction"], expected.to_numpy().ravel())
    model.save(tmp_path / "parts.mtl")
    assert mtl.load(tmp_path / "parts.mtl").predict(FRAME).equals(expected)


def test_unknown_level_gets_mean_effect(model):
    predictions = model.predict(pl.DataFrame({"part": "new", "x": [1.0]}), unknown="fleet")
    expected = (1 + 3 * LEVEL_EFFECTS[0].mean(), LEVEL_EFFECTS[1].mean() - 1)
    assert predictions.row(0) == pytest.approx(expected, abs=0.3)


def test_rule_table_and_effects_reproduce_prediction(model):
    rules = model.rules().filter(target="a")
    assert all("effect(part)" in text for text in rules["text"])
    x = np.array([*model.rule_base().effects["part"][7], 0.5])
    activations, rule_outputs = [], []
    for rule in rules.to_dicts():
        premise, consequent = rule["premise"], rule["consequents"][0]
        assert [term["input"] for term in premise] == ["effect", "effect", "value"]
        centres, widths = np.array([(term["centre"], term["width"]) for term in premise]).T
        activations.append(np.exp(rule["log_weight"] - (((x - centres) / widths) ** 2).sum() / 2))
        rule_outputs.append(consequent["intercept"] + x @ consequent["slopes"])
    expected = model.predict_array([[7, 0.5]])[0, 0]
    assert np.average(rule_outputs, weights=activations) == pytest.approx(expected, abs=1e-3)


def test_report_and_summary_support_target_encoding(model):
    assert "effect(part)" in mtl.report.html(model, FRAME)
    assert (model.summary().predict(FRAME) - model.predict(FRAME)).to_numpy().std() < 0.03


def test_grey_grades_and_descent_use_one_hot_encoding():
    input_count = 50 + 1
    assert mtl.grey.relate(FRAME, **ROLES).height == 2 * input_count
    descent_model = mtl.fit(FRAME, **ROLES, method=mtl.Descent(1, 1, epochs=1))
    assert descent_model.arrays()["network.centres"].shape[1] == input_count
