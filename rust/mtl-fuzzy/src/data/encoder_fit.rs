//! Fitting of an encoder: the centre, scale, valid range and typical range of each feature.
//!
//! A *regime* is a valid operating state, such as a standstill, whose values are far from the other
//! values of a feature. A *relative gap* is a distance from those other values, divided by their
//! range.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::dataset::MAX_RAW_MAGNITUDE;
use super::encoder::{Encoder, FeatureEncoder, FeatureKind, InputScaling};
use super::problem::TrainingProblem;
use super::sentinels::{IsolatedValue, find_isolated_values};
use super::source::{UNKNOWN_LEVEL, read_all_columns};
use super::stats::{
    MeanStd, compute_mean, compute_mean_std, compute_median, compute_min_max, compute_quantile,
};
use super::valid_range::{RangeEstimator, ValueRange, is_conventional_sentinel};
use crate::error::{Result, check_network_size, ensure};

/// A feature is treated as constant if fewer rows than this differ from its dominant value, because
/// its effect cannot be estimated.
const MIN_VARYING_ROWS: usize = 3;
/// Distant values are a regime if a target shifts on their rows by more than this z-score.
const MIN_TARGET_SHIFT_Z_SCORE: f64 = 4.0;
/// The maximum relative gap at which a target shift is sufficient evidence of a regime.
const MAX_REGIME_GAP: f64 = 300.0;
/// The maximum relative gap at which an isolated value can be one of two set points, with the other
/// values as noise around the second. The value must also be frequent or shift a target.
const MAX_SET_POINT_GAP: f64 = 1e4;
/// An isolated value is frequent if it occurs in more than this fraction of the rows.
const MIN_FREQUENT_FRACTION: f64 = 0.1;
/// The distance from a detected sentinel to the end of the valid range, as a fraction of the
/// distance from the sentinel to the nearest inlier.
const SENTINEL_MARGIN_FRACTION: f64 = 0.05;
/// A feature is predictive of a target if their absolute correlation exceeds this value.
const MIN_PREDICTIVE_CORRELATION: f64 = 0.2;

impl Encoder {
    /// Returns an encoder fitted to the time-ordered rows of `problem`. All target encodings are 0.
    pub(crate) fn fit(problem: TrainingProblem, scaling: InputScaling) -> Result<Self> {
        let (kinds, dataset) = (problem.feature_kinds, problem.dataset);
        let (row_count, column_count) = dataset.rows.features.shape();
        ensure!(
            column_count == kinds.len(),
            "features has {column_count} columns, expected {} (one per entry of feature_kinds)",
            kinds.len(),
        );
        ensure!(
            column_count > 0,
            "features has 0 columns, expected at least 1"
        );
        let input_count = kinds.iter().map(|kind| kind.input_count()).sum();
        check_network_size(input_count, 1, dataset.unit_count)?;
        let mut unit_indices = vec![0; row_count];
        dataset.rows.units.read_unit_indices(0, &mut unit_indices);
        let targets: Vec<_> = read_all_columns(dataset.targets)
            .into_iter()
            .map(|column| mask_missing_values(column, problem.sentinels))
            .collect();
        let classifier = SentinelClassifier {
            unit_count: dataset.unit_count,
            unit_indices: &unit_indices,
            targets: &targets,
        };

        let columns = read_all_columns(dataset.rows.features)
            .into_par_iter()
            .zip(kinds);
        let fitted_features = columns.enumerate().map(|(feature_index, (column, &kind))| {
            let profile = match kind.level_count() {
                Some(level_count) => ColumnProfile::from_level_count(level_count),
                None => {
                    let declared_values = problem
                        .declared_values
                        .iter()
                        .filter(|declared| declared.feature_index == feature_index)
                        .map(|declared| declared.value);
                    let column = mask_missing_values(column, problem.sentinels);
                    classifier.profile_column(column, kind, declared_values.collect())
                }
            };
            let feature = FeatureEncoder::fit(kind, &profile, scaling);
            // A constant feature has no effect, so none of its values is atypical.
            let typical_range = if feature.scale_factor == 0.0 {
                [f64::MIN, f64::MAX]
            } else {
                profile.ranges.typical.into()
            };
            (feature, typical_range)
        });
        let (features, typical_ranges) = fitted_features.unzip();
        let encoder = Self {
            target_encodings: vec![0.0; kinds.iter().map(|kind| kind.encoding_len()).sum()],
            sentinels: problem.sentinels.to_vec(),
            features,
            typical_ranges,
        };
        encoder.validate()?;
        Ok(encoder)
    }

    /// Extends both the valid and the typical range of a feature to include `value`. Does nothing
    /// if `feature_index` is out of bounds.
    pub fn extend_valid_range(&mut self, feature_index: usize, value: f64) {
        if let Some(feature) = self.features.get_mut(feature_index)
            && let Some([typical_min, typical_max]) = self.typical_ranges.get_mut(feature_index)
        {
            *typical_min = typical_min.min(value);
            *typical_max = typical_max.max(value);
            feature.valid_min = feature.valid_min.min(value);
            feature.valid_max = feature.valid_max.max(value);
        }
    }
}

/// The two nested ranges of a feature's raw values.
struct FeatureRanges {
    /// Any value outside this range is out of range.
    valid: ValueRange,
    /// A conventional sentinel outside this range is out of range.
    typical: ValueRange,
}

impl From<RangeEstimator> for FeatureRanges {
    fn from(estimator: RangeEstimator) -> Self {
        Self {
            valid: estimator.valid_range(),
            typical: estimator.typical_range(),
        }
    }
}

/// The training values and the ranges of one feature.
struct ColumnProfile {
    /// The values of each unit in time order, excluding missing values and detected sentinels.
    values_by_unit: Vec<Vec<f64>>,
    ranges: FeatureRanges,
}

impl ColumnProfile {
    /// Returns the profile of a category, which does not depend on its training values.
    fn from_level_count(level_count: usize) -> Self {
        let range = (UNKNOWN_LEVEL, level_count as f64);
        Self {
            values_by_unit: Vec::new(),
            ranges: FeatureRanges {
                valid: range,
                typical: range,
            },
        }
    }
}

/// Classifies the distant values of a feature as sentinels or regimes, from the units and the
/// targets of their rows.
struct SentinelClassifier<'a> {
    unit_count: usize,
    /// The unit index of each row.
    unit_indices: &'a [u32],
    /// The target columns, with NaN for missing values.
    targets: &'a [Vec<f64>],
}

impl SentinelClassifier<'_> {
    /// Returns the profile of `column`, whose ranges exclude the detected sentinels and include the
    /// regimes and all `valid_values`.
    fn profile_column(
        &self,
        column: Vec<f64>,
        kind: FeatureKind,
        mut valid_values: Vec<f64>,
    ) -> ColumnProfile {
        let (regimes, sentinels): (Vec<_>, Vec<_>) = find_isolated_values(column.iter().copied())
            .into_iter()
            .partition(|candidate| {
                valid_values.contains(&candidate.value) || self.is_regime(&column, candidate)
            });
        valid_values.extend(regimes.iter().map(|regime| regime.value));
        let mut values_by_unit = vec![Vec::new(); self.unit_count];
        for (&value, &unit_index) in column.iter().zip(self.unit_indices) {
            if let Some(unit_values) = values_by_unit.get_mut(unit_index as usize)
                && !value.is_nan()
                && sentinels.iter().all(|sentinel| sentinel.value != value)
            {
                unit_values.push(value);
            }
        }
        let ranges = match kind {
            FeatureKind::Circular(period) => estimate_circular_ranges(&values_by_unit, period),
            _ => self.estimate_numeric_ranges(&column, &values_by_unit),
        };
        let adjust_range = |(mut min, mut max): ValueRange| {
            for sentinel in &sentinels {
                let bound = sentinel.value
                    + SENTINEL_MARGIN_FRACTION * (sentinel.nearest_inlier - sentinel.value);
                if sentinel.value < sentinel.nearest_inlier {
                    min = min.max(bound);
                } else {
                    max = max.min(bound);
                }
            }
            compute_min_max(valid_values.iter().copied().chain([min, max]))
        };
        ColumnProfile {
            values_by_unit,
            ranges: FeatureRanges {
                valid: adjust_range(ranges.valid),
                typical: adjust_range(ranges.typical),
            },
        }
    }

    /// Returns the ranges of a non-circular feature. The outliers in either tail are included if
    /// they vary and shift a target.
    fn estimate_numeric_ranges(
        &self,
        column: &[f64],
        values_by_unit: &[Vec<f64>],
    ) -> FeatureRanges {
        let mut estimator = RangeEstimator::new(values_by_unit, 0.0);
        let (min, max) = estimator.valid_range();
        let max_distance = MAX_REGIME_GAP * (max - min);
        for tail in [min - max_distance..min, max.next_up()..max + max_distance] {
            let tail_row_indices = find_row_indices(column, |value| tail.contains(&value));
            let tail_values = tail_row_indices.iter().map(|&row_index| column[row_index]);
            if has_varying_values(tail_values.clone()) && self.shifts_any_target(&tail_row_indices)
            {
                estimator.add_inliers(tail_values);
            }
        }
        estimator.into()
    }

    fn shifts_any_target(&self, row_indices: &[usize]) -> bool {
        self.targets
            .iter()
            .any(|target| has_target_shift(row_indices, target, self.unit_indices))
    }

    /// Returns whether an isolated value of `column` is a regime and not a sentinel.
    fn is_regime(&self, column: &[f64], candidate: &IsolatedValue) -> bool {
        let IsolatedValue {
            value,
            relative_gap,
            ..
        } = *candidate;
        let candidate_row_indices = find_row_indices(column, |row_value| row_value == value);
        if is_conventional_sentinel(value) || (value != 0.0 && relative_gap > MAX_SET_POINT_GAP) {
            return false;
        }
        // All unknown and missing units share the last element.
        let mut unit_has_candidate = vec![false; self.unit_count + 1];
        let get_unit_index =
            |row_index: usize| (self.unit_indices[row_index] as usize).min(self.unit_count);
        for &row_index in &candidate_row_indices {
            unit_has_candidate[get_unit_index(row_index)] = true;
        }
        let other_row_indices = find_row_indices(column, |row_value| {
            row_value != value && !row_value.is_nan()
        });
        // A per-unit constant, such as a unit's size, is confounded with the unit's intercept, so
        // the target cannot distinguish it from a sentinel.
        let is_unit_constant = value >= 0.0
            && other_row_indices
                .iter()
                .all(|&row_index| !unit_has_candidate[get_unit_index(row_index)]);
        let mean = compute_mean(other_row_indices.iter().map(|&row_index| column[row_index]));
        let is_predictive = self.targets.iter().any(|target| {
            let pairs = other_row_indices
                .iter()
                .map(|&row_index| (column[row_index] - mean, target[row_index]));
            // The correlation with the absolute deviation detects a U-shaped relationship.
            let nonlinear_correlation =
                compute_correlation(pairs.clone().map(|(x, y)| (x.abs(), y)));
            compute_correlation(pairs).abs() > MIN_PREDICTIVE_CORRELATION
                || nonlinear_correlation.abs() > MIN_PREDICTIVE_CORRELATION
        });
        if value != 0.0 && relative_gap > MAX_REGIME_GAP {
            // Scaling with such a distant value makes all other values nearly equal, which is
            // acceptable only if they are not predictive.
            let is_frequent =
                candidate_row_indices.len() as f64 > MIN_FREQUENT_FRACTION * column.len() as f64;
            return !is_predictive
                && (is_frequent || self.shifts_any_target(&candidate_row_indices));
        }
        // A valid 0 shifts a target, unless the feature is not predictive.
        is_unit_constant
            || self.shifts_any_target(&candidate_row_indices)
            || (value == 0.0 && !is_predictive)
    }
}

/// Returns `column` with NaN in place of `sentinels` and of values that are too large to square.
fn mask_missing_values(mut column: Vec<f64>, sentinels: &[f64]) -> Vec<f64> {
    let is_valid = |value: f64| value.abs() < MAX_RAW_MAGNITUDE && !sentinels.contains(&value);
    column
        .iter_mut()
        .filter(|value| !is_valid(**value))
        .for_each(|value| *value = f64::NAN);
    column
}

/// Returns the ascending indices of the values of `column` that satisfy `predicate`.
fn find_row_indices(column: &[f64], predicate: impl Fn(f64) -> bool) -> Vec<usize> {
    (0..column.len())
        .filter(|&row_index| predicate(column[row_index]))
        .collect()
}

/// Returns the Pearson correlation of the complete `pairs`, or NaN if either variable is constant.
fn compute_correlation(pairs: impl Iterator<Item = (f64, f64)> + Clone) -> f64 {
    let pairs = pairs.filter(|(x, y)| !(x + y).is_nan());
    let x_stats = compute_mean_std(pairs.clone().map(|(x, _)| x));
    let y_stats = compute_mean_std(pairs.clone().map(|(_, y)| y));
    compute_mean(
        pairs.map(|(x, y)| {
            (x - x_stats.mean) / x_stats.std_dev * (y - y_stats.mean) / y_stats.std_dev
        }),
    )
}

/// Returns whether most `values` differ from their median, which is not the case for a sentinel.
fn has_varying_values(values: impl Iterator<Item = f64> + Clone) -> bool {
    let median = compute_median(values.clone());
    let varying_count = values.clone().filter(|&value| value != median).count();
    2 * varying_count > values.count().max(MIN_VARYING_ROWS)
}

/// The target values of one unit, partitioned by [`has_target_shift`].
#[derive(Default)]
struct UnitTargetValues {
    selected_values: Vec<f64>,
    other_values: Vec<f64>,
    /// The number of runs of consecutive selected rows.
    run_count: usize,
    is_in_run: bool,
}

/// Returns whether the mean of `target` on the sorted `selected_row_indices` differs significantly
/// from its mean on the other rows of the same units.
///
/// A run of consecutive selected rows counts as one observation.
fn has_target_shift(selected_row_indices: &[usize], target: &[f64], unit_indices: &[u32]) -> bool {
    let mut units = BTreeMap::<_, UnitTargetValues>::new();
    for (row_index, (&y, unit_index)) in target
        .iter()
        .zip(unit_indices)
        .enumerate()
        .filter(|(_, (y, _))| !y.is_nan())
    {
        let unit = units.entry(unit_index).or_default();
        let is_selected = selected_row_indices.binary_search(&row_index).is_ok();
        if is_selected {
            unit.selected_values.push(y);
        } else {
            unit.other_values.push(y);
        }
        unit.run_count += usize::from(is_selected && !unit.is_in_run);
        unit.is_in_run = is_selected;
    }
    let (mut shift_sum, mut total_run_count) = (0.0, 0.0);
    for unit in units
        .values()
        .filter(|unit| unit.run_count > 0 && unit.other_values.len() > 1)
    {
        let MeanStd { mean, std_dev } = compute_mean_std(unit.other_values.iter().copied());
        let selected_mean = compute_mean(unit.selected_values.iter().copied());
        let standardised_shift = ((selected_mean - mean) / std_dev.max(1e-150)).clamp(-1e3, 1e3);
        shift_sum += unit.run_count as f64 * standardised_shift;
        total_run_count += unit.run_count as f64;
    }
    shift_sum.abs() > MIN_TARGET_SHIFT_Z_SCORE * f64::sqrt(total_run_count)
}

/// Returns the ranges of a circular feature with the given `period`.
fn estimate_circular_ranges(values_by_unit: &[Vec<f64>], period: f64) -> FeatureRanges {
    let mut values = values_by_unit.concat();
    let [lower_quantile, upper_quantile] =
        [0.02, 0.98].map(|probability| compute_quantile(&mut values, probability));
    // If the training angles are wrapped to one period, other data may use a different wrapping
    // convention, which shifts them by at most two periods.
    if upper_quantile - lower_quantile <= period
        && lower_quantile >= -period
        && upper_quantile <= period
    {
        return FeatureRanges {
            valid: (-2.5 * period, 3.0 * period),
            typical: (-period, 2.0 * period),
        };
    }
    RangeEstimator::new(values_by_unit, period).into()
}

impl FeatureEncoder {
    /// Returns an encoder whose centre and scale are fitted to the valid values of `profile`.
    fn fit(kind: FeatureKind, profile: &ColumnProfile, scaling: InputScaling) -> Self {
        let (valid_min, valid_max) = profile.ranges.valid;
        let values = profile
            .values_by_unit
            .iter()
            .flatten()
            .copied()
            .filter(|value| (valid_min..=valid_max).contains(value));
        let (centre, scale) = match (kind, scaling) {
            (FeatureKind::Numeric, InputScaling::Standard) => {
                // If the feature is nearly constant, this median is its dominant value.
                let dominant_value = compute_median(values.clone().take(2 * MIN_VARYING_ROWS + 1));
                let varying_count = values
                    .clone()
                    .filter(|&value| value != dominant_value)
                    .take(MIN_VARYING_ROWS)
                    .count();
                if varying_count < MIN_VARYING_ROWS
                    && values.clone().nth(10 * MIN_VARYING_ROWS).is_some()
                {
                    (dominant_value, 0.0)
                } else {
                    let MeanStd { mean, std_dev } = compute_mean_std(values);
                    (mean, std_dev)
                }
            }
            (FeatureKind::Numeric, InputScaling::MinMax) => match compute_min_max(values) {
                (min, max) if min <= max => (min, max - min),
                _ => (0.0, 0.0),
            },
            (FeatureKind::Circular(_), InputScaling::Standard) => {
                (0.0, std::f64::consts::FRAC_1_SQRT_2)
            }
            (FeatureKind::Circular(_), InputScaling::MinMax) => (-1.0, 2.0),
            (FeatureKind::Categorical(level_count), InputScaling::Standard) => {
                (1.0 / level_count as f64, 0.5)
            }
            (FeatureKind::Categorical(_), InputScaling::MinMax)
            | (FeatureKind::TargetEncoded { .. } | FeatureKind::Logarithmic(_), _) => (0.0, 1.0),
        };
        // Variation at the level of rounding error, such as between 0.1 + 0.2 and 0.3, is ignored.
        let is_constant = scale <= 1e-15 * centre.abs() + 1e-150;
        if is_constant {
            return Self {
                kind,
                valid_min: f64::MIN,
                valid_max: f64::MAX,
                centre,
                scale_factor: 0.0,
            };
        }
        Self {
            kind,
            valid_min,
            valid_max,
            centre,
            scale_factor: 1.0 / scale,
        }
    }
}
