"""Out-of-core `Auto` fits: the rules are fitted on a sample, and the consequents on all rows."""

from collections.abc import Callable
from copy import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from mtl import _native
from mtl.errors import emit_warning
from mtl.tabular.frames import ProgressCallback
from mtl.tabular.preprocessing import TrainingSet
from mtl.tabular.schema import (
    Auto,
    ExclusionCounts,
    FitResult,
    ModelSelection,
    NativeAdapter,
    PartialStatistics,
)
from mtl.tabular.training.memory_limits import release_memory
from mtl.tabular.training.residual_state import RecentRows, RecentRowsState, estimate_recent_start
from mtl.tabular.training.sampling import accumulate_rows, draw_sample, get_max_sample_rows
from mtl.tabular.training.target_filtering import mask_target_sentinels

# The approximate cost of each stage for the progress callback, where reading one row costs 1.
_COUNTING_COST_PER_ROW, _SAMPLING_COST_PER_ROW, _ACCUMULATION_COST_PER_ROW = 1.0, 2.0, 5.0
_SAMPLE_FIT_COST, _SOLVE_COST = 40e6, 4e6


class StreamingFit(NamedTuple):
    """The result of `fit_streaming`."""

    training_set: TrainingSet
    """The training set with its target sentinels masked."""
    fit_result: FitResult[ModelSelection]
    recent_rows: RecentRows


def fit_streaming(
    training_set: TrainingSet, method: Auto, seed: int, progress: ProgressCallback | None
) -> StreamingFit:
    """Fit in several passes over a `training_set` that exceeds the maximum sample size."""
    schema, row_count = training_set.schema, training_set.usable_row_count
    cost_per_row = _COUNTING_COST_PER_ROW + _SAMPLING_COST_PER_ROW + _ACCUMULATION_COST_PER_ROW
    stages = _StagedProgress(progress, cost_per_row * row_count + _SAMPLE_FIT_COST + _SOLVE_COST)
    # `build_training_set` has already completed the counting pass.
    stages.start_stage(_COUNTING_COST_PER_ROW * row_count)(1)
    sample = draw_sample(training_set, seed, stages.start_stage(_SAMPLING_COST_PER_ROW * row_count))
    training_set, sample = mask_target_sentinels(training_set, sample)
    adapter = NativeAdapter(training_set.schema)
    batch = adapter.build_training_batch(sample)
    sample_fit = batch.fit_auto(
        method, training_set.roles.objective, row_count, seed, stages.start_stage(_SAMPLE_FIT_COST)
    )
    max_recent_rows = get_max_sample_rows(schema) // 2
    recent_start = estimate_recent_start(sample, row_count, max_recent_rows)
    create_recent_rows = partial(RecentRows, training_set.schema, max_recent_rows, recent_start)
    del batch, sample
    release_memory()

    accumulator = accumulate_rows(
        training_set,
        partial(_StatisticsAccumulator, adapter, sample_fit.core, method, create_recent_rows),
        stages.start_stage(_ACCUMULATION_COST_PER_ROW * row_count),
    )
    statistics, exclusions = accumulator.statistics, accumulator.exclusions
    sampled_value_count = sum(sample_fit.row_counts)
    if not statistics.is_solvable():
        emit_warning(
            f"the model was trained on a sample of {sampled_value_count // len(schema.targets):,} "
            f"of the {row_count:,} rows, because the normal equations for all rows exceed the "
            "memory limit. To use every row, fit fewer rules, features or units at once"
        )
    sampled_fraction = sampled_value_count / max(sum(statistics.get_row_counts()), 1)
    core = statistics.solve(sampled_fraction, stages.start_stage(_SOLVE_COST))
    selection = replace(sample_fit.report, outliers=exclusions.outlier_count)
    result = FitResult(core, statistics.get_row_counts(), exclusions.out_of_range_counts, selection)
    return StreamingFit(training_set, result, accumulator.recent_rows)


class _StagedProgress:
    """Combines the progress of consecutive stages into one non-decreasing fraction."""

    def __init__(self, progress: ProgressCallback | None, total_cost: float) -> None:
        self._progress, self._total_cost = progress, total_cost
        self._started_cost = self._reported_fraction = 0.0

    def start_stage(self, cost: float) -> ProgressCallback:
        """Return the progress callback of the next stage, which has this `cost`."""
        completed_cost = self._started_cost
        self._started_cost += cost

        def report_progress(stage_fraction: float) -> None:
            fraction = (completed_cost + cost * min(stage_fraction, 1)) / self._total_cost
            self._reported_fraction = max(self._reported_fraction, fraction)
            if self._progress is not None:
                self._progress(min(self._reported_fraction, 1.0))

        return report_progress


class _StatisticsState(NamedTuple):
    statistics: PartialStatistics
    exclusions: ExclusionCounts
    recent_rows: RecentRowsState


class _StatisticsAccumulator:
    """Collects the consequents' sufficient statistics, the exclusion counts and the recent rows."""

    def __init__(
        self,
        adapter: NativeAdapter,
        core: _native.NativeModel,
        method: Auto,
        create_recent_rows: Callable[[], RecentRows],
    ) -> None:
        self._adapter = adapter
        self.statistics = _native.SufficientStatistics(core, method)
        self.recent_rows = create_recent_rows()
        self.exclusions = ExclusionCounts([0] * len(adapter.schema.features), 0)

    def add(self, batch: pl.DataFrame, start_index: int) -> None:
        self._add_exclusions(self.statistics.add(self._adapter.build_training_batch(batch)))
        self.recent_rows.add(batch)

    def get_state(self) -> _StatisticsState:
        return _StatisticsState(
            self.statistics.get_state(), self.exclusions, self.recent_rows.get_state()
        )

    def merge(self, state: _StatisticsState) -> None:
        self.recent_rows.merge(state.recent_rows)
        self.statistics.merge(state.statistics)
        self._add_exclusions(state.exclusions)

    def _add_exclusions(self, increment: ExclusionCounts) -> None:
        self.exclusions = ExclusionCounts(
            np.add(self.exclusions.out_of_range_counts, increment.out_of_range_counts).tolist(),
            self.exclusions.outlier_count + increment.outlier_count,
        )
