"""The printed summary fully specifies its predictions, which approximate those of the model."""

import pickle
import re
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support.cli_runner import run_cli
from support.datasets import make_farm, make_mixed_fleet, replace_values
from support.metrics import compute_prediction_rmse
from support.model_fixtures import (
    MIXED_METHODS,
    SAVED_MODEL_DIRECTORY,
    expect_untrained_task_warning,
    fit_farm,
    get_mixed_model,
    get_shop_model_with_data,
)
from support.warning_capture import expect_row_warning

import mtl


class PrintedRule(NamedTuple):
    condition: str
    conclusion: str


class SummaryInterpreter:
    """An independent evaluator of the printed summary of one target."""

    def __init__(self, text):
        self.text = re.sub(r"(?<=\d),(?=\d)", "", text).replace("−", "-").replace("°", "")
        rule_pattern = r"IF (.+?)  \(.+\n +THEN \S+ = (.+)"
        self.rules = [PrintedRule(*groups) for groups in re.findall(rule_pattern, self.text)]
        self.transition_half_widths = {
            feature: float(half_width)
            for feature, half_width in re.findall(r"(\w+) ± ([\d.]*\d)", self.text)
        }

    def compute_membership(self, clause, row):
        if clause == "always":
            return 1.0
        feature, predicate = clause.split(" is ")
        if isinstance(value := row[feature], str):
            return float(value in re.split(", | or ", predicate))
        bounds = [float(number) for number in re.findall(r"-?[\d.]+", predicate)]
        # `margin` is the distance to the nearest bound, and is positive inside the range.
        if "sector" in predicate:
            half_angle = (bounds[1] - bounds[0]) % 360 / 2
            margin = half_angle - abs((value - bounds[0] - half_angle + 180) % 360 - 180)
        elif predicate.startswith(("below", "above")):
            margin = (value - bounds[0]) * (1 if "above" in predicate else -1)
        else:
            margin = min(value - bounds[0], bounds[1] - value)
        half_width = self.transition_half_widths.get(feature, 1e-9)
        return np.clip(0.5 + margin / (2 * half_width), 0, 1)

    def compute_activations(self, row):
        return [
            np.prod([self.compute_membership(clause, row) for clause in condition.split(" AND ")])
            for condition, _ in self.rules
        ]

    def evaluate_conclusions(self, row):
        variables = row | {"cos": lambda degrees: np.cos(np.radians(degrees))}
        formulas = (
            re.sub(r"\[(\w+) is (\w+)\]", r"(\1 == '\2')", rule.conclusion) for rule in self.rules
        )
        return [eval(formula.replace("·", "*"), variables) for formula in formulas]

    def predict_row(self, row, unit):
        """Return the prediction for `row`, or None if the summary does not list `unit`."""
        activations = self.compute_activations(row)
        prediction = np.dot(activations, self.evaluate_conclusions(row))
        if not (unit_match := re.search(rf"^    {unit}  +(.+)", self.text, re.MULTILINE)):
            return None
        for correction in unit_match[1].split(", "):
            if rule_match := re.fullmatch(r"(.+) under rule (\d+)", correction):
                prediction += eval(rule_match[1]) * activations[int(rule_match[2]) - 1]
            elif correction[0] in "×+-":
                prediction = eval(f"{prediction} {correction.replace('×', '*')}")
        bounds_text = unit_match[1] + "".join(re.findall("In the end.*", self.text))
        for qualifier, bound in re.findall(r"at (least|most) (-?[\d.]*\d)", bounds_text):
            prediction = (max if qualifier == "least" else min)(prediction, float(bound))
        return prediction


def assert_text_reproduces_predictions(summary, frame, unit_column):
    target_texts = re.split(r"\n\n(?= 1\. IF)", str(summary))
    for text, predictions in zip(target_texts, summary.predict(frame), strict=True):
        interpreter = SummaryInterpreter(text)
        for rule in interpreter.rules:
            assert rule.condition.count(" AND ") < 3
            assert rule.conclusion.count("·") <= 3
        for row, prediction in zip(frame.rows(named=True), predictions, strict=True):
            assert sum(interpreter.compute_activations(row)) == pytest.approx(1)
            expected = prediction and pytest.approx(prediction, rel=1e-6, abs=1e-6)
            assert interpreter.predict_row(row, row[unit_column]) == expected


def fit_single_feature(x, y, **options):
    """Fit `y` plus noise with a standard deviation of 0.1 to the feature `x`."""
    noise = np.random.default_rng(0).normal(0, 0.1, len(y))
    return mtl.fit(pl.DataFrame({"x": x, "y": y + noise}), "y", features=["x"], **options)


@pytest.mark.parametrize("method_name", MIXED_METHODS)
def test_summary_text_reproduces_summary_predictions(method_name):
    summary = get_mixed_model(method_name).summary(8)
    frame = make_mixed_fleet(60, seed=1)
    frame = frame.with_columns(pl.col("load") * 1.4 - 2, pl.col("angle") * 2 - 100)
    with expect_untrained_task_warning(method_name, frame):
        assert_text_reproduces_predictions(summary, frame, "unit")


def test_wind_summary_is_power_curve_with_similar_accuracy():
    preset = mtl.presets.load("wind")
    with pytest.warns(mtl.MtlWarning, match="outlier"):
        model = mtl.fit(preset.train, **preset.fit)
    summary, test_frame = model.summary(), preset.test
    assert_text_reproduces_predictions(summary, test_frame.gather_every(300), "turbine")
    summary_rmse = compute_prediction_rmse(test_frame, summary.predict(test_frame), "power")
    model_rmse = compute_prediction_rmse(test_frame, model.predict(test_frame), "power")
    assert summary_rmse == pytest.approx(model_rmse, rel=0.03)
    assert 0.995 < summary.fidelity < 1
    assert "follows the model closely" in str(summary)
    conditions = summary.rules["condition"]
    assert len(conditions) == 6
    assert re.fullmatch(r"wind_speed is below [34][.\d]*", conditions[0])
    assert re.match(r"wind_speed is above 1[012]", conditions[-1])

    # The conclusion of the most active rule must approximate the model without the other rules.
    interpreter = SummaryInterpreter(str(summary))
    sample = test_frame.filter(pl.col("wind_speed") < 14).gather_every(100)
    predictions = model.predict(sample)["power_pred"]
    for row, prediction in zip(sample.rows(named=True), predictions, strict=True):
        rule_index = np.argmax(interpreter.compute_activations(row))
        conclusion = interpreter.evaluate_conclusions(row)[rule_index]
        assert conclusion == pytest.approx(prediction, abs=100)


def test_sector_can_wrap_around_zero_degrees():
    angles = np.random.default_rng(1).uniform(0, 360, 3000)
    model = fit_single_feature(angles, 10.0 * ((angles > 330) | (angles < 45)), circular="x")
    conditions = model.summary(2).rules["condition"].to_list()
    assert conditions == ["x is in the sector 45° to 330°", "x is in the sector 330° to 45°"]


@pytest.mark.parametrize(
    ("period", "expected_term"),
    [(360, "cos(x − 40°)"), (2 * np.pi, "cos(x − 0.7)"), (24, "cos(2π·(x − 2.5)/24)")],
)
def test_sinusoid_is_printed_as_amplitude_and_phase(period, expected_term):
    phase = np.random.default_rng(1).uniform(0, 1, 2000)
    y = 50 + 20 * np.cos(2 * np.pi * (phase - 0.11))
    model = fit_single_feature(phase * period, y, circular={"x": period}, method=mtl.Auto(rules=1))
    (conclusion,) = model.summary(1).rules["conclusion"]
    match = re.fullmatch(rf"y = (\S+) \+ (\S+)·{re.escape(expected_term)}", conclusion)
    assert list(map(float, match.groups())) == pytest.approx([50, 20], abs=0.2)


def test_categorical_condition_lists_levels():
    rng = np.random.default_rng(0)
    x, mode = rng.uniform(0, 10, 2000), rng.choice(["eco", "idle", "boost"], 2000)
    frame = pl.DataFrame({"x": x, "mode": mode, "y": x * np.where(mode == "boost", 5, 1)})
    summary = mtl.fit(frame, "y", features=["x", "mode"]).summary(2)
    assert summary.rules["condition"].to_list() == ["mode is eco or idle", "mode is boost"]
    assert_allclose(summary.predict(frame)["y_pred"], frame["y"], atol=0.5)


def test_single_day_spike_becomes_indicator_term():
    model, frame = get_shop_model_with_data()
    summary = model.summary(2)
    match = re.search(r"\+ (\S+)·\[day is (\S+) to (\S+)\]", str(summary))
    coefficient, *bounds = map(float, match.groups())
    assert coefficient == pytest.approx(40, rel=0.25)
    assert bounds == pytest.approx([16.5, 17.5], abs=0.49)
    sentinel_count = frame.filter((pl.col("day") == 55) | (pl.col("shelf") == 7)).height
    with expect_row_warning(sentinel_count, frame.height, "shelf", "day"):
        errors = summary.predict(frame)["sales_pred"] - frame["sales"]
    # The noise has a standard deviation of 1.
    assert errors.filter(frame["day"] == 17).abs().mean() < 3


def test_conclusion_has_at_most_one_bounded_sinusoid_per_feature():
    weekday = np.resize(np.arange(7), 1400)
    summary = fit_single_feature(weekday, 10.0 * (weekday > 4), circular={"x": 7}).summary()
    assert 0.999 < summary.fidelity <= 1
    for conclusion in summary.rules["conclusion"]:
        amplitudes = re.findall(r"(\S+)·cos", conclusion)
        assert len(amplitudes) <= 1
        assert all(float(amplitude) < 20 for amplitude in amplitudes)


def test_summary_reports_unit_gains_and_can_select_one_unit():
    derated_power = pl.col("power") * pl.when(turbine="C").then(0.8).otherwise(1)
    model = fit_farm(make_farm(500, "ABCDE").with_columns(derated_power))
    gains = model.summary().units["gain"]
    assert_allclose(gains / gains.median(), [1, 1, 0.8, 1, 1], atol=0.03)
    unit_summary, frame = model.summary(unit="C"), make_farm(20, "AC")
    assert "each unit" not in str(unit_summary)
    predictions = unit_summary.predict(frame)["power_pred"]
    assert predictions[:20].is_null().all()
    assert_allclose(predictions[20:], model.predict(frame)["power_pred"][20:], atol=40)


def test_low_fidelity_is_measured_and_reported():
    x = np.random.default_rng(0).uniform(0, 6, (3000, 2))
    frame = pl.DataFrame(x).with_columns(y=np.sin(x[:, 0]) * np.sin(x[:, 1]))
    model = mtl.fit(frame, "y", method=mtl.Auto(rules=12))
    summary, predictions = model.summary(3), model.predict(frame)["y_pred"]
    errors = summary.predict(frame)["y_pred"] - predictions
    assert summary.fidelity == pytest.approx(1 - (errors**2).mean() / predictions.var(), abs=0.08)
    assert "NOT close" in str(summary)
    assert model.summary(20).fidelity > summary.fidelity


def test_linear_and_constant_targets_need_one_rule():
    x = np.linspace(0, 9, 500)
    linear_summary = fit_single_feature(x, 1e9 + 2 * x, method=mtl.Auto(rules=1)).summary()
    assert linear_summary.rules["condition"].to_list() == ["always"]
    assert 0.9999 < linear_summary.fidelity <= 1
    constant_frame = make_farm().with_columns(power=4.25)
    constant_summary = fit_farm(constant_frame, method=mtl.Auto(rules=1)).summary()
    assert constant_summary.rules["conclusion"].to_list() == ["power = 4.25"]
    assert constant_summary.fidelity == 1
    assert set(constant_summary.predict(make_farm(3))["power_pred"]) == {4.25}


def test_unit_table_lists_all_units_of_large_fleet():
    units = [f"T{index}" for index in range(120)]
    unit_gain = 1 + pl.col("turbine").str.slice(1).cast(int) / 60
    frame = make_farm(30, units).with_columns(pl.col("power") * unit_gain)
    model = fit_farm(frame)
    summary = model.summary()
    assert summary.units["unit"].to_list() == units
    assert "20 more units" in str(summary)
    errors = summary.predict(frame) - model.predict(frame)
    assert errors.to_numpy().std() < 0.03 * frame["power"].std()


def test_invalid_rows_are_handled_as_in_model_predict(farm_model):
    summary = farm_model.summary()
    frame = replace_values(make_farm(3), "speed", [0, 1], [None, -9999.0])
    frame = replace_values(frame, "turbine", [3], "Z")
    with pytest.raises(mtl.MtlError, match='unknown unit "Z"'):
        summary.predict(frame)
    with pytest.warns(mtl.MtlWarning, match="null in 3 of 6 rows"):
        predictions = summary.predict(frame.lazy(), unknown="null")
    assert predictions["power_pred"].is_null().arg_true().to_list() == [0, 1, 3]
    assert summary.predict(frame.clear()).shape == (0, 1)
    with pytest.raises(mtl.MtlError, match="rules must be"):
        farm_model.summary(0)


def test_calendar_conditions_use_clock_times_and_weekday_names():
    time = pl.col("time")
    is_working_hour = time.dt.hour().is_between(8, 17) & (time.dt.weekday() < 6)
    frame = make_farm(700).with_columns(power=1500 * is_working_hour + pl.col("speed") * 10)
    summary = fit_farm(frame, calendar=True, memory=True, method="auto").summary()
    assert "IF hour of day is 07:30 to 17:30" in str(summary)
    assert "day of week is Sat" in str(summary)
    assert (summary.predict(frame)["power_pred"] - frame["power"]).std() < 30


@pytest.mark.parametrize("trainer", ["auto", "descent"])
def test_version_1_model_file_can_be_summarised(trainer):
    model = mtl.load(SAVED_MODEL_DIRECTORY / f"{trainer}-1.mtl")
    summary, frame = model.summary(), make_mixed_fleet()
    with expect_untrained_task_warning(trainer, frame):
        predictions = model.predict(frame)["flow_pred"]
        errors = summary.predict(frame)["flow_pred"] - predictions
    assert errors.std() < 0.1 * predictions.std()


def test_cli_prints_summary_of_saved_model(tmp_path):
    model = fit_farm(make_farm(100, ("A\x1b\n", "B")))
    model.save(model_path := tmp_path / "model.mtl")
    summary = model.summary()
    assert run_cli("rules", model_path).stdout == f"{summary}\n"
    assert run_cli("summary", model_path).stdout == f"{summary}\n"
    unit_output = run_cli("rules", model_path, "--rules", 2, "--unit", "B").stdout
    assert unit_output == f"{model.summary(2, unit='B')}\n"
    assert "\x1b" not in str(summary)
    assert str(pickle.loads(pickle.dumps(summary))) == str(model.summary())
    document = run_cli("summary", model_path, "--json").parse_json()
    assert document["rules"] == summary.rules.to_dicts()
    assert document["fidelity"] == summary.fidelity
