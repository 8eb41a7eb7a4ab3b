"""ONNX and SQL exports match `Model.predict` in every supported engine."""

import os
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import export_engines
from support.cli_runner import run_cli
from support.datasets import make_farm, make_mixed_fleet, replace_values
from support.model_fixtures import (
    MIXED_METHODS,
    SAVED_MODEL_DIRECTORY,
    get_income_model_with_data,
    get_mixed_model,
    get_shop_model_with_data,
)
from support.warning_capture import expect_column_warning, expect_row_warning

import mtl


@pytest.fixture(scope="module")
def run_postgres():
    if not export_engines.find_postgres_bin_directory():
        assert "MTL_TEST_NEEDS_POSTGRES" not in os.environ, "PostgreSQL is not installed"
        pytest.skip("PostgreSQL is not installed")
    with export_engines.start_postgres_server() as connection:
        yield partial(export_engines.run_postgres, connection)


@pytest.fixture(params=["onnx", "duckdb", "postgres", "sqlite", "duckdb dialect"])
def check_export(request, tmp_path):
    """A function that asserts that an export matches `predict`, and returns the predictions."""
    engine = request.param.removesuffix(" dialect")
    dialect = engine if request.param.endswith(" dialect") else None
    if engine == "postgres":
        run_query = request.getfixturevalue("run_postgres")
    else:
        runners = {"duckdb": export_engines.run_duckdb, "sqlite": export_engines.run_sqlite}
        run_query = runners.get(engine)

    def run_export(model, frame, table_name, options):
        if engine == "onnx":
            model.export(onnx_path := tmp_path / "model.onnx", **options)
            return export_engines.run_onnx(onnx_path, frame)
        sql_path = tmp_path / "model.sql"
        model.export(sql_path, table=table_name, dialect=dialect, **options)
        return run_query(sql_path.read_text("utf-8"), frame, table_name).sort("row_index")

    def compare_with_predict(model, frame, table_name="readings", **options):
        frame = frame.with_columns(row_index=pl.int_range(frame.height))
        actual = run_export(model, frame, table_name, options)
        expected = model.predict(frame, **({"unknown": "null"} | options))
        assert actual.columns == frame.columns + expected.columns
        for expected_column in expected:
            actual_column = actual[expected_column.name].cast(pl.Float64)
            assert actual_column.is_null().to_list() == expected_column.is_null().to_list()
            tolerance = 1e-5 * (expected_column.std() or 0)
            assert_allclose(actual_column, expected_column, rtol=1e-5, atol=tolerance)
        return expected

    return compare_with_predict


def replace_leading_values(frame, replacements):
    """Apply the i-th (column, value) pair of `replacements` to row i of `frame`."""
    for row_index, (column, value) in enumerate(replacements):
        frame = replace_values(frame, column, [row_index], value)
    return frame


def make_edge_case_frame():
    """Return rows that extend past the training range. The first 18 each have one edge case."""
    frame = make_mixed_fleet(60, seed=1)
    frame = frame.with_columns(pl.col("load") * 1.4 - 2, pl.col("angle") * 3 - 360)
    replacements = [
        *(("load", value) for value in (None, np.nan, np.inf, -np.inf, 1e6, -1e300)),
        *(("angle", value) for value in (None, -9999.0)),
        *(("mode", value) for value in (None, "", "turbo", " eco ")),
        *(("unit", value) for value in (None, "", "Z", "B  ")),
        *(("fixed", value) for value in (None, 8.0)),
    ]
    return replace_leading_values(frame, replacements)


@pytest.mark.parametrize("method_name", MIXED_METHODS)
def test_export_matches_predict_on_valid_and_invalid_rows(check_export, method_name):
    with expect_column_warning("load", "angle", "mode", "unit"):
        predictions = check_export(get_mixed_model(method_name), make_edge_case_frame())
    # The padded labels in rows 11 and 15 and the new value of `fixed` in row 17 are valid.
    expected_indices = [index for index in range(18) if index not in (11, 15, 17)]
    assert predictions["flow_pred"].is_null().arg_true().to_list() == expected_indices


@pytest.mark.parametrize("option", ["unknown", "baseline"])
def test_export_supports_fleet_fallback(check_export, option):
    with expect_column_warning("load", "angle", "mode"):
        predictions = check_export(
            get_mixed_model("auto"), make_edge_case_frame(), **{option: "fleet"}
        )
    assert predictions["flow_pred"][12:16].null_count() == 0


@pytest.mark.parametrize("unknown", ["null", "fleet"])
def test_export_keeps_target_encoding_override_rules_sentinels_and_bounds(check_export, unknown):
    model, frame = get_shop_model_with_data()
    assert model.schema.features[0].effects
    assert model.arrays()["network.log_weights"].any()
    frame = replace_leading_values(
        pl.concat([frame.head(200), frame.filter(day=17)]),
        [
            *(("price", -0.1), ("price", -99), ("price", -99.9), ("day", 55), ("shelf", 7)),
            *(("price", -98), ("shelf", 77), ("shop", 3)),
        ],
    )
    with expect_column_warning("price"):
        predictions = check_export(model, frame, unknown=unknown)["sales_pred"]
    assert predictions[:6].is_null().to_list() == [True] * 5 + [False]
    assert (predictions.min(), predictions.max()) == (35, 105)


def test_export_keeps_log_transform_on_both_sides_of_zero(check_export):
    model, frame = get_income_model_with_data()
    frame = replace_values(frame.head(200), "income", range(4), [0.0, -5.0, None, np.inf])
    with expect_row_warning(2, 200, "income"):
        predictions = check_export(model, frame)
    assert predictions["spent_pred"].is_null().arg_true().to_list() == [2, 3]


def test_export_escapes_identifiers_and_labels(check_export):
    names = {"speed": 'a "b"; DROP TABLE x --', "temperature": "v1", "turbine": "mtl_0 %s ?"}
    units = ("O'Brien'); --", "a\\", "Øst\n☀ :text $1")
    frame = make_farm(40, units).drop("time").rename(names).with_columns(source=1, stage=2, id=3)
    frame = frame.cast({pl.Int32: pl.Int64})
    model = mtl.fit(frame, "power", names["turbine"], frame.columns[1:3], method=mtl.Auto(rules=2))
    for table_name in ('my "odd".table', "mtl_table0"):
        assert check_export(model, frame, table_name).null_count().item() == 0


def test_single_rule_export_without_units_parses_numeric_strings(check_export):
    model = mtl.fit(make_farm(), "power", features=["speed"], method=mtl.Auto(rules=1))
    frame = pl.DataFrame({"speed": ["7.5", "1e1", "", "n/a", "-", "NaN", None]})
    with expect_row_warning(5, 7, "speed"):
        predictions = check_export(model, frame)
    assert predictions["power_pred"].is_null().to_list() == [False] * 2 + [True] * 5


def test_all_null_unit_column_uses_fleet_fallback(check_export):
    frame = make_mixed_fleet(3).with_columns(unit=pl.lit(None, pl.String))
    predictions = check_export(get_mixed_model("auto"), frame, unknown="fleet")
    assert predictions["flow_pred"].null_count() == 0


@pytest.mark.parametrize("trainer", ["auto", "descent"])
def test_version_1_model_file_can_be_exported(trainer, tmp_path):
    model = mtl.load(SAVED_MODEL_DIRECTORY / f"{trainer}-1.mtl")
    frame = pl.read_csv(SAVED_MODEL_DIRECTORY / f"{trainer}-1.csv")
    model.export(onnx_path := tmp_path / "model.onnx")
    actual = export_engines.run_onnx(onnx_path, frame.select(model.schema.roles.input_columns))
    with expect_column_warning("load"):
        expected = model.predict(frame, unknown="null")
    assert_allclose(actual.select(expected.columns), expected, rtol=1e-4)


def test_postgres_and_sqlite_dialects_match_predict(run_postgres, tmp_path):
    model, frame = get_mixed_model("auto"), make_mixed_fleet(9)
    sql_path = tmp_path / "model.sql"
    for dialect, run_query in (("postgres", run_postgres), ("sqlite", export_engines.run_sqlite)):
        model.export(sql_path, table="t", dialect=dialect)
        actual = run_query(sql_path.read_text("utf-8"), frame, "t")
        assert_allclose(actual["flow_pred"], model.predict(frame)["flow_pred"], rtol=1e-5)


def test_cli_writes_query_that_can_define_view(farm_model, tmp_path):
    model_path, sql_path = tmp_path / "model.mtl", tmp_path / "model.sql"
    farm_model.save(model_path)
    command = ("export", model_path, sql_path)
    assert run_cli(*command, "--table", "t", "--schema", "main").exit_code == 0
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE t AS SELECT 'B' AS turbine, 8 AS speed, 10 AS temperature")
        connection.execute(f"CREATE VIEW scored AS {sql_path.read_text('utf-8')}")
        (actual,) = connection.execute("SELECT power_pred FROM scored").fetchone()
    assert actual == pytest.approx(farm_model.predict_array([[8, 10]], "B").item(), rel=1e-5)
    assert "--table" in run_cli(*command).get_error_message()


@pytest.mark.parametrize(
    ("file_name", "options", "message"),
    [
        ("m.pmml", {}, "path must end in .onnx or .sql, got .*m.pmml"),
        ("m.onnx", {"table": "t"}, "table applies only to SQL, got 't'"),
        ("m.onnx", {"unknown": "error"}, 'unknown must be "null" or "fleet", got "error"'),
        ("m.sql", {"table": "t", "dialect": "oracle"}, "dialect must be one of"),
        ("m.sql", {"table": "t\0"}, "must not contain a NUL byte"),
    ],
)
def test_invalid_export_raises_and_writes_no_file(file_name, options, message, tmp_path):
    with pytest.raises(mtl.MtlError, match=message):
        get_mixed_model("auto").export(tmp_path / file_name, **options)
    assert not list(tmp_path.iterdir())
