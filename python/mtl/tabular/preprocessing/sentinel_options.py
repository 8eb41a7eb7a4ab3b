"""Parsing of `null_values` and `real_values`, whose entries apply to all columns or to one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtl.argument_validation import to_list
from mtl.errors import MtlError
from mtl.tabular.frames import NullValue

type _ValueList = Sequence[float | str] | float | str
type _ValuesByColumn = Mapping[str, _ValueList]
type DeclaredValues = _ValueList | _ValuesByColumn | Sequence[float | str | _ValuesByColumn] | None
"""Values for all columns, a mapping from columns to values, or a list that mixes both."""


def parse_declared_values(
    declared_values: Any, resolve_name: Callable[[str], str]
) -> tuple[NullValue, ...]:
    """Return the distinct entries: a bare value for all columns, or a (column, value) pair.

    `resolve_name` maps a name in `declared_values` to its column.
    """

    def iter_entries() -> Iterator[NullValue]:
        is_mapping = isinstance(declared_values, Mapping)
        for item in [declared_values] if is_mapping else to_list(declared_values):
            if isinstance(item, Mapping):
                for name, values in item.items():
                    yield from ((resolve_name(name), value) for value in _parse_values(values))
            else:
                yield from _parse_values([item])

    return tuple(dict.fromkeys(iter_entries()))


def expand_real_values(
    entries: Iterable[NullValue], column_names: Sequence[str]
) -> tuple[tuple[str, float], ...]:
    """Return `entries` as (column, value) pairs. A bare value applies to all `column_names`."""
    pairs: list[tuple[str, float]] = []
    for entry in entries:
        names, value = (entry[:1], entry[1]) if isinstance(entry, tuple) else (column_names, entry)
        if isinstance(value, str):
            raise MtlError(
                f'each entry of real_values must be a number or COLUMN=NUMBER, got "{value}"'
            )
        pairs += [(name, value) for name in names]
    return tuple(dict.fromkeys(pairs))


def remove_real_values(
    null_values: Iterable[NullValue],
    real_values: Sequence[tuple[str, float]],
    column_names: Sequence[str],
) -> tuple[NullValue, ...]:
    """Return `null_values` without `real_values`.

    A sentinel for all columns that is real in one of `column_names` still applies to the others.
    """
    entries: list[NullValue] = []
    for entry in null_values:
        if not isinstance(entry, tuple) and any(entry == value for _, value in real_values):
            entries += [(name, entry) for name in column_names]
        else:
            entries.append(entry)
    return tuple(dict.fromkeys(entry for entry in entries if entry not in real_values))


def _parse_values(values: Any) -> Iterator[float | str]:
    """Yield each of `values` as a float if possible, or else as text. Skip NaN and infinities."""
    for value in to_list(values):
        try:
            if math.isfinite(number := float(value)):
                yield number
        except TypeError, ValueError:
            if not isinstance(value, str):
                raise MtlError(
                    "each entry of null_values and real_values must be a number or text, "
                    f"got {value!r}"
                ) from None
            yield value
