//! The quantities that the pilot fit determines for all later training runs.

use crate::data::{TaskSamples, WeightedSample, filter_samples};
use crate::model::{OutlierFilter, TargetScale};

/// The result of the pilot fit.
pub(super) struct PilotFit {
    /// For each target value: 1 if it is a high outlier, -1 if it is a low outlier, else 0.
    pub outlier_flags: TaskSamples,
    /// The scale of each task, followed by the fleet scale of each target.
    pub scales: Vec<TargetScale>,
    /// Whether each target has only the values 0 and 1.
    pub is_binary_by_target: Vec<bool>,
    pub outlier_filter: OutlierFilter,
    /// The design effect due to the autocorrelation of the residuals.
    pub design_effect: f32,
    /// The mean RMSE of the pilot network on the inliers.
    pub training_error: f64,
}

impl PilotFit {
    /// Returns the samples of `tasks` that are not flagged as outliers.
    pub fn select_inliers<T: Copy>(&self, tasks: &[Vec<WeightedSample<T>>]) -> TaskSamples<T> {
        filter_samples(tasks, |task_index, sample_index, _| {
            self.outlier_flags[task_index][sample_index].y == 0.0
        })
    }

    /// Returns the flagged samples that are within the outlier bounds. These spikes and downtime
    /// values are valid measurements, but the objective excludes them from training.
    pub fn select_in_range_outliers(
        &self,
        raw_targets: &[Vec<WeightedSample<f64>>],
    ) -> TaskSamples<f64> {
        filter_samples(raw_targets, |task_index, sample_index, _| {
            self.outlier_flags[task_index][sample_index].y != 0.0
                && !self.outlier_filter.bounds[task_index]
                    .is_out_of_range(raw_targets[task_index][sample_index].y)
        })
    }
}
