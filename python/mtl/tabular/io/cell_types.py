"""Classification of raw cells and rows, before the column dtypes are inferred."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mtl.tabular.frames import DATE_PATTERN, MISSING_TOKENS, NUMBER_PATTERN

_VALUE_REGEX = re.compile(f"{NUMBER_PATTERN}|{DATE_PATTERN}")
_DATE_REGEX = re.compile(DATE_PATTERN)
_MEASUREMENT_UNIT_REGEX = re.compile(
    r"[\[(].*[\])]|.*[°º%²³µ].*|\w{1,4}/[\w^]{1,4}|deg(ree)?s? ?[CFK]?|units?:?"
    r"|[kMGmh]?(W|Wh|V|VA|[vV][aA][rR]|A|Pa|Hz|N|Nm|J|bar|g|m|s)|[CFK]|rpm|RPM|pp[mb]|psi|min|UTC"
)


class CsvRecord(NamedTuple):
    """The cells of one row, and the one-based number of the line on which it starts."""

    line_number: int
    cells: list[str]


def is_value(cell: str) -> bool:
    """Return whether `cell` matches the pattern of a number or a date."""
    return bool(_VALUE_REGEX.match(cell))


def is_word(cell: str) -> bool:
    """Return whether `cell` is neither a number, a date nor a missing value."""
    return cell.lower() not in MISSING_TOKENS and not is_value(cell)


def is_date(cell: str) -> bool:
    """Return whether `cell` matches the pattern of a date or a time of day."""
    return bool(_DATE_REGEX.match(cell))


def is_measurement_unit(cell: str) -> bool:
    """Return whether `cell` matches the pattern of a unit of measurement, such as "m/s"."""
    return bool(_MEASUREMENT_UNIT_REGEX.fullmatch(cell))


def is_comment(row: Sequence[str], column_count: int) -> bool:
    """Return whether `row` is a comment, as opposed to data that starts with "#1" or "#N/A"."""
    if len(row) == column_count and any(row[1:]):
        return False
    return row[0].startswith(("# ", "```")) or (
        row[0].startswith("#") and len(row) == 1 < column_count
    )


def get_cells(row: Sequence[str], column_indices: Sequence[int]) -> list[str]:
    """Return the cells of `row` at `column_indices`, skipping the indices past its end."""
    return [row[index] for index in column_indices if index < len(row)]


def get_trimmed_length(row: Sequence[str]) -> int:
    """Return the length of `row` without its trailing empty cells. One cell must be non-empty."""
    return max(index + 1 for index, cell in enumerate(row) if cell)
