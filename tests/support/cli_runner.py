"""Run the `mtl` command in the test process and capture its output."""

import io
import json
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from mtl.cli import main


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    def parse_json(self):
        """Assert that the command succeeded, and parse `stdout` as JSON."""
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    def parse_csv(self, **read_options):
        """Assert that the command succeeded, and parse `stdout` as CSV."""
        # The vision tests use this module on hosts without Polars.
        import polars as pl

        assert self.exit_code == 0, self.stderr
        return pl.read_csv(self.stdout.encode(), **read_options)

    def get_error_message(self):
        """Assert that the command failed with a user error, and return the message."""
        assert (self.exit_code, self.stdout) == (2, "")
        # This phrase marks a raw Polars error.
        assert "following expression" not in self.stderr
        return self.stderr[self.stderr.index("error: ") :]


def run_cli(*arguments, is_terminal=False):
    """Run `mtl` with `arguments`. `is_terminal` sets the result of `sys.stdout.isatty()`."""
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    stdout.isatty = lambda: is_terminal
    stderr = io.StringIO()
    exit_code = 0
    with (
        patch.object(sys, "argv", ["mtl", *map(str, arguments)]),
        patch("signal.signal"),
        warnings.catch_warnings(),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as exit_request:
            exit_code = exit_request.code or 0
    return CliResult(exit_code, stdout.buffer.getvalue().decode(), stderr.getvalue())
