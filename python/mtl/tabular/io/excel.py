"""Conversion of a worksheet to CSV, with an unambiguous encoding of its numeric cells.

A non-integer is encoded without a decimal mark: 9.554 becomes 9554E-0003. A numeric cell therefore
does not affect the decimal mark that is inferred for text cells, and is not affected by it.
"""

import re
from collections.abc import Sequence
from copy import replace
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames import describe_error, format_label
from mtl.tabular.io.archives import ScratchDirectory, SourceFile

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_ENCODED_NUMBER_PATTERN = r"^-?[0-9]+E[-+]0[0-9]{3}$"
# The time 24:00 is stored as the serial number 1, which is these dates in the 1900 and 1904 date
# systems.
_SERIAL_ONE_DATES = (date(1900, 1, 1), date(1904, 1, 2))


def convert_sheet_to_csv(
    file: SourceFile, sheet_name: str | None, scratch: ScratchDirectory
) -> SourceFile:
    """Write the sheet `sheet_name`, or else the only sheet with a table, as CSV in `scratch`.

    Empty rows are kept, so that line numbers equal the row numbers of the sheet.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            rows = _select_sheet(workbook, sheet_name, file.name).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise MtlError(f"cannot read {file.name}: {describe_error(error)}") from error
    path = scratch.create_file()
    columns = {
        str(index): _encode_column(cells) for index, cells in enumerate(zip(*rows, strict=True))
    }
    pl.DataFrame(columns).write_csv(path, include_header=False)
    return replace(file, path=path, is_sheet=True)


def decode_sheet_cells(text: pl.Expr) -> pl.Expr:
    """Rewrite the encoded numbers in a column of a converted sheet in standard notation."""
    decoded_text = text.cast(pl.Float64, strict=False).cast(pl.String)
    return pl.when(text.str.contains(_ENCODED_NUMBER_PATTERN)).then(decoded_text).otherwise(text)


def decode_sheet_header(name: str) -> str:
    """Rewrite a column name of a converted sheet in standard notation if it is a number."""
    return format_label(float(name)) if re.match(_ENCODED_NUMBER_PATTERN, name) else name


def _select_sheet(
    workbook: CalamineWorkbook, sheet_name: str | None, file_name: str
) -> CalamineSheet:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    def load_sheet(name: str) -> CalamineSheet:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)

    sheet_names = workbook.sheet_names
    if sheet_name in sheet_names:
        return load_sheet(str(sheet_name))
    if sheet_name is None:
        visible_sheets = (
            load_sheet(metadata.name)
            for metadata in workbook.sheets_metadata
            if metadata.typ == SheetTypeEnum.WorkSheet
            and metadata.visible == SheetVisibleEnum.Visible
        )
        table_sheets = [sheet for sheet in visible_sheets if min(sheet.width, sheet.height) > 1]
        if len(table_sheets) < 2:
            return table_sheets[0] if table_sheets else load_sheet(sheet_names[0])
        sheet_names = [sheet.name for sheet in table_sheets]
    prefix = "" if sheet_name is None else f"sheet {sheet_name!r} not found: "
    raise MtlError(
        f"{prefix}{file_name} has the sheets {', '.join(sheet_names)}. Select one with --sheet "
        "(sheet= in mtl.read)"
    )


def _encode_column(cells: Sequence[object]) -> pl.Series:
    """Return `cells` as strings, with null for the empty ones."""
    texts = [None if type(cell) is float else _format_cell(cell) for cell in cells]
    numbers = [cell if type(cell) is float else None for cell in cells]
    frame = pl.DataFrame([texts, numbers], {"text": pl.String, "number": pl.Float64}, orient="col")
    encoded_cells = pl.coalesce(pl.col("text").replace("", None), _encode_number(pl.col("number")))
    return frame.select(encoded_cells).to_series()


def _encode_number(number: pl.Expr) -> pl.Expr:
    """Format `number` as an integer, or else as an integer mantissa and a four-digit exponent."""
    parts = number.cast(pl.String).str.split_exact("e", 1)
    mantissa, exponent = parts.struct[0], parts.struct[1].cast(pl.Int32).fill_null(0)
    decimal_count = mantissa.str.len_bytes() - mantissa.str.find(".", literal=True) - 1
    shifted_exponent = exponent - decimal_count.cast(pl.Int32).fill_null(0)
    scientific_text = pl.concat_str(
        mantissa.str.replace(".", "", literal=True),
        pl.when(shifted_exponent < 0).then(pl.lit("E-")).otherwise(pl.lit("E+")),
        shifted_exponent.abs().cast(pl.String).str.zfill(4),
    )
    integer = number.cast(pl.Int64, strict=False)
    return pl.when(integer == number).then(integer.cast(pl.String)).otherwise(scientific_text)


def _format_cell(cell: object) -> str:
    match cell:
        case str():
            return cell
        case datetime():
            return cell.isoformat(" ")
        case bool():
            return format_label(cell)
        case timedelta() if cell.days >= 0:
            hours, remainder = divmod(cell, timedelta(hours=1))
            return f"{hours:02}{(datetime.min + remainder).time().isoformat()[2:]}"
        case date():
            return "24:00:00" if cell in _SERIAL_ONE_DATES else f"{cell} 00:00:00"
    return str(cell)
