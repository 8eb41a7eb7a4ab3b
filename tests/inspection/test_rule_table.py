"""`Model.rules` lists all parameters that are needed to reproduce the predictions."""

import re

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support.cli_runner import run_cli
from support.datasets import make_farm, make_mixed_fleet
from support.model_fixtures import (
    MIXED_METHODS,
    expect_untrained_task_warning,
    fit_farm,
    get_income_model_with_data,
    get_mixed_model,
)

import mtl
from mtl.tabular.inspection.rounding import format_number


def encode_input(premise_term, row):
    """Return the value that `premise_term` reads from `row`, after its transform."""
    value = row[premise_term["feature"]]
    match premise_term["input"]:
        case "sin":
            return np.sin(2 * np.pi * value / premise_term["period"])
        case "cos":
            return np.cos(2 * np.pi * value / premise_term["period"])
        case "symlog":
            return np.sign(value) * np.log1p(abs(value) / premise_term["knee"])
        case "level":
            return float(value == premise_term["level"])
        case _:
            return value


def predict_from_rules(rules, row, unit, target):
    """Return the prediction for `row` from `rules` alone, or NaN if the task has no rule."""
    logits, rule_outputs = [], []
    for rule in rules:
        for consequent in rule["consequents"]:
            if (rule["target"], consequent["unit"]) != (target, unit):
                continue
            premise = rule["premise"]
            x = np.array([encode_input(term, row) for term in premise])
            centres, widths = np.array([(term["centre"], term["width"]) for term in premise]).T
            logits.append(rule["log_weight"] - (((x - centres) / widths) ** 2).sum() / 2)
            rule_outputs.append(consequent["intercept"] + x @ consequent["slopes"])
            bounds = consequent["low"], consequent["high"]
    if not rule_outputs:
        return np.nan
    return np.clip(np.average(rule_outputs, weights=np.exp(logits - np.max(logits))), *bounds)


def assert_rules_reproduce_predictions(model, frame, baseline="unit"):
    rules = model.rules().to_dicts()
    predictions = model.predict(frame, baseline=baseline)
    for target in model.targets:
        reproduced = [
            predict_from_rules(rules, row, row["unit"] if baseline == "unit" else None, target)
            for row in frame.to_dicts()
        ]
        assert_allclose(reproduced, predictions[f"{target}_pred"], rtol=2e-4, atol=2e-3)


@pytest.mark.parametrize("method_name", MIXED_METHODS)
def test_rule_table_reproduces_predictions(method_name):
    model = get_mixed_model(method_name)
    frame = make_mixed_fleet(45, seed=1).with_columns(pl.col("load") * 1.4 - 2, fixed=8.0)
    with expect_untrained_task_warning(method_name, frame):
        assert_rules_reproduce_predictions(model, frame)


def test_rule_table_reproduces_fleet_and_adapted_unit():
    frame = make_mixed_fleet(90, seed=2).filter(unit="B").with_columns(unit=pl.lit("D"))
    model = get_mixed_model("auto").adapt(frame)
    assert_rules_reproduce_predictions(model, frame)
    assert_rules_reproduce_predictions(model, frame, baseline="fleet")


def test_rule_table_reproduces_log_transformed_features():
    model, frame = get_income_model_with_data()
    frame = frame.head(30).with_columns(unit=pl.col("town").cast(pl.String))
    assert_rules_reproduce_predictions(model, frame)


@pytest.mark.parametrize("method_name", MIXED_METHODS)
def test_rules_are_sorted_by_coverage(method_name):
    rules = get_mixed_model(method_name).rules()
    assert rules["coverage"].is_sorted(descending=True)
    assert rules.unique("rule")["coverage"].sum() == pytest.approx(1, abs=1e-3)


def test_rule_text_shows_coefficients_and_unit_effects():
    frame = pl.DataFrame({"unit": ["A", "B", "C"] * 100, "x": np.linspace(0, 9, 300)})
    frame = frame.with_columns(y=5 + 2 * pl.col("x") + 3 * (pl.col("unit") == "C"))
    rule = mtl.fit(frame, "y", by="unit", method=mtl.Auto(rules=1)).rules().row(0, named=True)
    match = re.fullmatch(r"IF x is near \S+ \(± \S+\) THEN y = (\S+) (\S+)·x", rule["text"])
    assert list(map(float, match.groups())) == pytest.approx([5, 2], abs=0.1)
    assert float(re.match("C: ([^;]+)", rule["departures"])[1]) == pytest.approx(3, abs=0.1)


def test_unit_filter_lists_shared_and_specific_rules():
    model = get_mixed_model("descent")
    assert model.rules("B").filter(target="flow")["unit"].sort().to_list() == [None, "B", "B", "B"]
    with pytest.raises(mtl.MtlError, match='unknown unit "Z"'):
        model.rules("Z")


@pytest.mark.parametrize(
    ("value", "precision", "expected"),
    [(1852.4, 12, "1,850"), (-0.254, 0.02, "−0.25"), (-0.2, 1, "0"), (3.21e-9, 1e-10, "3.2e−09")],
)
def test_numbers_are_rounded_to_precision(value, precision, expected):
    assert format_number(value, precision) == expected


def test_cli_prints_exact_parameters(tmp_path):
    model = get_mixed_model("descent")
    model.save(model_path := tmp_path / "model.mtl")
    rules = run_cli("rules", model_path, "--json", "--unit", "A").parse_json()["rules"]
    assert [rule["consequents"] for rule in rules] == model.rules("A")["consequents"].to_list()


def test_repr_describes_model_and_escapes_labels():
    model = fit_farm(make_farm(60, ("<i>$a$\x1b", "B")))
    description = repr(model)
    assert "2 by turbine: <i>$a$\\x1b, B" in description
    assert "speed, temperature" in description
    assert "Auto on 120 rows" in description
    html = model._repr_html_()
    assert "&lt;i&gt;" in html
    assert "<i>" not in html
    assert "$a$" not in html
    assert "THEN " in html
