"""Validation of interval and quantile probabilities, and the names of their columns."""

from decimal import Decimal
from numbers import Real
from typing import Any

from mtl.argument_validation import to_list
from mtl.errors import MtlError


def check_interval(interval: Any, name: str = "interval") -> float | None:
    """Return the validated coverage of prediction intervals, or None if `interval` is None."""
    return None if interval is None else _check_probability(interval, name)


def check_quantiles(quantiles: Any) -> tuple[float, ...]:
    """Return the validated, distinct `quantiles` in their original order."""
    levels = (_check_probability(level, "each of quantiles") for level in to_list(quantiles))
    # Round, so that 0.30000000000000004 and float32's 0.10000000149 give readable column names.
    return tuple(dict.fromkeys(min(float(f"{level:.7g}"), 1 - 1e-7) for level in levels))


def format_quantile_suffix(level: float) -> str:
    """Return the suffix of a quantile's column, such as `q10` for 0.1 or `q2.5` for 0.025."""
    return f"q{(Decimal(repr(level)) * 100).normalize():f}"


def _check_probability(value: Any, name: str) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise MtlError(f"{name} must be between 0 and 1, such as 0.9, got {value!r}")
    return float(value)
