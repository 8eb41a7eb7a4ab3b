"""The steps that the downloaded presets share: opening, column selection and splitting."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

import polars as pl

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.tabular.frames import Table, check_numbers, to_numbers
from mtl.tabular.io import ScratchDirectory, concat_files, unpack_files


def open_downloaded_tables(
    data: PathLike | None, name_fragments: Sequence[str], source: str
) -> Iterator[Table]:
    """Yield, for each of `name_fragments`, the first table in `data` whose file name contains it.

    `source` describes the download in error messages.
    """
    if data is None:
        raise MtlError(
            f"data is required, because this preset is not bundled. Download {source}, and pass "
            "the zip or its unpacked directory as --data PATH (data= in Python)"
        )
    scratch_directory = ScratchDirectory()
    files = unpack_files([data], scratch_directory)
    for fragment in name_fragments:
        matches = [file for file in files if fragment.lower() in PurePath(file.name).name.lower()]
        if not matches:
            raise MtlError(f'{data} has no table with "{fragment}" in its name, expected {source}')
        yield concat_files(matches[:1], scratch_directory, {})


def collect_numeric_columns(
    table: Table, names: Sequence[str], *key_columns: pl.Expr
) -> pl.DataFrame:
    """Return `key_columns`, and the columns `names` as Float64 with null for non-finite values."""
    columns = {name: table.find_column(name) for name in names}
    check_numbers(table, columns.values())
    values = {name: to_numbers(column, table.dtypes[column]) for name, column in columns.items()}
    finite_values = {name: pl.when(value.is_finite()).then(value) for name, value in values.items()}
    return table.collect(table.frame.select(*key_columns, **finite_values))


def split_complete_rows(
    frames_by_unit: Mapping[str, pl.DataFrame], by: str, train_row_count: int, test_row_count: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each unit's first `train_row_count` complete rows, and its next `test_row_count`.

    The unit labels are added as the column `by`.
    """
    required_row_count = train_row_count + test_row_count
    complete_frames = []
    for unit, frame in frames_by_unit.items():
        complete_rows = frame.drop_nulls().select(pl.lit(unit).alias(by), pl.all())
        if complete_rows.height < required_row_count:
            raise MtlError(
                f"unit {unit} has {complete_rows.height:,} complete rows after preparation, "
                f"expected at least {required_row_count:,}. Check that the download is complete"
            )
        complete_frames.append(complete_rows)
    return (
        pl.concat(frame.head(train_row_count) for frame in complete_frames),
        pl.concat(frame.slice(train_row_count, test_row_count) for frame in complete_frames),
    )
