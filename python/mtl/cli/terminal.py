"""The output of commands: results on stdout, and notices and progress on stderr.

User-supplied text is never parsed as markup, and its control characters are escaped.
"""

import json
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

from rich.cells import cell_len

from mtl.formatting import escape_control_characters

_SIGNIFICANT_DIGITS = 4


def print_line(text: str = "") -> None:
    """Print one line of a result on stdout."""
    print(escape_control_characters(text))


def print_notice(text: str) -> None:
    """Print a message that is not part of the result on stderr."""
    print(*map(escape_control_characters, text.split("\n")), sep="\n", file=sys.stderr)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print one line per row, regardless of the terminal width, with numbers right-aligned."""
    rows = list(rows)
    formatted_columns = [
        _format_column(name, [row[index] for row in rows]) for index, name in enumerate(columns)
    ]
    for cells in zip(*formatted_columns, strict=True):
        print("  ".join(cells).rstrip())


def print_json(result: Mapping[str, object]) -> None:
    """Print `result` as one strict JSON object, with null for NaN and infinities."""
    print(json.dumps(_to_json_value(result), indent=2, allow_nan=False))


@contextmanager
def show_progress(description: str) -> Iterator[Callable[..., None]]:
    """Show a progress bar within the block if stderr is a terminal.

    Yields:
        A callback with the signature `(completed, total=1)`.
    """
    if not sys.stderr.isatty():
        yield lambda completed, total=1: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task_id = bar.add_task(escape_control_characters(description), total=None)
        yield lambda completed, total=1: bar.update(task_id, completed=completed, total=total)


@contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Within the block, suppress a warning that differs from an earlier one only in row counts.

    A split and each fit on it would otherwise all warn about the same rows.
    """
    shown_messages: set[str] = set()
    show_warning = warnings.showwarning

    def show_warning_once(message: Warning | str, *args: object, **kwargs: object) -> None:
        normalized_message = re.sub(r"[0-9,]+ (?:duplicate )?rows?", "", str(message))
        if normalized_message not in shown_messages:
            shown_messages.add(normalized_message)
            show_warning(message, *args, **kwargs)  # type: ignore[arg-type]

    with warnings.catch_warnings():
        warnings.showwarning = show_warning_once
        yield


def format_cell(value: object) -> str:
    """Format `value` as a table cell. A float gets at least four significant digits."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if not isinstance(value, float) or math.isinf(value):
        return escape_control_characters(str(value))
    if value != 0 and not 1e-4 <= abs(value) < 1e15:
        return f"{value:.{_SIGNIFICANT_DIGITS - 1}e}"
    exponent = math.floor(math.log10(abs(value))) if value else 0
    return f"{value:.{max(_SIGNIFICANT_DIGITS - 1 - exponent, 1)}f}"


def format_mean_and_sd(mean: float | None, standard_deviation: float | None) -> str:
    """Format `mean` as a table cell, followed by `standard_deviation` to the same precision."""
    mean_text = format_cell(mean)
    if mean is None or standard_deviation is None:
        return mean_text
    format_spec = ".1e" if "e" in mean_text else f".{len(mean_text.partition('.')[2])}f"
    return f"{mean_text} ± {standard_deviation:{format_spec}}"


def _format_column(name: str, values: Sequence[object]) -> list[str]:
    """Return the header and the cells of a column, padded to the same display width."""
    cells = [escape_control_characters(name), *map(format_cell, values)]
    width = max(map(cell_len, cells))
    is_numeric = all(value is None or isinstance(value, Real) for value in values)
    paddings = (" " * (width - cell_len(cell)) for cell in cells)
    return [
        padding + cell if is_numeric else cell + padding
        for cell, padding in zip(cells, paddings, strict=True)
    ]


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
