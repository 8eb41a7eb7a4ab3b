"""Process-level behaviour of the `mtl` command: exit codes, signals, pipes and output formats."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.cli_runner import run_cli

import mtl
from mtl.cli import terminal

requires_posix = pytest.mark.skipif(
    sys.platform == "win32", reason="requires POSIX signals and pipes"
)


def start_stub_command(body, **popen_options):
    """Start a process that runs the one-line statement `body` as a command of the application."""
    script = f"""
import time, warnings, mtl
from mtl.cli import app, main
from mtl.atomic_write import replace_atomically
@app.command("stub")
def run_stub():
    {body}
main()
"""
    return subprocess.Popen(
        [sys.executable, "-c", script, "stub"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen_options,
    )


def test_mtl_error_prints_one_escaped_message_and_exits_with_code_2():
    body = r"warnings.warn('[b]', mtl.MtlWarning); raise mtl.MtlError('no \x1b[2J')"
    process = start_stub_command(body)
    assert process.communicate() == ("", "note: [b]\nerror: no \\x1b[2J\n")
    assert process.returncode == 2


@requires_posix
@pytest.mark.parametrize("line_count", [1, 100_000])
def test_closed_stdout_pipe_exits_successfully_without_message(line_count):
    # `input()` blocks the command until the pipe is closed.
    body = f"input(); print('row\\n' * {line_count})"
    with start_stub_command(body, stdin=subprocess.PIPE) as process:
        process.stdout.close()
        process.stdin.write("\n")
        process.stdin.close()
        assert process.stderr.read() == ""
    assert process.returncode == 0


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_exits_without_message_and_removes_temporary_file(tmp_path, signal_number):
    body = "with replace_atomically('out') as path: path.touch(); print(flush=True); time.sleep(60)"
    process = start_stub_command(
        body, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL)
    )
    process.stdout.readline()
    process.send_signal(signal_number)
    assert process.communicate() == ("", "")
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + signal_number, [])


def test_help_does_not_import_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "mtl", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: mtl" in result.stdout
    assert imported_modules & {"typer", "polars", "numpy", "torch"} == {"typer"}


def test_table_prints_markup_verbatim_and_numbers_without_exponent(capsys):
    rows = [("[red]x[/red]", 1234567, 0.012346), ("風\n", 2, None), ("<b>", 3, 123456789.0)]
    terminal.print_table(["unit", "rows", "rmse"], rows)
    assert capsys.readouterr().out.splitlines() == [
        "unit             rows         rmse",
        "[red]x[/red]  1234567      0.01235",
        "風\\n                2            -",
        "<b>                 3  123456789.0",
    ]


def test_json_output_encodes_non_finite_numbers_as_null(capsys):
    terminal.print_json({"r2": float("nan"), "x": np.float32([1.5, np.inf]), "n": np.int64(2)})
    assert json.loads(capsys.readouterr().out) == {"r2": None, "x": [1.5, None], "n": 2}


def test_version_flag_prints_package_version():
    assert run_cli("--version").stdout.startswith(f"mtl {mtl.__version__} (")
