"""Detection of the numeric text columns of a file and of their decimal marks."""

from dataclasses import dataclass

import polars as pl

from mtl.tabular.frames import is_missing, to_float

# Apostrophes and spaces separate thousands under either decimal mark.
_NEUTRAL_GROUP_SEPARATORS = r"'\u2019 \u00a0\u202f"
_EXPONENT_PATTERN = "([eE][-+]?[0-9]+)?"
_MAX_DISTINCT_LABELS = 50


@dataclass(frozen=True)
class CellCounts:
    """The number of cells of each kind in a text column."""

    present: int = 0
    """Cells that are not missing."""
    castable: int = 0
    """Cells that `to_float` parses without normalization."""
    integer: int = 0
    """Cells that are written as integers."""
    valid_with_point: int = 0
    """Cells that are numbers if the decimal mark is a point."""
    valid_with_comma: int = 0
    """Cells that are numbers if it is a comma. "12" and "1,234" are valid with both marks."""
    numeric: int = 0
    """Cells that are numbers with at least one of the two marks."""
    with_mark: int = 0
    """Numeric cells that contain a point or a comma."""
    zero: int = 0
    """Integer cells that equal 0."""
    identifier: int = 0
    """Digit strings that a number cannot preserve: with leading zeros, or too long for Int64."""
    large_integer: int = 0
    """Integers that Float64 cannot represent exactly."""
    distinct: int = 0
    """The approximate number of distinct strings."""
    has_version_labels: bool = False
    """The result of `has_version_labels` on the column."""

    @staticmethod
    def build_expression(text: pl.Expr) -> pl.Expr:
        """Return an aggregation of `text` to a struct with the fields of this class."""
        cell = text.str.strip_chars()
        is_present = ~is_missing(text)
        is_digits = cell.str.contains("^[-+]?[0-9]+$")
        integer = cell.cast(pl.Int64, strict=False)
        matches_point = cell.str.contains(_build_number_pattern("."))
        matches_comma = cell.str.contains(_build_number_pattern(","))
        is_infinite = cell.str.contains("^(?i)[-+]?inf(inity)?$")
        return pl.struct(
            distinct=text.approx_n_unique(),
            has_version_labels=has_version_labels(cell),
            present=is_present.sum(),
            castable=(to_float(text).is_not_null() & is_present).sum(),
            integer=integer.count(),
            valid_with_point=(matches_point | is_infinite).sum(),
            valid_with_comma=(matches_comma | is_infinite).sum(),
            numeric=(matches_point | matches_comma | is_infinite).sum(),
            with_mark=(cell.str.contains("[.,]") & (matches_point | matches_comma)).sum(),
            zero=(integer == 0).sum(),
            identifier=(cell.str.contains("^0[0-9]+$") | (is_digits & integer.is_null())).sum(),
            large_integer=(~integer.is_between(-(2**53), 2**53)).sum(),
        )

    def has_low_cardinality(self) -> bool:
        """Return whether the column has few distinct values that repeat, as unit labels do."""
        return self.distinct <= min(self.present / 2, _MAX_DISTINCT_LABELS)

    def is_mostly_numeric(self) -> bool:
        """Return whether more than half of the non-missing cells are numbers."""
        return 2 * self.numeric > self.present

    def get_implied_marks(self) -> set[str]:
        """Return each decimal mark that some cell requires, if the column is mostly numeric."""
        if not self.is_mostly_numeric():
            return set()
        is_required = {
            ".": self.numeric > self.valid_with_comma,
            ",": self.numeric > self.valid_with_point,
        }
        return {mark for mark in is_required if is_required[mark]}

    def is_valid_with_both_marks(self) -> bool:
        """Return whether every number is valid with both marks, and some number contains one."""
        return self.with_mark > 0 and self.valid_with_point == self.valid_with_comma == self.numeric

    def is_ambiguous(self, separator: str) -> bool:
        """Return whether the mark in "1,076" or "1.076" is as likely a thousands separator.

        Ambiguous commas always are. Points are if `separator` is one that is used with decimal
        commas, or if the column also has nonzero integers: a format with three decimals does not
        produce "522".
        """
        may_be_grouped = separator not in ", " or self.integer > self.zero
        has_commas = self.castable < self.numeric
        return self.is_valid_with_both_marks() and (
            has_commas or (may_be_grouped and self.is_mostly_numeric())
        )

    def select_decimal_mark(self, file_marks: set[str], decimal: str | None) -> str | None:
        """Return the mark with which to normalize the column, or None to leave its text unchanged.

        Args:
            file_marks: The marks that any column of the file implies.
            decimal: The mark that the caller specified, if any.
        """
        marks = {decimal} if decimal else self.get_implied_marks() or file_marks
        if not self.with_mark:
            # Numbers that are grouped only with spaces parse identically with both marks.
            marks = {"."}
        if self.numeric in (0, self.integer) or len(marks) != 1:
            return None
        if not self.is_mostly_numeric() and not (decimal or file_marks == {","}):
            return None
        (mark,) = marks
        return None if mark == "." and self.castable >= self.numeric else mark

    def infer_dtype(self, decimal: str | None) -> pl.DataType:
        """Return the narrowest lossless dtype under the mark `decimal`, or Null without values."""
        if self.present == 0:
            return pl.Null()
        valid_counts = {None: self.castable, ".": self.valid_with_point, ",": self.valid_with_comma}
        if (
            valid_counts[decimal] < self.present
            or self.identifier
            or (self.has_version_labels and self.has_low_cardinality())
        ):
            return pl.String()
        if self.integer == self.present:
            return pl.Int64()
        return pl.String() if self.large_integer else pl.Float64()


def has_version_labels(text: pl.Expr) -> pl.Expr:
    """Return whether `text` has cells such as both "1.1" and "1.10".

    Such cells are either distinct labels or inconsistently formatted numbers.
    """
    fraction_length = text.str.len_bytes() - text.str.find(".", literal=True)
    zero_padded_length = pl.when(text.str.contains(r"\.[0-9]*[1-9]0+$")).then(fraction_length)
    return (zero_padded_length.max() > fraction_length.min()).fill_null(False)


def normalize_decimal_mark(text: pl.Expr, decimal: str) -> pl.Expr:
    """Rewrite the numbers that use the mark `decimal` with a point and no thousands separators."""
    cell = text.str.strip_chars()
    separator_pattern = f"[{_get_group_separator(decimal)}{_NEUTRAL_GROUP_SEPARATORS}]"
    normalized_cell = cell.str.replace_all(separator_pattern, "").str.replace(
        ",", ".", literal=True
    )
    is_number = cell.str.contains(_build_number_pattern(decimal))
    return pl.when(is_number).then(normalized_cell).otherwise(text)


def cast_text(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Cast `text`, which has decimal points, to a `dtype` from `CellCounts.infer_dtype`."""
    if dtype == pl.Int64:
        return text.str.strip_chars().cast(dtype, strict=False)
    if dtype == pl.Null:
        return to_float(text).fill_nan(None).cast(dtype)
    return text if dtype == pl.String else to_float(text).cast(dtype)


def _build_number_pattern(decimal: str) -> str:
    """Return the regex of a number with the mark `decimal` and optional thousands separators."""
    grouped_integer = "|".join(
        f"[1-9][0-9]{{0,2}}([{separators}][0-9]{{3}})+"
        for separators in (_get_group_separator(decimal), _NEUTRAL_GROUP_SEPARATORS)
    )
    fraction = f"[{decimal}][0-9]"
    return f"^[-+−]?(({grouped_integer}|[0-9]+)({fraction}*)?|{fraction}+){_EXPONENT_PATTERN}$"


def _get_group_separator(decimal: str) -> str:
    return "," if decimal == "." else "."
