"""Validation and normalization of the row weights."""

import polars as pl

from mtl.errors import MtlError
from mtl.formatting import format_count
from mtl.tabular.frames import Table, check_numbers, to_numbers

# The core stores weights as float32, in which a much smaller fraction would underflow.
_MIN_RELATIVE_WEIGHT = 1e-30


def normalize_weights(table: Table, name: str) -> pl.Expr:
    """Validate weight column `name` in one pass, and return it divided by its maximum."""
    check_numbers(table, [name])
    weights = to_numbers(name, table.dtypes[name])
    is_invalid = ~(weights.is_finite() & (weights >= 0)).fill_null(False)
    shard_summaries = table.collect_shards(
        table.frame.select(invalid_count=is_invalid.sum(), max_weight=weights.max())
    )
    if invalid_count := int(shard_summaries["invalid_count"].sum()):
        raise MtlError(
            f'weight column "{name}" is negative, missing or infinite in '
            f"{format_count(invalid_count, 'row')}, expected a finite number of 0 or more. A "
            "weight of 0 excludes the row"
        )
    relative_weights = weights / (shard_summaries["max_weight"].max() or 1.0)
    clipped_weights = relative_weights.clip(_MIN_RELATIVE_WEIGHT)
    return pl.when(relative_weights > 0).then(clipped_weights).otherwise(0.0)
