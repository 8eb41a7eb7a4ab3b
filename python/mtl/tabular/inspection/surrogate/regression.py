"""Sparse least squares by forward selection.

The input is the Gram matrix of a design whose columns are [1, basis functions, target].
"""

from typing import NamedTuple

import numpy as np

from mtl.tabular.schema import Float64Array, IndexArray

MAX_TERMS = 3
# The minimum fraction of a column's variance that the selected columns must leave unexplained.
# A nearly collinear column would only produce large coefficients that cancel.
_COLLINEARITY_TOLERANCE = 0.01


class SelectionPath(NamedTuple):
    """The steps of forward selection for a batch of regression problems."""

    errors: Float64Array
    """The (problems, 1 + `MAX_TERMS`) sums of squared errors, starting with the intercept only."""
    column_indices: IndexArray
    """The (problems, `MAX_TERMS`) columns, in the order of their selection."""


def run_forward_selection(
    grams: Float64Array, forced_columns: tuple[int, ...] = ()
) -> SelectionPath:
    """Greedily select `MAX_TERMS` columns for each of the (problems, columns, columns) `grams`.

    The first steps select `forced_columns`. Each later step minimizes the squared error.
    """
    problem_indices = np.arange(len(grams))
    row_counts = np.maximum(grams[:, :1, 0], 1e-9)
    # The columns of a Cholesky factor, pivoted on the intercept and then on each selected column.
    cholesky_columns = [grams[:, 0] / np.sqrt(row_counts)]
    variances = np.einsum("lii->li", grams) - cholesky_columns[0] ** 2
    covariances = grams[:, -1] - cholesky_columns[0] * cholesky_columns[0][:, -1:]
    min_variances = _COLLINEARITY_TOLERANCE * variances + 1e-8 * row_counts
    errors, selections = [variances[:, -1].copy()], []
    for step in range(MAX_TERMS):
        # An infinite variance gives a collinear column a gain of 0.
        candidate_variances = np.where(variances > min_variances, variances, np.inf)[:, :-1]
        gains = covariances[:, :-1] ** 2 / candidate_variances
        if step < len(forced_columns):
            pivots = np.full(len(grams), forced_columns[step])
        else:
            pivots = gains.argmax(axis=1)
        residual_column = grams[problem_indices, pivots] - sum(
            column * column[problem_indices, pivots, None] for column in cholesky_columns
        )
        new_column = residual_column / np.sqrt(candidate_variances[problem_indices, pivots, None])
        cholesky_columns.append(new_column)
        variances = variances - new_column**2
        covariances = covariances - new_column * new_column[:, -1:]
        errors.append(variances[:, -1])
        selections.append(pivots)
    return SelectionPath(np.column_stack(errors), np.column_stack(selections))


def select_columns(
    gram: Float64Array, min_gain: float, exclusive_groups: list[list[int]]
) -> list[int]:
    """Return the columns of one sparse regression, with at most one from each exclusive group.

    Each column must reduce the squared error by `min_gain`.
    """
    selected_columns = _select_unconstrained_columns(gram, min_gain)
    for group in exclusive_groups:
        other_columns = [column for column in selected_columns if column not in group]
        if len(other_columns) < len(selected_columns) - 1:
            # Keep the group's best column, zero the others, and repeat the selection.
            subsets = np.array([[0, *other_columns, column, len(gram) - 1] for column in group])
            errors = run_forward_selection(gram[subsets[:, :, None], subsets[:, None]]).errors
            excluded_columns = np.delete(group, errors[:, -1].argmin())
            gram = gram.copy()
            gram[excluded_columns] = gram[:, excluded_columns] = 0
            return select_columns(gram, min_gain, exclusive_groups)
    return selected_columns


def _select_unconstrained_columns(gram: Float64Array, min_gain: float) -> list[int]:
    path = run_forward_selection(gram[None])
    # An early column was selected without the later ones, so each is reselected given the others.
    for _ in range(MAX_TERMS):
        candidate_path = run_forward_selection(gram[None], tuple(path.column_indices[0, 1:]))
        if candidate_path.errors[0, -1] <= path.errors[0, -1] * (1 + 1e-9):
            path = candidate_path
    # A last run orders these columns by gain, and the path is truncated at its penalized minimum.
    subset = np.unique([0, *path.column_indices[0], len(gram) - 1])
    path = run_forward_selection(gram[np.ix_(subset, subset)][None])
    term_count = int(np.argmin(path.errors[0] + min_gain * np.arange(MAX_TERMS + 1)))
    return [int(column) for column in subset[path.column_indices[0, :term_count]]]
