"""Text patterns for numbers, dates and missing values."""

from collections.abc import Iterable

import polars as pl

# These are compared with stripped, lower-case text, and only in numeric and time columns.
MISSING_TOKENS = (
    *("", "-", "--", "---", "–", "—", ".", "?", "\\n"),
    *("na", "n/a", "n.a.", "<na>", "nan", "-nan", "nat"),
    *("null", "(null)", "none", "nil", "missing"),
    *("#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)

# These patterns use only the regex syntax that is common to Python and Polars.
NUMBER_PATTERN = r"^[-+−]?[.,]?[0-9][0-9.,'\u2019 \u00a0\u202f]*([eE][-+]?[0-9]+)?$"
DATE_PATTERN = (
    r"^([0-9]{4}[-/][0-9]{2}$|[0-9]{8}[T ][0-9]|[0-9]{1,2}:[0-9]{2}"
    r"|[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}($|[T ,_])"
    r"|([0-9]{1,2}\.? [0-9]{1,2}\.? [0-9]{4}|[0-9]{4} [0-9]{1,2} [0-9]{1,2})($| )"
    r"|[0-9]{2} [0-9]{2} [0-9]{2} [0-9]{1,2}:|[0-9]{8}[:_][0-9]{2}|[0-9]{4}-[A-Za-z]{3}-[0-9]"
    r"|[0-9]{1,2}[-/ ]?[A-Za-z]{3,9}[-/ ,]*[0-9]{2}|[A-Za-z]{3,9} [0-9]{1,2},? [0-9]{4})"
)


def is_missing(text: pl.Expr, extra_tokens: Iterable[object] = ()) -> pl.Expr:
    """Return whether each cell is null, one of `MISSING_TOKENS` or one of `extra_tokens`."""
    tokens = [*MISSING_TOKENS, *(str(token).strip().lower() for token in extra_tokens)]
    return text.str.strip_chars().str.to_lowercase().is_in(tokens).fill_null(True)


def to_float(text: pl.Expr) -> pl.Expr:
    """Parse each cell as a Float64 with a decimal point, with null where that fails."""
    normalized_text = text.str.strip_chars().str.replace("−", "-", literal=True)
    return normalized_text.cast(pl.Float64, strict=False)
