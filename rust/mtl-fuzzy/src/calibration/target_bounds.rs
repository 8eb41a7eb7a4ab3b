//! Inference of a target's lower and upper limit from its values.

use super::outliers::FittedValue;
use crate::data::{
    MeanStd, WeightedSample, compute_mean_std, compute_min_max, iter_target_tasks, subsample_tasks,
};
use crate::model::TargetScale;

/// The minimum fraction of the values that make a point mass at an extreme.
const MIN_POINT_MASS_FRACTION: f64 = 0.015;
/// The maximum distance of those values from the extreme, as a fraction of the target's range.
const POINT_MASS_TOLERANCE: f64 = 0.01;
/// A candidate is a limit if noise alone would be expected to put more than this many rows beyond
/// it. The expected count is 1 at an extreme that is not a limit.
const MIN_EXPECTED_EXCEEDANCES: f64 = 12.0;
/// The number of samples per target from which the expected exceedances are estimated.
const RESIDUAL_SAMPLE_COUNT: usize = 8192;

/// Sets the limits of `scales` from the raw target values in `tasks`.
///
/// The candidates are 0 and any point mass at an extreme. A candidate is accepted if the residuals
/// imply that many values would otherwise exceed it. `fitted_samples` are standardised by
/// `fit_scales`.
pub(crate) fn infer_target_limits(
    scales: &mut [TargetScale],
    fitted_samples: &[Vec<WeightedSample<FittedValue>>],
    tasks: &[Vec<WeightedSample<f64>>],
    fit_scales: &[TargetScale],
    target_count: usize,
) {
    let fitted_samples = subsample_tasks(fitted_samples, RESIDUAL_SAMPLE_COUNT * target_count);
    for target_index in 0..target_count {
        let iter_values = || {
            iter_target_tasks(tasks, target_index, target_count)
                .flatten()
                .map(|sample| sample.y)
        };
        if is_binary_target(tasks, target_index, target_count) {
            // Units differ in probability but not in scale. The limits hold even if 1 is rare.
            let MeanStd { mean, std_dev } = compute_mean_std(iter_values());
            for scale in scales.iter_mut().skip(target_index).step_by(target_count) {
                *scale = TargetScale {
                    centre: mean,
                    std_dev,
                    lower: 0.0,
                    upper: 1.0,
                };
            }
            continue;
        }
        let (min, max) = compute_min_max(iter_values());
        let row_count = iter_values().count() as f64;
        let tolerance = POINT_MASS_TOLERANCE * (max - min);
        let detect_point_mass = |extreme: f64| {
            let nearby_count = iter_values()
                .filter(|y| (y - extreme).abs() <= tolerance)
                .count() as f64;
            (nearby_count >= (MIN_POINT_MASS_FRACTION * row_count).max(3.0)).then_some(extreme)
        };
        // Symmetrise the residuals, because a limit itself makes them skewed.
        let mut abs_residuals: Vec<_> =
            iter_target_tasks(&fitted_samples, target_index, target_count)
                .flatten()
                .map(|sample| sample.y.residual.abs())
                .collect();
        abs_residuals.sort_unstable_by(f32::total_cmp);
        let residual_count = abs_residuals.len();
        let is_limit = |sign: f32, candidate: f64| {
            let exceedance_count: usize =
                iter_target_tasks(&fitted_samples, target_index, target_count)
                    .zip(iter_target_tasks(fit_scales, target_index, target_count))
                    .flat_map(|(task_fits, scale)| {
                        task_fits.iter().map(move |sample| {
                            sign * (scale.standardise(candidate) - sample.y.prediction)
                        })
                    })
                    .map(|distance| {
                        residual_count
                            - abs_residuals.partition_point(|&residual| residual <= distance)
                    })
                    .sum();
            let probability = exceedance_count as f64 / (2 * residual_count.pow(2)) as f64;
            probability * row_count > MIN_EXPECTED_EXCEEDANCES.min(2.0 + row_count / 50.0)
        };
        let zero_candidate = (min >= 0.0).then_some(0.0);
        let lower_candidate = if (0.0..=tolerance).contains(&min) {
            zero_candidate
        } else {
            detect_point_mass(min).or(zero_candidate)
        };
        let lower = lower_candidate.filter(|&candidate| is_limit(-1.0, candidate));
        let upper = detect_point_mass(max).filter(|&candidate| is_limit(1.0, candidate));
        for scale in scales.iter_mut().skip(target_index).step_by(target_count) {
            scale.lower = lower.unwrap_or(f64::MIN);
            scale.upper = upper.unwrap_or(f64::MAX);
        }
    }
}

/// Returns whether every value of `target_index` is 0 or 1.
pub(crate) fn is_binary_target(
    tasks: &[Vec<WeightedSample<f64>>],
    target_index: usize,
    target_count: usize,
) -> bool {
    iter_target_tasks(tasks, target_index, target_count)
        .flatten()
        .all(|sample| sample.y == 0.0 || sample.y == 1.0)
}

/// Returns a new task's `scale` with those limits of `fleet_scale` that its `samples` support.
pub(crate) fn infer_new_task_limits(
    scale: TargetScale,
    fleet_scale: &TargetScale,
    samples: &[WeightedSample<f64>],
) -> TargetScale {
    let (min, max) = compute_min_max(samples.iter().map(|sample| sample.y));
    let infer_limit = |sign: f64, fleet_limit: f64, extreme: f64| {
        // The limit is mapped to the task's scale, unless the task's extreme equals it or it is a
        // limit of 0 that the task respects.
        let uses_fleet_limit = scale.has_same_transform(fleet_scale)
            || extreme == fleet_limit
            || (fleet_limit == 0.0 && sign * extreme <= 0.0);
        let limit = if uses_fleet_limit {
            fleet_limit
        } else {
            scale.centre
                + scale.std_dev * ((fleet_limit - fleet_scale.centre) / fleet_scale.std_dev)
        };
        let excess = sign * (extreme - limit);
        if excess > 0.1 * scale.std_dev || fleet_limit.abs() == f64::MAX || !limit.is_finite() {
            sign * f64::MAX
        } else if excess > 0.0 {
            extreme
        } else {
            limit
        }
    };
    TargetScale {
        lower: infer_limit(-1.0, fleet_scale.lower, min),
        upper: infer_limit(1.0, fleet_scale.upper, max),
        ..scale
    }
}
