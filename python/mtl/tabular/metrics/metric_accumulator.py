"""Error metrics from sums that are accumulated over batches."""

from collections.abc import Sequence
from itertools import starmap

import numpy as np
import polars as pl
from numpy.typing import NDArray

type _Sums = dict[str, NDArray[np.float64]]


class MetricAccumulator:
    """The running sums of one target's errors, for each group of rows.

    Sums are taken in row order, because Polars' grouped sums depend on its thread count.
    """

    def __init__(self, quantiles: Sequence[float] = ()) -> None:
        self._quantiles = quantiles
        self._keys: pl.DataFrame | None = None
        self._sums: _Sums = {}

    def add(self, keys: pl.DataFrame, actual: pl.Series, outputs: Sequence[pl.Series]) -> None:
        """Add a batch: its group `keys`, and one target's `actual` values and output columns."""
        y, predicted, *bounds = (values.to_numpy() for values in (actual, *outputs))
        with np.errstate(over="ignore", invalid="ignore"):
            error = predicted - y
            sums = {"actual": y, "predicted": predicted, "error": error}
            sums |= {"squared": error * error, "absolute": np.abs(error)}
            if levels := self._quantiles:
                # The quantile columns follow any interval bounds.
                residuals = [y - bounds.pop() for _ in levels][::-1]
                losses = [
                    residual * (level - (residual < 0))
                    for level, residual in zip(levels, residuals, strict=True)
                ]
                sums["pinball"] = np.sum(losses, axis=0) / len(levels)
        if bounds:
            lower, upper = bounds
            sums["covered"] = ((lower <= y) & (y <= upper)).astype(np.float64)
        is_scored = np.isfinite(error)
        if not is_scored.all():
            sums = {name: np.where(is_scored, values, 0.0) for name, values in sums.items()}
        sums |= {"rows": is_scored.astype(np.float64), "total_squares": np.zeros(len(error))}
        keys, sums = _sum_by_key(keys, sums)
        if self._keys is not None:
            combined = {name: np.concatenate([self._sums[name], sums[name]]) for name in sums}
            keys, sums = _sum_by_key(pl.concat([self._keys, keys]), combined)
        self._keys, self._sums = keys, sums

    def to_frame(self) -> pl.DataFrame:
        """Return the metrics of each group, which are null if it has no scored row."""
        assert self._keys is not None
        sums = self._keys.with_columns(starmap(pl.Series, self._sums.items()))
        row_count, total_squares = pl.when(pl.col("rows") > 0).then("rows"), pl.col("total_squares")
        # Rounding in the mean gives a constant target a tiny variance, for which R² is undefined.
        mean = pl.col("actual") / row_count
        has_variance = (total_squares / row_count).sqrt() > 1e-12 * mean.abs()
        metrics = {
            "rmse": (pl.col("squared") / row_count).sqrt(),
            "mae": pl.col("absolute") / row_count,
            "r2": pl.when(has_variance).then(1 - pl.col("squared") / total_squares),
            "bias": pl.col("error") / row_count,
        }
        if "covered" in self._sums:
            metrics["coverage"] = pl.col("covered") / row_count
        if self._quantiles:
            metrics["pinball"] = pl.col("pinball") / row_count
        rows = pl.col("rows").cast(pl.Int64)
        return sums.select(
            *self._keys.columns, rows, **metrics, actual="actual", predicted="predicted"
        )


def _sum_by_key(keys: pl.DataFrame, sums: _Sums) -> tuple[pl.DataFrame, _Sums]:
    """Return the distinct `keys`, and the total of `sums` for each."""
    groups = keys.with_row_index().group_by(keys.columns, maintain_order=True).agg("index")
    members = groups["index"].list
    group_indices = np.empty(keys.height, np.intp)
    if keys.height:
        row_indices = members.explode(empty_as_null=False)
        group_indices[row_indices] = np.repeat(np.arange(groups.height), members.len())

    def sum_groups(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.bincount(group_indices, values, groups.height).astype(np.float64)

    totals = {name: sum_groups(values) for name, values in sums.items()}
    # Merge centred sums of squares, because raw ones would cancel for a target near 1e9.
    with np.errstate(over="ignore", invalid="ignore"):
        mean_differences = _compute_means(sums) - _compute_means(totals)[group_indices]
        totals["total_squares"] += sum_groups(sums["rows"] * mean_differences**2)
    return groups.drop("index"), totals


def _compute_means(sums: _Sums) -> NDArray[np.float64]:
    return sums["actual"] / np.maximum(sums["rows"], 1)
