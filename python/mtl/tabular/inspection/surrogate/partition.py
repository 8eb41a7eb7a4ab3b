"""A greedy search for axis-aligned boxes, in each of which a sparse linear function fits the rows.

Each step applies the split that reduces the squared error most, and then optimizes the edges by
coordinate descent. At the maximum number of boxes, a local search follows: it splits one box and
merges two, while that reduces the error.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, pairwise, permutations
from typing import NamedTuple

import numpy as np

from mtl.tabular.inspection.surrogate.feature_bins import BinRange, CircularBins, FeatureBins
from mtl.tabular.inspection.surrogate.regression import run_forward_selection
from mtl.tabular.schema import Float64Array, IndexArray

_MAX_CONDITIONS = 3
# The minimum fraction of all rows in a box.
_MIN_ROW_FRACTION = 0.004
_MAX_EDGE_PASSES = 4
_MAX_MERGE_CANDIDATES = 3


class BinCondition(NamedTuple):
    """The condition that a feature is in `bin_range`."""

    feature_index: int
    bin_range: BinRange


type Box = tuple[BinCondition, ...]
"""A conjunction of conditions, sorted by feature index. The empty box contains all rows."""


class _BoxSplit(NamedTuple):
    gain: float
    """The reduction of the squared error."""
    children: list[Box]


class PartitionSearch:
    """The search over one set of rows.

    Args:
        feature_bins: The bins of every feature.
        bin_indices: By index of a feature that may be split, the bin index of each row.
        design: The matrix whose columns are [1, basis functions, target].
    """

    def __init__(
        self,
        feature_bins: Sequence[FeatureBins],
        bin_indices: dict[int, IndexArray],
        design: Float64Array,
    ) -> None:
        self._feature_bins, self._bin_indices, self._design = feature_bins, bin_indices, design
        # The search revisits the same boxes many times, so these results are memoized.
        self._get_cumulative_grams = cache(self._compute_cumulative_grams)
        self._get_error = cache(self._compute_error)
        self._get_best_split = cache(self._find_best_split)
        self._get_edge_errors = cache(self._compute_edge_errors)

    def find_boxes(self, max_boxes: int, min_gain: float) -> list[Box]:
        """Return at most `max_boxes` boxes. Each split reduces the squared error by `min_gain`."""
        boxes: list[Box] = [()]
        while len(boxes) < max_boxes and (split_boxes := self._apply_best_split(boxes, min_gain)):
            boxes = split_boxes
        for _ in range(max_boxes if len(boxes) == max_boxes > 1 else 0):
            split_boxes = self._apply_best_split(boxes, min_gain) or []
            merges = sorted(self._iter_merges(split_boxes), key=self._sum_errors)
            candidates = map(self._optimize_edges, merges[:_MAX_MERGE_CANDIDATES])
            best_boxes = min(candidates, key=self._sum_errors, default=boxes)
            if self._sum_errors(best_boxes) > self._sum_errors(boxes) - min_gain:
                break
            boxes = best_boxes
        return boxes

    def find_rows(self, box: Box) -> IndexArray:
        """Return the indices of the rows in `box`."""
        is_inside = np.ones(len(self._design), bool)
        for feature_index, bin_range in box:
            bin_count = self._feature_bins[feature_index].bin_count
            bin_offsets = (self._bin_indices[feature_index] - bin_range.start) % bin_count
            is_inside &= bin_offsets < self._count_bins(feature_index, bin_range)
        return np.flatnonzero(is_inside)

    def _apply_best_split(self, boxes: list[Box], min_gain: float) -> list[Box] | None:
        """Return `boxes` after the best split, or None if no split gains over `min_gain`."""
        split_boxes, best_gain = None, min_gain
        # A box's error is an upper bound of its gain, so boxes with small errors are not searched.
        for box in sorted(boxes, key=self._get_error, reverse=True):
            if self._get_error(box) > best_gain and self._get_best_split(box).gain > best_gain:
                best_gain, children = self._get_best_split(box)
                split_boxes = [other_box for other_box in boxes if other_box != box] + children
        return split_boxes and self._optimize_edges(split_boxes)

    def _find_best_split(self, box: Box) -> _BoxSplit:
        best_split, bin_ranges = _BoxSplit(-np.inf, []), dict(box)
        for feature_index in bin_ranges if len(box) == _MAX_CONDITIONS else self._bin_indices:
            bins = self._feature_bins[feature_index]
            if isinstance(bins, CircularBins) and feature_index not in bin_ranges:
                # Splitting a full circle requires two edges.
                starts, split_edges = np.triu_indices(bins.bin_count, 1)
                ends = starts
            else:
                bin_range = bin_ranges.get(feature_index, BinRange(0, bins.bin_count))
                edge_offsets = np.arange(1, self._count_bins(feature_index, bin_range))
                split_edges = (bin_range.start + edge_offsets) % bins.bin_count
                starts = np.full_like(split_edges, bin_range.start)
                ends = np.full_like(split_edges, bin_range.end)
            if not len(split_edges):
                continue
            child_errors = self._compute_range_errors(
                box, feature_index, np.r_[starts, split_edges], np.r_[split_edges, ends]
            )
            gains = self._get_error(box) - child_errors.reshape(2, -1).sum(axis=0)
            if gains[best_index := gains.argmax()] > best_split.gain:
                child_edges = (int(edges[best_index]) for edges in (starts, split_edges, ends))
                children = [
                    _replace_condition(box, feature_index, BinRange(start, end))
                    for start, end in pairwise(child_edges)
                ]
                best_split = _BoxSplit(gains[best_index], children)
        return best_split

    def _optimize_edges(self, boxes: list[Box]) -> list[Box]:
        """Move one edge at a time to its best position, until no edge moves."""
        for _ in range(_MAX_EDGE_PASSES):
            previous_boxes = boxes
            edges = {(index, bin_range.end) for box in boxes for index, bin_range in box}
            for feature_index, edge in sorted(edges):
                boxes = self._optimize_edge(boxes, feature_index, edge)
            if set(boxes) == set(previous_boxes):
                break
        return boxes

    def _optimize_edge(self, boxes: list[Box], feature_index: int, edge: int) -> list[Box]:
        """Move `edge` to the position that minimizes the total error of the boxes that share it."""
        ranges = {box: bin_range for box in boxes if (bin_range := dict(box).get(feature_index))}
        lower_ranges = {box: ranges[box] for box in ranges if ranges[box].end == edge}
        upper_ranges = {box: ranges[box] for box in ranges if ranges[box].start == edge}
        if not (lower_ranges and upper_ranges):
            return boxes
        # Every adjacent box must keep at least one bin.
        lower_bin_count, upper_bin_count = (
            min(self._count_bins(feature_index, bin_range) for bin_range in adjacent.values())
            for adjacent in (lower_ranges, upper_ranges)
        )
        shifts = np.arange(1 - lower_bin_count, upper_bin_count)
        candidate_edges = (edge + shifts) % self._feature_bins[feature_index].bin_count
        box_errors = [
            self._get_edge_errors(box, feature_index, edge)[candidate_edges]
            for box in lower_ranges | upper_ranges
        ]
        errors = np.sum(box_errors, axis=0)
        current_error = errors[lower_bin_count - 1]
        if errors.min() >= current_error:
            return boxes
        best_edge = int(candidate_edges[errors.argmin()])
        new_ranges = {box: BinRange(ranges[box].start, best_edge) for box in lower_ranges}
        new_ranges |= {box: BinRange(best_edge, ranges[box].end) for box in upper_ranges}
        return [
            _replace_condition(box, feature_index, new_ranges[box]) if box in new_ranges else box
            for box in boxes
        ]

    def _iter_merges(self, boxes: list[Box]) -> Iterator[list[Box]]:
        """Yield each partition that results from merging two adjacent `boxes`."""
        for pair in combinations(boxes, 2):
            if len(differing_conditions := set(pair[0]) ^ set(pair[1])) != 2:
                continue
            for lower, upper in permutations(differing_conditions):
                index = lower.feature_index
                if index == upper.feature_index and lower.bin_range.end == upper.bin_range.start:
                    union = BinRange(lower.bin_range.start, upper.bin_range.end)
                    is_full_range = union.start == union.end % self._feature_bins[index].bin_count
                    merged_box = _replace_condition(
                        pair[0], index, None if is_full_range else union
                    )
                    yield [merged_box, *(box for box in boxes if box not in pair)]

    def _count_bins(self, feature_index: int, bin_range: BinRange) -> int:
        bin_count = self._feature_bins[feature_index].bin_count
        return (bin_range.end - bin_range.start - 1) % bin_count + 1

    def _sum_errors(self, boxes: list[Box]) -> float:
        return sum(map(self._get_error, boxes))

    def _compute_error(self, box: Box) -> float:
        design = self._design[self.find_rows(box)]
        return float(run_forward_selection((design.T @ design)[None]).errors[0, -1])

    def _compute_edge_errors(self, box: Box, feature_index: int, edge: int) -> Float64Array:
        """Return the error of `box` for each position of its `edge`."""
        start, end = dict(box)[feature_index]
        edge_indices = np.arange(self._feature_bins[feature_index].bin_count)
        range_ends = (start, edge_indices) if end == edge else (edge_indices, end)
        return self._compute_range_errors(box, feature_index, *np.broadcast_arrays(*range_ends))

    def _compute_range_errors(
        self, box: Box, feature_index: int, starts: IndexArray, ends: IndexArray
    ) -> Float64Array:
        """Return the error of `box` for each bin range of a feature, or inf for too few rows."""
        outer_box = _replace_condition(box, feature_index, None)
        cumulative_grams = self._get_cumulative_grams(outer_box, feature_index)
        grams = cumulative_grams[ends] - cumulative_grams[starts]
        # These ranges of a circular feature wrap around.
        grams[ends < starts] += cumulative_grams[-1]
        has_enough_rows = grams[:, 0, 0] >= _MIN_ROW_FRACTION * len(self._design)
        return np.where(has_enough_rows, run_forward_selection(grams).errors[:, -1], np.inf)

    def _compute_cumulative_grams(self, box: Box, feature_index: int) -> Float64Array:
        """Return, for each `i`, the Gram matrix of the rows of `box` in the first `i` bins."""
        row_indices = self.find_rows(box)
        bin_indices = self._bin_indices[feature_index][row_indices]
        # NumPy uses radix sort for a stable sort of 16-bit integers.
        design = self._design[row_indices[bin_indices.astype(np.int16).argsort(kind="stable")]]
        bin_count, column_count = self._feature_bins[feature_index].bin_count, design.shape[1]
        grams = np.zeros((bin_count + 1, column_count, column_count))
        row_offsets = [0, *np.bincount(bin_indices).cumsum().tolist()]
        for gram_index, (start, end) in enumerate(pairwise(row_offsets), 1):
            np.dot(design[start:end].T, design[start:end], out=grams[gram_index])
        return grams.cumsum(axis=0)


def _replace_condition(box: Box, feature_index: int, bin_range: BinRange | None) -> Box:
    """Return `box` with a feature restricted to `bin_range`, or unrestricted if it is None."""
    conditions = [condition for condition in box if condition.feature_index != feature_index]
    if bin_range is not None:
        conditions.append(BinCondition(feature_index, bin_range))
    return tuple(sorted(conditions))
