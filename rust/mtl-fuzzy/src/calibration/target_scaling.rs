//! Standardisation of each task's target, so that units of any size and location can share rules.
//!
//! A task's values are compared with the fleet's predictions on the same rows, so its scale does
//! not depend on the operating conditions of those rows. The task keeps the fleet's scale unless
//! the comparison supports a different location (an additive shift), a different size (a
//! multiplicative factor), or both. Its random effects absorb smaller differences.

use rayon::prelude::*;

use crate::data::{
    MeanStd, TaskSamples, WeightedSample, compute_mean, compute_mean_std, compute_median,
    iter_target_tasks,
};
use crate::model::{NoiseProfile, TargetScale};
use crate::optim::{estimate_design_effect, estimate_short_series_design_effect};

/// The difference in log size that random effects absorb.
const LOG_SIZE_TOLERANCE: f64 = 0.15;
/// The difference in standardised location that random effects absorb.
const LOCATION_TOLERANCE: f64 = 0.3;
/// The scale of the Cauchy prior on a larger difference in log size.
const LOG_SIZE_PRIOR_SCALE: f64 = 1.5;
/// The scale of the Cauchy prior on a larger difference in standardised location.
const LOCATION_PRIOR_SCALE: f64 = 3.0;
/// The cap on the effective sample size of a scale estimate. A unit's regression function differs
/// in shape from the fleet's, and more rows do not reduce that error.
const MAX_EFFECTIVE_ROW_COUNT: f64 = 10.0;
/// The minimum assumed sum of the signal and noise variances. A unit's total variance is about 1.
const MIN_TOTAL_VARIANCE: f64 = 0.5;
/// The degrees of freedom of the sampling error, to which each observation adds 1.
const BASE_DEGREES_OF_FREEDOM: f64 = 3.0;
/// Rows with a lower expected mean square, such as solar output at night, do not identify size.
const IDLE_MEAN_SQUARE: f64 = 0.01;
/// A usable standard deviation estimate needs this many rows per unit of kurtosis.
const MIN_ROWS_PER_KURTOSIS: f64 = 2.0;
/// The prior odds of each kind of scale difference, before the known units are counted.
const DIFFERENCE_PRIOR_ODDS: f64 = 0.01;

/// The moments of one task's values, and of the fleet's predictions on the same rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FleetComparison {
    row_count: f64,
    /// The number of rows that are equivalent to one independent observation.
    design_effect: f64,
    /// The moments of the raw values.
    observed: MeanStd,
    /// The moments of the fleet's standardised predictions.
    predicted: MeanStd,
    /// The mean variance of the fleet's noise at those predictions.
    noise_variance: f64,
}

/// An estimate of the `std_dev` of a task's [`TargetScale`].
#[derive(Clone, Copy)]
struct StdDevEstimate {
    std_dev: f64,
    /// The sampling variance of `ln(std_dev)`.
    log_variance: f64,
}

/// A statistic with the number of rows that it was computed from.
#[derive(Clone, Copy)]
struct CountedStatistic {
    value: f64,
    row_count: f64,
}

impl FleetComparison {
    /// Compares `samples` with `fleet_predictions`, which has one prediction for each of them.
    pub fn new(
        samples: &[WeightedSample<f64>],
        fleet_predictions: &[WeightedSample],
        noise_profile: &NoiseProfile,
        fleet_design_effect: f32,
    ) -> Self {
        let baseline = Self::without_predictions(samples);
        let predicted = compute_mean_std(fleet_predictions.iter().map(|sample| sample.y.into()));
        let compute_z_score =
            |value: f64, moments: MeanStd| (value - moments.mean) / moments.std_dev.max(1e-300);
        let z_scores = samples
            .iter()
            .zip(fleet_predictions)
            .map(|(sample, prediction)| {
                (
                    compute_z_score(sample.y, baseline.observed),
                    compute_z_score(prediction.y.into(), predicted),
                )
            });
        let slope = compute_mean(z_scores.clone().map(|(y, x)| y * x));
        let residuals = z_scores.map(|(y, x)| WeightedSample::new(0, (y - slope * x) as f32));
        let design_effect = estimate_design_effect(&[residuals.collect()]).max(
            estimate_short_series_design_effect(
                fleet_predictions,
                noise_profile,
                fleet_design_effect,
            ),
        );
        let noise_variances = fleet_predictions.iter().map(|prediction| {
            f64::from(noise_profile.bin_variances[noise_profile.find_bin(prediction.y)])
        });
        Self {
            predicted,
            design_effect: f64::from(design_effect).min(baseline.row_count),
            noise_variance: compute_mean(noise_variances).max(1e-4),
            ..baseline
        }
    }

    /// Returns the comparison with a constant prediction, under which all variation is noise.
    fn without_predictions(samples: &[WeightedSample<f64>]) -> Self {
        Self {
            row_count: samples.len() as f64,
            design_effect: 1.0,
            observed: compute_mean_std(samples.iter().map(|sample| sample.y)),
            predicted: MeanStd::default(),
            noise_variance: 1.0,
        }
    }

    /// Returns the `std_dev` that gives the values their expected variance, unless they are equal.
    fn estimate_std_dev(&self, kurtosis: f64) -> Option<StdDevEstimate> {
        let signal_variance = self.predicted.std_dev.powi(2);
        let degrees_of_freedom = self.row_count - 1.0;
        let variance = signal_variance + self.noise_variance * degrees_of_freedom / self.row_count;
        let noise_fraction = self.noise_variance / (signal_variance + self.noise_variance);
        // This factor is 1 for Gaussian noise.
        let tail_factor = (kurtosis - 1.0) / 2.0;
        let compute_row_variance = |tail_factor: f64| {
            noise_fraction * (1.0 - noise_fraction)
                + tail_factor * noise_fraction * noise_fraction / 2.0
        };
        let log_variance = self.design_effect * compute_row_variance(2.0 * tail_factor)
            / degrees_of_freedom
            + compute_row_variance(1.0) / MAX_EFFECTIVE_ROW_COUNT;
        (self.observed.std_dev > 0.0).then(|| StdDevEstimate {
            std_dev: self.observed.std_dev / variance.sqrt(),
            log_variance,
        })
    }

    /// Returns the scale with `std_dev` that gives the values their expected mean.
    fn fit_centre(&self, std_dev: f64) -> TargetScale {
        TargetScale::new(self.observed.mean - std_dev * self.predicted.mean, std_dev)
    }
}

/// The prior over the ways in which a task's scale differs from the fleet's, for one target.
pub(crate) struct ScalePrior {
    /// The fleet's scale.
    pub scale: TargetScale,
    /// The kurtosis of the fleet's residuals.
    pub kurtosis: f64,
    /// The weights of four hypotheses: the same scale, another location, another size, and both.
    pub prior_weights: [f64; 4],
    /// The multiplier of the differences in size and location that random effects absorb.
    pub tolerance_factor: f64,
}

/// One hypothesis about a task's scale.
struct ScaleHypothesis {
    log_likelihood: f64,
    scale: TargetScale,
}

impl ScalePrior {
    /// Returns the prior whose weights count how `known_scales` differ from the fleet's `scale`.
    pub fn new<'a>(
        scale: TargetScale,
        kurtosis: f64,
        known_scales: impl Iterator<Item = &'a TargetScale>,
    ) -> Self {
        let mut prior_weights = [DIFFERENCE_PRIOR_ODDS; 4];
        prior_weights[0] = 1.0;
        for task_scale in known_scales.filter(|task_scale| task_scale.std_dev > 0.0) {
            let std_dev_ratio = task_scale.std_dev / scale.std_dev;
            let is_shifted = (task_scale.centre / std_dev_ratio - scale.centre).abs()
                > LOCATION_TOLERANCE * scale.std_dev;
            prior_weights[usize::from(is_shifted) + 2 * usize::from(std_dev_ratio != 1.0)] += 1.0;
        }
        Self {
            scale,
            kurtosis,
            prior_weights,
            tolerance_factor: 1.0,
        }
    }

    /// Returns the maximum a posteriori scale of one task.
    pub fn select_task_scale(&self, comparison: &FleetComparison) -> TargetScale {
        let TargetScale {
            centre, std_dev, ..
        } = self.scale;
        let tail_factor = (self.kurtosis - 1.0) / 2.0;
        let expected_variance = comparison.predicted.std_dev.powi(2) + comparison.noise_variance;
        // Equal values indicate a constant task only if variation was expected on those rows.
        let is_constant = comparison.observed.std_dev == 0.0
            && comparison.row_count * expected_variance > 30.0 * tail_factor
            && expected_variance > 0.3;
        if std_dev == 0.0 || is_constant {
            return TargetScale::new(comparison.observed.mean, 0.0);
        }
        // Both means are measured from 0, in units of the fleet's `std_dev`.
        let observed_mean = comparison.observed.mean / std_dev;
        let expected_mean = centre / std_dev + comparison.predicted.mean;
        let location_variance = comparison.noise_variance
            * (comparison.design_effect / comparison.row_count + 1.0 / MAX_EFFECTIVE_ROW_COUNT)
            + (self.tolerance_factor * LOCATION_TOLERANCE).powi(2);
        let (log_size, log_size_variance) = match comparison.estimate_std_dev(self.kurtosis) {
            Some(estimate) => (
                (estimate.std_dev / std_dev).ln(),
                estimate.log_variance + (self.tolerance_factor * LOG_SIZE_TOLERANCE).powi(2),
            ),
            None => (0.0, 1e4),
        };
        // The errors of a short series have heavier tails than a normal distribution.
        let degrees_of_freedom =
            BASE_DEGREES_OF_FREEDOM + comparison.row_count / comparison.design_effect;
        let compute_error_log_density =
            |error, variance| compute_student_log_density(error, variance, degrees_of_freedom);
        let compute_shift_log_density = |log_size: f64| {
            let shift = observed_mean / log_size.exp() - expected_mean;
            compute_cauchy_log_density(shift, LOCATION_PRIOR_SCALE) - log_size
        };

        // If only the size differs, the ratio of the means is a second estimate of it.
        let log_mean_ratio = (observed_mean / expected_mean).ln();
        // The relative variance keeps a mean near 0 of large values from implying a small size.
        let relative_variance = (comparison.observed.std_dev / comparison.observed.mean).powi(2)
            * comparison.design_effect
            / comparison.row_count;
        let log_ratio_variance =
            (location_variance / (expected_mean * expected_mean)).max(relative_variance);
        let combined_log_size = (log_size * log_ratio_variance
            + log_mean_ratio * log_size_variance)
            / (log_size_variance + log_ratio_variance);
        let combined_size = combined_log_size.exp();

        let same_size_log_density = compute_error_log_density(log_size, log_size_variance);
        // The order is that of `prior_weights`.
        let hypotheses = [
            ScaleHypothesis {
                log_likelihood: same_size_log_density
                    + compute_error_log_density(observed_mean - expected_mean, location_variance),
                scale: self.scale,
            },
            ScaleHypothesis {
                log_likelihood: same_size_log_density + compute_shift_log_density(0.0),
                scale: comparison.fit_centre(std_dev),
            },
            ScaleHypothesis {
                log_likelihood: compute_normal_log_density(
                    log_size - log_mean_ratio,
                    log_size_variance + log_ratio_variance,
                ) + compute_cauchy_log_density(
                    combined_log_size,
                    LOG_SIZE_PRIOR_SCALE,
                ) - observed_mean.abs().ln(),
                scale: TargetScale::new(centre * combined_size, std_dev * combined_size),
            },
            ScaleHypothesis {
                log_likelihood: compute_cauchy_log_density(
                    log_size,
                    LOG_SIZE_PRIOR_SCALE + log_size_variance.sqrt(),
                ) + compute_shift_log_density(log_size)
                    - log_size_variance,
                scale: comparison.fit_centre(std_dev * log_size.exp()),
            },
        ];
        let is_idle = expected_mean.powi(2)
            + comparison.predicted.std_dev.powi(2)
            + comparison.noise_variance
            < IDLE_MEAN_SQUARE;
        hypotheses
            .into_iter()
            .zip(self.prior_weights)
            .filter(|(hypothesis, _)| !is_idle || hypothesis.scale.std_dev >= std_dev)
            .map(|(hypothesis, weight)| (hypothesis.log_likelihood + weight.ln(), hypothesis.scale))
            .filter(|(log_posterior, _)| log_posterior.is_finite())
            .max_by(|(left, _), (right, _)| left.total_cmp(right))
            .map_or(self.scale, |(_, scale)| scale)
    }
}

fn compute_normal_log_density(value: f64, variance: f64) -> f64 {
    -0.5 * (value * value / variance + (std::f64::consts::TAU * variance).ln())
}

/// Returns the log density of Student's t, with the normalising constant of a normal distribution.
fn compute_student_log_density(value: f64, variance: f64, degrees_of_freedom: f64) -> f64 {
    compute_normal_log_density(0.0, variance)
        - 0.5
            * (degrees_of_freedom + 1.0)
            * (value * value / (degrees_of_freedom * variance)).ln_1p()
}

fn compute_cauchy_log_density(value: f64, scale: f64) -> f64 {
    -(std::f64::consts::PI * scale * (1.0 + (value / scale).powi(2))).ln()
}

/// Returns the scales of one target's `tasks`, followed by the fleet's scale.
///
/// `relative_sizes` has each task's initial size relative to the fleet. The fleet's scale is a
/// weighted median over the tasks. It is estimated first, because the fleet's regression function
/// may have been fitted on a biased scale.
fn estimate_target_scales(
    tasks: &[FleetComparison],
    relative_sizes: &[f64],
    kurtosis: f64,
) -> Vec<TargetScale> {
    let iter_nonempty_tasks = || {
        let sized_tasks = tasks.iter().zip(relative_sizes);
        sized_tasks.filter(|(comparison, _)| comparison.row_count > 0.0)
    };
    let between_tasks =
        compute_mean_std(iter_nonempty_tasks().map(|(comparison, _)| comparison.observed.mean));
    let std_devs = iter_nonempty_tasks().filter_map(|(comparison, relative_size)| {
        Some(CountedStatistic {
            value: comparison.estimate_std_dev(kurtosis)?.std_dev / relative_size,
            row_count: comparison.row_count,
        })
    });
    let std_dev =
        compute_weighted_median(pool_std_devs(std_devs, MIN_ROWS_PER_KURTOSIS * kurtosis))
            .unwrap_or(between_tasks.std_dev);
    let centres = iter_nonempty_tasks().map(|(comparison, relative_size)| CountedStatistic {
        value: comparison.fit_centre(std_dev * relative_size).centre / relative_size,
        row_count: comparison.row_count,
    });
    let centre = compute_weighted_median(centres.collect()).unwrap_or(0.0);
    let fleet_scale = TargetScale::new(centre, std_dev);
    let mut scales: Vec<_> = relative_sizes
        .iter()
        .map(|relative_size| TargetScale::new(centre * relative_size, std_dev * relative_size))
        .collect();
    // Empirical Bayes: alternate between the prior weights and the tasks' scales.
    for _ in 0..3 {
        let prior = ScalePrior::new(fleet_scale, kurtosis, scales.iter());
        scales = tasks
            .par_iter()
            .with_min_len(1024)
            .map(|comparison| {
                if comparison.row_count > 0.0 {
                    prior.select_task_scale(comparison)
                } else {
                    TargetScale::UNKNOWN
                }
            })
            .collect();
    }
    // If every task with rows has the fleet's scale, the tasks without rows are assumed to as well.
    if scales
        .iter()
        .all(|scale| scale.std_dev < 0.0 || scale.has_same_transform(&fleet_scale))
    {
        scales.fill(fleet_scale);
    }
    scales.push(fleet_scale);
    scales
}

/// Returns the median of `statistics`, each weighted by the square root of its row count.
fn compute_weighted_median(mut statistics: Vec<CountedStatistic>) -> Option<f64> {
    statistics.sort_by(|left, right| left.value.total_cmp(&right.value));
    let compute_weight = |statistic: &CountedStatistic| statistic.row_count.sqrt();
    let mut remaining_weight = statistics.iter().map(compute_weight).sum::<f64>() / 2.0;
    let median = statistics.iter().find(|statistic| {
        remaining_weight -= compute_weight(statistic);
        remaining_weight <= 0.0
    });
    median.map(|statistic| statistic.value)
}

/// Pools consecutive standard deviations until each pool has `min_row_count` rows.
///
/// Most short series contain no value from a heavy tail, so their median would be far too small.
fn pool_std_devs(
    std_devs: impl Iterator<Item = CountedStatistic>,
    min_row_count: f64,
) -> Vec<CountedStatistic> {
    let mut pools: Vec<CountedStatistic> = Vec::new();
    for std_dev in std_devs {
        match pools.last_mut() {
            Some(pool) if pool.row_count < min_row_count && std_dev.row_count < min_row_count => {
                let sum_of_squares =
                    pool.row_count * pool.value.powi(2) + std_dev.row_count * std_dev.value.powi(2);
                pool.row_count += std_dev.row_count;
                pool.value = (sum_of_squares / pool.row_count).sqrt();
            }
            _ => pools.push(std_dev),
        }
    }
    pools
}

/// Returns the scales of `estimate_scales(target)` in task order, with the fleet scales last.
fn interleave_target_scales(
    target_count: usize,
    estimate_scales: impl Fn(usize) -> Vec<TargetScale>,
) -> Vec<TargetScale> {
    let scales_by_target: Vec<_> = (0..target_count).map(estimate_scales).collect();
    (0..scales_by_target[0].len() * target_count)
        .map(|task_index| scales_by_target[task_index % target_count][task_index / target_count])
        .collect()
}

/// Returns scales that are estimated from the target values alone, for use in a pilot fit.
pub(crate) fn estimate_initial_scales(
    tasks: &[Vec<WeightedSample<f64>>],
    target_count: usize,
) -> Vec<TargetScale> {
    interleave_target_scales(target_count, |target_index| {
        let unit_samples: Vec<_> = iter_target_tasks(tasks, target_index, target_count).collect();
        let comparisons: Vec<_> = unit_samples
            .par_iter()
            .map(|samples| FleetComparison::without_predictions(samples))
            .collect();
        let relative_sizes = estimate_initial_sizes(&unit_samples, &comparisons);
        let units = unit_samples.iter().zip(&comparisons).zip(&relative_sizes);
        let centred_values = units.flat_map(|((samples, comparison), relative_size)| {
            samples
                .iter()
                .map(move |sample| (sample.y - comparison.observed.mean) / relative_size)
        });
        let std_dev = compute_mean_std(centred_values.clone()).std_dev;
        let kurtosis = compute_mean(centred_values.map(|value| (value / std_dev).powi(4)));
        estimate_target_scales(&comparisons, &relative_sizes, kurtosis.max(3.0))
    })
}

/// Returns each unit's mean relative to the median unit, or 1 if units do not differ in magnitude.
///
/// With few rows each, units of many sizes resemble one heavy-tailed target. They are told apart
/// by `ln y` varying more between units than within them.
fn estimate_initial_sizes(
    unit_samples: &[&Vec<WeightedSample<f64>>],
    comparisons: &[FleetComparison],
) -> Vec<f64> {
    let unit_log_values: Vec<_> = unit_samples
        .iter()
        .map(|samples| {
            let subsample = samples.iter().step_by(samples.len() / 64 + 1);
            subsample.map(|sample| sample.y.ln()).collect::<Vec<_>>()
        })
        .filter(|log_values| log_values.len() > 1)
        .collect();
    let log_moments = unit_log_values
        .iter()
        .map(|log_values| compute_mean_std(log_values.iter().copied()));
    let between_std_dev = compute_mean_std(log_moments.clone().map(|moments| moments.mean)).std_dev;
    let within_std_dev = compute_mean(log_moments.map(|moments| moments.std_dev));
    let has_distinct_sizes = between_std_dev > (2.0 * within_std_dev).max(LOG_SIZE_TOLERANCE);
    let unit_means = comparisons
        .iter()
        .map(|comparison| comparison.observed.mean);
    let median_mean = compute_median(unit_means.clone().filter(|&mean| mean > 0.0));
    unit_means
        .map(|mean| {
            if has_distinct_sizes && mean > 0.0 {
                mean / median_mean
            } else {
                1.0
            }
        })
        .collect()
}

/// Returns scales that are estimated by comparing `tasks` with `fleet_predictions`.
///
/// The fleet's regression function was fitted on `previous_scales`, and `design_effects` has the
/// typical design effect of each task. If the signal and noise variances sum to less than
/// [`MIN_TOTAL_VARIANCE`], the remainder is added to `noise_profiles`. Otherwise, units that share
/// little variation would each be estimated as a huge multiple of a nearly constant function.
pub(crate) fn estimate_fleet_scales(
    tasks: &[Vec<WeightedSample<f64>>],
    fleet_predictions: &[Vec<WeightedSample>],
    noise_profiles: &mut [NoiseProfile],
    previous_scales: &[TargetScale],
    design_effects: &[f32],
) -> Vec<TargetScale> {
    let target_count = noise_profiles.len();
    for (target_index, profile) in noise_profiles.iter_mut().enumerate() {
        let predictions = iter_target_tasks(fleet_predictions, target_index, target_count)
            .flatten()
            .map(|prediction| prediction.y);
        let signal_std_dev = compute_mean_std(predictions.clone().map(f64::from)).std_dev;
        let noise_variance = compute_mean(
            predictions
                .map(|prediction| profile.bin_variances[profile.find_bin(prediction)].into()),
        );
        let unshared_variance =
            (MIN_TOTAL_VARIANCE - signal_std_dev * signal_std_dev - noise_variance).max(0.0) as f32;
        for variance in &mut profile.bin_variances {
            *variance += unshared_variance;
        }
    }
    interleave_target_scales(target_count, |target_index| {
        let profile = &noise_profiles[target_index];
        let comparisons: Vec<_> = iter_target_tasks(tasks, target_index, target_count)
            .zip(iter_target_tasks(
                fleet_predictions,
                target_index,
                target_count,
            ))
            .zip(iter_target_tasks(
                design_effects,
                target_index,
                target_count,
            ))
            .map(|((samples, predictions), &design_effect)| {
                FleetComparison::new(samples, predictions, profile, design_effect)
            })
            .collect();
        let (task_scales, fleet_scales) = previous_scales.split_at(tasks.len());
        let fleet_std_dev = fleet_scales[target_index].std_dev;
        let std_dev_ratios: Vec<_> = iter_target_tasks(task_scales, target_index, target_count)
            .map(|scale| {
                if scale.std_dev > 0.0 {
                    scale.std_dev / fleet_std_dev
                } else {
                    1.0
                }
            })
            .collect();
        estimate_target_scales(&comparisons, &std_dev_ratios, profile.kurtosis.into())
    })
}

/// Returns the samples of `tasks` with each value standardised by its task's scale.
pub(crate) fn standardise_targets(
    tasks: &[Vec<WeightedSample<f64>>],
    scales: &[TargetScale],
) -> TaskSamples {
    tasks
        .iter()
        .zip(scales)
        .map(|(samples, scale)| {
            samples
                .iter()
                .map(|sample| sample.with_value(scale.standardise(sample.y)))
                .collect()
        })
        .collect()
}
