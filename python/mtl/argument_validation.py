"""Validation of the arguments that users pass to public calls."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from mtl.errors import MtlError


def check_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value` as an int, or raise MtlError unless it is an integer in the closed range."""
    if (
        isinstance(value, Integral)
        and not isinstance(value, bool)
        and minimum <= int(value) <= maximum
    ):
        return int(value)
    raise MtlError(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}")


def check_number(name: str, value: object, minimum: float, maximum: float) -> float:
    """Return `value` as a float, or raise MtlError unless it is a number in the closed range."""
    # `not value <= maximum` is also true for NaN.
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or value < minimum
        or not value <= maximum
    ):
        raise MtlError(f"{name} must be a number from {minimum:g} to {maximum:g}, got {value!r}")
    return float(value)


def to_list(values: Any) -> list[Any]:
    """Convert None, a single value or an iterable to a list. A string is a single value."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [] if values is None else [values]


def check_keywords(keywords: Iterable[str], typed_dict: type) -> None:
    """Raise TypeError, as a function call would, for a keyword that `typed_dict` lacks."""
    for keyword in keywords:
        if keyword not in typed_dict.__annotations__:
            suggestions = get_close_matches(keyword, typed_dict.__annotations__, 1, 0.75)
            hint = f". Did you mean {suggestions[0]!r}?" if suggestions else ""
            raise TypeError(f"unexpected keyword argument {keyword!r}{hint}")
