//! Blocked cross-validation of one training configuration.

use rayon::prelude::*;

use super::folds::{FOLD_COUNT, assign_fold, compute_mean_rmse};
use super::trainer::{NetworkTrainer, TrainedNetwork, TrialConfig};
use crate::data::{TaskSamples, compute_mean, count_samples, filter_samples, subsample_tasks};
use crate::error::Result;

/// The approximate maximum number of held-out rows that are scored, summed over all folds.
const MAX_VALIDATION_ROWS: usize = 40_000;
/// The number of rows per fold on which the training error is measured.
const TRAINING_ERROR_SAMPLE_SIZE: usize = 2048;

/// The network that was trained with one fold held out, and its errors.
pub(super) struct FoldResult {
    pub trained_network: TrainedNetwork,
    /// The residuals of the held-out rows. The rows do not depend on the trained network, so the
    /// errors of different configurations are comparable.
    held_out_residuals: TaskSamples,
    training_error: f64,
}

/// The results of one configuration on the evaluated folds.
pub(super) struct CrossValidationResult {
    pub config: TrialConfig,
    pub folds: Vec<FoldResult>,
    /// The mean RMSE on the training rows, averaged over `folds`.
    pub training_error: f64,
}

impl CrossValidationResult {
    /// Returns the held-out residuals of all evaluated folds, in row order within each task.
    pub fn collect_residuals(&self) -> TaskSamples {
        let task_count = self.folds[0].held_out_residuals.len();
        (0..task_count)
            .map(|task_index| {
                let mut task_residuals: Vec<_> = self
                    .folds
                    .iter()
                    .flat_map(|fold| &fold.held_out_residuals[task_index])
                    .copied()
                    .collect();
                task_residuals.sort_by_key(|residual| residual.row_index);
                task_residuals
            })
            .collect()
    }

    /// Returns the mean RMSE on the held-out rows of all evaluated folds.
    pub fn compute_validation_error(&self) -> f64 {
        compute_mean_rmse(&self.collect_residuals())
    }
}

impl NetworkTrainer<'_> {
    /// Evaluates `config` on the first `fold_count` of the [`FOLD_COUNT`] folds, and advances the
    /// monitor by `progress_fraction`.
    pub(super) fn cross_validate_config(
        &self,
        config: TrialConfig,
        fold_count: usize,
        progress_fraction: f64,
    ) -> Result<CrossValidationResult> {
        let folds: Vec<_> = (0..fold_count)
            .into_par_iter()
            .map(|fold_index| {
                self.evaluate_fold(config, fold_index, progress_fraction / fold_count as f64)
            })
            .collect::<Result<_>>()?;
        Ok(CrossValidationResult {
            config,
            training_error: compute_mean(folds.iter().map(|fold| fold.training_error)),
            folds,
        })
    }

    fn evaluate_fold(
        &self,
        config: TrialConfig,
        fold_index: usize,
        progress_fraction: f64,
    ) -> Result<FoldResult> {
        let [validation_tasks, mut training_tasks] = [true, false].map(|is_held_out| {
            filter_samples(&self.tasks, |task_index, sample_index, sample_count| {
                let assigned_fold_index = assign_fold(
                    task_index,
                    sample_index,
                    sample_count,
                    config.time_block_count,
                );
                (assigned_fold_index == fold_index) == is_held_out
            })
        });
        if count_samples(&training_tasks) == 0 {
            training_tasks.clone_from(&self.tasks);
        }
        let training_subsample = subsample_tasks(&training_tasks, TRAINING_ERROR_SAMPLE_SIZE);
        // The random stream depends only on the fold (common random numbers), so configurations
        // are compared from the same initial parameters.
        let trained_network = self.train_network(
            training_tasks,
            config.rule_count,
            self.build_run_config(config, progress_fraction),
            1 + fold_index as u64,
        )?;
        let network = &trained_network.network;
        let validation_subsample =
            subsample_tasks(&validation_tasks, MAX_VALIDATION_ROWS / FOLD_COUNT);
        Ok(FoldResult {
            held_out_residuals: self.compute_residuals(network, &validation_subsample),
            training_error: compute_mean_rmse(
                &self.compute_residuals(network, &training_subsample),
            ),
            trained_network,
        })
    }
}
