"""Incremental updates of a fitted model from later rows, without its training rows."""

import dataclasses
from copy import replace
from itertools import compress

import numpy as np
import polars as pl

from mtl import _native
from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count, format_list
from mtl.tabular.frames import Table, select_column, sort_naturally
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    TimeFeatureTransformer,
    build_training_set,
    compute_time_ranges,
    report_out_of_range,
    to_rowwise_model,
)
from mtl.tabular.schema import (
    Auto,
    ColumnRoles,
    FittedModel,
    NativeAdapter,
    TimeState,
)
from mtl.tabular.training.adaptation import fit_units, select_weight_column
from mtl.tabular.training.memory_limits import check_available_memory
from mtl.tabular.training.residual_state import get_native_timestamps, merge_time_ranges
from mtl.tabular.training.target_filtering import mask_target_sentinels, warn_incomplete_rows
from mtl.tabular.training.time_feature_dataset import TimeFeatureDataset

# A long table is taken in pieces, each of which is predicted before it is learned from: a week's
# rows or more, as many steps as an hourly week has, and no more pieces than this.
_PIECE_DAYS, _PIECE_STEPS, _MOST_PIECES = 7, 168, 32


def update_model[M: FittedModel](model: M, table: Table, weight: str | None) -> M:
    """Return `model` updated with the rows of `table` that follow each unit's training period."""
    training_set = build_training_set(table, _roles(model, table, weight), allow_empty=True)
    hint = "Pass the rows in several smaller updates"
    check_available_memory(model.schema, training_set.total_row_count, "update", hint)
    training_set.emit_warnings()
    schema = replace(model.schema, clock=training_set.roles.clock)
    if schema.clock is None:
        raise MtlError(
            "update requires a date and time, or one counter, as the model's time, but "
            f"{' and '.join(schema.time)} only define the order of the rows"
        )
    time_state = model.time_state or TimeState.create_empty(len(schema.units), None)
    model = dataclasses.replace(model, schema=schema, time_state=time_state)

    last_timestamps = pl.Series(time_state.time_ranges[:, 1], nan_to_null=True)
    period_end = training_set.roles.unit_expression.replace_strict(
        pl.Series(schema.units), last_timestamps, default=None
    )
    # The EWMAs also depend on the rows without a target.
    rows = training_set.history_table.collect()
    new_rows = rows.filter((pl.col(TIME_KEY_COLUMN) > period_end).fill_null(True))
    if old_row_count := rows.height - new_rows.height:
        emit_warning(
            f"excluded {format_count(old_row_count, 'row')} from the period on which the model is "
            "already trained"
        )
    if new_rows.is_empty():
        if not old_row_count:
            emit_warning(f"{table.name} has no rows to train on, so the model is unchanged")
        return model
    if schema.time_config is not None:
        extended_schema = schema.with_units(
            [unit for unit in training_set.unit_row_counts if unit not in schema.unit_indices]
        )
        padded_state = time_state.with_unit_count(len(extended_schema.units), schema.time_config)
        adapter = NativeAdapter(extended_schema)
        transformer = TimeFeatureTransformer(adapter, model.core.get_encoding())
        training_set = TimeFeatureDataset.from_training_set(
            training_set, transformer, padded_state.ewma_states
        )
    if (rows := training_set.collect_sorted(new_rows.lazy())).height:
        _, rows = mask_target_sentinels(training_set, rows)
    warn_incomplete_rows(training_set)
    log = UpdateLog(model)
    updated = apply_updates(to_rowwise_model(model), rows, log)
    log.emit_warnings(updated)
    if not isinstance(training_set, TimeFeatureDataset):
        return updated
    assert updated.time_state is not None
    unit_indices = [training_set.schema.unit_indices[unit] for unit in updated.schema.units]
    ewma_states = training_set.final_ewma_states[-1][unit_indices]
    return dataclasses.replace(
        updated,
        schema=replace(updated.schema, time_config=schema.time_config),
        time_state=replace(updated.time_state, ewma_states=ewma_states),
    )


def _roles(model: FittedModel, table: Table, weight: str | None = None) -> ColumnRoles:
    """How to take the rows of an update, if the model can have one."""
    if not isinstance(model.training.method, Auto):
        raise MtlError(
            'update requires a model fitted with method "auto" (mtl.Auto), got a Descent model. '
            "Refit it instead"
        )
    if not model.schema.time:
        raise MtlError(
            "update requires timestamps to identify new rows, but the model was fitted without a "
            "time column. Fit it with time= (--time)"
        )
    return replace(model.schema.roles, weight=select_weight_column(model, table, weight))


class UpdateLog:
    """The exclusion counts of consecutive updates of `model`, so that each warning occurs once."""

    def __init__(self, model: FittedModel) -> None:
        self._model = model
        self.outlier_count = self.unknown_level_count = 0
        self.out_of_range_counts = np.zeros(len(model.schema.features), int)

    def emit_warnings(self, updated_model: FittedModel) -> None:
        """Warn of the exclusions, and of the units that are new in the final `updated_model`."""
        schema = self._model.schema
        report_out_of_range(schema.roles, self.out_of_range_counts.tolist())
        if self.unknown_level_count:
            emit_warning(
                f"excluded {format_count(self.unknown_level_count, 'row')} with an unknown level "
                "of a categorical feature. To add the level, refit the model"
            )
        if self.outlier_count:
            causes = "outages" if self._model.training.objective == "mean" else "downtime, spikes"
            emit_warning(
                f"excluded the target in {format_count(self.outlier_count, 'row')}: {causes} or "
                "invalid values"
            )
        if new_units := updated_model.schema.units[len(schema.units) :]:
            emit_warning(f"added unit {format_list(new_units, 10)}")


def apply_updates[M: FittedModel](model: M, rows: pl.DataFrame, log: UpdateLog) -> M:
    """Update a row-wise `model` with new usable prepared `rows`, and record exclusions in `log`."""
    schema = model.schema
    # The calendar's categories are not text, and have no other levels.
    if texts := [f for f in schema.features if rows.get_column(f.name).dtype == pl.String]:
        known = rows.filter(
            select_column(f.name).is_in(f.levels or ()).fill_null(True) for f in texts
        )
        log.unknown_level_count += rows.height - known.height
        rows = known
    if rows.is_empty():
        return model
    times, day = rows[TIME_KEY_COLUMN].to_numpy(), schema.clock.day_length if schema.clock else 0
    span, step = np.ptp(times), model.core.get_sampling_interval() or np.inf
    length = max(_PIECE_DAYS * day, _PIECE_STEPS * step, span / _MOST_PIECES)
    if (count := int(span / length + 0.5)) < 2:
        return _step(model, rows, log)
    pieces = np.minimum((times - times.min()) * (count / span), count - 1).astype(int)
    for piece in np.unique(pieces):
        model = _step(model, rows.filter(pl.Series(pieces == piece)), log)
    return model


def _counts(rows: pl.DataFrame, model: FittedModel) -> dict[str, list[int]]:
    """Each unit's values of each target. Until they vary, they count as one."""
    schema, found = model.schema, {}
    values = [
        select_column(name).filter(select_column(name).is_finite()) for name in schema.targets
    ]
    facts = [pl.struct(count=v.len(), varies=(v.min() < v.max()) | (v.len() == 1)) for v in values]
    each = rows.group_by(unit=schema.roles.unit_expression).agg(
        f.alias(str(at)) for at, f in enumerate(facts)
    )
    for unit, *tasks in each.rows():
        first = schema.unit_indices.get(unit, len(schema.units)) * len(tasks)
        seen = model.training.rows[first : first + len(tasks)] or [0] * len(tasks)
        found[unit] = [
            task["count"] if task["varies"] or before > 1 else int(task["count"] > 0 and not before)
            for task, before in zip(tasks, seen, strict=True)
        ]
    return {unit: found[unit] for unit in sort_naturally(found)}


def _to_learn_anew(rows: pl.DataFrame, model: FittedModel, new: list[str]) -> pl.DataFrame:
    """`rows` with only the values that moving the lines cannot take in.

    They are those of `new` units, and of a unit's target that has had one value at most, as where
    it began in an outage or its meter came later.
    """
    schema, seen = model.schema, np.array(model.training.rows)
    spreads = model.core.get_parameters().target_scale[: len(seen)]
    stuck = ((spreads <= 0) | (seen <= 1)).reshape(-1, len(schema.targets))
    if not (new or stuck.any()):
        return rows.clear()
    rows = rows.with_columns(
        pl.when(schema.roles.unit_expression.is_in([*compress(schema.units, own), *new])).then(
            select_column(name)
        )
        for name, own in zip(schema.targets, stuck.T, strict=True)
    )
    return rows.filter(
        pl.any_horizontal(select_column(name).is_finite() for name in schema.targets)
    )


def _step[M: FittedModel](model: M, rows: pl.DataFrame, log: UpdateLog) -> M:
    schema, training, targets = model.schema, model.training, model.schema.targets
    assert isinstance(training.method, Auto)
    counts = _counts(rows, model)
    new = [unit for unit in counts if unit not in schema.unit_indices]
    if (anew := _to_learn_anew(rows, model, new)).height:
        model, _ = fit_units(model, anew, new)
    when = get_native_timestamps(rows, schema)
    problem, seen = model.adapter.build_training_batch(rows), list(training.rows)
    found = _native.update_model(model.core, problem, *when, seen, training.method)
    log.out_of_range_counts += found.out_of_range_counts
    log.outlier_count += found.report

    added = [count for unit in model.schema.units for count in counts.get(unit, [0] * len(targets))]
    totals = tuple(np.add(seen + [0] * (len(new) * len(targets)), added).tolist())
    past = model.time_state
    assert past is not None
    past = replace(
        past,
        time_ranges=merge_time_ranges(
            past.time_ranges, np.column_stack(compute_time_ranges(rows, model.schema))
        ),
    )
    return dataclasses.replace(
        model, core=found.core, training=replace(training, rows=totals), time_state=past
    )
