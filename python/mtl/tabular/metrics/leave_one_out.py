"""Leave-one-out medians, which compare each unit with the other units."""

import numpy as np
import polars as pl

from mtl.tabular.schema import Float64Array


def compute_leave_one_out_medians(values: Float64Array) -> Float64Array:
    """Return, for each element of a (units, periods) array, the median of the other units.

    NaN values are ignored. A median that included the unit itself would be biased towards a faulty
    unit, and would understate its fault.
    """
    if not len(values):
        return values
    sorted_values, is_present = np.sort(values, axis=0), ~np.isnan(values)
    count = is_present.sum(axis=0)

    def get_order_statistic(rank: np.ndarray) -> Float64Array:
        return np.take_along_axis(sorted_values, rank.clip(0, len(values) - 1)[None], axis=0)

    def get_leave_one_out_statistic(rank: np.ndarray) -> Float64Array:
        # Removing an element at or below `rank` shifts the next order statistic into that rank.
        statistic = get_order_statistic(rank)
        return np.where(values <= statistic, get_order_statistic(rank + 1), statistic)

    lower_middle = get_leave_one_out_statistic(count // 2 - 1)
    upper_middle = get_leave_one_out_statistic((count - 1) // 2)
    overall_median = (get_order_statistic((count - 1) // 2) + get_order_statistic(count // 2)) / 2
    medians = np.where(is_present, (lower_middle + upper_middle) / 2, overall_median)
    return np.where(count - is_present > 0, medians, np.nan)


def compute_grouped_leave_one_out_medians(values: pl.Series, groups: pl.Series) -> pl.Series:
    """Return, for each of `values`, the median of the others in its group, or null if none."""
    if values.is_empty():
        return values
    group_indices = groups.rank("dense").alias("group") - 1
    positions = group_indices.to_frame().select(pl.int_range(pl.len()).over("group")).to_series()
    coordinates = positions.to_numpy(), group_indices.to_numpy()
    matrix = np.full([indices.max() + 1 for indices in coordinates], np.nan)
    matrix[coordinates] = values.to_numpy()
    return pl.Series(compute_leave_one_out_medians(matrix)[coordinates], nan_to_null=True)
