"""Conversion of option text to the argument values of the library."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mtl.errors import MtlError, emit_warning

if TYPE_CHECKING:
    from mtl.tabular.frames import Table
    from mtl.tabular.model import Model

_DEFAULT_PERIOD = 360


def split_comma_lists(option_values: Sequence[str] | None) -> list[str]:
    """Return the non-empty, comma-separated items of an option that can be repeated."""
    items = (item.strip() for text in option_values or () for item in text.split(","))
    return [item for item in items if item]


def parse_missing_policy(missing: str) -> Any:
    """Return `--missing` as the `missing` argument of `Model.predict`."""
    return missing if missing in ("null", "infer") else split_comma_lists([missing])


def parse_column_names(option_values: Sequence[str] | None, table: Table) -> list[str]:
    """Split `option_values` at each comma that is not part of a column name of `table`.

    The longest match takes precedence. A name can be followed by `=VALUE`.
    """
    names = []
    max_part_count = 1 + max((name.count(",") for name in table.dtypes), default=0)
    for text in option_values or ():
        parts = text.split(",")
        while parts:
            matching_counts = (
                count
                for count in range(max_part_count, 1, -1)
                if _is_column_reference(",".join(parts[:count]), table)
            )
            part_count = next(matching_counts, 1)
            names.append(",".join(parts[:part_count]))
            del parts[:part_count]
    return [name for name in names if name.strip()]


def _is_column_reference(text: str, table: Table) -> bool:
    """Return whether `text` is `COLUMN` or `COLUMN=VALUE` for a column of `table`."""
    return table.has_columns(text) or table.has_columns(re.sub("=[^,=]*$", "", text))


def parse_declared_values(
    option_values: Sequence[str] | None, table: Table, model: Model | None
) -> list[Any]:
    """Parse `--null-values` or `--real-values`.

    A plain value applies to every column and stays a string. `COLUMN=VALUE` becomes a dict, or is
    ignored if the column is in `table` but `model` does not use it.
    """
    from mtl.tabular.frames import match_columns

    used_columns = (
        [*model.features, *model.targets, *model.schema.time] if model else list(table.dtypes)
    )
    declared_values: list[Any] = []
    for text in map(str.strip, parse_column_names(option_values, table)):
        column, _, value = text.rpartition("=")
        if column and match_columns(column, used_columns):
            declared_values.append({column: value.strip()})
        elif not (column and table.has_columns(column)):
            declared_values.append(text)
            if column:
                emit_warning(
                    f'{table.name} has no column "{column}", so "{text}" is parsed as one value '
                    "instead of COLUMN=VALUE"
                )
    return declared_values


def parse_circular_features(option_values: Sequence[str] | None, table: Table) -> dict[str, float]:
    """Return the period of each feature in `--circular`."""
    periods: dict[str, float] = {}
    for text in parse_column_names(option_values, table):
        name, separator, period = text.rpartition("=")
        if not separator or table.has_columns(text):
            periods[text] = _DEFAULT_PERIOD
            continue
        try:
            periods[name] = float(period)
        except ValueError:
            raise MtlError(
                f'--circular must be NAME or NAME=PERIOD, such as hour=24, got "{text}"'
            ) from None
    return periods


def parse_bounds(option_values: Sequence[str] | None) -> Any:
    """Return `--bounds` as one `(low, high)` pair for all targets, or a dict of pairs by target."""
    bounds_by_target = {}
    for text in option_values or ():
        target, _, limits = text.rpartition("=")
        try:
            low, high = (float(limit) if limit.strip() else None for limit in limits.split(","))
        except ValueError:
            raise MtlError(f'--bounds must be LOW,HIGH, such as 0,2050, got "{text}"') from None
        bounds_by_target[target] = (low, high)
    if "" in bounds_by_target and len(bounds_by_target) > 1:
        received = " and ".join(f'"{text}"' for text in option_values or ())
        raise MtlError(
            "--bounds must be one LOW,HIGH for all targets, or TARGET=LOW,HIGH for each target, "
            f"got {received}"
        )
    return bounds_by_target.get("", bounds_by_target)
