"""Concatenation of files whose columns may differ in name, dtype and time zone."""

from typing import NamedTuple

import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.tabular.frames import match_columns, select_column, to_labels
from mtl.tabular.io.archives import SourceFile
from mtl.tabular.io.file_scan import FileScan
from mtl.tabular.io.number_formats import cast_text


class FramePair(NamedTuple):
    """The same rows with inferred dtypes and with their source text, as in `FileScan`."""

    typed: pl.LazyFrame
    verbatim: pl.LazyFrame


class _ColumnAlignment(NamedTuple):
    """The columns of all files, each keyed by its name in the first file that has it."""

    source_names: list[dict[str, str]]
    """For each file, the name of each column in that file."""
    dtypes: dict[str, dict[pl.DataType, str]]
    """For each column, the dtypes that it has in any file, each with the first such file's name."""


def concat_scans(files: list[SourceFile], scans: list[FileScan]) -> FramePair:
    """Concatenate the `scans` of `files` in order, with the columns matched by name."""
    aligned_frames = _align_scans(files, scans)
    return FramePair(
        _concat_frames([frames.typed for frames in aligned_frames]),
        _concat_frames([frames.verbatim for frames in aligned_frames]),
    )


def describe_concatenated_row(scans: list[FileScan], row_index: int) -> str:
    """Return the file and line of the row at `row_index` in the concatenation of `scans`."""
    for scan in scans[:-1]:
        row_count = scan.typed.select(pl.len()).collect(engine="streaming").item()
        if row_index < row_count:
            return scan.describe_row(row_index)
        row_index -= row_count
    return scans[-1].describe_row(row_index)


def _align_scans(files: list[SourceFile], scans: list[FileScan]) -> list[FramePair]:
    """Give each column the same name and a compatible dtype in all `scans`."""
    source_names_by_file, dtypes = _match_columns_by_name(files, scans)
    mixed_columns = [
        name for name in dtypes if pl.String() in dtypes[name] and len(dtypes[name]) > 1
    ]
    datetime_dtypes = {
        name: dtype for name in dtypes if (dtype := _find_common_datetime(name, dtypes[name]))
    }
    aligned_frames = []
    for file, scan, source_names in zip(files, scans, source_names_by_file, strict=True):
        if missing_columns := [name for name in dtypes if name not in source_names]:
            emit_warning(
                f"{file.name} lacks {', '.join(missing_columns)}, so its rows are null in those "
                "columns"
            )
        renames = {
            source_name: name for name, source_name in source_names.items() if source_name != name
        }
        typed, verbatim = scan.typed.rename(renames), scan.verbatim.rename(renames)
        if datetime_casts := [
            select_column(name).cast(dtype)
            for name, dtype in datetime_dtypes.items()
            if name in source_names
        ]:
            typed = typed.with_columns(datetime_casts)
            verbatim = verbatim.with_columns(datetime_casts)
        # A column that is text in one file becomes text in all, and keeps each file's source text.
        if text_columns := [name for name in mixed_columns if name in source_names]:
            typed, verbatim = _convert_to_text(typed.collect_schema(), verbatim, text_columns)
            if scan.is_in_memory:
                typed = typed.collect().lazy()
        aligned_frames.append(FramePair(typed, verbatim))
    return aligned_frames


def _match_columns_by_name(files: list[SourceFile], scans: list[FileScan]) -> _ColumnAlignment:
    """Match the columns of `scans`, ignoring case and padding where the match is unique."""
    dtypes: dict[str, dict[pl.DataType, str]] = {}
    source_names_by_file = []
    for file, scan in zip(files, scans, strict=True):
        schema = scan.typed.collect_schema()
        unmatched_names = [name for name in dtypes if name not in schema]
        source_names: dict[str, str] = {}
        for source_name, dtype in schema.items():
            matches = [] if source_name in dtypes else match_columns(source_name, unmatched_names)
            is_unique_match = len(matches) == 1 and matches[0] not in source_names
            name = matches[0] if is_unique_match else source_name
            source_names[name] = source_name
            dtypes.setdefault(name, {}).setdefault(dtype, file.name)
        source_names_by_file.append(source_names)
    return _ColumnAlignment(source_names_by_file, dtypes)


def _convert_to_text(dtypes: pl.Schema, verbatim: pl.LazyFrame, names: list[str]) -> FramePair:
    """Rebuild both frames from `verbatim`, with the columns `names` as text.

    The other columns of the typed frame have the `dtypes`.
    """
    verbatim_dtypes = verbatim.collect_schema()
    verbatim = verbatim.with_columns(
        to_labels(name, verbatim_dtypes[name])
        for name in names
        if verbatim_dtypes[name] != pl.String
    )
    typed = verbatim.with_columns(
        cast_text(select_column(name), dtype)
        for name, dtype in dtypes.items()
        if name not in names and dtype != verbatim_dtypes[name]
    )
    return FramePair(typed, verbatim)


def _find_common_datetime(name: str, dtypes: dict[pl.DataType, str]) -> pl.Datetime | None:
    """Return the common dtype of the column `name` if its time zones or time units differ."""
    datetime_dtypes = [dtype for dtype in dtypes if isinstance(dtype, pl.Datetime)]
    if len(datetime_dtypes) < 2 or pl.String() in dtypes:
        return None
    file_by_zone = {dtype.time_zone: dtypes[dtype] for dtype in datetime_dtypes}
    time_zones = set(file_by_zone)
    if None in time_zones and len(time_zones) > 1:
        time_zone = min(filter(None, time_zones))
        raise MtlError(
            f'column "{name}" has the time zone {time_zone} in {file_by_zone[time_zone]} and none '
            f"in {file_by_zone[None]}, so the order of their rows is undefined. Use a time zone in "
            "all of the files or in none"
        )
    if len(time_zones) > 1:
        emit_warning(
            f'column "{name}" has different time zones in different files, and was converted to '
            "UTC. Use --time-zone to select another time zone"
        )
    finest_unit = min((dtype.time_unit for dtype in datetime_dtypes), key=("ns", "us", "ms").index)
    return pl.Datetime(finest_unit, time_zones.pop() if len(time_zones) == 1 else "UTC")


def _concat_frames(frames: list[pl.LazyFrame]) -> pl.LazyFrame:
    if len(frames) == 1:
        return frames[0]
    # Polars treats a name such as "*" as a wildcard when it casts to supertypes, so the columns
    # are renamed to their indices for the concatenation.
    names = dict.fromkeys(name for frame in frames for name in frame.collect_schema())
    keys = {name: str(index) for index, name in enumerate(names)}
    renamed_frames = [frame.rename(keys, strict=False) for frame in frames]
    result = pl.concat(renamed_frames, how="diagonal_relaxed")
    # Resolve the schema, so that incompatible dtypes raise here and not in a later query.
    result.collect_schema()
    return result.select(pl.col(key).alias(name) for name, key in keys.items())
