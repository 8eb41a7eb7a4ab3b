"""Warnings count the null and inferred rows, and `missing` limits which features are inferred."""

import warnings

import pytest
from support.cli_runner import run_cli
from support.datasets import make_farm, replace_values
from support.model_fixtures import fit_farm
from support.warning_capture import expect_column_warning

import mtl

INTERFACES = {
    "frame": lambda model, frame, **options: model.predict(frame, **options),
    "lazy": lambda model, frame, **options: model.predict(frame.lazy(), **options),
    "expr": lambda model, frame, **options: frame.select(model.expr(**options)),
    "explain": lambda model, frame, **options: model.explain(frame, **options),
    "evaluate": lambda model, frame, **options: model.evaluate(frame, **options),
    "array": lambda model, frame, **options: model.predict_array(
        frame.select(model.features).to_numpy(), frame["turbine"], **options
    ),
}


@pytest.fixture(scope="module")
def incomplete_farm():
    """A farm that lacks `speed` in rows 0 to 2, and `temperature` in rows 2 and 3."""
    frame = replace_values(make_farm(), "speed", [0, 1, 2], None)
    return replace_values(frame, "temperature", [2, 3], None)


def collect_mtl_warnings(function, *arguments, **options):
    """Call `function`, and return its warning messages. Each must be an `MtlWarning`."""
    with warnings.catch_warnings(record=True, action="always") as records:
        function(*arguments, **options)
    assert all(record.category is mtl.MtlWarning for record in records)
    return [str(record.message) for record in records]


@pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)
def test_null_and_inferred_rows_are_reported_once(farm_model, incomplete_farm, interface):
    assert collect_mtl_warnings(interface, farm_model, make_farm()) == []
    (null_message,) = collect_mtl_warnings(interface, farm_model, incomplete_farm)
    assert '"speed" is missing in 3 rows' in null_message
    assert '"temperature" is missing in 2' in null_message
    messages = collect_mtl_warnings(interface, farm_model, incomplete_farm, missing="infer")
    (imputed_message,) = [message for message in messages if "imputed" in message]
    assert "imputed in 3 of 400 rows" in imputed_message
    assert '"speed" was imputed in 2 rows' in imputed_message


def test_valid_fit_and_inspection_emit_no_warning(farm_model):
    assert collect_mtl_warnings(fit_farm, make_farm()) == []
    assert collect_mtl_warnings(farm_model.rules) == []
    assert collect_mtl_warnings(repr, farm_model) == []


def test_fit_reports_dropped_row_count():
    (message,) = collect_mtl_warnings(fit_farm, replace_values(make_farm(), "power", [5, 6], None))
    assert "Dropped 2 of 400 rows" in message


def test_only_listed_features_are_inferred(farm_model, incomplete_farm, tmp_path):
    with expect_column_warning("temperature"):
        listed = farm_model.predict(incomplete_farm, missing=["Temperature"])["power_pred"]
    with expect_column_warning("speed", "temperature"):
        unrestricted = farm_model.predict(incomplete_farm, missing="infer")["power_pred"]
    assert listed.is_null().arg_true().to_list() == [0, 1, 2]
    assert listed[3] == unrestricted[3]
    with pytest.raises(mtl.MtlError, match='Did you mean "temperature"'):
        farm_model.predict(incomplete_farm, missing=["temperatur"])

    model_path, data_path = tmp_path / "farm.mtl", tmp_path / "rows.csv"
    farm_model.save(model_path)
    incomplete_farm.write_csv(data_path)
    flags = ("--missing", "temperature", "--out", tmp_path / "out.csv", "--json")
    counts = run_cli("predict", model_path, data_path, *flags).parse_json()
    assert (counts["null"], counts["inferred"]) == (3, 1)
