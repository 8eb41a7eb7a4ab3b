"""Dispatch of a validated training set to the `Auto` or the `Descent` trainer."""

from copy import replace
from functools import singledispatch

from mtl.errors import emit_warning
from mtl.tabular.frames import ProgressCallback
from mtl.tabular.preprocessing import TrainingSet, report_out_of_range
from mtl.tabular.schema import (
    Auto,
    Descent,
    FittedModel,
    NativeAdapter,
    TrainerConfig,
    TrainingMetadata,
    format_exclusions,
    merge_exclusions,
)
from mtl.tabular.training.memory_limits import check_auto_memory, check_available_memory
from mtl.tabular.training.residual_state import RecentRows, attach_time_state
from mtl.tabular.training.sampling import get_max_sample_rows
from mtl.tabular.training.streaming import fit_streaming
from mtl.tabular.training.target_filtering import (
    mask_target_sentinels,
    warn_excluded_outliers,
    warn_incomplete_rows,
)
from mtl.tabular.training.time_feature_dataset import attach_time_features, get_final_ewma_states


@singledispatch
def train_model(
    method: TrainerConfig, training_set: TrainingSet, seed: int, progress: ProgressCallback | None
) -> FittedModel:
    """Fit a model with the trainer that is registered for the type of `method`."""
    raise NotImplementedError(f"no trainer is registered for method {method!r}")


@train_model.register
def _train_auto(
    method: Auto, training_set: TrainingSet, seed: int, progress: ProgressCallback | None
) -> FittedModel:
    training_set = attach_time_features(training_set, seed)
    objective, max_row_count = (
        training_set.roles.objective,
        get_max_sample_rows(training_set.schema),
    )
    check_auto_memory(
        training_set.schema, min(training_set.usable_row_count, max_row_count), method
    )
    if training_set.usable_row_count > max_row_count:
        training_set, result, recent_rows = fit_streaming(training_set, method, seed, progress)
    else:
        training_set, rows = mask_target_sentinels(training_set, training_set.collect_sorted())
        recent_rows = RecentRows.from_rows(training_set.schema, rows, max_row_count)
        result = (
            NativeAdapter(training_set.schema)
            .build_training_batch(rows)
            .fit_auto(method, objective, None, seed, progress)
        )
    warn_incomplete_rows(training_set)
    warn_excluded_outliers(result.report.outliers, objective)
    out_of_range = report_out_of_range(training_set.roles, result.out_of_range_counts)
    # `mask_target_sentinels` records its masked values under the cause "absurd".
    sentinel_count = sum(
        exclusion.rows for exclusion in training_set.dropped if exclusion.cause == "absurd"
    )
    metadata = TrainingMetadata(
        method,
        seed,
        tuple(result.row_counts),
        training_set.dropped + out_of_range,
        choice=replace(result.report, outliers=result.report.outliers + sentinel_count),
        objective=objective,
        weight=training_set.roles.weight,
        incomplete=training_set.incomplete,
    )
    model = FittedModel(training_set.schema, result.core, metadata)
    return attach_time_state(model, recent_rows, get_final_ewma_states(training_set))


@train_model.register
def _train_descent(
    method: Descent, training_set: TrainingSet, seed: int, progress: ProgressCallback | None
) -> FittedModel:
    training_set = attach_time_features(training_set, seed)
    check_available_memory(
        training_set.schema.without_effects(),
        training_set.usable_row_count,
        "Descent",
        'Use method "auto", which streams, or fit on fewer rows',
    )
    if training_set.roles.objective != "mean":
        emit_warning(
            'objective "normal" applies only to method "auto". Descent also trains on faults'
        )
    if training_set.incomplete:
        emit_warning(
            "Descent excludes the rows that lack a feature:"
            f"{format_exclusions(training_set.incomplete)}"
        )
    training_set, rows = mask_target_sentinels(training_set, training_set.collect_sorted())
    schema = training_set.schema.without_effects()
    batch = NativeAdapter(schema).build_training_batch(rows)
    rule_counts = method.get_specific_rule_counts(schema.units)
    result = batch.fit_descent(method, rule_counts, seed, progress)
    out_of_range = report_out_of_range(training_set.roles, result.out_of_range_counts)
    metadata = TrainingMetadata(
        method,
        seed,
        tuple(result.row_counts),
        tuple(merge_exclusions((*training_set.dropped, *training_set.incomplete, *out_of_range))),
        history=tuple(result.report),
        weight=training_set.roles.weight,
    )
    recent_rows = RecentRows.from_rows(schema, rows, get_max_sample_rows(schema))
    model = FittedModel(schema, result.core, metadata)
    return attach_time_state(model, recent_rows, get_final_ewma_states(training_set))
