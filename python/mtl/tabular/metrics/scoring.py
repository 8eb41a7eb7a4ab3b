"""Evaluation of a model on a table, in batches."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import NamedTuple

import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count
from mtl.tabular.frames import Table, sort_naturally
from mtl.tabular.metrics.integrals import RateIntegrator
from mtl.tabular.metrics.leave_one_out import compute_grouped_leave_one_out_medians
from mtl.tabular.metrics.metric_accumulator import MetricAccumulator
from mtl.tabular.metrics.periods import get_datetime_expression, get_period_expression
from mtl.tabular.metrics.sampling_interval import parse_rate_period
from mtl.tabular.metrics.scored_batches import ScoredBatches
from mtl.tabular.prediction import Predictor
from mtl.tabular.schema import ExcludedRows, format_exclusions


class ScoreResult(NamedTuple):
    """The table of `Model.evaluate`, the number of rows read, and the rows that were not scored."""

    scores: pl.DataFrame
    row_count: int
    unscored: tuple[ExcludedRows, ...]
    warnings: list[str]
    """The messages about imputed and extrapolated rows."""


def evaluate_table(
    predictor: Predictor,
    table: Table,
    every: str | None = None,
    per: str | timedelta | None = None,
    *,
    include_sums: bool = False,
) -> pl.DataFrame:
    """Implement `Model.evaluate`. `include_sums` adds the sums even without `every` or `per`."""
    result = compute_scores(predictor, table, every, per, include_sums=include_sums)
    if result.row_count == 0:
        raise MtlError(f"{table.name} has no rows, expected at least one to score")
    causes = format_exclusions(result.unscored)
    if not result.scores["rows"].sum():
        raise MtlError(f"no row of {table.name} can be scored:{causes}")
    if result.unscored:
        emit_warning(f"of {format_count(result.row_count, 'row')}, some were not scored:{causes}")
    for message in result.warnings:
        emit_warning(message)
    return result.scores


def compute_scores(
    predictor: Predictor,
    table: Table,
    every: str | None = None,
    per: str | timedelta | None = None,
    *,
    include_sums: bool = False,
) -> ScoreResult:
    """Score `table` like `evaluate_table`, but return the exclusions instead of reporting them."""
    roles = predictor.schema.roles
    rate_period = None if per is None else parse_rate_period(per)
    time_keys = {} if every is None else {"period": get_period_expression(table, roles, every)}
    group_keys = ["unit", *time_keys]
    if rate_period:
        time_keys["time"] = get_datetime_expression(table, roles, "sums of a rate")
    batches = ScoredBatches(predictor, table, **time_keys)
    targets = batches.targets
    accumulators = {target: MetricAccumulator(predictor.mode.quantiles) for target in targets}
    with ExitStack() as stack:
        integrators = {
            target: stack.enter_context(RateIntegrator(len(targets)))
            for target in targets
            if rate_period
        }
        for batch in batches:
            for target, actual in batch.actual.items():
                if rate_period:
                    integrators[target].add_batch(batch.keys, actual, batch.outputs[target][0])
                    actual = actual.set(batch.keys["time"].is_null(), None)
                accumulators[target].add(batch.keys[group_keys], actual, batch.outputs[target])
        frames = {target: accumulator.to_frame() for target, accumulator in accumulators.items()}
        for target, integrator in integrators.items():
            if rate_period and integrator.row_count:
                key_schema = frames[target][group_keys].schema
                integrals = integrator.compute_integrals(key_schema, rate_period, table.name)
                frames[target] = frames[target].update(integrals, on=group_keys)

    scores = pl.concat(frame.with_columns(target=pl.lit(name)) for name, frame in frames.items())
    scores = _sort_scores(scores, group_keys, roles.targets)
    has_sums = time_keys or include_sums
    scores = _add_ratios(scores) if has_sums else scores.drop("actual", "predicted")
    log = batches.log
    return ScoreResult(scores, log.row_count, batches.unscored, log.format_accuracy_warnings())


def _sort_scores(
    scores: pl.DataFrame, group_keys: Sequence[str], targets: Sequence[str]
) -> pl.DataFrame:
    """Sort by unit, target and period, and drop the groups of rows that lack a key."""
    unit, target = pl.col("unit"), pl.col("target")
    order = [unit.cast(pl.Enum(sort_naturally(scores["unit"].drop_nulls().unique())))]
    order += [target.cast(pl.Enum(targets)), *map(pl.col, group_keys[1:])]
    scores = scores.filter((pl.col("rows") > 0) | unit.is_not_null()).sort(order, nulls_last=True)
    scores = scores.select(unit, target, pl.exclude("unit", "target"))
    return scores.drop_nulls("period") if "period" in group_keys else scores


def _add_ratios(scores: pl.DataFrame) -> pl.DataFrame:
    scores = scores.with_columns(ratio=_divide_or_null(pl.col("actual"), pl.col("predicted")))
    groups = scores.select(pl.selectors.by_name("target", "period", require_all=False)).to_struct()
    peer_ratio = pl.lit(compute_grouped_leave_one_out_medians(scores["ratio"], groups))
    return scores.with_columns(relative=_divide_or_null(pl.col("ratio"), peer_ratio))


def _divide_or_null(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    return pl.when(denominator != 0).then(numerator / denominator)
