"""Commands preserve input values and existing files, including after an error or a signal."""

import signal
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from support.cli_runner import run_cli
from support.datasets import FARM_FIT_FLAGS, make_farm, replace_values
from support.model_fixtures import fit_farm

from mtl.tabular.prediction import Predictor

requires_posix = pytest.mark.skipif(
    sys.platform == "win32", reason="requires POSIX signals and resource limits"
)

# The commands that write a file, without their --out option.
COMMAND_ARGUMENTS = {
    "fit": ("fit", "farm.csv", *FARM_FIT_FLAGS),
    "predict": ("predict", "farm.mtl", "farm.csv"),
    "evaluate": ("evaluate", "farm.mtl", "farm.csv", "--every", "1h"),
    "adapt": ("adapt", "farm.mtl", "farm.csv", "--replace"),
}


@pytest.fixture(scope="module")
def zero_padded_model():
    """A model whose unit labels would lose their leading zero if they were parsed as numbers."""
    return fit_farm(make_farm(units=["01", "02"]))


@pytest.fixture(autouse=True)
def initial_files(tmp_path, monkeypatch, zero_padded_model):
    """The contents of a working directory with a model, its data and an existing output file."""
    monkeypatch.chdir(tmp_path)
    zero_padded_model.save("farm.mtl")
    make_farm(units=["01", "02"]).write_csv("farm.csv")
    Path("out.csv").write_text("earlier")
    return read_working_directory()


def read_working_directory():
    return {path.name: path.read_bytes() for path in Path.cwd().iterdir()}


def start_cli_process(setup_code, *arguments):
    """Start `mtl` with `arguments` in a process that first runs `setup_code`."""
    command = [sys.executable, "-c", f"{setup_code}\nfrom mtl.cli import main; main()", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_predict_copies_csv_cells_verbatim():
    input_lines = [
        "turbine,speed,temperature,id,note",
        '02,7.50,1e1,007,"a, ""b"""',
        "01,NA,12,12345678901234567890123,=1+1",
        ",3,-273.2,,",
    ]
    Path("new.csv").write_text("\n".join(input_lines))
    output_lines = run_cli("predict", "farm.mtl", "new.csv").stdout.splitlines()
    assert [line.rpartition(",")[0] for line in output_lines] == input_lines


def test_predict_preserves_parquet_rows_and_dtypes():
    frame = make_farm(30_000, ["02", "01"]).with_columns(
        pl.col("turbine").cast(pl.Enum(["01", "02"])),
        pl.col("speed").cast(pl.Float32),
        day=date(2024, 1, 1),
        cost=Decimal("1.10"),
        nested=[1, 2],
    )
    frame.write_parquet("new.parquet", row_group_size=1000)
    assert run_cli("predict", "farm.mtl", "new.parquet", "--out", "out.parquet").exit_code == 0
    output = pl.read_parquet("out.parquet").drop("power_pred")
    assert output.schema == frame.schema
    assert output.equals(frame)
    # CSV cannot represent the nested column.
    assert ".parquet" in run_cli("predict", "farm.mtl", "new.parquet").get_error_message()


def test_predict_does_not_overwrite_input_column():
    make_farm(units=["01"]).with_columns(power_upper=1).write_csv("new.csv")
    assert run_cli("predict", "farm.mtl", "new.csv").exit_code == 0
    message = run_cli("predict", "farm.mtl", "new.csv", "--interval", 0.9).get_error_message()
    assert 'already has a column "power_upper"' in message


@pytest.mark.parametrize("command", COMMAND_ARGUMENTS)
@pytest.mark.parametrize("output_path", ["farm.csv", "./farm.csv", "absent/out.csv", "."])
def test_invalid_output_path_fails_before_computation(
    command, output_path, initial_files, monkeypatch
):
    # Without these attributes, any attempt to fit or predict raises an unhandled exception.
    monkeypatch.delattr("mtl.tabular.training.train_model")
    monkeypatch.delattr(Predictor, "predict_columns")
    result = run_cli(*COMMAND_ARGUMENTS[command], "--out", output_path)
    assert "cannot write" in result.get_error_message()
    assert read_working_directory() == initial_files


@pytest.mark.parametrize(
    "arguments",
    [
        (*COMMAND_ARGUMENTS["adapt"], "--out", "farm.mtl"),
        ("predict", "farm.mtl", "f*.csv", "--out", "farm.csv"),
    ],
    ids=["model", "glob match"],
)
def test_output_does_not_overwrite_input_file(arguments, initial_files):
    assert "it is an input" in run_cli(*arguments).get_error_message()
    assert read_working_directory() == initial_files


def test_error_in_last_row_preserves_existing_output(initial_files):
    frame = replace_values(make_farm(30_000, ["01"]), "turbine", [29_999], "03")
    frame.write_parquet("new.parquet", row_group_size=1000)
    result = run_cli("predict", "farm.mtl", "new.parquet", "--out", "out.csv")
    assert 'unit "03"' in result.get_error_message()
    Path("new.parquet").unlink()
    assert read_working_directory() == initial_files


@requires_posix
@pytest.mark.parametrize("command", COMMAND_ARGUMENTS)
def test_full_disk_preserves_existing_output(command, initial_files):
    setup_code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    process = start_cli_process(setup_code, *COMMAND_ARGUMENTS[command], "--out", "out.csv")
    _, stderr = process.communicate()
    assert stderr.splitlines()[-1].startswith("error: cannot write out.csv")
    assert process.returncode == 2
    assert read_working_directory() == initial_files


@requires_posix
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_signal_during_predict_preserves_existing_output(signal_name, initial_files):
    setup_code = f"""
import os, signal, time
from mtl.tabular.prediction import Predictor
signal.signal(signal.SIGINT, signal.default_int_handler)
predict_columns = Predictor.predict_columns
def send_signal_and_predict(*arguments):
    os.kill(os.getpid(), signal.{signal_name})
    time.sleep(0.3)
    return predict_columns(*arguments)
Predictor.predict_columns = send_signal_and_predict
"""
    process = start_cli_process(setup_code, *COMMAND_ARGUMENTS["predict"], "--out", "out.csv")
    assert process.communicate() == ("", "")
    assert Path("out.csv").read_text() == "earlier"
    if signal_name == "SIGINT":
        assert process.returncode == 128 + signal.SIGINT
        assert read_working_directory() == initial_files
    else:
        assert process.returncode == -signal.SIGKILL


@requires_posix
def test_predict_into_closed_pipe_exits_successfully_without_message():
    make_farm(30_000, ["01"]).write_parquet("new.parquet", row_group_size=1000)
    with start_cli_process("", "predict", "farm.mtl", "new.parquet") as process:
        assert process.stdout.readline().startswith("turbine,")
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 0


def test_markup_in_labels_and_column_names_is_printed_verbatim():
    unit, feature = "[red]x[/red]", "<b>"
    make_farm(units=[unit]).rename({"speed": feature}).write_csv("new.csv")
    fit_result = run_cli("fit", "new.csv", *FARM_FIT_FLAGS, "--out", "new.mtl")
    assert f"Features: {feature}," in fit_result.stderr
    assert feature in run_cli("relate", "new.csv", "--target", "power", "--by", "turbine").stdout
    assert unit in fit_result.stdout
    assert unit in run_cli("evaluate", "new.mtl", "new.csv").stdout
    make_farm(units=["[/b]"]).rename({"speed": feature}).write_csv("new.csv")
    message = run_cli("predict", "new.mtl", "new.csv").get_error_message()
    assert f'"[/b]" of column "turbine", expected one of {unit}' in message


def test_evaluate_escapes_formula_in_unit_label():
    make_farm(units=["=1+1", "-1"]).write_csv("new.csv")
    result = run_cli("evaluate", "farm.mtl", "new.csv", "--unknown", "fleet", "--out", "out.csv")
    assert result.exit_code == 0
    assert pl.read_csv("out.csv")["unit"].to_list() == ["-1", "'=1+1"]


def test_explain_escapes_formula_in_target_name_in_csv_only():
    fit_farm(make_farm().rename({"power": "=1+1"}), "=1+1").save("new.mtl")
    make_farm(1).write_csv("new.csv")
    for output_path in ("out.csv", "out.parquet"):
        assert run_cli("explain", "new.mtl", "new.csv", "--out", output_path).exit_code == 0
    assert set(pl.read_csv("out.csv")["target"]) == {"'=1+1"}
    assert set(run_cli("explain", "new.mtl", "new.csv").parse_csv()["target"]) == {"'=1+1"}
    assert set(pl.read_parquet("out.parquet")["target"]) == {"=1+1"}


def test_predict_escapes_control_characters_on_terminal_only():
    make_farm(1, ["01"]).with_columns(note=pl.lit("\x1b[2J")).write_csv("new.csv")
    assert ",\x1b[2J," in run_cli("predict", "farm.mtl", "new.csv").stdout
    assert r",\x1b[2J," in run_cli("predict", "farm.mtl", "new.csv", is_terminal=True).stdout
