"""Capture, assert or filter warnings. Any other `MtlWarning` fails a test."""

import re
import warnings
from contextlib import contextmanager, nullcontext

import pytest

from mtl import MtlWarning


@contextmanager
def capture_warnings():
    """Yield a list that receives the message of every warning in the block, duplicates included."""
    messages = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: messages.append(str(message))
        yield messages


def expect_row_warning(affected_count, row_count, *columns):
    """Return a context that expects a warning about `affected_count` of `row_count` rows.

    The message must name `columns` in order. If `affected_count` is 0, no warning is expected.
    """
    if affected_count == 0:
        return nullcontext()
    counts = rf"(?<![\d,]){affected_count:,} of {row_count:,} rows?\b"
    return pytest.warns(MtlWarning, match=_build_pattern([counts, *map(_quote_column, columns)]))


def expect_column_warning(*columns):
    """Return a context that expects a warning that names `columns` in order."""
    return pytest.warns(MtlWarning, match=_build_pattern(map(_quote_column, columns)))


def ignore_column_warning(column):
    """Return a mark that ignores the warnings that name `column`, where they are incidental."""
    pattern = _build_pattern(["", _quote_column(column)])
    return pytest.mark.filterwarnings(f"ignore:{pattern}:mtl.MtlWarning")


def _quote_column(column):
    return f'"{re.escape(column)}"'


def _build_pattern(fragments):
    return "(?s)" + ".*".join(fragments)
