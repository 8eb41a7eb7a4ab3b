"""`explain(by="feature")` returns Shapley values against a supplied or synthetic background."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from support.cli_runner import run_cli
from support.datasets import make_farm, make_mixed_fleet, replace_values
from support.model_fixtures import (
    MIXED_METHODS,
    SAVED_MODEL_DIRECTORY,
    ModelWithData,
    expect_untrained_task_warning,
    fit_farm,
    get_mixed_model,
)
from support.warning_capture import expect_row_warning

import mtl
from mtl.tabular.inspection.synthetic_rows import sample_synthetic_rows


def encode_features(model, frame):
    """Return the features of `frame` as an array, with each category replaced by its index."""
    enums = {
        feature.name: pl.Enum(feature.levels) for feature in model.schema.features if feature.levels
    }
    return frame.select(model.features).cast(enums).select(pl.all().to_physical()).to_numpy()


def fit_four_feature_model():
    """Return a model with a circular and a categorical feature, and rows of its unit B."""
    features = ["load", "angle", "clock", "mode"]
    frame = make_mixed_fleet()
    # Unit C has no `heat`, so the fit drops its rows and then the unit.
    with pytest.warns(mtl.MtlWarning, match=r"300 of 900 rows|unit C\b"):
        model = mtl.fit(frame, "heat", "unit", features, circular="angle", method=mtl.Auto(rules=6))
    return ModelWithData(model, make_mixed_fleet(120).filter(unit="B"))


@cache
def get_seven_feature_model():
    """Return a model with a three-way interaction and enough features to sample coalitions."""
    x = np.random.default_rng(0).uniform(-1, 1, (1500, 7))
    frame = pl.DataFrame(x).with_columns(y=x[:, 0] * x[:, 1] * (1 + x[:, 2]) + x[:, 3] ** 2)
    return ModelWithData(mtl.fit(frame, "y", method=mtl.Auto(rules=8), bounds=(None, 1.2)), frame)


@pytest.mark.parametrize(
    ("get_model", "unit_index", "tolerance"),
    [(fit_four_feature_model, 1, 1e-4), (get_seven_feature_model, 0, 0.02)],
    ids=["exact", "sampled"],
)
def test_shapley_values_match_shap_library(get_model, unit_index, tolerance):
    shap = pytest.importorskip("shap")
    model, frame = get_model()
    unit = model.units[unit_index]
    explained, background = frame.head(6), frame.tail(30)
    background_x = encode_features(model, background)
    # shap compares values with a relative tolerance, so all values near 1e9 would be equal.
    origin = background_x.min(axis=0)
    explainer = shap.KernelExplainer(
        lambda centred_x: model.predict_array(centred_x + origin, unit)[:, 0], background_x - origin
    )
    x = encode_features(model, explained) - origin
    # 200 samples enumerate all coalitions of 7 features.
    expected = explainer.shap_values(x, nsamples=200, l1_reg=0, silent=True)
    actual = model.explain(explained, by="feature", background=background)
    assert_allclose(actual["base"], explainer.expected_value, rtol=1e-6)
    assert_allclose(actual[model.features], expected, atol=tolerance)


@pytest.mark.parametrize("method_name", MIXED_METHODS)
def test_shapley_values_sum_to_prediction(method_name):
    model, frame = get_mixed_model(method_name), make_mixed_fleet(90, seed=1)
    with expect_untrained_task_warning(method_name, frame):
        explanation = model.explain(frame, by="feature")
        expected = model.predict(frame).to_numpy().ravel()
    assert explanation.columns == ["row", "target", "prediction", "base", *model.features]
    assert_allclose(explanation["prediction"], expected, rtol=1e-6)
    total = explanation.select(pl.sum_horizontal("base", *model.features, ignore_nulls=False))
    assert_allclose(total.to_series(), explanation["prediction"], rtol=1e-9, atol=1e-9)
    assert explanation["fixed"].abs().max() < 1e-9


def test_default_background_recovers_centred_additive_terms():
    rng = np.random.default_rng(0)
    rain, hour = rng.exponential(1, 4000), rng.integers(24, size=4000)
    mode = rng.choice(["eco", "boost"], 4000, p=[0.8, 0.2])
    terms = {
        "rain": 10 * np.sqrt(rain + 0.5),
        "hour": 4 * np.cos(hour / 24 * 2 * np.pi - 1),
        "mode": 8.0 * (mode == "boost"),
    }
    frame = pl.DataFrame({"rain": rain, "hour": hour, "mode": mode, "y": 1e9 + sum(terms.values())})
    model = mtl.fit(frame, "y", features=list(terms), circular={"hour": 24})
    explanation = model.explain(frame.head(100), by="feature")
    assert explanation["base"][0] == pytest.approx(frame["y"].mean(), abs=0.15)
    for feature, term in terms.items():
        assert_allclose(explanation[feature], term[:100] - term.mean(), atol=0.3)


def test_synthetic_rows_match_training_quantiles_and_correlations():
    rng = np.random.default_rng(0)
    load = rng.lognormal(0, 0.6, 3000)
    frame = pl.DataFrame(
        {
            "load": load,
            "heat": load + rng.normal(0, 0.3, 3000),
            "weekday": rng.integers(1, 8, 3000),
            "hour": rng.integers(6, 20, 3000),
        }
    )
    model = mtl.fit(frame.with_columns(y=load), "y", features=frame.columns, circular={"hour": 24})
    synthetic = sample_synthetic_rows(model.schema, model.core, 3000)
    levels = [0.1, 0.5, 0.9]
    expected_quantiles = np.quantile(frame.to_numpy(), levels, axis=0)
    assert_allclose(np.quantile(synthetic, levels, axis=0), expected_quantiles, rtol=0.1, atol=0.05)
    assert_allclose(np.corrcoef(synthetic.T), frame.corr(), atol=0.06)
    assert set(synthetic[:, 2]) == set(range(1, 8))
    assert set(synthetic[:, 3]) <= set(range(24))


@pytest.mark.parametrize("trainer", ["auto", "descent"])
def test_version_1_model_file_has_default_background(trainer):
    model = mtl.load(SAVED_MODEL_DIRECTORY / f"{trainer}-1.mtl")
    frame = make_mixed_fleet().filter(unit="B")
    explanation = model.explain(frame, by="feature").filter(target="flow")
    assert explanation["base"][0] == pytest.approx(explanation["prediction"].mean(), rel=0.05)


def test_shapley_values_are_independent_of_other_rows():
    model, frame = get_seven_feature_model()
    explanation = model.explain(frame.head(200).lazy(), by="feature").drop("row")
    assert_frame_equal(model.explain(frame[131], by="feature").drop("row"), explanation[131])
    assert_frame_equal(model.explain(frame.clear(), by="feature").drop("row"), explanation.clear())


def test_options_behave_as_in_predict(farm_model):
    frame = replace_values(replace_values(make_farm(2), "speed", [0], None), "turbine", [3], "Z")
    for options, affected_count in [
        ({"unknown": "null"}, 2),
        ({"unknown": "fleet", "missing": "infer"}, 1),
    ]:
        with expect_row_warning(affected_count, 4, "speed"):
            explanation = farm_model.explain(frame, by="feature", **options)
        with expect_row_warning(affected_count, 4, "speed"):
            expected = farm_model.predict(frame, **options)["power_pred"]
        total = explanation["base"] + explanation["speed"] + explanation["temperature"]
        assert_allclose(total, expected)
    for options, message in [
        ({"by": "feature"}, 'unknown unit "Z"'),
        ({"by": "unit"}, "by must be"),
        ({"by": "feature", "leading": 2}, 'leading=2 requires by="rule"'),
        ({"background": frame}, 'background requires by="feature"'),
        ({"by": "feature", "background": frame.head(1)}, "must have a row with a valid value"),
    ]:
        with pytest.raises(mtl.MtlError, match=message):
            farm_model.explain(frame, **options)


def test_large_background_is_subsampled_with_warning(farm_model):
    frame = make_farm(1500, "A")
    with pytest.warns(mtl.MtlWarning, match="using 1,024 of 1,500 background rows"):
        (base,) = farm_model.explain(frame[0], by="feature", background=frame)["base"]
    assert base == pytest.approx(farm_model.predict(frame).mean().item(), rel=0.05)


def test_time_features_and_neighbours_get_separate_columns():
    hourly_effect = 200 * (pl.col("time").dt.hour() / 4).sin()
    frame = make_farm(400).with_columns(pl.col("power") + hourly_effect)
    model = fit_farm(frame, memory=True, calendar=True)
    for options in ({}, {"neighbours": True}, {"background": frame.head(50)}):
        # The first rows of each unit lack the history that the EWMA features need.
        with pytest.warns(mtl.MtlWarning, match="of 450 rows"):
            explanation = model.explain(frame.head(450), by="feature", **options)
        assert_allclose(explanation[:, 3:].sum_horizontal(), explanation["prediction"], atol=1e-6)
        assert ("neighbours" in explanation.columns) == ("neighbours" in options)
    time_features = [feature.name for feature in model.schema.features[2:]]
    assert explanation.columns[6:] == time_features
    expected_std = frame.head(450).select(hourly_effect.std()).item()
    assert explanation["hour of day"].std() == pytest.approx(expected_std, rel=0.1)


def test_feature_name_may_collide_with_output_column():
    frame = make_farm().rename({"speed": "base", "temperature": "rule_1"})
    explanation = fit_farm(frame, features=["base", "rule_1"]).explain(frame, by="feature")
    assert explanation.columns[3:] == ["base", "base (feature)", "rule_1"]
    assert explanation["rule_1"].dtype == pl.Float64


def test_cli_plots_selected_row_or_writes_all_rows(farm_model, tmp_path):
    frame = replace_values(make_farm(10), "speed", [3], 2.0)
    model_path, data_path = tmp_path / "farm.mtl", tmp_path / "new.csv"
    farm_model.save(model_path)
    frame.write_csv(data_path)
    command = ("explain", model_path, data_path)
    actual = run_cli(*command, "--by", "feature", "--background", data_path).parse_csv()
    assert_frame_equal(actual, farm_model.explain(frame, by="feature", background=frame))

    lines = [line.split() for line in run_cli(*command, "--row", 3).stdout.splitlines()[2:6]]
    assert [fields[0] for fields in lines] == ["base", "speed", "temperature", "prediction"]
    _, contribution, bar, *_ = lines[1]
    true_term = 2000 / (1 + (8 - pl.col("speed")).exp())
    expected = frame[3].select(true_term).item() - make_farm().select(true_term.mean()).item()
    assert float(contribution) == pytest.approx(expected, rel=0.05)
    assert bar == "█" * 24 + "│"
