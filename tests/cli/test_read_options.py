"""Options for reading non-standard files, passed to commands and stored in a model."""

import unicodedata
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
from support.cli_runner import run_cli
from support.datasets import FARM_FIT_FLAGS, make_farm
from support.model_fixtures import fit_farm

import mtl

FARM = make_farm(60)
CSV_TEXT = FARM.write_csv()
CSV_BODY = CSV_TEXT.partition("\n")[2]
LONG_CSV_TEXT = FARM.unpivot(index=["turbine", "time"], variable_name="tag").write_csv()
COLUMN_NAMES = ",".join(FARM.columns)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("standard.csv").write_text(CSV_TEXT)


def fit_csv(text, *options):
    """Write `text` to input.csv, and run `mtl fit` on it with the output model.mtl."""
    Path("input.csv").write_text(text)
    return run_cli("fit", "input.csv", *FARM_FIT_FLAGS, *options, "--out", "model.mtl", "--json")


@pytest.mark.parametrize(
    ("text", "option", "value"),
    [
        (CSV_BODY, "--column-names", COLUMN_NAMES),
        ("a,b,c,d,e\n" + CSV_BODY, "--column-names", COLUMN_NAMES),
        (CSV_TEXT.replace("\n", "\nName,Stamp,Mean,Now,Sum\n", 1), "--header-line", 1),
        (LONG_CSV_TEXT, "--pivot", "tag,value"),
    ],
    ids=["no header", "replaced header", "two header lines", "long format"],
)
def test_option_suggested_by_error_reads_file_and_is_stored_in_model(text, option, value):
    expected = fit_csv(CSV_TEXT).parse_json()["tasks"]
    assert option in fit_csv(text).get_error_message()
    assert fit_csv(text, option, value).parse_json()["tasks"] == expected
    input_scores, standard_scores = (
        run_cli("evaluate", "model.mtl", file_name, "--json").parse_json()
        for file_name in ("input.csv", "standard.csv")
    )
    assert input_scores == standard_scores
    assert mtl.load("model.mtl").read("input.csv").collect()["power"].equals(FARM["power"])


def test_stored_column_names_do_not_replace_different_header():
    assert fit_csv(CSV_BODY, "--column-names", COLUMN_NAMES).exit_code == 0
    Path("other.csv").write_text(CSV_TEXT.replace("temperature", "humidity"))
    message = run_cli("predict", "model.mtl", "other.csv").get_error_message()
    assert '"temperature" not found' in message


def test_ambiguous_decimal_mark_fails_only_for_used_column_and_option_is_stored():
    integer_frame = FARM.with_columns(pl.col(pl.Float64).abs().cast(pl.Int64))
    grouped_power = pl.Series([f"{value:,}".replace(",", ".") for value in integer_frame["power"]])
    unused_column_text = integer_frame.with_columns(meter=grouped_power).write_csv(separator=";")
    assert fit_csv(unused_column_text, "--features", "speed").exit_code == 0

    target_column_text = integer_frame.with_columns(power=grouped_power).write_csv(separator=";")
    assert "--decimal" in fit_csv(target_column_text).get_error_message()
    assert fit_csv(target_column_text, "--decimal", ",").exit_code == 0
    scores = run_cli("evaluate", "model.mtl", "input.csv", "--every", "1y", "--json").parse_json()
    assert sum(task["actual"] for task in scores["tasks"]) == integer_frame["power"].sum()


def test_csv_output_of_typed_columns_formats_durations_and_escapes_formulas():
    assert fit_csv(CSV_TEXT).exit_code == 0
    extra_columns = {
        "duration": timedelta(minutes=90),
        "=note": pl.lit("=1+1"),
        "kind": pl.lit("@x", pl.Categorical),
    }
    FARM.with_columns(**extra_columns).write_parquet("typed.parquet")
    row = run_cli("predict", "model.mtl", "typed.parquet").parse_csv().row(0, named=True)
    assert (row["duration"], row["'=note"], row["kind"]) == ("PT1H30M", "'=1+1", "'@x")


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_unit_label_matches_across_unicode_normalization_forms(forms):
    train, test = (make_farm(60, [unicodedata.normalize(form, "Åre"), "B"]) for form in forms)
    model = fit_farm(train)
    assert model.predict(test).equals(model.predict(train))
