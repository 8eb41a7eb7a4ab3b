"""Column lookup by name."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import polars as pl

from mtl.errors import MtlError
from mtl.formatting import format_list

_MAX_LISTED_COLUMNS = 40
_VALUE_COLUMN_PATTERN = r"_?(val(ue|eur|or)?|wert)"


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with a suffix on each duplicate, as in "flag (1 of 2)".

    A duplicate name is then an error only if it is looked up. Empty names are unchanged.
    """
    total_counts = Counter(filter(None, names))
    running_counts = Counter[str]()
    unique_names = []
    for name in names:
        running_counts[name] += 1
        if total_counts[name] > 1:
            unique_names.append(f"{name} ({running_counts[name]} of {total_counts[name]})")
        else:
            unique_names.append(name)
    return unique_names


def find_value_columns(dtypes: Mapping[str, pl.DataType], variable_column: str) -> list[str]:
    """Return the candidates for the value column of a long-format table.

    Columns with a name such as "value" take precedence over float columns, and those over other
    numeric columns. `variable_column`, which holds the variable names, is never a candidate.
    """
    candidates = [name for name in dtypes if name != variable_column]
    return (
        [name for name in candidates if re.fullmatch(_VALUE_COLUMN_PATTERN, _normalize_name(name))]
        or [name for name in candidates if dtypes[name].is_float()]
        or [name for name in candidates if dtypes[name].is_numeric()]
    )


def match_columns(name: str, columns: Collection[str]) -> list[str]:
    """Return the exact match for `name`, or else all matches that ignore case and padding."""
    if name in columns:
        return [name]
    return [column for column in columns if _normalize_name(column) == _normalize_name(name)]


def find_column(name: str, columns: Collection[str], source_name: str = "the table") -> str:
    """Return the element of `columns` that matches `name`.

    Raises:
        MtlError: If there is not exactly one match. The message refers to `source_name`.
    """
    if not isinstance(name, str):
        raise MtlError(f"a column name must be a string, got {name!r}")
    matches = match_columns(name, columns)
    if len(matches) == 1:
        return matches[0]
    if matches:
        alternatives = " or ".join(f'"{column}"' for column in matches)
        raise MtlError(
            f'column "{name}" is ambiguous in {source_name}: it matches {alternatives}. '
            "Use the exact name"
        )

    normalized_name = _normalize_name(name)
    duplicate_pattern = re.compile(rf"{re.escape(normalized_name)} \(\d+ of \d+\)")
    duplicates = [
        f'"{column}"' for column in columns if duplicate_pattern.fullmatch(_normalize_name(column))
    ]
    if duplicates:
        raise MtlError(
            f'column "{name}" appears {len(duplicates)} times in {source_name}, expected once. '
            f"Rename the duplicates, or use one of {format_list(duplicates, 3)}"
        )

    original_names = {_normalize_name(column): column for column in columns}
    suggestions = difflib.get_close_matches(normalized_name, original_names, n=1) or [
        candidate for candidate in original_names if normalized_name in candidate
    ]
    hint = f' Did you mean "{original_names[suggestions[0]]}"?' if suggestions else ""
    column_list = format_list(list(columns), _MAX_LISTED_COLUMNS)
    raise MtlError(f'column "{name}" not found in {source_name}.{hint} Columns: {column_list}')


def _normalize_name(name: str) -> str:
    return name.strip().casefold()


def select_column(name: str) -> pl.Expr:
    """Select the column `name` literally, even if Polars would treat it as a wildcard or regex."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$").alias(name)
    return pl.col(name)


def is_text(dtype: pl.DataType) -> bool:
    """Return whether `dtype` is String, Categorical or Enum."""
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)
