//! Outlier flagging during the pilot fit, by the criteria of [`OutlierFilter`].

use super::override_rules::find_override_rules;
use super::pilot_network::{PILOT_SAMPLE_SIZE, compute_fitted_values};
use super::pilot_result::PilotFit;
use super::settings::Auto;
use crate::calibration::{FittedValue, estimate_noise_profiles, estimate_outlier_bounds};
use crate::data::{
    DesignMatrix, EncodedDataset, TaskSamples, WeightedSample, count_samples, subsample_tasks,
};
use crate::error::Result;
use crate::model::{Objective, OutlierBounds, OutlierFilter};
use crate::optim::Hyperparameters;
use crate::progress::FitContext;

/// The maximum number of rounds of downtime detection.
const MAX_DOWNTIME_ROUNDS: usize = 3;
/// The fraction of the inliers that a round of downtime detection must flag for another to run.
const MIN_DOWNTIME_FRACTION: f32 = 0.02;
/// The net fraction of the rows in an input region that must be flagged in the same direction for
/// the region to count as an operating regime.
const MIN_REGIME_FRACTION: f32 = 0.6;

impl Auto {
    /// Returns the initial state of the pilot fit: the starting scales, and flags on out-of-range
    /// values and, under [`Objective::Normal`], on unambiguous downtime.
    pub(super) fn initialise_pilot_fit(
        &self,
        dataset: &EncodedDataset,
        context: FitContext,
    ) -> Result<PilotFit> {
        let (matrix, raw_targets) = (&dataset.matrix, &dataset.tasks);
        let mut bounds = estimate_outlier_bounds(
            raw_targets,
            matrix.target_count,
            self.objective,
            &self.hyperparameters,
        );
        let mut pilot = PilotFit {
            outlier_flags: self.clear_regime_flags(matrix, flag_out_of_range(raw_targets, &bounds)),
            scales: Vec::new(),
            is_binary_by_target: Vec::new(),
            outlier_filter: OutlierFilter {
                objective: self.objective,
                noise_profiles: Vec::new(),
                bounds: Vec::new(),
            },
            design_effect: 1.0,
            training_error: 0.0,
        };
        let inliers = pilot.select_inliers(raw_targets);
        widen_bounds_to_inliers(&mut bounds, &inliers);
        pilot.scales = self.estimate_starting_scales(matrix, &inliers, context)?;
        pilot.outlier_filter.bounds = bounds
            .iter()
            .zip(&pilot.scales)
            .map(|(task_bounds, scale)| task_bounds.widen_for_scale(scale))
            .collect();
        pilot.outlier_flags = flag_out_of_range(raw_targets, &pilot.outlier_filter.bounds);

        if self.objective == Objective::Normal {
            // Excluding downtime raises the fitted mean, which can reveal more downtime.
            let mut previous_inlier_count = count_samples(&inliers);
            for _ in 0..MAX_DOWNTIME_ROUNDS {
                self.flag_downtime(&mut pilot, dataset, context)?;
                let inlier_count = count_samples(&pilot.select_inliers(raw_targets));
                if inlier_count as f32
                    > (1.0 - MIN_DOWNTIME_FRACTION) * previous_inlier_count as f32
                {
                    break;
                }
                previous_inlier_count = inlier_count;
            }
        }
        Ok(pilot)
    }

    /// Flags in `pilot` the downtime that is detected against a fit of the conditional mean.
    ///
    /// If a unit is down on most rows of an input region, as with an inverter that trips at noon, a
    /// robust fit predicts the downtime value there. The mean does so only if it is always down.
    fn flag_downtime(
        &self,
        pilot: &mut PilotFit,
        dataset: &EncodedDataset,
        context: FitContext,
    ) -> Result<()> {
        let (matrix, raw_targets) = (&dataset.matrix, &dataset.tasks);
        let mean_settings = Self {
            objective: Objective::Mean,
            ..*self
        };
        let network = mean_settings.train_pilot_network(
            matrix,
            &pilot.select_inliers(raw_targets),
            pilot.scales.clone(),
            context,
        )?;
        let fitted_values = compute_fitted_values(&network, matrix, raw_targets, &pilot.scales);
        pilot.outlier_filter.noise_profiles =
            estimate_noise_profiles(&pilot.select_inliers(&fitted_values), matrix.target_count);
        // Frequent downtime inflates the residuals from the mean, so the bin medians are capped and
        // the noise factor is fixed at 1. The robust pilot rounds test these rows again with the
        // noise factor of each task.
        for profile in &mut pilot.outlier_filter.noise_profiles {
            profile.bin_medians = profile
                .bin_medians
                .map(|bin_median| bin_median.min(profile.median_abs_residual));
        }
        let is_downtime = |filter: &OutlierFilter,
                           task_index,
                           y,
                           fitted_value,
                           _,
                           hyperparameters: &Hyperparameters| {
            filter.is_downtime(task_index, y, fitted_value, 1.0, hyperparameters)
        };
        let candidate_flags = self.flag_outliers(
            &pilot.outlier_filter,
            raw_targets,
            &fitted_values,
            is_downtime,
        );
        let downtime_flags = self.clear_regime_flags(matrix, candidate_flags);
        let outlier_flags = pilot.outlier_flags.iter_mut().flatten();
        for (outlier_flag, downtime_flag) in outlier_flags.zip(downtime_flags.iter().flatten()) {
            if downtime_flag.y != 0.0 {
                *outlier_flag = *downtime_flag;
            }
        }
        Ok(())
    }

    /// Returns a flag for each of `raw_targets`: the sign of its residual if `is_outlier` holds,
    /// else 0. `is_outlier` has the signature of [`OutlierFilter::is_outlier`].
    pub(super) fn flag_outliers(
        &self,
        filter: &OutlierFilter,
        raw_targets: &[Vec<WeightedSample<f64>>],
        fitted_values: &[Vec<WeightedSample<FittedValue>>],
        is_outlier: impl Fn(&OutlierFilter, usize, f64, FittedValue, f32, &Hyperparameters) -> bool,
    ) -> TaskSamples {
        let hyperparameters = &self.hyperparameters;
        raw_targets
            .iter()
            .zip(fitted_values)
            .enumerate()
            .map(|(task_index, (samples, fitted_samples))| {
                let profile = &filter.noise_profiles[task_index % filter.noise_profiles.len()];
                let noise_factor = profile.estimate_noise_factor(fitted_samples);
                let flags = samples
                    .iter()
                    .zip(fitted_samples)
                    .map(|(sample, fitted_sample)| {
                        let fitted_value = fitted_sample.y;
                        let is_flagged = is_outlier(
                            filter,
                            task_index,
                            sample.y,
                            fitted_value,
                            noise_factor,
                            hyperparameters,
                        );
                        sample.with_value(if is_flagged {
                            fitted_value.residual.signum()
                        } else {
                            0.0
                        })
                    });
                flags.collect()
            })
            .collect()
    }

    /// Returns `outlier_flags` without the flags that are predictable from the inputs.
    ///
    /// Such rows belong to a rare operating regime, such as a storm cut-out, whereas faults occur
    /// independently of the inputs.
    pub(super) fn clear_regime_flags(
        &self,
        matrix: &DesignMatrix,
        mut outlier_flags: TaskSamples,
    ) -> TaskSamples {
        if outlier_flags.iter().flatten().all(|flag| flag.y == 0.0) {
            return outlier_flags;
        }
        let regimes = find_override_rules(
            matrix,
            &subsample_tasks(&outlier_flags, PILOT_SAMPLE_SIZE),
            self.hyperparameters.max_override_rules as usize,
            &self.hyperparameters,
        );
        for flag in outlier_flags
            .iter_mut()
            .flatten()
            .filter(|flag| flag.y != 0.0)
        {
            let x = matrix.row(flag.row_index);
            let is_in_regime = regimes.iter().any(|regime| {
                regime.mean_effect * flag.y > MIN_REGIME_FRACTION && regime.contains_row(x)
            });
            if is_in_regime {
                flag.y = 0.0;
            }
        }
        outlier_flags
    }
}

/// Returns a flag for each of `raw_targets`: 1 above the `bounds` of its task, -1 below, else 0.
fn flag_out_of_range(
    raw_targets: &[Vec<WeightedSample<f64>>],
    bounds: &[OutlierBounds],
) -> TaskSamples {
    raw_targets
        .iter()
        .zip(bounds)
        .map(|(samples, task_bounds)| {
            let compute_flag = |y: f64| {
                f32::from(i8::from(y > task_bounds.upper) - i8::from(y < task_bounds.lower))
            };
            samples
                .iter()
                .map(|sample| sample.with_value(compute_flag(sample.y)))
                .collect()
        })
        .collect()
}

/// Widens the `bounds` of each task to include its out-of-range `inliers`, which belong to an
/// operating regime. The margin is the distance of the value from the downtime threshold.
fn widen_bounds_to_inliers(bounds: &mut [OutlierBounds], inliers: &[Vec<WeightedSample<f64>>]) {
    for (task_bounds, samples) in bounds.iter_mut().zip(inliers) {
        let original_bounds = *task_bounds;
        for sample in samples
            .iter()
            .filter(|sample| original_bounds.is_out_of_range(sample.y))
        {
            let extended_bound = 2.0 * sample.y - task_bounds.downtime_threshold;
            task_bounds.lower = task_bounds.lower.min(extended_bound);
            task_bounds.upper = task_bounds.upper.max(extended_bound);
        }
    }
}
