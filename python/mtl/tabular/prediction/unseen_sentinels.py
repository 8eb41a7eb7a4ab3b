"""Detection of sentinels that did not occur in a model's training rows."""

from collections.abc import Callable, Iterator

import numpy as np

from mtl import _native
from mtl.tabular.schema import BoolArray, Diagnostics, Float64Array

# Fewer repetitions may be one what-if scenario that is predicted for several units.
_MIN_SENTINEL_ROWS = 10


def find_unseen_sentinels(
    core: _native.NativeModel, diagnostics: Diagnostics, get_values: Callable[[int], Float64Array]
) -> Iterator[tuple[int, BoolArray]]:
    """Yield the index and row mask of each feature with an isolated, atypical repeated value."""
    for feature_index, extrapolated_count in enumerate(diagnostics.extrapolated_by_column):
        if extrapolated_count >= _MIN_SENTINEL_ROWS:
            low, high = core.get_encoding().typical_ranges[feature_index]
            values = get_values(feature_index)
            sentinels = [
                candidate.value
                for candidate in _native.find_isolated_values(values)
                if candidate.row_count >= _MIN_SENTINEL_ROWS and not low <= candidate.value <= high
            ]
            if sentinels:
                yield feature_index, np.isin(values, sentinels)
