"""The tabular commands: their results, messages and agreement with the Python API."""

import pickle
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.cli_runner import run_cli
from support.datasets import FARM_FIT_FLAGS, make_farm, replace_values
from support.model_fixtures import fit_farm

import mtl
from mtl.tabular.io import open_files


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, farm_model):
    monkeypatch.chdir(tmp_path)
    farm_model.save("farm.mtl")
    make_farm().write_csv("farm.csv")


def run_on_frame(frame, command, *options):
    """Run `command` on `frame` as a CSV file. A command that takes a model gets farm.mtl."""
    frame.write_csv("rows.csv")
    model_arguments = () if command in ("fit", "relate") else ("farm.mtl",)
    return run_cli(command, *model_arguments, "rows.csv", *options)


def test_fit_scores_last_20_percent_and_saves_model_of_all_rows(farm_model):
    farm = make_farm()
    result = run_cli("fit", "farm.csv", *FARM_FIT_FLAGS, "--out", "new.mtl", "--json")
    is_train = pl.int_range(pl.len()).over("turbine") < 160
    expected = fit_farm(farm.filter(is_train)).evaluate(farm.filter(~is_train))
    scores = pl.DataFrame(result.parse_json()["tasks"])
    assert_frame_equal(scores.drop("linear_rmse"), expected)
    assert (scores["rmse"] < scores["linear_rmse"] / 3).all()
    assert "Auto picked 4 rules" in result.stderr
    assert mtl.load("new.mtl").predict(farm).equals(farm_model.predict(farm))


def test_fit_reports_defaults_and_excluded_rows():
    frame = make_farm().with_row_index("id").with_columns(note=pl.lit("ok"))
    frame = replace_values(frame, "speed", [1, 2], None)
    frame = replace_values(frame, "temperature", [5, 390], -273.2)
    frame = replace_values(frame, "power", [7], None)
    result = run_on_frame(frame, "fit", "--target", "power", "--by", "turbine", "--rules", 4)
    for expected_text in (
        "Features: speed, temperature\n",
        '"id" is a row counter',
        '"note" holds text',
        "hides faults",
        "file order as time order",
        "--time time",
        "Add --out",
        "Dropped 1 of 400 rows",
        '"power" is missing in 1 row',
        '"speed" is missing in 2 rows',
        "is out of range in 1 row.",
        '"temperature" is out of range in 1 row',
    ):
        assert expected_text in result.stderr
    expected_header = ["unit", "target", "rows", "rmse", "mae", "r2", "bias", "linear_rmse"]
    assert result.stdout.split()[:8] == expected_header
    report = run_on_frame(frame, "fit", *FARM_FIT_FLAGS, "--json").parse_json()
    assert report["incomplete"] == [{"column": "speed", "cause": "missing", "rows": 2}]
    assert report["dropped"] == [
        {"column": "power", "cause": "missing", "rows": 1},
        {"column": "temperature", "cause": "absurd", "rows": 2},
    ]


def test_fit_suggests_calendar_columns_for_time_option():
    frame = make_farm().with_columns(day=pl.col("time").dt.day(), Month=1, year=2024).drop("time")
    result = run_on_frame(frame, "fit", "--target", "power", "--rules", 1)
    assert "--time year,Month,day" in result.stderr


def test_fit_reports_duplicate_rows_once():
    farm = make_farm()
    frame = pl.concat([farm, farm.tail(3), farm.head(4)])
    stderr = run_on_frame(frame, "fit", *FARM_FIT_FLAGS, "--out", "a.mtl").stderr
    assert stderr.count("duplicate row") == stderr.count("7 duplicate rows") == 1


def test_uplift_reports_duplicate_rows_once():
    farm = make_farm(24 * 100, ["A", "B", "C"])
    pl.concat([farm, farm.head(4), farm.tail(3)]).write_csv("overlap.csv")
    result = run_cli("uplift", "overlap.csv", *FARM_FIT_FLAGS, "--unit", "A", "--at", "2024-02-20")
    assert result.exit_code == 0, result.stderr
    assert result.stderr.count("duplicate row") == result.stderr.count("7 duplicate rows") == 1


def test_fit_accepts_single_row_unit_and_category_only_in_test_rows():
    frame = pl.concat([make_farm(), make_farm(1, ["C"])]).with_columns(mode=pl.lit("usual"))
    frame = replace_values(frame, "mode", [198, 199], "late")
    options = ("--features", "speed,mode", "--out", "new.mtl", "--json")
    result = run_on_frame(frame, "fit", *FARM_FIT_FLAGS, *options)
    assert [task["rows"] for task in result.parse_json()["tasks"]] == [38, 40, 0]
    assert '"mode" has an unknown label in 2 rows' in result.stderr
    assert mtl.load("new.mtl").predict(frame).null_count().item() == 0


@pytest.mark.parametrize("observed_indices", [range(190, 200), [*range(200), *range(390, 400)]])
def test_fit_accepts_target_observed_only_in_last_rows_of_unit(observed_indices):
    is_observed = pl.int_range(400).is_in(observed_indices)
    frame = make_farm().with_columns(late=pl.when(is_observed).then("power"))
    options = ("--target", "late", "--out", "new.mtl", "--json")
    assert len(run_on_frame(frame, "fit", *FARM_FIT_FLAGS, *options).parse_json()["tasks"]) == 4
    assert mtl.load("new.mtl").targets == ("power", "late")


def test_fit_accepts_table_too_small_for_test_set():
    result = run_on_frame(make_farm(2), "fit", *FARM_FIT_FLAGS, "--out", "new.mtl", "--json")
    assert [task["rmse"] for task in result.parse_json()["tasks"]] == [None, None]
    assert mtl.load("new.mtl").units == ("A", "B")


def test_fit_forwards_column_options_and_seed():
    frame = (
        make_farm()
        .rename({"speed": "speed, m/s"})
        .with_columns(hour=pl.col("time").dt.hour(), angle=90, gear=pl.lit("01"))
    )
    options = ["--features", "speed, m/s,hour,angle", "--features", "gear", "--categorical", "gear"]
    options += ["--circular", "hour=24,angle", "--bounds", "-5,", "--null-values=-999,off"]
    options += ["--seed", 3, "--out", "new.mtl"]
    assert run_on_frame(frame, "fit", *FARM_FIT_FLAGS, *options).exit_code == 0
    model = mtl.load("new.mtl")
    assert [
        (feature.name, feature.period, feature.levels) for feature in model.schema.features
    ] == [
        ("speed, m/s", None, None),
        ("hour", 24, None),
        ("angle", 360, None),
        ("gear", None, ("01",)),
    ]
    assert model.schema.bounds == ((-5, 1e300),)
    assert model.schema.null_values == (-999, "off")
    assert model.training.seed == 3


def test_preset_supplies_data_and_split_to_fit_evaluate_and_relate():
    options = ("--task", "wind", "--json")
    test_row_count = mtl.presets.load("wind").test.height
    fit_result = run_cli("fit", *options, "--method", "jgda", "--epochs", 1, "--out", "wind.mtl")
    evaluate_result = run_cli("evaluate", "wind.mtl", *options)
    for result in (fit_result, evaluate_result):
        assert sum(task["rows"] for task in result.parse_json()["tasks"]) == test_row_count
    assert len(run_cli("relate", *options).parse_json()["grades"]) == 12


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit", "--task wind"),
        ("fit farm.csv", "--target. Columns: turbine, time"),
        ("fit farm.csv --target powr", 'Did you mean "power"?'),
        ("fit farm.csv --task wind", "not both"),
        ("fit --task wind --by x", "Omit --by"),
        ("fit --task sea", "wind-dswe"),
        ("fit farm.csv --target power --method best", "jgda-fixed"),
        ("fit farm.csv --target power --epochs 3", "--epochs"),
        ("fit farm.csv --target power --bounds 5", "LOW,HIGH"),
        ("fit farm.csv --target power --circular speed=x", "NAME=PERIOD"),
        ("fit farm.csv --target power --interval 90", "between 0 and 1"),
        ("predict farm.csv farm.mtl", "farm.csv"),
        ("predict farm.mtl farm.csv --out a.doc", ".parquet"),
        ("evaluate farm.mtl none.csv", "matches no file"),
    ],
)
def test_invalid_arguments_exit_with_error_message(command_line, message):
    assert message in run_cli(*command_line.split()).get_error_message()


@pytest.mark.parametrize("output_path", ["out.csv", "out.parquet", None])
def test_predict_matches_python_api(farm_model, output_path):
    output_options = ["--out", output_path] if output_path else []
    result = run_cli("predict", "farm.mtl", "farm.csv", "--interval", 0.9, *output_options)
    output = mtl.read(output_path).collect() if output_path else result.parse_csv()
    expected = make_farm().hstack(farm_model.predict(make_farm(), interval=0.9))
    assert_frame_equal(output.drop("time"), expected.drop("time"), check_exact=True)


@pytest.mark.parametrize("max_cache_bytes", [0, 1 << 30])
def test_scanned_csv_gives_same_fit_as_in_memory_csv(force_file_scan, max_cache_bytes):
    replace_values(make_farm(), "speed", [3], None).rename({"speed": "^.*$"}).write_csv("farm.csv")
    expected = run_cli("fit", "farm.csv", *FARM_FIT_FLAGS, "--json").parse_json()
    force_file_scan(max_cache_bytes)
    assert run_cli("fit", "farm.csv", *FARM_FIT_FLAGS, "--json").parse_json() == expected
    table = open_files("farm.csv")
    is_cached = "Parquet" in table.cache_query(table.frame, 400).explain()
    assert is_cached == (max_cache_bytes > 0)


def test_predict_json_reports_null_counts_and_requires_output_path():
    frame = replace_values(make_farm(), "speed", [0, 1], None)
    assert run_on_frame(frame, "predict", "--out", "out.csv", "--json").parse_json() == {
        "rows": 400,
        "null": 2,
        "inferred": 0,
        "causes": [{"column": "speed", "cause": "missing", "rows": 2}],
        "out": "out.csv",
    }
    assert "--out" in run_on_frame(frame, "predict", "--json").get_error_message()


def test_swapped_model_and_table_arguments_report_expected_order():
    assert (
        "MODEL must precede DATA" in run_cli("predict", "farm.csv", "farm.mtl").get_error_message()
    )


@pytest.fixture
def invalid_farm():
    """A farm with invalid features in rows 0 to 3, a null unit in 4 and an unknown unit in 5."""
    frame = replace_values(make_farm(), "speed", [0, 1], None)
    frame = replace_values(frame, "speed", [2], float("inf"))
    frame = replace_values(frame, "temperature", [2, 3], -273.2)
    frame = replace_values(frame, "turbine", [4], None)
    return replace_values(frame, "turbine", [5], "C")


def test_predict_rejects_unknown_unit_by_default(invalid_farm):
    assert 'unknown unit "C"' in run_on_frame(invalid_farm, "predict").get_error_message()


def test_predict_counts_null_rows_by_cause_and_column(invalid_farm):
    result = run_on_frame(invalid_farm, "predict", "--unknown", "null")
    assert result.parse_csv()["power_pred"].is_null().arg_true().to_list() == [0, 1, 2, 3, 4, 5]
    assert result.stderr.splitlines() == [
        "predictions are null in 6 of 400 rows:",
        '  "speed" is missing in 3 rows',
        '  "temperature" is out of range in 2 rows',
        '  "turbine" is missing in 1 row',
        '  "turbine" has an unknown label in 1 row',
    ]


def test_predict_counts_imputed_rows_by_column(invalid_farm):
    options = ("--missing", "infer", "--baseline", "fleet")
    result = run_on_frame(invalid_farm.slice(3), "predict", *options)
    assert result.parse_csv()["power_pred"].null_count() == 0
    assert result.stderr.startswith("a feature was imputed in 1 of 397 rows")
    assert result.stderr.splitlines()[1:] == ['  "temperature" was imputed in 1 row']


def test_predict_does_not_impute_row_with_every_feature_missing():
    frame = make_farm(1).with_columns(speed=None, temperature=None)
    result = run_on_frame(frame, "predict", "--missing", "infer")
    assert result.parse_csv()["power_pred"].to_list() == [None, None]
    assert '"speed" is missing in 2 rows' in result.stderr


@pytest.mark.parametrize("sentinel", ["11.5", "sensor fault"])
def test_predict_accepts_additional_null_values(sentinel):
    frame = replace_values(make_farm().cast({"speed": pl.String}), "speed", [7], sentinel)
    result = run_on_frame(frame, "predict", f"--null-values={sentinel}")
    output = result.parse_csv(infer_schema=False)
    assert output["power_pred"].is_null().arg_true().to_list() == [7]
    assert output["speed"][7] == sentinel


def test_additional_null_values_survive_pickling_and_do_not_mutate_model(farm_model):
    frame = make_farm(1).with_columns(speed=pl.lit(9.9, pl.Float32))
    model_copy = pickle.loads(pickle.dumps(farm_model.reading(null_values=[9.9])))
    with pytest.warns(mtl.MtlWarning, match=r'(?s)2 of 2 rows.*"speed"'):
        assert model_copy.predict(frame).null_count().item() == 2
    assert farm_model.predict(frame).null_count().item() == 0


def test_file_column_uses_file_name_as_unit(farm_model):
    Path("exports").mkdir()
    for (unit,), unit_frame in make_farm().group_by("turbine"):
        unit_frame.drop("turbine").write_parquet(f"exports/{unit}.parquet")
    options = ("--target", "power", "--rules", 4, "--file-column", "turbine", "--json")
    tasks = run_cli("fit", "exports", *options).parse_json()["tasks"]
    assert [task["unit"] for task in tasks] == ["A", "B"]
    result = run_cli("predict", "farm.mtl", "exports/*.parquet", "--file-column", "turbine")
    assert result.parse_csv().select("power_pred").equals(farm_model.predict(make_farm()))
    assert "--file-column turbine" in run_cli("predict", "farm.mtl", "exports").get_error_message()


def test_evaluate_output_matches_python_api(farm_model):
    expected = farm_model.evaluate(make_farm(), "1w", interval=0.9, baseline="fleet")
    options = ("--every", "1w", "--interval", "0.9", "--baseline", "fleet")
    arguments = ("evaluate", "farm.mtl", "farm.csv", *options)
    scores = pl.DataFrame(run_cli(*arguments, "--json", "--out", "a.parquet").parse_json()["tasks"])
    assert_frame_equal(scores.drop("period"), expected.drop("period"))
    assert_frame_equal(pl.read_parquet("a.parquet"), expected)
    second_row = run_cli(*arguments).stdout.splitlines()[2]
    assert second_row.split()[:4] == ["A", "power", "2024-01-08", "32"]


def test_relate_matches_python_api():
    options = ("--target", "power", "--by", "turbine", "--json")
    report = run_cli("relate", "farm.csv", *options).parse_json()
    # Both functions warn that they exclude the datetime column from the features.
    with pytest.warns(mtl.MtlWarning, match='"time"'):
        assert report["grades"] == mtl.grey.relate(make_farm(), "power", by="turbine").to_dicts()
    with pytest.warns(mtl.MtlWarning, match='"time"'):
        assert report["weights"] == mtl.grey.weights(make_farm(), "power", by="turbine").to_dicts()


def test_adapt_adds_new_unit_and_refits_existing_unit_only_with_replace(farm_model):
    frame = make_farm(50, ["B", "C"], seed=1).with_columns(pl.col("power") * 0.8)
    result = run_on_frame(frame, "adapt", "--out", "new.mtl", "--json")
    assert result.parse_json()["tasks"] == [{"unit": "C", "target": "power", "rows": 50}]
    assert "already has unit B" in result.stderr
    assert mtl.load("new.mtl").predict(make_farm()).equals(farm_model.predict(make_farm()))

    result = run_on_frame(frame, "adapt", "--out", "new.mtl", "--replace", "--json")
    assert [task["unit"] for task in result.parse_json()["tasks"]] == ["B", "C"]
    original_rmse = farm_model.evaluate(frame[:50])["rmse"][0]
    assert mtl.load("new.mtl").evaluate(frame)["rmse"].max() < original_rmse / 2


@pytest.mark.parametrize(
    ("arguments", "country"),
    [
        (("--calendar", "farm.csv"), None),
        (("farm.csv", "--calendar"), None),
        (("--calendar", "US", "US"), "US"),
        (("US", "--calendar=DE-BY"), "DE-BY"),
    ],
)
def test_calendar_country_is_optional_and_distinguished_from_input_path(arguments, country):
    Path("US").mkdir()
    make_farm().write_csv("US/farm.csv")
    assert run_cli("fit", *FARM_FIT_FLAGS, "--out", "new.mtl", *arguments).exit_code == 0
    time_config = mtl.load("new.mtl").schema.time_config
    assert "hour of day" in time_config.calendar
    assert time_config.country == country


def test_directory_parsed_as_calendar_country_reports_expected_order():
    Path("exports").mkdir()
    result = run_cli("fit", "--calendar", "exports", *FARM_FIT_FLAGS)
    assert "Pass DATA before --calendar" in result.get_error_message()


def test_help_does_not_truncate_command_summaries():
    command_list = run_cli("--help").stdout.partition("Commands:")[2]
    assert "backtest" in command_list
    assert "..." not in command_list


def test_export_accepts_output_path_as_either_argument_or_option():
    assert run_cli("export", "farm.mtl", "a.sql", "--table", "t").exit_code == 0
    assert run_cli("export", "farm.mtl", "--out", "b.sql", "--table", "t").exit_code == 0
    assert Path("a.sql").read_text() == Path("b.sql").read_text()
    for output_arguments in ((), ("a.sql", "--out", "b.sql")):
        assert "one file" in run_cli("export", "farm.mtl", *output_arguments).get_error_message()


def test_events_summary_reports_high_event_as_excess():
    fit_farm(make_farm(), objective="normal").save("farm.mtl")
    frame = make_farm(seed=1)
    frame = replace_values(frame, "power", range(50, 60), frame["power"][50:60] + 300)
    stderr_lines = run_on_frame(frame, "events").stderr.splitlines()
    summary = next(line for line in stderr_lines if line.startswith("high"))
    assert summary.startswith("high: 1 event, power over by ")
    assert float(summary.split()[-1]) == pytest.approx(3000, rel=0.1)


def test_row_with_one_observed_target_is_not_reported_as_dropped():
    frame = make_farm().with_columns(twice=2 * pl.col("power"))
    frame = replace_values(frame, "twice", [3, 4], None)
    result = run_on_frame(frame, "fit", *FARM_FIT_FLAGS, "--target", "twice")
    assert result.exit_code == 0
    assert "Dropped" not in result.stderr


@pytest.mark.parametrize("method_name", ["events", "explain"])
@pytest.mark.parametrize("option", ["interval", "quantiles"])
def test_events_and_explain_reject_uncertainty_options(farm_model, method_name, option):
    with pytest.raises(mtl.MtlError, match=f"does not accept {option}"):
        getattr(farm_model, method_name)(make_farm(), **{option: 0.9})


def test_excel_serial_dates_require_time_format():
    # 25,569 is the Excel serial number of 1970-01-01.
    serial_date = pl.col("time").dt.epoch("s") / 86_400 + 25_569
    frame = make_farm().with_columns(serial_date + 30)
    assert "--time-format" in run_on_frame(frame, "forecast").get_error_message()
    output = run_on_frame(frame, "forecast", "--time-format", "excel").parse_csv()
    assert output.height == frame.height


@pytest.mark.parametrize("column", ["turbine", "mode"])
@pytest.mark.parametrize("variant", ["ÉCO", "e\u0301co"])
def test_fit_warns_of_labels_that_differ_only_in_case_or_normalization(column, variant):
    frame = make_farm(units=("éco", "B")).with_columns(mode="turbine")
    options = (*FARM_FIT_FLAGS, "--features", "speed,mode")
    warning_text = "has labels that differ only"
    assert warning_text not in run_on_frame(frame, "fit", *options).stderr
    stderr = run_on_frame(replace_values(frame, column, [3, 4], variant), "fit", *options).stderr
    assert f'column "{column}" {warning_text}' in stderr
    assert f'"{variant}"' in stderr
