"""Migration of the arrays of older model files. A migration does not change predictions."""

from statistics import NormalDist

import numpy as np

from mtl.errors import MtlError
from mtl.model_file import Arrays
from mtl.tabular.schema import Float32Array

_NOISE_BIN_COUNT = 16
_QUANTILE_COUNT = 256
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745
_NORMAL_KURTOSIS = 3.0
_INVERSE_GOLDEN_RATIO = 0.618034


def migrate_version_1(arrays: Arrays) -> Arrays:
    """Return `arrays` of format 1, with the additional arrays of format 2."""
    try:
        # An empty array can have a huge dimension, which must not size the new arrays.
        nonempty = {name: array for name, array in arrays.items() if array.size}
        rule_count, input_count = nonempty["network.centres"].shape
        target_count = len(nonempty["network.consequents"])
        new_arrays = {
            "encoder.usual": nonempty["encoder.features"][:, 2:4],
            "encoder.effects": np.zeros(0, np.float32),
            "network.log_weights": np.zeros(rule_count, np.float32),
            "intervals.signed": _symmetrize_scores(nonempty["intervals.scores"]),
            "intervals.edges": np.zeros((input_count, 2), np.float32),
            "intervals.slopes": np.broadcast_to(np.float32(0), (target_count, input_count)),
        }
        if (size := nonempty["intervals.sides"].size) < (min_size := target_count * input_count):
            raise ValueError(f"intervals.sides has {size} values, expected at least {min_size}")
        if (shape := nonempty["fills.slopes"].shape) != (expected := (input_count, input_count)):
            raise ValueError(f"fills.slopes has shape {shape}, expected {expected}")
        new_arrays["summaries.quantiles"] = _estimate_input_quantiles(nonempty)
        if "penalties.noise" in arrays:
            new_arrays |= _build_outlier_arrays(nonempty, target_count)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise MtlError(f"an array is missing or has the wrong shape ({error})") from error
    return arrays | new_arrays


def _symmetrize_scores(absolute_scores: Float32Array) -> Float32Array:
    """Return the quantiles of signed conformal scores, assuming a symmetric distribution."""
    return np.hstack([-absolute_scores[:, ::-2], absolute_scores[:, 1::2]])


def _estimate_input_quantiles(arrays: Arrays) -> Float32Array:
    """Estimate each input's quantiles from the Gaussian mixture of the rule statistics."""
    probabilities = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    cumulative_coverage = np.cumsum(arrays["summaries.coverage"])
    rule_indices = cumulative_coverage[:-1].searchsorted(probabilities * cumulative_coverage[-1])
    # A golden-ratio sequence samples each rule's distribution with low discrepancy.
    z_scores = np.array(
        [
            [NormalDist().inv_cdf(_INVERSE_GOLDEN_RATIO * index % 1)]
            for index in range(1, _QUANTILE_COUNT + 1)
        ]
    )
    means, standard_deviations = arrays["summaries.means"], arrays["summaries.spreads"]
    samples = means[rule_indices] + z_scores * standard_deviations[rule_indices]
    return np.asarray(np.sort(samples.clip(*arrays["fills.ranges"].T).T), np.float32)


def _build_outlier_arrays(arrays: Arrays, target_count: int) -> Arrays:
    """Return the outlier filter of `adapt` for objective "normal", the only one of format 1."""
    variance = np.abs(arrays["penalties.noise"][:, :1])
    median_residual = _NORMAL_MEDIAN_ABSOLUTE_DEVIATION * np.sqrt(variance)
    ones = np.ones_like(variance)
    noise_columns = [-ones, ones, median_residual, _NORMAL_KURTOSIS * ones]
    noise_columns += [median_residual] * _NOISE_BIN_COUNT + [variance] * _NOISE_BIN_COUNT
    lower_bounds = arrays["network.scales"][:-target_count, 2]
    float_max = np.full(len(lower_bounds), np.finfo(np.float64).max)
    return {
        "outliers.objective": np.ones(1),
        "outliers.noise": np.hstack(noise_columns),
        "outliers.guards": np.column_stack([-float_max, float_max, lower_bounds]),
    }
