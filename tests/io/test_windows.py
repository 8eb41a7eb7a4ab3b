"""Windows' handling of files, pipes and arguments, simulated on any platform."""

import errno
import io
import os
import subprocess
import sys
import types
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer.core
from support.cli_runner import run_cli

import mtl
from mtl import cli, formatting
from mtl.atomic_write import check_writable, replace_atomically


def raise_access_denied(*args, **kwargs):
    raise PermissionError(errno.EACCES, "Access is denied")


def run_main_with_stdout(stream, monkeypatch):
    """Run `cli.main` with a stub application that prints non-ASCII text to `stream`."""
    monkeypatch.setattr(cli, "app", lambda *_, **__: print("風 ≈ 3"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    # `main` replaces this hook, and the patch restores it after the test.
    monkeypatch.setattr("warnings.showwarning", None)
    with redirect_stdout(stream):
        cli.main()


def test_unwritable_directory_raises_without_retry(tmp_path, monkeypatch):
    mock_open = Mock(side_effect=raise_access_denied)
    monkeypatch.setattr(os, "open", mock_open)
    with pytest.raises(mtl.MtlError, match="Access is denied"):
        check_writable(tmp_path / "out.csv")
    assert mock_open.call_count == 1


def test_check_writable_raises_for_locked_file(tmp_path, monkeypatch):
    (tmp_path / "out.csv").touch()
    monkeypatch.setattr(Path, "open", raise_access_denied)
    with pytest.raises(mtl.MtlError, match="Close any program"):
        check_writable(tmp_path / "out.csv")


def test_output_is_saved_under_fallback_name_if_file_is_locked_during_write(tmp_path, monkeypatch):
    (tmp_path / "out.csv").write_text("earlier")
    monkeypatch.setattr(Path, "replace", raise_access_denied)
    with (
        pytest.raises(mtl.MtlError, match=r"out \(2\)\.csv"),
        replace_atomically(tmp_path / "out.csv") as temporary_path,
    ):
        temporary_path.write_text("new")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"out.csv": "earlier", "out (2).csv": "new"}


def test_write_removes_temporary_file_of_dead_process_only(tmp_path):
    script = """
import os
from mtl.atomic_write import replace_atomically
with replace_atomically("a") as path:
    path.touch()
    os._exit(0)
"""
    with replace_atomically(tmp_path / "b") as active_path:
        active_path.touch()
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        assert len(list(tmp_path.iterdir())) == 2
        with replace_atomically(tmp_path / "c") as temporary_path:
            temporary_path.touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "c"]


def test_argument_is_not_expanded_as_glob(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # As a glob, "P[kW]" would match this file.
    Path("Pk").touch()
    Path("a.csv").write_text("x,y\n1,2\n")
    monkeypatch.setattr(typer.core, "os", types.SimpleNamespace(**{**vars(os), "name": "nt"}))
    assert '"P[kW]" not found' in run_cli("fit", "a.csv", "--target", "P[kW]").get_error_message()


def test_redirected_stdout_is_utf8_regardless_of_code_page(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252")
    run_main_with_stdout(stdout, monkeypatch)
    assert stdout.buffer.getvalue().decode() == "風 ≈ 3\n"


def test_einval_from_closed_pipe_prints_no_error(monkeypatch, capsys):
    class ClosedPipe(io.BytesIO):
        def write(self, data):
            raise OSError(errno.EINVAL, "Invalid argument")

    run_main_with_stdout(io.TextIOWrapper(ClosedPipe()), monkeypatch)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("platform", "expected"), [("linux", ["'a b'", "a,b"]), ("win32", ['"a b"', '"a,b"'])]
)
def test_shell_argument_is_quoted_for_platform(platform, expected, monkeypatch):
    monkeypatch.setattr(formatting, "sys", types.SimpleNamespace(platform=platform))
    assert list(map(formatting.quote_shell_argument, ["a b", "a,b"])) == expected
