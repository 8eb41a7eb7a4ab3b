"""Grey relational analysis, which measures how closely each feature's series follows a target's.

A grade is between 1/3 and 1, and is higher for a feature that rises and falls with the target. It
does not detect inverse relations: a feature that falls as the target rises gets a low grade.
"""

from copy import replace
from typing import Any, Unpack

import numpy as np
import polars as pl

from mtl import _native
from mtl.errors import MtlError, emit_warning
from mtl.tabular.frames import select_column
from mtl.tabular.preprocessing import (
    MAX_INPUTS,
    ColumnArguments,
    ColumnNames,
    TrainingSet,
    prepare_training_set,
)
from mtl.tabular.schema import NativeAdapter, Schema, format_exclusions, mask_out_of_range
from mtl.tabular.training import draw_sample, get_max_sample_rows

__all__ = ["compute_grades", "compute_task_weights", "relate", "weights"]


def relate(
    frame: Any,
    target: ColumnNames,
    by: str | None = None,
    features: ColumnNames | None = None,
    **column_arguments: Unpack[ColumnArguments],
) -> pl.DataFrame:
    """Compute the grey relational grade of each feature for each task.

    A categorical feature gets one grade per level. Rows with a missing or out-of-range value are
    excluded.

    Args:
        frame: A table, as for `mtl.fit`. A LazyFrame is read in batches.
        target: The name of the target column, or several names.
        by: The column of unit labels. By default, all rows belong to one unit.
        features: The columns to grade. The default is that of `mtl.fit`.
        **column_arguments: The other column arguments of `mtl.fit`, such as `null_values`.

    Returns:
        A row per task and feature, with the columns `unit`, `target`, `feature` and `grade`. The
        grades of a task without rows are null.

    Raises:
        MtlError: If an argument or a column is invalid, or there is no feature to grade.

    Example:
        >>> import mtl
        >>> columns = {"wind": [2.0, 4.0, 8.0], "pitch": [9.0, 7.0, 3.0], "power": [1.0, 2.0, 4.0]}
        >>> grades = mtl.grey.relate(columns, "power", features=["wind", "pitch"])
        >>> grades["grade"].round(2).to_list()
        [1.0, 0.42]
    """
    training_set = prepare_training_set(frame, target, by=by, features=features, **column_arguments)
    training_set.emit_warnings()
    return compute_grades(training_set)


def weights(
    frame: Any,
    target: ColumnNames,
    by: str | None = None,
    features: ColumnNames | None = None,
    **column_arguments: Unpack[ColumnArguments],
) -> pl.DataFrame:
    """Compute each task's weight: its mean grade as a fraction of the sum over all tasks.

    Args:
        frame: A table, as for `mtl.fit`. A LazyFrame is read in batches.
        target: The name of the target column, or several names.
        by: The column of unit labels. By default, all rows belong to one unit.
        features: The columns to grade. The default is that of `mtl.fit`.
        **column_arguments: The other column arguments of `mtl.fit`, such as `null_values`.

    Returns:
        A row per task, with the columns `unit`, `target` and `weight`. The weights sum to 1, and a
        task without rows has weight 0.

    Raises:
        MtlError: If an argument or a column is invalid, or there is no feature to grade.

    Example:
        >>> import mtl
        >>> columns = {"unit": list("AAABBB"), "x": [1, 2, 4, 4, 3, 1], "y": [1, 2, 4, 1, 2, 4]}
        >>> mtl.grey.weights(columns, "y", by="unit", features="x")["weight"].round(2).to_list()
        [0.59, 0.41]
    """
    return compute_task_weights(relate(frame, target, by, features, **column_arguments))


def compute_grades(training_set: TrainingSet) -> pl.DataFrame:
    """Return the grades of a validated `training_set`; see `relate`."""
    schema = training_set.schema
    if not schema.features:
        raise MtlError(
            "there is no feature to grade: features is empty, expected at least one column. "
            "Calendar features are not graded"
        )
    if training_set.incomplete:
        emit_warning(
            "rows with a missing feature are not graded:"
            + format_exclusions(training_set.incomplete)
        )
    if training_set.usable_row_count <= get_max_sample_rows(schema):
        sample = training_set.collect_sorted()
        rows = sample.lazy()
    else:
        sample = draw_sample(training_set, 0, lambda _: 0)
        rows = training_set.table.frame
    # One out-of-range value would determine the min-max scaling of its feature.
    encoding = NativeAdapter(schema).build_training_batch(sample).fit_encoding()
    inputs = _build_input_expressions(schema, mask_out_of_range(schema, encoding))

    input_count, target_count = len(inputs), len(schema.targets)
    columns = [*inputs.values(), *map(select_column, schema.targets)]
    analysis = _native.GreyAnalysis(len(schema.units) * target_count, input_count)
    # The analysis needs several passes over the rows, and returns the grades after the last one.
    grades = None
    while grades is None:
        for unit_indices, batch in training_set.iter_batches(rows, columns):
            values = batch.to_numpy()
            for target_index in range(target_count):
                task_indices = unit_indices * np.uint32(target_count) + np.uint32(target_index)
                target_values = values[:, input_count + target_index]
                analysis.add_batch(task_indices, values[:, :input_count], target_values)
        grades = analysis.finish_pass()
    input_names = pl.DataFrame({"feature": list(inputs)})
    keys = schema.to_task_frame().join(input_names, how="cross", maintain_order="left_right")
    return keys.with_columns(pl.Series("grade", grades.ravel(), nan_to_null=True))


def _build_input_expressions(
    schema: Schema, masked_columns: dict[str, pl.Expr]
) -> dict[str, pl.Expr]:
    """Return the series to grade by name: each numeric feature, and an indicator per level."""
    inputs: dict[str, pl.Expr] = {}
    for feature in schema.features:
        if feature.levels is None:
            inputs[feature.name] = masked_columns[feature.name]
        elif len(feature.levels) > MAX_INPUTS:
            emit_warning(
                f'column "{feature.name}" has {len(feature.levels):,} labels, expected at most '
                f"{MAX_INPUTS:,}, so it is not graded"
            )
        else:
            indicators = (
                (select_column(feature.name) == level).cast(pl.Float64) for level in feature.levels
            )
            inputs |= dict(zip(replace(feature, effects=0).input_names, indicators, strict=True))
    if not inputs:
        raise MtlError(
            "there is no feature to grade: every column in features has more than "
            f"{MAX_INPUTS:,} labels. Pass other features"
        )
    return inputs


def compute_task_weights(grades: pl.DataFrame) -> pl.DataFrame:
    """Return the task weights for the `grades` from `relate`; see `weights`."""
    tasks = grades.group_by("unit", "target", maintain_order=True).agg("grade")
    mean_grades = tasks["grade"].list.mean().fill_null(np.nan).to_list()
    return tasks.select(
        "unit", "target", weight=pl.Series(_native.compute_grey_weights(mean_grades))
    )
