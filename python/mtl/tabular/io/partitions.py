"""The files of a multi-file table: their labels, their Hive partitions and their sidecar files."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import PurePath
from urllib.parse import unquote

import polars as pl

from mtl.errors import emit_warning
from mtl.formatting import format_list
from mtl.tabular.frames import match_columns
from mtl.tabular.io.archives import TABLE_EXTENSIONS, SourceFile
from mtl.tabular.io.header import TableNotFoundError

_PARTITION_REGEX = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION_VALUES = ("", "__HIVE_DEFAULT_PARTITION__")
_INT64_PATTERN = "0|-?[1-9][0-9]{0,17}"


def build_file_labels(files: list[SourceFile]) -> list[str]:
    """Return each file's name without extensions, with enough parent directories to be unique."""
    paths = [
        _strip_extensions(PurePath(_normalize_unicode(os.path.abspath(file.name))))
        for file in files
    ]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        labels = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(labels)) == len(set(paths)):
            break
    return labels


def _strip_extensions(path: PurePath) -> PurePath:
    while path.suffix.lower() in TABLE_EXTENSIONS:
        path = path.with_suffix("")
    return path


def _normalize_unicode(name: str) -> str:
    """Convert `name` to NFC, the form of labels in tables. macOS stores file names as NFD."""
    return unicodedata.normalize("NFC", name)


def build_partition_columns(
    files: Sequence[SourceFile], text_columns: Collection[str]
) -> list[dict[str, pl.Expr]]:
    """Return, for each file, the constant columns of its Hive directories such as `unit=T1`.

    A column is Int64 if all of its values are integers and it is not in `text_columns`.
    """
    partitions = list(map(_parse_partition, files))
    text_keys = {
        key
        for partition in partitions
        for key, value in partition.items()
        if value not in _NULL_PARTITION_VALUES and not re.fullmatch(_INT64_PATTERN, value)
    }
    text_keys |= {
        key
        for partition in partitions
        for name in text_columns
        for key in match_columns(name, partition)
    }

    def build_literal(key: str, value: str) -> pl.Expr:
        literal = pl.lit(None if value in _NULL_PARTITION_VALUES else value, pl.String)
        return literal if key in text_keys else literal.cast(pl.Int64)

    return [
        {key: build_literal(key, value) for key, value in partition.items()}
        for partition in partitions
    ]


def _parse_partition(file: SourceFile) -> dict[str, str]:
    """Parse the consecutive `key=value` directories directly above `file`, outermost first."""
    directory_matches = map(_PARTITION_REGEX.fullmatch, reversed(PurePath(file.name).parent.parts))
    matches = [match for match in takewhile(bool, directory_matches) if match]
    return {unquote(match[1]): _normalize_unicode(unquote(match[2])) for match in reversed(matches)}


def select_table_files(
    files: Sequence[SourceFile],
    columns_by_file: Sequence[Collection[str] | TableNotFoundError],
    expected_columns: Collection[str],
) -> list[int]:
    """Return the indices of the `files` that belong to the table, and warn about the others.

    A directory or zip archive may also contain sidecar files, such as notes, logs and station
    metadata. Its main file is the largest of those with the most `expected_columns`, and the table
    consists of the files that have at least half of their columns in common with the main file.
    """
    columns_by_index = {
        index: columns
        for index, columns in enumerate(columns_by_file)
        if not isinstance(columns, TableNotFoundError)
    }

    def get_priority(index: int) -> tuple[int, int]:
        match_count = count_matching_columns(expected_columns, columns_by_index[index])
        return match_count, files[index].path.stat().st_size

    # In ascending order of priority, the last file of each container overwrites the others.
    main_columns_by_container = {
        files[index].container: columns_by_index[index]
        for index in sorted(columns_by_index, key=get_priority)
    }
    selected_indices, excluded_names = [], []
    for index, (file, columns) in enumerate(zip(files, columns_by_file, strict=True)):
        main_columns = main_columns_by_container.get(file.container) if file.container else None
        if isinstance(columns, TableNotFoundError):
            # A headerless file with the table's column count is probably a part of the table.
            if main_columns is None or columns.column_count == len(main_columns):
                raise columns
            excluded_names.append(file.name)
        elif main_columns is not None and _is_sidecar(columns, main_columns, expected_columns):
            excluded_names.append(file.name)
        else:
            selected_indices.append(index)
    if excluded_names:
        emit_warning(
            f"excluded {format_list(excluded_names, 5)}: no rows with the columns of "
            f"{files[selected_indices[0]].name}. To read an excluded file, pass its path explicitly"
        )
    return selected_indices


def _is_sidecar(
    columns: Collection[str], main_columns: Collection[str], expected_columns: Collection[str]
) -> bool:
    """Return whether a file with `columns` is unrelated to the main file.

    Having all or none of the `expected_columns` takes precedence over the overlap of the two.
    """
    if count_matching_columns(expected_columns, main_columns):
        match_count = count_matching_columns(expected_columns, columns)
        if match_count in (0, len(expected_columns)):
            return match_count == 0
    return 2 * count_matching_columns(columns, main_columns) < min(len(columns), len(main_columns))


def count_matching_columns(names: Collection[str], columns: Collection[str]) -> int:
    """Return how many of `names` match one of `columns`, ignoring case and padding."""
    unique_columns = dict.fromkeys(columns)
    return sum(bool(match_columns(name, unique_columns)) for name in names)
