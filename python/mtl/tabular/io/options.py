"""The options of `read`, and their validation."""

from collections.abc import Sequence
from typing import Self, TypedDict

import msgspec

from mtl.argument_validation import check_integer, check_keywords, to_list
from mtl.errors import MtlError


class LayoutOptions(TypedDict, total=False):
    """The keyword arguments of `read` that are stored in a model."""

    header_line: int | Sequence[int] | None
    column_names: Sequence[str] | None
    pivot: str | Sequence[str] | None


class ReadOptions(LayoutOptions, total=False):
    """The keyword arguments of `read` and `open_files`."""

    file_column: str | None
    text: str | Sequence[str]
    decimal: str | None
    separator: str | None
    encoding: str | None
    sheet: str | None


class FileLayout(msgspec.Struct, frozen=True):
    """Validated `LayoutOptions`. The encoded field names are keys of the model file's header."""

    header_line: tuple[int, ...] = ()
    """The sorted, one-based numbers of the header's lines."""
    column_names: tuple[str, ...] = ()
    pivot: tuple[str, ...] = ()
    """The column of variable names, optionally followed by the column of values."""
    replaced_header: tuple[str, ...] | None = msgspec.field(default=None, name="replaced")
    """The header that `column_names` replaced in the first file that was read with them."""
    decimal: str | None = None
    """The specified decimal mark. In later files it applies only to ambiguous columns."""

    @classmethod
    def from_options(cls, options: LayoutOptions) -> Self:
        """Validate `options`, and convert them to a layout."""
        column_names, pivot = to_list(options.get("column_names")), to_list(options.get("pivot"))
        for parameter, names in (("column_names", column_names), ("pivot", pivot)):
            for name in names:
                if not isinstance(name, str):
                    raise MtlError(f"each name in {parameter} must be a string, got {name!r}")
        if len(pivot) > 2:
            raise MtlError(
                f"--pivot (pivot=) has {len(pivot)} columns, expected the column of variable names "
                "and optionally the column of values"
            )
        line_numbers = {
            check_integer("header_line", line_number, 1, 10**9)
            for line_number in to_list(options.get("header_line"))
        }
        return cls(
            header_line=tuple(sorted(line_numbers)),
            column_names=tuple(name.strip() for name in column_names),
            pivot=tuple(pivot),
        )

    @property
    def has_explicit_header(self) -> bool:
        """Whether `header_line` or `column_names` is set."""
        return bool(self.header_line or self.column_names)


def check_options(options: ReadOptions) -> None:
    """Raise an error for an unknown keyword, or for an invalid `decimal` or `separator`."""
    check_keywords(options, ReadOptions)
    if (decimal := options.get("decimal")) not in (None, ".", ","):
        raise MtlError(f'decimal must be "." or ",", got "{decimal}"')
    separator = options.get("separator")
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise MtlError(
            "separator must be one ASCII character other than a quote or a newline, such as "
            f'";", got "{separator}"'
        )
