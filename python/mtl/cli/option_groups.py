"""The option groups for reading files, for predicting, and for intervals and quantiles."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from typer import Option

from mtl.cli.option_parsing import (
    parse_column_names,
    parse_declared_values,
    parse_missing_policy,
    split_comma_lists,
)
from mtl.cli.option_types import BaselineOption, MissingOption, create_names_option
from mtl.errors import MtlError

if TYPE_CHECKING:
    from mtl.tabular.frames import Table
    from mtl.tabular.io import ReadOptions
    from mtl.tabular.model import Model
    from mtl.tabular.prediction import PredictOptions


@dataclass(frozen=True)
class ReadOptionGroup:
    """The options that control how files and their values are parsed."""

    time: Annotated[list[str] | None, create_names_option("The timestamp columns.")] = None
    day_first: Annotated[
        bool | None,
        Option("--day-first/--month-first", help="Resolve ambiguous dates such as 01/02/2024."),
    ] = None
    time_format: Annotated[
        str | None, Option(metavar="FORMAT", help="The timestamp format, such as %y/%m/%d %H:%M.")
    ] = None
    time_zone: Annotated[
        str | None,
        Option(metavar="ZONE", help="The local time zone, such as Europe/Paris or +01:00."),
    ] = None
    null_values: Annotated[
        list[str] | None,
        Option(metavar="VALUES", help="Sentinels, or values that mean missing: -999, or gust=99."),
    ] = None
    real_values: Annotated[
        list[str] | None,
        Option(metavar="VALUES", help="Valid values that look like sentinels: 999, or depth=999."),
    ] = None
    file_column: Annotated[
        str | None, Option(metavar="NAME", help="Add a column with each file's name, as the unit.")
    ] = None
    decimal: Annotated[
        str | None, Option(metavar="MARK", help='The decimal mark, "." or ",", to resolve 1,234.')
    ] = None
    separator: Annotated[
        str | None, Option(metavar="MARK", help="The field separator. Default: detected.")
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The text encoding. Default: detected.")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")] = None
    header_line: Annotated[
        str | None, Option(metavar="N", help="The line of the column names, or 1,2 to join two.")
    ] = None
    column_names: Annotated[
        list[str] | None, create_names_option("A name for each column, replacing any header.")
    ] = None
    pivot: Annotated[
        str | None,
        Option(metavar="NAMES[,VALUES]", help="The name and value columns of a long-format table."),
    ] = None

    def to_read_options(self) -> ReadOptions:
        """Return the keyword arguments of `mtl.read`."""
        line_numbers = split_comma_lists([self.header_line or ""])
        if not all(map(str.isdecimal, line_numbers)):
            raise MtlError(
                f'--header-line must be a line number, or two as in 1,2, got "{self.header_line}"'
            )
        return {
            "file_column": self.file_column,
            "decimal": self.decimal,
            "separator": "\t" if self.separator == r"\t" else self.separator,
            "encoding": self.encoding,
            "sheet": self.sheet,
            "header_line": list(map(int, line_numbers)),
            "column_names": [name for text in self.column_names or () for name in text.split(",")],
            "pivot": split_comma_lists([self.pivot or ""]),
        }

    def to_column_arguments(self, table: Table, model: Model | None = None) -> dict[str, Any]:
        """Return the keyword arguments that `mtl.fit` and `Model.reading` have in common."""
        return {
            "time": parse_column_names(self.time, table),
            "day_first": self.day_first,
            "time_format": self.time_format,
            "time_zone": self.time_zone,
            "null_values": parse_declared_values(self.null_values, table, model),
            "real_values": parse_declared_values(self.real_values, table, model),
        }


@dataclass(frozen=True)
class PredictOptionGroup:
    """The options of every command that computes predictions."""

    unknown: Annotated[
        Literal["error", "null", "fleet"],
        Option(
            help="For an unknown unit or category: fail, leave the prediction empty, or predict "
            "a typical one."
        ),
    ] = "error"
    missing: MissingOption = "null"
    baseline: BaselineOption = "unit"
    neighbours: Annotated[
        bool,
        Option("--neighbours", help="Also use the other units' targets at the same timestamp."),
    ] = False

    def to_keyword_arguments(self) -> PredictOptions:
        """Return the options as keyword arguments of `Model.predict`."""
        arguments = asdict(self) | {"missing": parse_missing_policy(self.missing)}
        return cast("PredictOptions", arguments)


@dataclass(frozen=True)
class UncertaintyOptionGroup:
    """The options that add prediction intervals and quantiles."""

    interval: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Add intervals with this coverage, such as 0.9."),
    ] = None
    quantiles: Annotated[
        list[str] | None, Option(metavar="FRACTIONS", help="Add quantiles, such as 0.1,0.9.")
    ] = None

    def to_keyword_arguments(self) -> dict[str, Any]:
        """Return the options as keyword arguments of `Model.predict`."""
        return {"interval": self.interval, "quantiles": self.parse_quantiles()}

    def parse_quantiles(self) -> list[float]:
        """Return the levels in `--quantiles`."""
        try:
            return list(map(float, split_comma_lists(self.quantiles)))
        except ValueError:
            text = ",".join(self.quantiles or ())
            raise MtlError(f'--quantiles must be numbers, such as 0.1,0.9, got "{text}"') from None
