"""Fitting of the surrogate to a model's predictions on synthetic rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import replace

import numpy as np

from mtl.tabular.inspection.rounding import floor_to_nice_number, round_to_precision
from mtl.tabular.inspection.rule_base import RuleBase
from mtl.tabular.inspection.surrogate.feature_bins import (
    BasisFunction,
    CategoricalBins,
    CircularBins,
    FeatureBins,
    NumericBins,
    TargetEncodedBins,
)
from mtl.tabular.inspection.surrogate.partition import Box, PartitionSearch
from mtl.tabular.inspection.surrogate.regression import select_columns
from mtl.tabular.inspection.surrogate.rule_set import (
    ConsequentTerm,
    PiecewiseLinearModel,
    SparseConsequent,
    SurrogateRule,
    SurrogateRuleSet,
)
from mtl.tabular.inspection.surrogate.unit_corrections import (
    RELATIVE_PRECISION,
    fit_unit_corrections,
)
from mtl.tabular.schema import Float64Array, IndexArray

type _PredictFunction = Callable[[Float64Array], Float64Array]

_TRAIN_ROW_COUNT = 4096
_VALIDATION_ROW_COUNT = 1024
SYNTHETIC_ROW_COUNT = _TRAIN_ROW_COUNT + _VALIDATION_ROW_COUNT
# The sizes of the subsamples that estimate the noise scale, the standard deviations of the basis
# functions, and the effect of each category level.
_NOISE_ROW_COUNT = 128
_SCALING_ROW_COUNT = 1024
_LEVEL_EFFECT_ROW_COUNT = 16
# The rules are fitted to the mean prediction of at most this many units.
_MAX_SAMPLED_UNITS = 32
# With more units than that, the corrections are fitted on only this many rows.
_CORRECTION_ROW_COUNT = 512
# Feature importances and level effects use the mean prediction of at most this many units.
_MAX_IMPORTANCE_UNITS = 4
_MAX_FEATURES = 12
_MAX_SEARCH_BASIS_FUNCTIONS = 40
# This many rows are duplicated uniformly along the most important feature, so that its sparse
# tails get rules too.
_OVERSAMPLED_ROW_COUNT = 256
# The half-width of the oversampled range, in standard deviations. A wider range would move rules
# away from the bulk of the rows.
_OVERSAMPLING_HALF_WIDTH = 4
# The fraction of the target's variance that a rule or a term must explain.
_MIN_GAIN = 2e-5
# Relative to a basis function's variance over all rows. It prevents a steep slope for a function
# that is nearly constant within a box.
_RIDGE_PENALTY = 0.003
# The candidate half-widths of a transition, as fractions of the feature's narrowest bin range. With
# at most 1/4, at least half of each range is outside the transitions.
_HALF_WIDTH_FRACTIONS = (1 / 4, 1 / 8, 1 / 16, 0)


def fit_rule_set(
    rule_base: RuleBase,
    points: Float64Array,
    unit_indices: IndexArray,
    target_index: int,
    max_rules: int,
) -> SurrogateRuleSet:
    """Fit the surrogate of one target on (`SYNTHETIC_ROW_COUNT`, features) `points`."""
    # The other unit indices in this function refer to `units`.
    units = [rule_base.schema.units[index] for index in unit_indices]
    trained_indices = np.flatnonzero(rule_base.can_predict(unit_indices, target_index))
    sampled_indices = _subsample_evenly(trained_indices, _MAX_SAMPLED_UNITS)

    def predict_units(points: Float64Array, indices: IndexArray) -> Float64Array:
        return rule_base.predict_points(points, [units[index] for index in indices], target_index)

    def predict_mean(points: Float64Array) -> Float64Array:
        indices = _subsample_evenly(trained_indices, _MAX_IMPORTANCE_UNITS)
        return np.asarray(predict_units(points, indices).mean(axis=0))

    train_points, validation_points = points[:_TRAIN_ROW_COUNT], points[_TRAIN_ROW_COUNT:]
    train_predictions = predict_units(train_points, sampled_indices)
    shared_model = _fit_piecewise_model(
        _build_feature_bins(rule_base, train_points, predict_mean, target_index),
        _rank_features(train_points, predict_mean),
        train_points,
        train_predictions.mean(axis=0),
        max_rules,
    )

    if len(trained_indices) > len(sampled_indices):
        train_points = train_points[:_CORRECTION_ROW_COUNT]
        train_predictions = predict_units(train_points, trained_indices)
    unit_predictions = np.full((len(units), len(train_points)), np.nan)
    unit_predictions[trained_indices] = train_predictions
    low, high = rule_base.get_bounds(unit_indices, target_index)
    corrections = fit_unit_corrections(shared_model, train_points, unit_predictions, low, high)

    expected = predict_units(validation_points, sampled_indices)
    actual = corrections(
        shared_model.compute_memberships(validation_points),
        shared_model.evaluate_consequents(validation_points),
        sampled_indices[:, None],
    )
    unit_mses, variance = ((actual - expected) ** 2).mean(axis=1), expected.var(axis=1).mean()
    is_varying = np.ptp(expected, axis=1).any()
    sampled_units = [units[index] for index in sampled_indices]
    return SurrogateRuleSet(
        target=rule_base.schema.targets[target_index],
        shared_model=shared_model,
        units=units,
        corrections=corrections,
        fidelity=float(1 - unit_mses.mean() / variance) if is_varying else 1.0,
        rmse=float(np.sqrt(unit_mses).mean()),
        noise_scale=rule_base.estimate_noise_scale(
            validation_points[:_NOISE_ROW_COUNT], sampled_units, target_index
        ),
    )


def _subsample_evenly(values: IndexArray, max_count: int) -> IndexArray:
    return values.take(np.unique(np.linspace(0, len(values) - 1, max_count).round().astype(int)))


def _build_feature_bins(
    rule_base: RuleBase, points: Float64Array, predict: _PredictFunction, target_index: int
) -> list[FeatureBins]:
    feature_bins: list[FeatureBins] = []
    for feature_index, feature in enumerate(rule_base.schema.features):
        name, levels, values = feature.name, feature.levels, points[:, feature_index]
        if feature.period:
            feature_bins.append(CircularBins.from_values(name, values, feature.period))
        elif levels is None:
            override_ranges = rule_base.compute_override_ranges(feature_index)
            knee = rule_base.encoding.knee[feature_index]
            feature_bins.append(NumericBins.from_values(name, values, override_ranges, knee))
        elif feature.effects:
            effects = rule_base.effects[name][:, min(target_index, feature.effects - 1)]
            feature_bins.append(TargetEncodedBins.from_values(name, values, levels, effects))
        else:
            effects = _compute_level_effects(points, predict, feature_index, len(levels))
            feature_bins.append(CategoricalBins.from_values(name, values, levels, effects))
    return feature_bins


def _compute_level_effects(
    points: Float64Array, predict: _PredictFunction, feature_index: int, level_count: int
) -> Float64Array:
    """Return the partial dependence of the prediction on each level of a categorical feature."""
    grid = np.tile(points[:_LEVEL_EFFECT_ROW_COUNT], (level_count, 1))
    grid[:, feature_index] = np.arange(len(grid)) // _LEVEL_EFFECT_ROW_COUNT
    return np.asarray(predict(grid).reshape(-1, _LEVEL_EFFECT_ROW_COUNT).mean(axis=1))


def _rank_features(points: Float64Array, predict: _PredictFunction) -> list[int]:
    """Return the indices of the top non-constant features, by descending permutation importance."""
    feature_count = points.shape[1]
    # The size of `samples` is quadratic in `feature_count`.
    row_count = min(256, max(2**22 // feature_count**2, 16))
    samples = np.tile(points[:row_count], (feature_count + 1, 1, 1))
    for feature_index, permuted_sample in enumerate(samples[1:]):
        permuted_sample[:, feature_index] = points[-row_count:, feature_index]
    predictions = predict(samples.reshape(-1, feature_count)).reshape(-1, row_count)
    importances = ((predictions[1:] - predictions[0]) ** 2).sum(axis=1)
    ranking = np.argsort(-importances, kind="stable").tolist()
    return [index for index in ranking if np.ptp(points[:, index])][:_MAX_FEATURES]


def _fit_piecewise_model(
    feature_bins: list[FeatureBins],
    feature_indices: list[int],
    points: Float64Array,
    y: Float64Array,
    max_rules: int,
) -> PiecewiseLinearModel:
    """Fit at most `max_rules` rules to `y`. `feature_indices` starts with the most important."""
    if not np.ptp(y):
        constant_rule = SurrogateRule((), SparseConsequent(float(f"{y[0]:.7g}")), coverage=1.0)
        return PiecewiseLinearModel(feature_bins, [constant_rule], {})
    original_count, top_bins = len(points), feature_bins[feature_indices[0]]
    if isinstance(top_bins, NumericBins) and top_bins.value_range and not top_bins.knee:
        values = points[:, feature_indices[0]]
        z_limits = np.array([-_OVERSAMPLING_HALF_WIDTH, _OVERSAMPLING_HALF_WIDTH])
        low, high = np.clip(values.mean() + values.std() * z_limits, *top_bins.value_range)
        order, grid = values.argsort(), np.linspace(low, high, _OVERSAMPLED_ROW_COUNT)
        duplicate_indices = order[values[order].searchsorted(grid)]
        points = np.vstack([points, points[duplicate_indices]])
        y = np.append(y, y[duplicate_indices])
    points = np.asfortranarray(points)

    bases = _list_basis_functions(feature_bins, feature_indices, points, fine_grid=False)
    design = _build_design(feature_bins, bases[:_MAX_SEARCH_BASIS_FUNCTIONS], points, y)
    design[:, 1:] -= design[:, 1:].mean(axis=0)
    design[:, 1:] /= np.maximum(design[:, 1:].std(axis=0), 1e-300)
    bin_indices = {
        index: feature_bins[index].assign_bins(points[:, index]) for index in feature_indices
    }
    search = PartitionSearch(feature_bins, bin_indices, design)
    rules = []
    for box in _sort_boxes(search.find_boxes(max_rules, _MIN_GAIN * len(y))):
        row_indices = search.find_rows(box)
        consequent = _fit_consequent(feature_bins, feature_indices, box, row_indices, points, y)
        coverage = np.count_nonzero(row_indices < original_count) / original_count
        rules.append(SurrogateRule(box, consequent, coverage))
    return _fit_transitions(PiecewiseLinearModel(feature_bins, rules, {}), points, y)


def _fit_transitions(
    model: PiecewiseLinearModel, points: Float64Array, y: Float64Array
) -> PiecewiseLinearModel:
    """Give each feature the widest transition whose squared error is within 1% of the minimum."""
    conditions = [condition for rule in model.rules for condition in rule.box]
    rule_outputs = model.evaluate_consequents(points)
    for feature_index in dict(conditions):
        min_width = min(
            model.feature_bins[feature_index].compute_width(condition.bin_range)
            for condition in conditions
            if condition.feature_index == feature_index
        )
        half_widths = [
            floor_to_nice_number(fraction * min_width) if fraction * min_width else 0.0
            for fraction in _HALF_WIDTH_FRACTIONS
        ]
        candidates = [
            replace(model, half_widths=model.half_widths | {feature_index: half_width})
            for half_width in half_widths
        ]
        candidate_residuals = (
            (candidate.compute_memberships(points) * rule_outputs).sum(axis=0) - y
            for candidate in candidates
        )
        errors = np.array([residuals @ residuals for residuals in candidate_residuals])
        model = candidates[np.argmax(errors <= 1.01 * errors.min())]
    return model


def _sort_boxes(boxes: list[Box]) -> list[Box]:
    """Sort by bin range, starting with the feature that occurs in the most boxes."""
    usage_counts = Counter(condition.feature_index for box in boxes for condition in box)
    feature_indices = sorted(usage_counts, key=lambda index: (-usage_counts[index], index))
    return sorted(boxes, key=lambda box: [dict(box).get(i, (0, 0)) for i in feature_indices])


def _list_basis_functions(
    feature_bins: Sequence[FeatureBins],
    feature_indices: list[int],
    points: Float64Array,
    *,
    fine_grid: bool,
) -> list[BasisFunction]:
    return [
        BasisFunction(index, parameter)
        for index in feature_indices
        for parameter in feature_bins[index].list_basis_parameters(
            points[:, index], fine_grid=fine_grid
        )
    ]


def _build_design(
    feature_bins: Sequence[FeatureBins],
    bases: list[BasisFunction],
    points: Float64Array,
    y: Float64Array,
) -> Float64Array:
    """Return the matrix whose columns are [1, `bases`, `y`]."""
    basis_columns = (
        feature_bins[feature_index].evaluate_basis(points[:, feature_index], parameter)
        for feature_index, parameter in bases
    )
    return np.column_stack([np.ones(len(y)), *basis_columns, y])


def _fit_consequent(
    feature_bins: Sequence[FeatureBins],
    feature_indices: list[int],
    box: Box,
    row_indices: IndexArray,
    points: Float64Array,
    y: Float64Array,
) -> SparseConsequent:
    """Fit a rounded consequent to the `row_indices` of `box`, independently of the other rules."""
    box_points, row_count, target_sd = points[row_indices], len(row_indices), float(y.std())
    bases = _list_basis_functions(feature_bins, feature_indices, box_points, fine_grid=True)
    design = _build_design(feature_bins, bases, box_points, y[row_indices])
    global_sds = _build_design(
        feature_bins, bases, points[:_SCALING_ROW_COUNT], y[:_SCALING_ROW_COUNT]
    ).std(axis=0)
    means, scales = design.mean(axis=0), np.where(global_sds > 0, global_sds, np.inf)
    scaled_design = (design - means) / scales
    scaled_design[:, 0], scales[-1] = 1, target_sd
    scaled_design[:, -1] = (design[:, -1] - means[-1]) / target_sd
    gram = scaled_design.T @ scaled_design
    local_sds = np.sqrt(gram.diagonal() / row_count) * global_sds

    # A feature that `box` bounds cannot be extrapolated, so it needs no penalty. A circular feature
    # is penalized regardless, because a sinusoid on a short arc can have a huge amplitude.
    circular_features = [i for i in feature_indices if isinstance(feature_bins[i], CircularBins)]
    bounded_features = dict(box).keys() - circular_features
    column_features = {column: basis.feature_index for column, basis in enumerate(bases, 1)}
    penalized_columns = [
        column for column, index in column_features.items() if index not in bounded_features
    ]
    gram[penalized_columns, penalized_columns] += _RIDGE_PENALTY * row_count
    # The sum of two sinusoids of one feature is a sinusoid, so at most one of them is selected.
    sinusoid_groups = [
        [column for column, index in column_features.items() if index == feature_index]
        for feature_index in circular_features
    ]
    columns = select_columns(gram, _MIN_GAIN * max(len(y) / 2, row_count), sinusoid_groups)

    slopes = np.linalg.solve(gram[np.ix_(columns, columns)], gram[columns, -1]) * target_sd
    slopes /= scales[columns]
    target_precision = RELATIVE_PRECISION * target_sd
    slope_precisions = np.minimum(target_precision / local_sds[columns], abs(slopes) / 3)
    rounded_slopes = list(map(round_to_precision, slopes, slope_precisions, strict=True))
    intercept = round_to_precision(means[-1] - means[columns] @ rounded_slopes, target_precision)
    terms = tuple(
        ConsequentTerm(slope, bases[column - 1])
        for slope, column in zip(rounded_slopes, columns, strict=True)
    )
    return SparseConsequent(intercept, terms)
