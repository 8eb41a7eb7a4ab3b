"""Error metrics by task and period, and the batch machinery that event detection shares."""

from mtl.tabular.metrics.external_sort import ColumnArrays, ExternalSorter, UnitIndex
from mtl.tabular.metrics.leave_one_out import compute_leave_one_out_medians
from mtl.tabular.metrics.metric_accumulator import MetricAccumulator
from mtl.tabular.metrics.nonnegative_targets import is_nonnegative_target
from mtl.tabular.metrics.periods import format_periods, get_datetime_expression
from mtl.tabular.metrics.run_lengths import Runs, compute_prefix_sums, expand_ranges
from mtl.tabular.metrics.sampling_interval import (
    compute_row_durations,
    estimate_row_duration,
    parse_rate_period,
)
from mtl.tabular.metrics.scored_batches import ScoredBatch, ScoredBatches
from mtl.tabular.metrics.scoring import ScoreResult, compute_scores, evaluate_table
from mtl.tabular.metrics.unit_ranking import TargetResiduals
