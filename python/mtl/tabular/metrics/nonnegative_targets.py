"""Detection of non-negative targets, such as power, as opposed to targets such as temperature."""

from collections.abc import Iterable

import numpy as np

from mtl.tabular.schema import Float64Array

# Values may be negative by this fraction of the mean, such as the standby consumption of a turbine.
_NEGATIVE_TOLERANCE = 0.15
# The maximum fraction of the values that may be below that tolerance.
_MAX_NEGATIVE_FRACTION = 0.01


def is_nonnegative_target(batches: Iterable[Float64Array], mean: float) -> bool:
    """Return whether the values are on a ratio scale, on which stops and percentages exist."""
    negative_count = value_count = 0
    for values in batches:
        negative_count += int(np.count_nonzero(values <= -_NEGATIVE_TOLERANCE * mean))
        value_count += int(np.count_nonzero(~np.isnan(values)))
    return negative_count < _MAX_NEGATIVE_FRACTION * value_count
