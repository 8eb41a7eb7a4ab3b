"""Ranking of units by the difference between their residuals and those of the other units."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from mtl.tabular.metrics.leave_one_out import compute_grouped_leave_one_out_medians
from mtl.tabular.metrics.nonnegative_targets import is_nonnegative_target

_MAX_PERIODS = 52
_MIN_ROWS_PER_PERIOD = 5
# The smallest practically significant difference, as a fraction of the target's standard deviation.
_MIN_EFFECT_SIZE = 0.03
# Units whose mean predictions differ by more than this factor cannot share the axis of a chart.
_MAX_SCALE_RATIO = 5


@dataclass(frozen=True)
class TargetResiduals:
    """The rows and scores of one target."""

    rows: pl.DataFrame
    """The columns `unit`, `time`, `actual` and `predicted`, possibly for a sample of the table."""
    scores: pl.DataFrame
    """The result of `evaluate_table` for the whole table, including the sums."""

    @cached_property
    def period_edges(self) -> pl.Series:
        """The boundaries of equally long periods. Empty if there are not two distinct times."""
        time = self.rows["time"].drop_nulls()
        rows_per_period = _MIN_ROWS_PER_PERIOD * self.rows["unit"].n_unique()
        period_count = min(len(time) // rows_per_period, _MAX_PERIODS)
        if time.n_unique() < 2:
            return time.clear()
        ticks = time.to_physical().cast(pl.Float64)
        edges = pl.linear_space(ticks.min(), ticks.max(), max(period_count, 2) + 1, eager=True)
        return edges.cast(time.dtype)

    @cached_property
    def period_residuals(self) -> pl.DataFrame:
        """The mean `residual`, actual minus predicted, of each `unit` and `period`."""
        rows = self.rows.drop_nulls("time")
        return (
            rows.with_columns(period=self.period_edges[1:-1].search_sorted(rows["time"]))
            .group_by("unit", "period", maintain_order=True)
            .agg(residual=(pl.col("actual") - pl.col("predicted")).mean())
        )

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether the target is on a ratio scale; see `is_nonnegative_target`."""
        actual = self.rows["actual"].to_numpy()
        return is_nonnegative_target([actual], float(actual.mean()))

    @cached_property
    def unit_scales(self) -> dict[str, float] | None:
        """The mean prediction of each unit, or None if the units can share the axis of a chart."""
        means = self.rows.drop_nulls("unit").group_by("unit").agg(pl.mean("predicted"))
        values = means["predicted"].to_numpy()
        if not (self.is_nonnegative and len(values)):
            return None
        return dict(means.rows()) if 0 < _MAX_SCALE_RATIO * values.min() < values.max() else None

    @cached_property
    def ranking(self) -> pl.DataFrame:
        """Each unit's difference (`gap`) from the others in ascending order, with its `margin`.

        The difference is `relative` minus 1 for a non-negative target, and is otherwise in the
        target's units. `below` and `above` are true if it is significant.
        """
        scale = pl.col("predicted").mean() if self.is_nonnegative else pl.lit(1.0)
        scales = self.rows.group_by("unit").agg(scale=scale)
        scores = self.scores.drop_nulls("unit")
        if self.is_nonnegative:
            differences = scores["relative"] - 1
        else:
            bias = scores["bias"]
            differences = compute_grouped_leave_one_out_medians(bias, scores["target"]) - bias
        min_effects = self.rows.group_by("unit").agg(min_effect=_MIN_EFFECT_SIZE * pl.std("actual"))
        ranking = scores.select("unit", gap=differences.fill_nan(None))
        for unit_values in (self._compute_margins(scales), scales, min_effects):
            ranking = ranking.join(unit_values, "unit", "left", maintain_order="left")
        gap = pl.col("gap")
        threshold = pl.max_horizontal("margin", pl.col("min_effect") / pl.col("scale"))
        is_significant = (pl.col("margin").is_not_null() & (gap.abs() > threshold)).fill_null(False)
        ranking = ranking.select(
            "unit",
            gap,
            "margin",
            below=is_significant & (gap < 0),
            above=is_significant & (gap > 0),
        )
        return ranking.sort("gap", nulls_last=True, maintain_order=True)

    def _compute_margins(self, scales: pl.DataFrame) -> pl.DataFrame:
        """Return 95% margins from the period means, because consecutive rows are correlated."""
        from scipy import special

        periods = self.period_residuals.join(scales, "unit", maintain_order="left")
        residuals = periods["residual"] / periods["scale"]
        peer_residuals = compute_grouped_leave_one_out_medians(residuals, periods["period"])
        errors = (
            periods.select("unit", gap=residuals - peer_residuals)
            .drop_nulls("gap")
            .group_by("unit")
            .agg(standard_error=pl.std("gap") / pl.len().sqrt(), df=pl.len() - 1.0)
        )
        t_quantiles = pl.Series(special.stdtrit(errors["df"].to_numpy(), 0.975), nan_to_null=True)
        return errors.select("unit", margin=pl.col("standard_error") * t_quantiles)
