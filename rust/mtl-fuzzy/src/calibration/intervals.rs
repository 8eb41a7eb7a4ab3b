//! Conformal calibration of the prediction intervals on held-out residuals.

use std::convert::identity;

use ndarray::{Array1, Array2, Array3, Array4, aview1};
use rayon::prelude::*;

use super::extrapolation::{compute_input_ranges, estimate_extrapolation_slopes};
use super::quantile_regression::QuantileRegression;
use crate::data::{
    DesignMatrix, TargetBounds, TaskSamples, WeightedSample, compute_mean, compute_min_max,
    compute_quantile, filter_samples, iter_target_tasks, subsample_tasks,
};
use crate::error::Result;
use crate::kernel::{PackedMatrices, PackedRules};
use crate::model::{ConformalIntervals, FuzzyNetwork, SCORE_QUANTILE_COUNT, TargetScale};
use crate::optim::create_rng;
use crate::progress::ProgressMonitor;

/// The size of the subsample of residuals that calibration uses.
const MAX_RESIDUAL_COUNT: usize = 40_000;
/// The number of scores at which a task's noise estimate has the same weight as the fleet's.
const NOISE_PRIOR_SCORE_COUNT: f64 = 100.0;
/// A row is idle if its target is at a limit and its standardised residual is smaller than this.
const IDLE_RESIDUAL_THRESHOLD: f32 = 0.01;
/// Idle rows are excluded only if every target has more than this many other rows.
const MIN_ACTIVE_ROW_COUNT: usize = 20;
/// The quantile level that each tail is fitted for. Other levels rescale the fitted widths.
const TAIL_QUANTILE_LEVEL: f32 = 0.95;

/// The inputs of [`ConformalIntervals::calibrate_tails`].
pub(super) struct CalibrationData<'a> {
    pub network: &'a FuzzyNetwork,
    pub matrix: &'a DesignMatrix,
    /// The training samples of each task.
    pub tasks: &'a [Vec<WeightedSample>],
    /// The residuals `y - ŷ`, each from a network that was not trained on that row.
    pub held_out_residuals: &'a [Vec<WeightedSample>],
    /// The unstandardised target values of each task, sorted by row.
    pub raw_targets: &'a [Vec<WeightedSample<f64>>],
    pub scales: &'a [TargetScale],
    /// Whether the limits of `scales` were inferred from the data, and are not merely its range.
    pub has_inferred_limits: bool,
    pub bounds: &'a [TargetBounds],
}

impl CalibrationData<'_> {
    /// Returns `residuals` without the rows whose target is at a limit and is predicted to be.
    ///
    /// Any interval covers such rows, for example those of a solar plant at night, so counting
    /// them would make the intervals undercover all other rows.
    fn exclude_idle_rows(&self, residuals: &[Vec<WeightedSample>]) -> TaskSamples {
        let active_residuals = filter_samples(residuals, |task_index, index, _| {
            let residual = residuals[task_index][index];
            let samples = &self.raw_targets[task_index];
            let scale = self.scales[task_index];
            let is_at_limit = samples
                .binary_search_by_key(&residual.row_index, |sample| sample.row_index)
                .is_ok_and(|sample_index| {
                    [scale.lower, scale.upper].contains(&samples[sample_index].y)
                });
            !(is_at_limit && residual.y.abs() < IDLE_RESIDUAL_THRESHOLD)
        });
        let target_count = self.matrix.target_count;
        let has_enough_rows = |target_index| {
            iter_target_tasks(&active_residuals, target_index, target_count)
                .flatten()
                .nth(MIN_ACTIVE_ROW_COUNT)
                .is_some()
        };
        match (0..target_count).all(has_enough_rows) {
            true => active_residuals,
            false => residuals.to_vec(),
        }
    }

    /// Returns the row of [`ConformalIntervals::target_limits`] for `target_index`.
    fn compute_target_limits(&self, target_index: usize) -> [f64; 2] {
        let target_count = self.network.target_count();
        let scales = iter_target_tasks(self.scales, target_index, target_count)
            .filter(|scale| scale.std_dev >= 0.0);
        let (min, max) = compute_min_max(scales.flat_map(|scale| [scale.lower, scale.upper]));
        if self.has_inferred_limits {
            return [min.max(f64::MIN), max.min(f64::MAX)];
        }
        let values = iter_target_tasks(self.raw_targets, target_index, target_count)
            .flatten()
            .map(|sample| sample.y);
        let row_count = values.clone().count();
        let detect_point_mass = |extreme: f64| {
            let nearby_count = values
                .clone()
                .filter(|y| (y - extreme).abs() <= 0.01 * (max - min))
                .count();
            (nearby_count >= 20.max(row_count / 30)).then_some(extreme)
        };
        let bounds = self.bounds[target_index];
        let lower = bounds.lower.or(detect_point_mass(min)).unwrap_or(f64::MIN);
        let upper = bounds.upper.or(detect_point_mass(max)).unwrap_or(f64::MAX);
        [lower.max(f64::MIN), upper.min(f64::MAX)]
    }
}

impl ConformalIntervals {
    /// Fits the width of each tail by quantile regression, and tabulates the conformal scores.
    pub(super) fn calibrate_tails(
        data: CalibrationData,
        seed: u64,
        monitor: &ProgressMonitor,
    ) -> Result<Self> {
        let CalibrationData {
            network, matrix, ..
        } = data;
        let target_count = network.target_count();
        let residuals = subsample_tasks(data.held_out_residuals, MAX_RESIDUAL_COUNT);
        // Cross-fitting: each fold is scored with the tails that were fitted to the other fold,
        // and the model stores the mean of the two fits.
        let folds = [0, 1].map(|fold_index| {
            filter_samples(&residuals, |task_index, index, sample_count| {
                (task_index + index * 8 / sample_count) % 2 == fold_index
            })
        });
        let regression = QuantileRegression {
            network,
            matrix,
            step_count: 200,
            monitor,
        };
        let tail_fits = (0..4).into_par_iter().map(|job_index| {
            let (fold_index, tail_index) = (job_index / 2, job_index % 2);
            let mut signed_residuals = folds[fold_index].clone();
            for residual in signed_residuals.iter_mut().flatten() {
                residual.y *= [-1.0, 1.0][tail_index];
            }
            let mut rng = create_rng(seed, 900 + job_index as u64);
            regression.fit(signed_residuals, TAIL_QUANTILE_LEVEL, &mut rng)
        });
        let tail_fits: Vec<Array3<f32>> = tail_fits.collect::<Result<_>>()?;
        let (_, rule_count, term_count) = tail_fits[0].dim();
        let tail_coefficients = Array4::from_shape_fn(
            (2, target_count, rule_count, term_count),
            |(tail_index, target_index, rule_index, term_index)| {
                let index = [target_index, rule_index, term_index];
                0.5 * (tail_fits[tail_index][index] + tail_fits[2 + tail_index][index])
            },
        );

        let input_ranges = compute_input_ranges(matrix, data.tasks);
        let extrapolation_slopes =
            estimate_extrapolation_slopes(network, matrix, data.tasks, &input_ranges);
        let mut intervals = Self {
            extrapolation_slopes,
            input_ranges,
            tail_coefficients,
            log_width_ranges: Array2::zeros((target_count, 2)),
            noise_factors: Array1::ones(network.task_count() + target_count),
            absolute_scores: Array2::zeros((target_count, SCORE_QUANTILE_COUNT)),
            signed_scores: Array2::zeros((target_count, SCORE_QUANTILE_COUNT)),
            score_counts: Array1::zeros(target_count),
            target_limits: Array2::zeros((target_count, 2)),
        };
        let antecedents = network.pack_antecedents();
        let tail_log_widths = intervals.pack_tails(network).map(|tail| {
            let rules = PackedRules {
                antecedents: &antecedents,
                consequents: &tail,
            };
            matrix.map_predictions(rules, &residuals, |_, _, log_width| log_width)
        });
        for target_index in 0..target_count {
            let mut log_widths: Vec<_> = tail_log_widths
                .iter()
                .flat_map(|tasks| iter_target_tasks(tasks, target_index, target_count).flatten())
                .map(|log_width| f64::from(log_width.y))
                .collect();
            let range = [0.01, 0.999].map(|level| compute_quantile(&mut log_widths, level) as f32);
            intervals
                .log_width_ranges
                .row_mut(target_index)
                .assign(&aview1(&range));
        }

        let mut scores = vec![Vec::new(); network.task_count()];
        for (held_out_fold, fold_fits) in folds.iter().rev().zip(tail_fits.chunks(2)) {
            let active_residuals = data.exclude_idle_rows(held_out_fold);
            let tails = [0, 1]
                .map(|tail_index| network.pack_shared_coefficients(fold_fits[tail_index].view()));
            let fold_scores =
                intervals.compute_signed_scores(matrix, &antecedents, &tails, &active_residuals);
            for (task_scores, new_scores) in scores.iter_mut().zip(fold_scores) {
                task_scores.extend(new_scores);
            }
        }
        for target_index in 0..target_count {
            intervals.pool_scores(target_index, &scores);
            intervals
                .target_limits
                .row_mut(target_index)
                .assign(&aview1(&data.compute_target_limits(target_index)));
        }
        Ok(intervals)
    }

    /// Returns `exp(log_width)`, with `log_width` clamped to its training range.
    #[inline(always)]
    fn compute_base_half_width(&self, target_index: usize, log_width: f32) -> f32 {
        log_width
            .max(self.log_width_ranges[[target_index, 0]])
            .min(self.log_width_ranges[[target_index, 1]])
            .exp()
    }

    /// Returns the absolute value of each residual, divided by the half-width of its tail.
    pub(crate) fn compute_absolute_scores(
        &self,
        matrix: &DesignMatrix,
        antecedents: &PackedMatrices,
        tails: &[PackedMatrices; 2],
        residuals: &[Vec<WeightedSample>],
    ) -> TaskSamples {
        self.compute_signed_scores(matrix, antecedents, tails, residuals)
            .iter()
            .map(|task_scores| to_absolute(task_scores))
            .collect()
    }

    /// Returns each residual divided by the half-width of its tail.
    fn compute_signed_scores(
        &self,
        matrix: &DesignMatrix,
        antecedents: &PackedMatrices,
        tails: &[PackedMatrices; 2],
        residuals: &[Vec<WeightedSample>],
    ) -> TaskSamples {
        let [mut scores, upper_scores] = tails.each_ref().map(|tail| {
            let rules = PackedRules {
                antecedents,
                consequents: tail,
            };
            matrix.map_predictions(rules, residuals, |task_index, residual, log_width| {
                residual / self.compute_base_half_width(task_index % matrix.target_count, log_width)
            })
        });
        let upper_scores = upper_scores.iter().flatten();
        for (score, upper_score) in scores.iter_mut().flatten().zip(upper_scores) {
            score.y = if score.y < 0.0 {
                score.y
            } else {
                upper_score.y
            };
        }
        scores
    }

    /// Sets the noise factors and score tables of `target_index` from each task's signed `scores`.
    fn pool_scores(&mut self, target_index: usize, scores: &[Vec<WeightedSample>]) {
        let target_count = self.score_counts.len();
        let iter_tasks = || (target_index..scores.len()).step_by(target_count);
        let tabulate_scores = |noise_factors: &Array1<f32>, transform: fn(f32) -> f32| {
            let scaled_scores = iter_tasks().flat_map(|task_index| {
                scores[task_index]
                    .iter()
                    .map(move |score| transform(score.y / noise_factors[task_index]))
            });
            compute_score_table(scaled_scores.collect())
        };
        // The noise factors are estimated against the unscaled table, which is then recomputed.
        self.absolute_scores
            .row_mut(target_index)
            .assign(&tabulate_scores(&self.noise_factors, f32::abs));
        for task_index in iter_tasks() {
            self.noise_factors[task_index] =
                self.estimate_noise_factor(target_index, &to_absolute(&scores[task_index]));
        }
        self.score_counts[target_index] = iter_tasks()
            .map(|task_index| scores[task_index].len() as f64)
            .sum();
        self.absolute_scores
            .row_mut(target_index)
            .assign(&tabulate_scores(&self.noise_factors, f32::abs));
        self.signed_scores
            .row_mut(target_index)
            .assign(&tabulate_scores(&self.noise_factors, identity));
    }

    /// Returns the ratio of a task's noise scale to the fleet's, from its absolute held-out scores.
    ///
    /// The estimate is shrunk towards 1 if there are few `scores`.
    pub(crate) fn estimate_noise_factor(
        &self,
        target_index: usize,
        scores: &[WeightedSample],
    ) -> f32 {
        let fleet_scores = self.absolute_scores.row(target_index);
        // Winsorise the scores, so that a single spike does not dominate a mean.
        let max_score = 2.0 * fleet_scores[SCORE_QUANTILE_COUNT * 19 / 20];
        let fleet_mean = compute_mean(
            fleet_scores
                .iter()
                .map(|score| f64::from(score.min(max_score))),
        );
        let task_mean = compute_mean(scores.iter().map(|score| f64::from(score.y.min(max_score))));
        let task_weight = scores.len() as f64 / (scores.len() as f64 + NOISE_PRIOR_SCORE_COUNT);
        (1.0 + task_weight * (task_mean / fleet_mean.max(1e-12) - 1.0)).max(0.05) as f32
    }
}

fn to_absolute(scores: &[WeightedSample]) -> Vec<WeightedSample> {
    scores
        .iter()
        .map(|score| score.with_value(score.y.abs()))
        .collect()
}

/// Returns [`SCORE_QUANTILE_COUNT`] order statistics of `scores`, evenly spaced by rank.
pub(crate) fn compute_score_table(mut scores: Vec<f32>) -> Array1<f32> {
    scores.sort_unstable_by(f32::total_cmp);
    let max_rank = scores.len().saturating_sub(1);
    Array1::from_shape_fn(SCORE_QUANTILE_COUNT, |index| {
        let rank = (index * max_rank).div_ceil(SCORE_QUANTILE_COUNT - 1);
        scores.get(rank).copied().unwrap_or(0.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::compute_signed_quantile;

    /// Returns the conformal quantile of the integers from 1 to `score_count`, so that the result
    /// is also a rank.
    fn compute_quantile_of_ranks(score_count: usize, level: f64) -> f64 {
        let scores = (1..=score_count).rev().map(|rank| rank as f32).collect();
        let table = compute_score_table(scores);
        compute_signed_quantile(table.view(), score_count as f64, level)
    }

    #[test]
    fn conformal_quantile_is_within_one_rank_of_the_order_statistic() {
        for score_count in [40, 100, 500, 1000] {
            for level in [0.5, 0.75, 0.875, 0.9375] {
                let rank = ((score_count + 1) as f64 * level).ceil();
                // The table rounds ranks up, so the quantile is never too small.
                let quantile = compute_quantile_of_ranks(score_count, level);
                assert!(
                    (rank..=rank + 1.0).contains(&quantile),
                    "{score_count} scores at level {level}: got rank {quantile}, expected {rank}",
                );
            }
        }
    }

    #[test]
    fn conformal_quantile_is_the_order_statistic_if_the_table_holds_every_score() {
        let compute_rank = |level| compute_quantile_of_ranks(SCORE_QUANTILE_COUNT, level);
        // The upper rank is ceil(1025 · 0.9), and the lower rank is floor(1025 · 0.1).
        assert_eq!(compute_rank(0.9), 923.0);
        assert_eq!(compute_rank(0.1), 102.0);
    }

    #[test]
    fn conformal_quantile_exceeds_the_maximum_if_there_are_too_few_scores() {
        assert!(compute_quantile_of_ranks(10, 0.99) > 10.0);
    }
}
