//! The stages of a gradient descent fit, from raw rows to a calibrated model.

use super::settings::Descent;
use super::training_loop::{DescentState, EpochRecord};
use crate::calibration::{FitResult, TrainerOutput, standardise_targets};
use crate::data::{
    InputScaling, RangeEstimator, TargetBounds, TaskSamples, TrainingProblem, WeightedSample,
    compute_min_max, filter_samples,
};
use crate::error::{Error, Result, check_network_size};
use crate::kernel::PackedRules;
use crate::model::{Imputer, TargetScale};
use crate::progress::{FitContext, ProgressMonitor};

impl From<mtl_surgery::Error> for Error {
    fn from(error: mtl_surgery::Error) -> Self {
        Self::Invalid(format!(
            "training failed: {error}. Try a lower learning rate"
        ))
    }
}

impl Descent {
    /// Trains a model on `problem`, and returns it with one [`EpochRecord`] per epoch.
    ///
    /// # Errors
    ///
    /// Fails if the settings or the dataset are invalid, the network exceeds a size limit,
    /// training diverges, or `monitor` is cancelled.
    pub fn fit(
        &self,
        problem: TrainingProblem,
        seed: u64,
        monitor: &ProgressMonitor,
    ) -> Result<FitResult<Vec<EpochRecord>>> {
        let unit_count = problem.dataset.unit_count;
        let target_count = problem.bounds.len();
        self.validate_settings(unit_count, target_count)?;
        let (encoder, mut dataset) = problem.encode_dataset(InputScaling::MinMax, true)?;
        dataset.normalise_weights();
        let imputer = Imputer::fit_and_impute(&mut dataset);
        monitor.check_cancelled()?;
        let matrix = &dataset.matrix;
        let max_specific_rule_count = *self.specific_rule_counts.iter().max().unwrap_or(&0);
        check_network_size(
            matrix.input_count,
            self.shared_rule_count
                .saturating_add(max_specific_rule_count),
            unit_count * target_count,
        )?;

        let task_scales = dataset
            .tasks
            .iter()
            .enumerate()
            .map(|(task_index, samples)| {
                estimate_min_max_scale(samples, problem.bounds[task_index % target_count])
            });
        let fleet_scales = vec![TargetScale::UNKNOWN; target_count];
        let scales: Vec<_> = task_scales.chain(fleet_scales).collect();
        let mut tasks = standardise_targets(&dataset.tasks, &scales);
        // A scaled target outside [0, 1] is out of range, and its gradient would cause divergence.
        for samples in &mut tasks {
            samples.retain(|sample| (0.0..=1.0).contains(&sample.y));
        }

        // Conformal intervals need held-out residuals, so a second network is trained on the
        // training split only.
        let run_descent = |samples: TaskSamples, progress_fraction: f64| {
            monitor.check_cancelled()?;
            DescentState::new(self, matrix, samples, &scales, seed)?
                .run_epochs(monitor, progress_fraction)
        };
        let select_split = |is_training: bool| {
            filter_samples(&tasks, |_, sample_index, sample_count| {
                is_in_training_split(sample_index, sample_count) == is_training
            })
        };
        let (full_result, split_result) = rayon::join(
            || run_descent(tasks.clone(), 0.55),
            || run_descent(select_split(true), 0.45),
        );
        let full_result = full_result?;
        let split_network = split_result?.network;
        let held_out_residuals = matrix.map_predictions(
            PackedRules {
                antecedents: &split_network.pack_antecedents(),
                consequents: &split_network.pack_consequents(),
            },
            &select_split(false),
            |_, y, prediction| y - prediction,
        );

        let output = TrainerOutput {
            network: full_result.network,
            scales,
            imputer,
            variance_components: None,
            outlier_filter: None,
            task_row_counts: dataset.count_task_rows(),
            tasks: &tasks,
            held_out_residuals: &held_out_residuals,
        };
        output.calibrate_model(
            encoder,
            &dataset,
            problem.bounds,
            FitContext { seed, monitor },
            full_result.history,
        )
    }
}

/// Returns the scale that maps the valid targets of one task to [0, 1], or
/// [`TargetScale::UNKNOWN`] if `samples` has no valid target.
fn estimate_min_max_scale(samples: &[WeightedSample<f64>], bounds: TargetBounds) -> TargetScale {
    let columns = [samples.iter().map(|sample| sample.y).collect::<Vec<_>>()];
    let (valid_min, valid_max) = RangeEstimator::new(&columns, 0.0).valid_range();
    let valid_values = columns[0]
        .iter()
        .copied()
        .filter(|y| (valid_min..=valid_max).contains(y));
    let (lower, upper) = compute_min_max(valid_values);
    if lower <= upper {
        let scale = TargetScale {
            lower,
            upper,
            ..TargetScale::new(lower, upper - lower)
        };
        scale.with_bounds(bounds)
    } else {
        TargetScale::UNKNOWN
    }
}

/// Returns whether a sample is in the first 80% of its task. A task with at least two samples has
/// at least one in each split.
fn is_in_training_split(sample_index: usize, sample_count: usize) -> bool {
    sample_index < (4 * sample_count).div_ceil(5).min(sample_count - 1).max(1)
}
