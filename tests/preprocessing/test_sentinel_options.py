"""The `null_values` and `real_values` arguments."""

import numpy as np
import pytest
from support.cli_runner import run_cli
from support.datasets import FARM_FIT_FLAGS, make_farm, replace_values
from support.model_fixtures import fit_farm
from support.warning_filters import ignore_warning

import mtl

# 999 is a sentinel in `temperature` and a valid value in `power`.
SENTINEL_ROWS = [3, 4, 5]
FARM = replace_values(make_farm(), "temperature", SENTINEL_ROWS, 999)
FARM = replace_values(FARM, "power", [7, 8], 999)


@ignore_warning('"temperature" .* 3 rows')
@pytest.mark.parametrize(
    "options",
    [
        {"null_values": {"Temperature": 999}},
        {"null_values": [-1, {"temperature": [999, "off"]}]},
        {"null_values": 999, "real_values": {"power": 999}},
    ],
)
def test_column_specific_sentinel_is_saved_with_model(options, tmp_path):
    fit_farm(FARM, **options).save(tmp_path / "model.mtl")
    model = mtl.load(tmp_path / "model.mtl")
    farm_with_nulls = replace_values(FARM, "temperature", SENTINEL_ROWS, None)
    expected = fit_farm(farm_with_nulls).predict(farm_with_nulls, missing="infer")
    assert model.predict(FARM.rename(str.upper), missing="infer").equals(expected)
    assert model.evaluate(FARM, missing="infer")["rows"].sum() == 400


def test_column_specific_sentinel_applies_to_array_without_mutating_it(farm_model):
    model = farm_model.reading(null_values={"speed": 9})
    features = np.array([[9.0, 5], [5, 9]])
    with pytest.warns(mtl.MtlWarning, match='"speed" .* 1 row'):
        predictions = model.predict_array(features, "A")
    assert np.isnan(predictions).ravel().tolist() == [True, False]
    assert features.tolist() == [[9, 5], [5, 9]]


def test_sentinel_error_suggests_null_values_and_real_values_flags(tmp_path):
    table_path, model_path = tmp_path / "farm.csv", tmp_path / "model.mtl"
    replace_values(make_farm(), "power", [3, 4], 99999).write_csv(table_path)
    message = run_cli("fit", table_path, *FARM_FIT_FLAGS).get_error_message()
    for flag, expected_row_count in (("--null-values", 398), ("--real-values", 400)):
        assert f"{flag} power=99999" in message
        run_cli("fit", table_path, *FARM_FIT_FLAGS, flag, "power=99999", "--out", model_path)
        tasks = run_cli("evaluate", model_path, table_path, "--json").parse_json()["tasks"]
        assert sum(task["rows"] for task in tasks) == expected_row_count


def test_unknown_column_in_null_values_raises_with_suggestion():
    with pytest.raises(mtl.MtlError, match='Did you mean "speed"'):
        fit_farm(make_farm(), null_values={"sped": 99})
