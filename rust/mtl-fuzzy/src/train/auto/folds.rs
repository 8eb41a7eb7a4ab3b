//! The assignment of rows to folds, and the error metric of cross-validation.

use crate::data::{WeightedSample, compute_mean};

pub(super) const FOLD_COUNT: usize = 4;

/// Returns the fold index of sample `sample_index` of a task with `sample_count` samples.
///
/// The task is split into `time_block_count` contiguous blocks, which are assigned to the folds
/// round-robin. A task with fewer samples than blocks is assigned sample by sample.
pub(super) fn assign_fold(
    task_index: usize,
    sample_index: usize,
    sample_count: usize,
    time_block_count: usize,
) -> usize {
    if sample_count < time_block_count {
        (task_index + sample_index) % FOLD_COUNT
    } else {
        sample_index * time_block_count / sample_count % FOLD_COUNT
    }
}

/// Returns the weighted mean of the per-task RMSEs. A task with n rows has weight n / (n + 10).
pub(super) fn compute_mean_rmse(residuals: &[Vec<WeightedSample>]) -> f64 {
    let compute_weight =
        |samples: &Vec<WeightedSample>| samples.len() as f64 / (samples.len() as f64 + 10.0);
    let compute_rmse = |samples: &Vec<WeightedSample>| {
        let weighted_squares = samples
            .iter()
            .map(|residual| f64::from(residual.weight * residual.y * residual.y));
        compute_mean(weighted_squares).sqrt()
    };
    let weighted_sum: f64 = residuals
        .iter()
        .map(|samples| compute_weight(samples) * compute_rmse(samples))
        .sum();
    weighted_sum / residuals.iter().map(compute_weight).sum::<f64>().max(1e-12)
}
