"""Masking of sentinels in the targets, and warnings about missing and excluded values."""

from copy import replace

import polars as pl

from mtl.errors import emit_warning
from mtl.formatting import format_count, quote_shell_argument
from mtl.tabular.frames import select_column
from mtl.tabular.preprocessing import TrainingSet, find_target_sentinels
from mtl.tabular.schema import ExcludedRows, Objective, format_exclusions


def mask_target_sentinels(
    training_set: TrainingSet, rows: pl.DataFrame
) -> tuple[TrainingSet, pl.DataFrame]:
    """Detect target sentinels in `rows` of `training_set`, and return both with those as null."""
    roles, table = training_set.roles, training_set.table
    covariates = list(map(rows.get_column, roles.input_columns))
    sentinels = [
        (target, sentinel.value)
        for target in roles.targets
        for sentinel in find_target_sentinels(
            rows[target], covariates, roles.parse_options.get_real_values(target)
        )
    ]
    if not sentinels:
        return training_set, rows
    count_query = table.frame.select(
        (select_column(target) == value).sum().alias(str(index))
        for index, (target, value) in enumerate(sentinels)
    )
    row_counts = table.collect_shards(count_query).sum().row(0)
    query, dropped = table.frame, training_set.dropped
    for (target, value), row_count in zip(sentinels, row_counts, strict=True):
        value_text = repr(value).removesuffix(".0")
        emit_warning(
            f'column "{target}" has the value {value_text} in {format_count(row_count, "row")}, '
            "far from all its other values. It is treated as a sentinel for a missing value. If it "
            f"is real, pass --real-values {quote_shell_argument(f'{target}={value_text}')} "
            "(real_values= in Python)"
        )
        masked_column = select_column(target).replace(value, None)
        query, rows = query.with_columns(masked_column), rows.with_columns(masked_column)
        dropped += (ExcludedRows(target, "absurd", row_count),)
    roles = replace(roles, null_values=(*roles.null_values, *sentinels))
    return replace(training_set.with_rows(query), roles=roles, dropped=dropped), rows


def warn_incomplete_rows(training_set: TrainingSet) -> None:
    """Warn of the missing feature values of the usable rows."""
    if training_set.incomplete:
        emit_warning(
            "rows that lack a feature are used for training without it:"
            f"{format_exclusions(training_set.incomplete)}"
        )


def warn_excluded_outliers(outlier_count: int, objective: Objective) -> None:
    """Warn that the core excluded `outlier_count` target values, unless that is 0."""
    if outlier_count:
        causes = "invalid values" if objective == "mean" else "downtime, spikes or invalid values"
        emit_warning(
            f"excluded the target in {format_count(outlier_count, 'row')} as outliers: {causes}"
        )
