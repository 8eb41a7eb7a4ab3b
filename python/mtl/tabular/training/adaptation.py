"""Adaptation of a fitted model to new units, from a few rows of each."""

import dataclasses
from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_list
from mtl.tabular.frames import Table
from mtl.tabular.prediction import Predictor
from mtl.tabular.preprocessing import (
    TimeFeatureTransformer,
    build_training_set,
    compute_time_ranges,
    report_out_of_range,
    resolve_weight_column,
)
from mtl.tabular.schema import (
    Auto,
    FitResult,
    FittedModel,
    NativeAdapter,
    PredictionMode,
    TimeState,
)
from mtl.tabular.training.memory_limits import check_available_memory
from mtl.tabular.training.target_filtering import (
    mask_target_sentinels,
    warn_excluded_outliers,
    warn_incomplete_rows,
)
from mtl.tabular.training.time_feature_dataset import TimeFeatureDataset, get_final_ewma_states


class AdaptationResult[M: FittedModel](NamedTuple):
    """The result of `fit_units`."""

    model: M
    fit_result: FitResult[int]
    """Its `report` is the number of outliers."""


def adapt_model[M: FittedModel](
    model: M, table: Table, replace_existing: bool, weight: str | None
) -> M:
    """Return `model` plus the units of `table`. With `replace_existing`, refit known units too."""
    schema, roles = model.schema, model.schema.roles
    if not isinstance(model.training.method, Auto):
        raise MtlError(
            'adapt requires a model fitted with method "auto" (mtl.Auto), got a Descent model, '
            "which has no fleet parameters to initialise a new unit from"
        )
    roles = replace(roles, weight=select_weight_column(model, table, weight))
    uses_time = schema.time_config is not None or table.has_columns(*roles.time)
    training_set = build_training_set(table, roles if uses_time else replace(roles, time=()))
    row_counts = training_set.unit_row_counts
    existing_units = [unit for unit in row_counts if unit in schema.unit_indices]
    new_units = [unit for unit in row_counts if unit not in schema.unit_indices]
    query = training_set.history_table.frame
    if existing_units and not replace_existing:
        emit_warning(
            f"the model already has unit {format_list(existing_units, 10)}, which is unchanged. "
            "To refit it, pass replace=True (--replace)"
        )
        if not new_units:
            return model
        query = query.filter(roles.unit_expression.is_in(new_units))

    row_count = sum(row_counts[unit] for unit in (row_counts if replace_existing else new_units))
    hint = "Pass fewer rows of each unit, or refit the model"
    check_available_memory(schema, row_count, "adapt", hint)
    training_set.emit_warnings()
    extended_schema = schema.with_units(new_units)
    empty_state = TimeState.create_empty(len(extended_schema.units), schema.time_config)
    if schema.time_config is not None:
        adapter = NativeAdapter(extended_schema)
        transformer = TimeFeatureTransformer(adapter, model.core.get_encoding())
        training_set = TimeFeatureDataset.from_training_set(
            training_set, transformer, empty_state.ewma_states
        )
    _, rows = mask_target_sentinels(
        training_set.with_rows(query), training_set.collect_sorted(query)
    )
    adapted_model, fit_result = fit_units(model, rows, new_units)
    report_out_of_range(roles, fit_result.out_of_range_counts)
    warn_incomplete_rows(training_set)
    warn_excluded_outliers(fit_result.report, model.training.objective)
    if (time_state := adapted_model.time_state) is not None and training_set.roles.time:
        # The adapted units depend only on `rows`, so their previous time state is replaced.
        time_ranges = np.column_stack(compute_time_ranges(rows, extended_schema))
        if (ewma_states := get_final_ewma_states(training_set)) is None:
            ewma_states = empty_state.ewma_states
        is_adapted = ~np.isnan(time_ranges[:, 0])
        time_state.time_ranges[is_adapted] = time_ranges[is_adapted]
        time_state.ewma_states[is_adapted] = ewma_states[is_adapted]
    return adapted_model


def select_weight_column(model: FittedModel, table: Table, weight: str | None) -> str | None:
    """Return the weight column of `table`: `weight`, or by default that of the model's fit."""
    if weight is None:
        weight = model.training.weight
        if weight is not None and not table.has_columns(weight):
            emit_warning(
                f'{table.name} lacks the weight "{weight}" of the fit, so all its rows have equal '
                "weight"
            )
            return None
    return resolve_weight_column(table, weight)


def fit_units[M: FittedModel](
    model: M, rows: pl.DataFrame, new_units: Sequence[str]
) -> AdaptationResult[M]:
    """Add `new_units` to `model`, and fit each unit that occurs in the prepared `rows`."""
    schema, method = model.schema, model.training.method
    assert isinstance(method, Auto)
    extended_schema = schema.with_units(new_units)
    adapter = NativeAdapter(replace(extended_schema, time_config=None))
    # A prediction for the fleet raises the error for any unknown categorical level.
    hint = "Remove those rows, or refit the model"
    predictor = Predictor(adapter, model.core, PredictionMode(use_fleet=True), hint).with_log()
    predictor.predict_columns([rows.get_column(feature.name) for feature in schema.features])
    fit_result = adapter.build_training_batch(rows).adapt(model.core, method)

    target_count = len(schema.targets)
    for unit_index, unit in enumerate(new_units, len(schema.units)):
        first_task = unit_index * target_count
        if not any(fit_result.row_counts[first_task : first_task + target_count]):
            raise MtlError(
                f'every row of unit "{unit}" has a value that is out of range for the model. '
                "Check its units of measurement, or refit the model"
            )
    previous_counts = [*model.training.rows, *[0] * (len(new_units) * target_count)]
    row_counts = tuple(
        new_count or previous_count
        for new_count, previous_count in zip(fit_result.row_counts, previous_counts, strict=True)
    )
    time_state = model.time_state
    if time_state is not None:
        time_state = time_state.with_unit_count(len(extended_schema.units), schema.time_config)
    adapted_model = dataclasses.replace(
        model,
        schema=extended_schema,
        core=fit_result.core,
        training=replace(model.training, rows=row_counts),
        time_state=time_state,
    )
    return AdaptationResult(adapted_model, fit_result)
