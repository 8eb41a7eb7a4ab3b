"""`Model.explain` decomposes each prediction into the contributions of its rules."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from support.cli_runner import run_cli
from support.datasets import make_farm, make_mixed_fleet, replace_values
from support.model_fixtures import (
    MIXED_METHODS,
    expect_untrained_task_warning,
    fit_farm,
    get_mixed_model,
)
from support.warning_capture import expect_row_warning, ignore_column_warning

import mtl


def sum_columns(frame, prefix):
    return frame.select(pl.sum_horizontal(f"^{prefix}_.*$")).to_series()


@pytest.mark.parametrize("leading", [1, 100])
@pytest.mark.parametrize("method_name", MIXED_METHODS)
def test_contributions_sum_to_prediction(method_name, leading):
    model = get_mixed_model(method_name)
    frame = make_mixed_fleet(90, seed=1).with_columns(pl.col("load") * 1.5)
    with expect_untrained_task_warning(method_name, frame):
        explanation = model.explain(frame, leading=leading)
        expected = model.predict(frame).to_numpy().ravel()
    assert explanation["row"].to_list() == np.repeat(range(90), 2).tolist()
    assert explanation["target"].to_list() == ["flow", "heat"] * 90
    assert_allclose(explanation["prediction"], expected, rtol=1e-6)
    total = sum_columns(explanation, "contribution") + explanation["others"]
    total += explanation["clipping"]
    assert_allclose(total, explanation["prediction"], rtol=1e-9, atol=1e-9)
    if leading == 100:
        explanation = explanation.drop_nulls("prediction")
        assert_allclose(sum_columns(explanation, "strength"), 1, rtol=1e-5)
        # Every rule is listed, so only float32 rounding remains.
        assert explanation["others"].abs().max() < 0.01
        assert (explanation["strength_1"] >= explanation["strength_2"]).all()


def test_clipping_is_reported_as_separate_contribution():
    explanation = fit_farm(make_farm(), bounds=(0, 1000)).explain(frame := make_farm(seed=1))
    clipped = explanation.filter(pl.col("prediction") == 1000)
    assert clipped.height == pytest.approx((frame["power"] > 1000).sum(), abs=5)
    assert clipped["clipping"].max() < 0
    unclipped = explanation.filter(pl.col("prediction").is_between(1, 999))
    assert unclipped["clipping"].abs().max() == 0


def test_leading_rules_belong_to_unit():
    model = get_mixed_model("descent")
    explanation = model.explain(make_mixed_fleet(30).filter(unit="A")).filter(target="flow")
    unit_rules = set(model.rules("A").filter(target="flow")["rule"])
    leading_rules = explanation.select("rule_1", "rule_2", "rule_3").rows()
    assert [set(row) for row in leading_rules] == [unit_rules] * 10
    assert explanation["rule_4"].is_null().all()


@ignore_column_warning("load")
@pytest.mark.parametrize("method_name", ["auto", "descent"])
def test_novelty_increases_outside_training_range(method_name):
    def compute_median_novelty(load_shift):
        frame = make_mixed_fleet(300, seed=1).with_columns(pl.col("load") + load_shift)
        with expect_untrained_task_warning(method_name, frame):
            return get_mixed_model(method_name).explain(frame)["novelty"].median()

    in_range, shifted_by_10, shifted_by_20 = map(compute_median_novelty, (0, 10, 20))
    assert 0.7 < in_range < 1.2
    assert 1.5 * in_range < shifted_by_10 < shifted_by_20


def test_options_behave_as_in_predict(farm_model):
    frame = replace_values(replace_values(make_farm(2), "speed", [0], None), "turbine", [3], "Z")
    with pytest.raises(mtl.MtlError, match='unknown unit "Z" of column "turbine"'):
        farm_model.explain(frame)
    for options, affected_count in [
        ({"unknown": "null"}, 2),
        ({"unknown": "fleet", "missing": "infer"}, 1),
    ]:
        with expect_row_warning(affected_count, 4, "speed"):
            expected = farm_model.predict(frame, **options)["power_pred"]
        with expect_row_warning(affected_count, 4, "speed"):
            explanation = farm_model.explain(frame, **options)
        assert_allclose(explanation["prediction"], expected, rtol=1e-6)
    with expect_row_warning(2, 4, "speed", "turbine"):
        assert set(farm_model.explain(frame, unknown="null").row(0)[2:]) == {None}
    with pytest.raises(mtl.MtlError, match="leading must be"):
        farm_model.explain(frame, leading=0)


def test_lazy_pandas_and_empty_frames_give_same_explanation():
    frame = make_farm(150_000).rename({"speed": "row"})
    model = fit_farm(frame.gather_every(1000), features=["row"])
    explanation = model.explain(frame.lazy(), leading=1)
    assert explanation["row"].to_list() == list(range(frame.height))
    assert_frame_equal(model.explain(frame.head(9).to_pandas(), leading=1), explanation.head(9))
    assert_frame_equal(model.explain(frame.clear(), leading=1), explanation.clear())


def test_cli_writes_all_rows_or_prints_selected_rows(farm_model, tmp_path):
    frame = replace_values(make_farm(10), "speed", [4], None)
    model_path, data_path = tmp_path / "farm.mtl", tmp_path / "new.csv"
    farm_model.save(model_path)
    frame.write_csv(data_path)
    command = ("explain", model_path, data_path)
    with expect_row_warning(1, 20, "speed"):
        expected = farm_model.explain(frame)
    assert_frame_equal(run_cli(*command).parse_csv(), expected)

    output = run_cli(*command, "--row", 12, "--row", 4, "--leading", 2).stdout
    assert "Row 12: speed" in output
    assert "turbine B" in output
    assert "No power" in output
    (prediction_line,) = (line for line in output.splitlines() if line.startswith("prediction"))
    prediction = farm_model.predict(frame[12]).item()
    assert float(prediction_line.split()[2]) == pytest.approx(prediction, rel=1e-3)
    assert "ends before row 20" in run_cli(*command, "--row", 20).get_error_message()
    assert "it is an input" in run_cli(*command, "--out", data_path).get_error_message()
