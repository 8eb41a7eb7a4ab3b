//! The stages of a default fit, from raw rows to a calibrated model.

use ndarray::Array2;

use super::feature_selection::InputSelection;
use super::settings::Auto;
use super::trainer::NetworkTrainer;
use crate::calibration::{FitResult, TrainerOutput, correct_bias, standardise_targets};
use crate::data::{
    EncodedDataset, InputScaling, TaskSamples, TrainingProblem, WeightedSample, compute_mean,
    count_samples, iter_target_tasks, subsample_tasks,
};
use crate::error::{Result, ensure};
use crate::model::{Imputer, NoiseEstimate, Objective, TargetScale, VarianceComponents};
use crate::progress::{FitContext, ProgressMonitor};

/// The values that [`Auto`] selected or estimated during a fit.
#[derive(Clone, Copy, Debug)]
pub struct ModelSelection {
    /// The number of rules.
    pub rule_count: usize,
    /// The multiplier on the strength of the priors and of the weight noise. The default is 1.
    pub prior_strength: f32,
    /// The number of consecutive, correlated rows that count as one independent observation.
    pub rows_per_observation: f32,
    /// The number of excluded target values: those out of range and, under
    /// [`Objective::Normal`], spikes and downtime.
    pub outlier_count: usize,
}

impl Auto {
    /// Trains a model on `problem`, and returns it with its [`ModelSelection`].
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
    ) -> Result<FitResult<ModelSelection>> {
        ensure!(
            self.rule_count != Some(0),
            "rule_count must be at least 1, got 0"
        );
        let hyperparameters = &self.hyperparameters;
        let context = FitContext { seed, monitor };

        // Encode the rows and run the pilot fit.
        let (mut encoder, mut dataset) = problem.encode_dataset(InputScaling::Standard, false)?;
        let task_row_counts = dataset.count_task_rows();
        let target_count = problem.bounds.len();
        let max_rule_count =
            self.compute_max_rule_count(dataset.matrix.input_count, task_row_counts.len())?;
        if self.select_log_transforms(&mut encoder, &dataset, context)? {
            // Dropping first keeps only one design matrix in memory.
            drop(dataset);
            dataset = EncodedDataset::new(&encoder, problem.dataset)?;
        }
        let kish_design_effect = dataset.normalise_weights();
        dataset.merge_duplicates();
        dataset.normalise_weights();
        let mut imputer = Imputer::fit_and_impute(&mut dataset);
        let pilot = self.run_pilot_fit(problem, &mut encoder, &mut dataset, &imputer, context)?;
        if !encoder.target_encodings.is_empty() {
            imputer = Imputer::fit_and_impute(&mut dataset);
        }

        // Set up the trainer on the inliers, and select its inputs.
        let scales = pilot
            .scales
            .iter()
            .enumerate()
            .map(|(task_index, scale)| scale.with_bounds(problem.bounds[task_index % target_count]))
            .collect();
        let inliers = pilot.select_inliers(&dataset.tasks);
        let mut full_trainer =
            NetworkTrainer::new(self, &dataset.matrix, &inliers, scales, context);
        full_trainer.rows_per_observation =
            hyperparameters.compute_rows_per_observation(pilot.design_effect) * kish_design_effect;
        full_trainer.offset_rows_per_observation =
            hyperparameters.base_rows_per_observation * pilot.design_effect * kish_design_effect;
        let candidate_selection =
            InputSelection::screen_inputs(full_trainer.matrix, &full_trainer.tasks);
        let reduced_matrix = candidate_selection
            .as_ref()
            .map(|selection| selection.select_columns(full_trainer.matrix));
        let (matrix, input_selection) = match &reduced_matrix {
            Some(matrix)
                if full_trainer.is_reduced_matrix_sufficient(matrix, max_rule_count)? =>
            {
                (matrix, candidate_selection)
            }
            _ => (full_trainer.matrix, None),
        };

        // Train the ensemble and distil it into one network.
        let mut trainer = full_trainer.with_matrix(matrix);
        let ensemble = trainer.search_ensemble(&pilot, max_rule_count)?;
        let mut network = trainer.distil_ensemble(&ensemble)?;
        network.centre_offsets(|task_index| !trainer.tasks[task_index].is_empty());
        if self.objective == Objective::Mean {
            correct_bias(
                &mut network,
                &trainer.scales,
                trainer.matrix,
                &trainer.tasks,
            );
        }

        // Estimate the noise from the held-out residuals.
        let mut residuals = ensemble.estimate_held_out_residuals(&trainer, &network);
        let scored_fraction =
            count_samples(&residuals) as f64 / count_samples(&trainer.tasks).max(1) as f64;
        adjust_residuals_for_new_rows(&mut residuals, &trainer.scales, &dataset);
        // Sampling removed correlated neighbouring rows that the sufficient statistics of the
        // population will include, so the design effect is scaled back up.
        let inverse_sampling_fraction = self.population_size.map_or(1.0, |population_size| {
            (population_size as f32 / count_samples(&inliers).max(1) as f32).max(1.0)
        });
        let rows_per_observation =
            1.0 + (full_trainer.rows_per_observation - 1.0).max(0.0) * inverse_sampling_fraction;
        let noise = (0..target_count)
            .map(|target_index| {
                let squared_residuals = iter_target_tasks(&residuals, target_index, target_count)
                    .flatten()
                    .map(|residual| f64::from(residual.y * residual.y));
                NoiseEstimate {
                    variance: compute_mean(squared_residuals).max(1e-8) as f32,
                    rows_per_observation,
                }
            })
            .collect();

        // Future rows will include spikes and downtime, so the intervals must cover them too.
        let outliers = standardise_targets(
            &pilot.select_in_range_outliers(&dataset.tasks),
            &trainer.scales,
        );
        let scored_outlier_count = (scored_fraction * count_samples(&outliers) as f64) as usize;
        let outlier_residuals =
            trainer.compute_residuals(&network, &subsample_tasks(&outliers, scored_outlier_count));
        merge_residuals(&mut residuals, outlier_residuals);

        // Restore the dropped inputs and calibrate the model.
        let mut variances_by_target = ensemble.primary_member.prior.offset_variances.clone();
        if let Some(selection) = input_selection {
            network = selection.expand_network(network);
            for variances in &mut variances_by_target {
                *variances = selection.expand_variances(variances);
            }
        }
        let offset_variances = Array2::from_shape_fn(
            (target_count, variances_by_target[0].len()),
            |(target_index, variance_index)| {
                variances_by_target[target_index][variance_index].max(1e-10)
            },
        );
        let model_selection = ModelSelection {
            rule_count: network.rule_count(),
            prior_strength: ensemble.config.prior_strength,
            rows_per_observation,
            outlier_count: count_samples(&dataset.tasks) - count_samples(&inliers),
        };
        let output = TrainerOutput {
            network,
            scales: full_trainer.scales.clone(),
            imputer,
            variance_components: Some(VarianceComponents {
                offset_variances,
                noise,
            }),
            outlier_filter: Some(pilot.outlier_filter),
            task_row_counts,
            tasks: &full_trainer.tasks,
            held_out_residuals: &residuals,
        };
        output.calibrate_model(encoder, &dataset, problem.bounds, context, model_selection)
    }
}

/// Adjusts held-out `residuals` to the distribution expected for new rows without missing inputs.
fn adjust_residuals_for_new_rows(
    residuals: &mut TaskSamples,
    scales: &[TargetScale],
    dataset: &EncodedDataset,
) {
    let task_count = residuals.len();
    let target_count = dataset.matrix.target_count;
    let is_complete =
        |residual: &WeightedSample| dataset.missing_input_indices(residual.row_index).is_empty();
    let complete_count = residuals
        .iter()
        .flatten()
        .filter(|residual| is_complete(residual))
        .count();
    let has_enough_complete_rows = complete_count >= 100.min(count_samples(residuals) / 2).max(1);
    for (task_index, task_residuals) in residuals.iter_mut().enumerate() {
        task_residuals.retain(|residual| !has_enough_complete_rows || is_complete(residual));
        // A task-specific scale was estimated from all n rows of the task, including the held-out
        // ones. The factor √((n + 1) / (n - 1)) corrects the resulting small-sample bias.
        let fleet_scale = &scales[task_count + task_index % target_count];
        if !scales[task_index].has_same_transform(fleet_scale) {
            let row_count = dataset.tasks[task_index].len() as f32;
            task_residuals.retain(|_| row_count > 1.0);
            for residual in task_residuals {
                residual.y *= ((row_count + 1.0) / (row_count - 1.0)).sqrt();
            }
        }
    }
}

/// Inserts `additional_residuals` into `residuals`, keeping each task in row order.
fn merge_residuals(residuals: &mut TaskSamples, additional_residuals: TaskSamples) {
    for (task_residuals, additions) in residuals.iter_mut().zip(additional_residuals) {
        if !additions.is_empty() {
            task_residuals.extend(additions);
            task_residuals.sort_by_key(|residual| residual.row_index);
        }
    }
}
