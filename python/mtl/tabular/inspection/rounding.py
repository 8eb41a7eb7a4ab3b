"""Rounding and formatting of numbers for display."""

import math


def round_to_precision(value: float, precision: float) -> float:
    """Round `value` to a multiple of the largest power of ten that is at most `precision`."""
    # Adding 0.0 converts -0.0 to 0.0.
    return round(float(value), _count_decimals(precision)) + 0.0


def floor_to_nice_number(value: float) -> float:
    """Return the largest of 1, 2 and 5 times a power of ten that is at most `value`."""
    magnitude = 10.0 ** -_count_decimals(value)
    mantissa = next((digit for digit in (5, 2) if digit * magnitude <= value), 1)
    return float(f"{mantissa * magnitude:.1g}")


def format_number(
    value: float, precision: float, *, signed: bool = False, padded: bool = False
) -> str:
    """Round `value` to `precision`, and format it like 1,850 or −0.25.

    `signed` adds a plus sign to a positive value, and `padded` keeps trailing zeros.
    """
    value = round_to_precision(value, precision)
    sign = "+" if signed and value else ""
    if value and not 1e-6 <= abs(value) < 1e15:
        return f"{value:{sign}.6g}".replace("-", "−")
    text = f"{value:{sign},.{max(_count_decimals(precision), 0)}f}"
    if "." in text and not padded:
        text = text.rstrip("0").rstrip(".")
    return text.replace("-", "−")


def format_exact(value: float) -> str:
    """Format an already rounded `value` with all of its significant digits."""
    return f"{value + 0.0:,.15g}".replace("-", "−")


def _count_decimals(precision: float) -> int:
    return -math.floor(math.log10(precision)) if 0 < precision < math.inf else 6
