//! The outlier filter that fitting, streaming and adaptation all use to exclude target values.

use crate::data::{
    WeightedSample, compute_inlier_range, compute_mean, compute_median, compute_quantile,
    iter_target_tasks, subsample_tasks,
};
use crate::model::{
    NOISE_BIN_COUNT, NoiseProfile, Objective, OutlierBounds, OutlierFilter, TargetScale,
};
use crate::optim::Hyperparameters;

/// A noise bin with fewer rows than this uses the statistics of all rows.
const MIN_BIN_ROW_COUNT: usize = 8;
/// The number of samples per target from which noise profiles are estimated.
const NOISE_SAMPLE_COUNT: usize = 8192;
/// The minimum absolute residual of a spike, in standard deviations of the target.
const MIN_SPIKE_RESIDUAL: f32 = 0.5;
/// A value within this many standard deviations of its task's mean is never out of range.
const MIN_BOUND_STD_DEVS: f64 = 5.0;
/// The downtime threshold is this fraction of the way from a task's 1st to its 90th percentile.
const DOWNTIME_RANGE_FRACTION: f64 = 0.01;
/// The number of distinct values needed to detect an out-of-range value among a target's values.
const MIN_TARGET_DISTINCT_COUNT: usize = 3;
/// The number of distinct values needed to detect an out-of-range value among a task's values.
const MIN_TASK_DISTINCT_COUNT: usize = 30;

/// A row's standardised prediction and residual.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FittedValue {
    pub prediction: f32,
    pub residual: f32,
}

/// Returns each task's outlier bounds, from its own values or from all values of its target.
pub(crate) fn estimate_outlier_bounds(
    tasks: &[Vec<WeightedSample<f64>>],
    target_count: usize,
    objective: Objective,
    hyperparameters: &Hyperparameters,
) -> Vec<OutlierBounds> {
    // `Objective::Normal` excludes spikes later. A smaller gap keeps them out of the scales too.
    let gap = f64::from(if objective == Objective::Mean {
        hyperparameters.out_of_range_gap
    } else {
        hyperparameters.spike_threshold / 3.0
    });
    let target_ranges: Vec<_> = (0..target_count)
        .map(|target_index| {
            let values = iter_target_tasks(tasks, target_index, target_count)
                .flatten()
                .map(|sample| sample.y);
            compute_inlier_range(values, gap, MIN_TARGET_DISTINCT_COUNT)
        })
        .collect();
    let task_bounds = tasks.iter().enumerate().map(|(task_index, samples)| {
        let mut values: Vec<_> = samples.iter().map(|sample| sample.y).collect();
        let (mut lower, mut upper) = target_ranges[task_index % target_count];
        let (task_lower, task_upper) =
            compute_inlier_range(values.iter().copied(), gap, MIN_TASK_DISTINCT_COUNT);
        let [low_quantile, median, high_quantile] =
            [0.01, 0.5, 0.9].map(|level| compute_quantile(&mut values, level));
        // A task uses its own range if it has enough distinct values, or if it is not constant
        // and its median is outside the target's range.
        if task_lower > f64::MIN
            || (low_quantile != high_quantile && !(lower..=upper).contains(&median))
        {
            (lower, upper) = (task_lower, task_upper);
        }
        OutlierBounds {
            lower,
            upper,
            downtime_threshold: low_quantile
                + DOWNTIME_RANGE_FRACTION * (high_quantile - low_quantile),
        }
    });
    task_bounds.collect()
}

/// Returns the noise profile of each target.
pub(crate) fn estimate_noise_profiles(
    fitted_samples: &[Vec<WeightedSample<FittedValue>>],
    target_count: usize,
) -> Vec<NoiseProfile> {
    let fitted_samples = subsample_tasks(fitted_samples, NOISE_SAMPLE_COUNT * target_count);
    let compute_moment =
        |values: &[f64], order| compute_mean(values.iter().map(|value| value.powi(order)));
    let profiles = (0..target_count).map(|target_index| {
        let (predictions, abs_residuals): (Vec<_>, Vec<_>) =
            iter_target_tasks(&fitted_samples, target_index, target_count)
                .flatten()
                .map(|sample| {
                    (
                        f64::from(sample.y.prediction),
                        f64::from(sample.y.residual).abs(),
                    )
                })
                .unzip();
        let median_abs_residual = compute_median(abs_residuals.iter().copied()) as f32;
        let variance = compute_moment(&abs_residuals, 2).max(1e-10);
        let mut reordered_predictions = predictions.clone();
        let mut profile = NoiseProfile {
            prediction_range: [0.005, 0.995]
                .map(|level| compute_quantile(&mut reordered_predictions, level) as f32),
            median_abs_residual,
            kurtosis: (compute_moment(&abs_residuals, 4) / (variance * variance)).max(3.0) as f32,
            bin_medians: [median_abs_residual; NOISE_BIN_COUNT],
            bin_variances: [variance as f32; NOISE_BIN_COUNT],
        };
        let mut bins = vec![Vec::new(); NOISE_BIN_COUNT];
        for (prediction, abs_residual) in predictions.into_iter().zip(abs_residuals) {
            bins[profile.find_bin(prediction as f32)].push(abs_residual);
        }
        for (bin_index, bin_residuals) in bins.iter_mut().enumerate() {
            if bin_residuals.len() >= MIN_BIN_ROW_COUNT {
                profile.bin_variances[bin_index] = compute_moment(bin_residuals, 2) as f32;
                profile.bin_medians[bin_index] = compute_quantile(bin_residuals, 0.5) as f32;
            }
        }
        profile
    });
    profiles.collect()
}

impl OutlierBounds {
    /// Returns the bounds widened to at least [`MIN_BOUND_STD_DEVS`] around the centre of `scale`.
    ///
    /// Rows from a period of low variation do not span the task's typical range.
    pub(crate) fn widen_for_scale(self, scale: &TargetScale) -> Self {
        let half_width = MIN_BOUND_STD_DEVS * scale.std_dev;
        match half_width > 0.0 {
            true => Self {
                lower: self.lower.min(scale.centre - half_width),
                upper: self.upper.max(scale.centre + half_width),
                ..self
            },
            false => self,
        }
    }

    pub(crate) fn is_out_of_range(&self, value: f64) -> bool {
        !(self.lower..=self.upper).contains(&value)
    }
}

impl NoiseProfile {
    /// Returns the median ratio of one task's absolute residuals to the fleet's, but at least 1.
    pub(crate) fn estimate_noise_factor(
        &self,
        fitted_samples: &[WeightedSample<FittedValue>],
    ) -> f32 {
        let ratios = fitted_samples
            .iter()
            .step_by(fitted_samples.len() / 1024 + 1)
            .map(|sample| {
                let fleet_median = self.find_floored_median(sample.y.prediction).max(1e-6);
                f64::from(sample.y.residual.abs() / fleet_median)
            });
        (compute_median(ratios) as f32).max(1.0)
    }

    /// Returns the median absolute residual at `prediction`, but at least half the overall median.
    fn find_floored_median(&self, prediction: f32) -> f32 {
        self.bin_medians[self.find_bin(prediction)].max(self.median_abs_residual / 2.0)
    }
}

impl OutlierFilter {
    /// Returns a single-task filter for `task_index`, with its bounds widened for `scale`.
    pub(crate) fn for_task(&self, task_index: usize, scale: &TargetScale) -> Self {
        Self {
            objective: self.objective,
            noise_profiles: vec![
                self.noise_profiles[task_index % self.noise_profiles.len()].clone(),
            ],
            bounds: vec![self.bounds[task_index].widen_for_scale(scale)],
        }
    }

    /// Returns whether `value` is excluded as out of range, as a spike or as downtime.
    ///
    /// `noise_factor` is the ratio of the task's noise scale to the fleet's.
    pub(crate) fn is_outlier(
        &self,
        task_index: usize,
        value: f64,
        fitted_value: FittedValue,
        noise_factor: f32,
        hyperparameters: &Hyperparameters,
    ) -> bool {
        let is_out_of_range = self.bounds[task_index].is_out_of_range(value);
        if is_out_of_range || self.objective == Objective::Mean {
            return is_out_of_range;
        }
        let profile = &self.noise_profiles[task_index % self.noise_profiles.len()];
        let bin_median = profile.bin_medians[profile.find_bin(fitted_value.prediction)];
        let spike_threshold = hyperparameters.spike_threshold
            * noise_factor
            * bin_median.max(profile.median_abs_residual);
        fitted_value.residual.abs() > spike_threshold.max(MIN_SPIKE_RESIDUAL)
            || self.is_downtime(
                task_index,
                value,
                fitted_value,
                noise_factor,
                hyperparameters,
            )
    }

    /// Returns whether `value` is at most the downtime threshold and far below its prediction.
    pub(crate) fn is_downtime(
        &self,
        task_index: usize,
        value: f64,
        fitted_value: FittedValue,
        noise_factor: f32,
        hyperparameters: &Hyperparameters,
    ) -> bool {
        let profile = &self.noise_profiles[task_index % self.noise_profiles.len()];
        value <= self.bounds[task_index].downtime_threshold
            && -fitted_value.residual
                > hyperparameters.downtime_threshold
                    * noise_factor
                    * profile.find_floored_median(fitted_value.prediction)
    }
}
