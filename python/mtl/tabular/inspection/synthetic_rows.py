"""Synthetic rows with the distribution of the training rows, of which a model has only statistics.

Rows are sampled from a Gaussian mixture with one component per rule. A linear map gives them the
covariance of the training rows, and quantile mapping then gives each input its marginal
distribution.
"""

import math

import numpy as np

from mtl import _native
from mtl.tabular.schema import (
    Float64Array,
    FloatMatrix,
    NetworkParameters,
    Schema,
    get_level_inputs,
)

# The covariance of a smaller sample is too noisy to correct.
_MIN_SAMPLE_SIZE = 1024
# A feature is treated as an integer if over this fraction of its quantiles are integers. It is
# below 1 because some training values may have been imputed.
_MIN_INTEGER_FRACTION = 0.9


def sample_synthetic_rows(
    schema: Schema, core: _native.NativeModel, row_count: int, seed: int = 0
) -> Float64Array:
    """Return (`row_count`, features) raw values in the format of `Model.predict_array`."""
    network, encoding = core.get_parameters(), core.get_encoding()
    mixture_weights = network.coverage.astype(np.float64) + 1e-12
    mixture_weights /= mixture_weights.sum()
    rng, sample_size = np.random.default_rng(seed), max(row_count, _MIN_SAMPLE_SIZE)
    rule_indices = rng.choice(len(mixture_weights), sample_size, p=mixture_weights)
    noise = rng.standard_normal((sample_size, network.means.shape[1]))
    samples = (network.means[rule_indices] + network.standard_deviations[rule_indices] * noise).T
    samples = _match_covariance(samples, _compute_training_covariance(network))[:, :row_count]

    input_means, level_inputs = mixture_weights @ network.means, get_level_inputs(schema, encoding)
    columns = []
    for feature_index, (feature, input_slice) in enumerate(schema.input_slices):
        centre, gain = encoding.centre[feature_index], encoding.gain[feature_index]
        scale = 1 / gain if gain else 0.0
        inputs = samples[input_slice]
        quantiles = centre + scale * network.quantiles[input_slice].astype(np.float64)
        if feature.effects:
            effects = _map_to_quantiles(inputs, quantiles)[0]
            values = _find_nearest_levels(effects, level_inputs[feature.name][:, 0])
        elif feature.levels is not None:
            values = _assign_levels(inputs, centre + scale * input_means[input_slice])
        elif feature.period is not None:
            angles = _compute_phases(inputs, quantiles) * feature.period
            values = _remove_rounding_error(angles, feature.period * 10)
        elif encoding.knee[feature_index]:
            values = encoding.invert_symlog(feature_index, _map_to_quantiles(inputs, quantiles)[0])
        else:
            values = _map_to_quantiles(inputs, quantiles)[0]
            integer_fraction = np.mean(_remove_rounding_error(quantiles, scale) % 1 == 0)
            is_integer = scale > 1 and integer_fraction > _MIN_INTEGER_FRACTION
            values = values.round() if is_integer else _remove_rounding_error(values, scale)
        columns.append(values)
    return np.column_stack(columns)


def _compute_training_covariance(network: NetworkParameters) -> Float64Array:
    """Return the inputs' covariance. Each imputer regression gives one row of its inverse."""
    slopes = network.imputer_slopes
    residual_sds = np.maximum(network.imputer_residual_sds.astype(np.float64), 1e-6)
    scaled_precision = (np.eye(len(slopes)) - slopes) * residual_sds / residual_sds[:, None]
    scaled_covariance = _compute_matrix_power((scaled_precision + scaled_precision.T) / 2, -1)
    return scaled_covariance * np.outer(residual_sds, residual_sds)


def _match_covariance(samples: Float64Array, covariance: Float64Array) -> Float64Array:
    """Transform (inputs, rows) `samples` to have `covariance`, by the optimal transport map."""
    mean, root = samples.mean(axis=1, keepdims=True), _compute_matrix_power(covariance, 0.5)
    centred = samples - mean
    sample_covariance = centred @ centred.T / samples.shape[1]
    transport_map = root @ _compute_matrix_power(root @ sample_covariance @ root, -0.5) @ root
    return np.asarray(mean + transport_map @ centred)


def _compute_matrix_power(matrix: Float64Array, exponent: float) -> Float64Array:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return np.asarray(eigenvectors * np.maximum(eigenvalues, 1e-12) ** exponent @ eigenvectors.T)


def _map_to_quantiles(samples: Float64Array, quantiles: FloatMatrix) -> Float64Array:
    """Replace each of the (inputs, rows) `samples` by its input's quantile of the same rank."""
    result, quantile_count, row_count = np.empty_like(samples), quantiles.shape[1], samples.shape[1]
    positions = (np.arange(row_count) + 0.5) * (quantile_count - 1) / row_count
    sort_orders = samples.argsort(axis=1)
    for values, order, input_quantiles in zip(result, sort_orders, quantiles, strict=True):
        # A discrete input, such as a weekday, must not be interpolated.
        if np.count_nonzero(np.diff(input_quantiles)) > quantile_count // 4:
            values[order] = np.interp(positions, np.arange(quantile_count), input_quantiles)
        else:
            values[order] = input_quantiles[positions.round().astype(int)]
    return result


def _remove_rounding_error(values: Float64Array, scale: float) -> Float64Array:
    """Round to five significant digits of `scale`, which restores integers stored as float32."""
    return values.round(4 - math.floor(math.log10(scale))) if scale > 0 else values


def _compute_phases(samples: Float64Array, quantiles: Float64Array) -> Float64Array:
    """Return phases from 0 to 1 for sines and cosines that need not lie on the unit circle."""
    sines, cosines = _map_to_quantiles(samples, quantiles)
    absolute_angles = abs(np.arctan2(sines, cosines))
    # Projection onto the circle changes the distribution of the cosines, so they are mapped again.
    cosines = _map_to_quantiles(-absolute_angles[None], quantiles[1:])[0]
    return np.asarray(np.copysign(np.arccos(cosines.clip(-1, 1)), sines) / math.tau % 1)


def _find_nearest_levels(values: Float64Array, level_effects: Float64Array) -> Float64Array:
    """Return, for each of `values`, the index of the nearest of `level_effects`."""
    order = level_effects.argsort()
    midpoints = (level_effects[order][1:] + level_effects[order][:-1]) / 2
    return np.asarray(order[midpoints.searchsorted(values)], np.float64)


def _assign_levels(scores: Float64Array, frequencies: Float64Array) -> Float64Array:
    """Return a level index for each row of (levels, rows) `scores`, matching `frequencies`.

    In ascending order of frequency, each level gets the unassigned rows with its highest scores.
    """
    row_count = scores.shape[1]
    row_levels, frequencies = np.full(row_count, np.nan), np.maximum(frequencies, 1e-9)
    order = frequencies.argsort()
    cumulative_fractions = np.cumsum(frequencies[order]) / frequencies.sum()
    level_counts = np.diff(np.round(cumulative_fractions * row_count).astype(int), prepend=0)
    for level_index, level_count in zip(order, level_counts, strict=True):
        unassigned_indices = np.flatnonzero(np.isnan(row_levels))
        ranking = np.argsort(-scores[level_index, unassigned_indices])
        row_levels[unassigned_indices[ranking[:level_count]]] = level_index
    return row_levels
