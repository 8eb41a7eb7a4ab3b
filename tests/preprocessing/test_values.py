"""Degenerate and invalid tables, which either fit or raise a specific error in the API and CLI."""

import re
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from support.cli_runner import run_cli
from support.datasets import FARM_FIT_FLAGS, make_farm, replace_values
from support.model_fixtures import fit_farm

import mtl

METHODS = [mtl.Auto(rules=4), mtl.Descent(3, 1, epochs=3)]
FARM = make_farm()
FEATURES = ["speed", "temperature"]
NOISE_FEATURES = {f"x{seed}": np.random.default_rng(seed).normal(size=10) for seed in range(30)}


class EdgeCase(NamedTuple):
    frame: pl.DataFrame
    features: list[str] = FEATURES
    warning_pattern: str | None = None


EDGE_CASES = {
    "constant_feature": EdgeCase(FARM.with_columns(temperature=5.0)),
    "only_constant_features": EdgeCase(FARM.with_columns(speed=0, temperature=5.0)),
    "constant_target": EdgeCase(FARM.with_columns(power=7.0)),
    "duplicate_feature_name": EdgeCase(FARM, ["speed", "speed"]),
    "collinear_features": EdgeCase(FARM.with_columns(temperature="speed")),
    "more_features_than_rows": EdgeCase(
        make_farm(5).with_columns(**NOISE_FEATURES), list(NOISE_FEATURES)
    ),
    "one_row": EdgeCase(make_farm(1, ["A"])),
    "unit_with_one_row": EdgeCase(pl.concat([FARM, make_farm(1, ["C"])])),
    "boolean_feature": EdgeCase(FARM.with_columns(temperature=pl.col("speed") > 7)),
    "large_magnitude": EdgeCase(FARM.with_columns(pl.col("speed", "power") * 1e100)),
    "small_magnitude": EdgeCase(FARM.with_columns(pl.col("speed", "power") * 1e-100)),
    "infinite_target": EdgeCase(
        replace_values(FARM, "power", [3, 399], float("inf")), warning_pattern='"power" .* 2 rows'
    ),
    "target_near_overflow": EdgeCase(replace_values(FARM, "power", [3, 399], 1e300)),
}


def run_fit_command(frame, directory, *flags):
    frame.write_csv(directory / "table.csv")
    return run_cli("fit", directory / "table.csv", *FARM_FIT_FLAGS, *flags)


@pytest.mark.parametrize("case_name", EDGE_CASES)
def test_degenerate_table_fits(case_name, tmp_path):
    frame, features, warning_pattern = EDGE_CASES[case_name]
    valid_targets = frame["power"].filter(frame["power"] < 1e200)
    target_min, target_max = valid_targets.min(), valid_targets.max()
    # A linear consequent is not clipped to the target range, so it may exceed that range slightly.
    margin = (target_max - target_min) / 10
    for method in METHODS:
        with (
            pytest.warns(mtl.MtlWarning, match=warning_pattern)
            if warning_pattern
            else nullcontext()
        ):
            model = fit_farm(frame, features=features, method=method)
        predictions = model.predict(frame)["power_pred"]
        is_in_range = predictions.is_between(target_min - margin, target_max + margin)
        assert is_in_range.all(ignore_nulls=False)

    result = run_fit_command(frame, tmp_path, "--features", ",".join(features), "--json")
    assert len(result.parse_json()["tasks"]) == frame["turbine"].n_unique()
    assert "warning" not in result.stderr


def test_three_thousand_units_fit_and_are_scored_in_natural_order():
    units = [f"T{index}" for index in range(3000)]
    frame = make_farm(4, units)
    scores = fit_farm(frame).evaluate(frame)
    assert scores["unit"].to_list() == units
    assert scores["rmse"].median() < 40


def test_unit_without_targets_and_null_unit_are_excluded_and_reported(tmp_path):
    frame = replace_values(make_farm(units="ABC"), "power", range(400, 600), None)
    frame = replace_values(frame, "turbine", [0, 1], None)
    with (
        pytest.warns(mtl.MtlWarning, match="202 of 600 rows"),
        pytest.warns(mtl.MtlWarning, match="unit C"),
    ):
        assert fit_farm(frame).training.rows == (198, 200)
    stderr = run_fit_command(frame, tmp_path).stderr
    assert "unit C" in stderr
    assert '"turbine" is missing in 2 rows' in stderr


@pytest.mark.parametrize(
    ("frame", "features", "message"),
    [
        (FARM, ["speed", "power"], '"power" is both a target and a feature'),
        (FARM, ["speed", "turbine"], '"turbine" is both the unit column'),
        (FARM.with_columns(power=None), FEATURES, '"power" is missing in 400'),
        (FARM.with_columns(turbine=None), FEATURES, '"turbine" is missing in 400'),
        (FARM.with_columns(power=pl.lit("high")), FEATURES, 'the text "high"'),
        (replace_values(FARM, "temperature", [390, 395], -999), FEATURES, "--null-values=-999"),
        (FARM.with_columns(speed=None), FEATURES, '"speed" has no value'),
        (FARM, ["speed", "time"], '"time" (has dtype Datetime|looks like)'),
    ],
)
def test_invalid_table_raises_error_that_names_cause(frame, features, message, tmp_path):
    with pytest.raises(mtl.MtlError, match=message):
        fit_farm(frame, features=features)
    result = run_fit_command(frame, tmp_path, "--features", ",".join(features))
    assert re.search(message, result.get_error_message())


def test_size_limits_are_checked_before_training():
    def fail_on_progress(fraction):
        raise AssertionError(f"training started and reported progress {fraction}")

    many_features = pl.DataFrame(np.eye(3, 1026))
    target, *features = many_features.columns
    with pytest.raises(mtl.MtlError, match="limit of 1,024"):
        mtl.fit(many_features, target, features=features, progress=fail_on_progress)
    with pytest.raises(mtl.MtlError, match="from 1 to 512"):
        mtl.Auto(rules=513)
    many_levels = pl.select(x=pl.format("s{}", pl.int_range(200_001)), y=2.5)
    with pytest.raises(mtl.MtlError, match=r"over 200,000 .* limit for a categorical feature"):
        mtl.fit(many_levels, "y", features="x", progress=fail_on_progress)
    many_units = pl.select(unit=pl.int_range(300_000), x=1.5, y=2.5)
    with pytest.raises(mtl.MtlError, match=r"tasks.*limit"):
        mtl.fit(many_units, "y", by="unit", progress=fail_on_progress)


def test_long_tailed_zero_inflated_and_bimodal_features_lose_no_rows():
    rng = np.random.default_rng(0)
    frame = make_farm(2000).with_columns(
        dust=np.r_[999, 999, rng.lognormal(4.3, 0.8, 3998).clip(max=950)],
        rain=rng.exponential(2, 4000) * (rng.random(4000) < 0.04),
        pitch=np.where(rng.random(4000) < 0.2, 90, rng.normal(-1, 0.01, 4000)),
    )
    model = fit_farm(frame, features=None)
    assert len(model.features) == 5
    assert model.training.dropped == ()
    assert model.predict(frame).null_count().item() == 0


@pytest.mark.parametrize("method", METHODS, ids=["auto", "descent"])
def test_out_of_range_feature_value_is_missing_in_fit_and_prediction(method):
    train, test = make_farm(1000), make_farm(1000, seed=1)

    def fit_with_temperature(value):
        frame = replace_values(train, "temperature", range(250, 2000, 500), value)
        with pytest.warns(mtl.MtlWarning, match='"temperature" .* 4 rows'):
            return fit_farm(frame, method=method)

    model, reference_model = fit_with_temperature(-273.2), fit_with_temperature(None)
    reference_rmse = reference_model.evaluate(test)["rmse"].mean()
    assert model.evaluate(test)["rmse"].mean() < 1.05 * reference_rmse
    with pytest.warns(mtl.MtlWarning, match='"temperature" .* 1 row'):
        assert model.predict(test[:1].with_columns(temperature=-273.2)).item() is None


@pytest.mark.parametrize(
    "dtype", [pl.Boolean, pl.String, pl.Categorical, pl.Enum(["false", "true"])]
)
def test_boolean_or_categorical_feature_effect_is_fitted(dtype):
    flag = pl.Series("mode", np.arange(400) % 3 == 0)
    mode = flag if dtype == pl.Boolean else flag.cast(pl.String).cast(dtype)
    frame = FARM.with_columns(mode, pl.col("power") + 500 * flag.cast(int))
    assert fit_farm(frame, features=[*FEATURES, "mode"]).evaluate(frame)["rmse"].max() < 80


def test_unknown_option_applies_to_unseen_category():
    train = FARM.with_columns(mode=pl.Series(["eco", "full"] * 200))
    test = replace_values(train[:2], "mode", [1], "storm")
    model = fit_farm(train, features=["speed", "mode"])
    with pytest.raises(mtl.MtlError, match='category "storm" of column "mode"'):
        model.predict(test)
    with pytest.warns(mtl.MtlWarning, match='"mode" .* 1 row'):
        predictions = model.predict(test, unknown="null")
    assert predictions["power_pred"].is_null().to_list() == [False, True]
    assert model.predict(test, unknown="fleet").null_count().item() == 0


@pytest.mark.parametrize(("levels", "sentinel"), [(["eco", "full"], "n/a"), ([1, 2], -999)])
def test_declared_sentinel_in_categorical_feature_is_missing_and_not_level(levels, sentinel):
    frame = make_farm(150).with_columns(mode=pl.Series([*levels, sentinel] * 100))
    with pytest.warns(mtl.MtlWarning, match='"mode" .* 100 rows'):
        model = fit_farm(
            frame, features=["speed", "mode"], categorical="mode", null_values=[sentinel]
        )
    assert model.schema.features[1].levels == tuple(map(str, levels))
    with pytest.warns(mtl.MtlWarning, match='"mode" .* 1 row'):
        assert model.predict(frame[:3])["power_pred"].is_null().to_list() == [False, False, True]


@pytest.mark.parametrize("name", ["*", "^s.*$", "a.b [c], d", "unit", "0", "index", "value"])
def test_special_column_name_is_accepted_in_every_role(name, tmp_path):
    table_path, model_path = tmp_path / "table.parquet", tmp_path / "model.mtl"
    for renamed_column in FARM.columns:
        names = {column: column for column in FARM.columns} | {renamed_column: name}
        make_farm(50).rename({renamed_column: name}).write_parquet(table_path)
        flags = ("--target", names["power"], "--by", names["turbine"], "--time", names["time"])

        assert run_cli("fit", table_path, *flags, "--rules", 1, "--out", model_path).exit_code == 0
        assert mtl.load(model_path).features == (names["speed"], names["temperature"])
        predictions = run_cli("predict", model_path, table_path).parse_csv()
        assert predictions.columns[:-1] == list(names.values())
        scores = run_cli("evaluate", model_path, table_path, "--every", "1d", "--json").parse_json()
        assert len(scores["tasks"]) == 6
        assert len(run_cli("relate", table_path, *flags, "--json").parse_json()["grades"]) == 4


def test_warnings_are_attributed_to_calling_file():
    frame = replace_values(FARM, "speed", [3], 1e9)
    with pytest.warns(mtl.MtlWarning, match='out of range|"time"') as records:
        mtl.fit(frame, "power", "turbine", method=mtl.Auto(rules=2))
    assert any('"speed"' in str(record.message) for record in records)
    assert {record.filename for record in records} == {__file__}
