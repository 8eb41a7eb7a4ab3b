"""The native grey relational analysis, compared with its formula in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mtl
from mtl import _native


def compute_reference_grades(x, y):
    columns = np.column_stack([x, y])
    normalised = (columns - columns.min(0)) / np.ptp(columns, axis=0)
    differences = abs(normalised[:, :-1] - normalised[:, -1:])
    offset = differences.max() / 2
    return ((differences.min() + offset) / (differences + offset)).mean(0)


def test_batches_of_interleaved_tasks_match_reference_grades():
    rng = np.random.default_rng(0)
    x = np.asfortranarray(rng.normal(size=(100_000, 3)))
    y = x[:, 0] + x[:, 1] ** 2
    # Task 2 has no rows.
    task_indices = rng.integers(2, size=len(x), dtype=np.uint32)
    analysis, grades = _native.GreyAnalysis(3, 3), None
    while grades is None:
        for batch in (slice(0, 10), slice(10, None)):
            analysis.add_batch(task_indices[batch], x[batch], y[batch])
        grades = analysis.finish_pass()

    for task_index in range(2):
        mask = task_indices == task_index
        assert_allclose(grades[task_index], compute_reference_grades(x[mask], y[mask]))
    assert np.isnan(grades[2]).all()
    mean_grades = grades.mean(1)
    expected_weights = [*mean_grades[:2] / mean_grades[:2].sum(), 0]
    assert_allclose(_native.compute_grey_weights(mean_grades), expected_weights)


def test_batch_with_wrong_feature_count_is_rejected():
    with pytest.raises(mtl.MtlError, match="features has 2 columns, expected 3"):
        _native.GreyAnalysis(1, 3).add_batch(np.zeros(1, np.uint32), np.zeros((1, 2)), np.zeros(1))
