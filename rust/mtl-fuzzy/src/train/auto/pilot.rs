//! The pilot fit: short training runs that estimate the task scales, target limits, outliers,
//! target encodings and design effect. All later runs treat these as fixed.

use super::folds::compute_mean_rmse;
use super::pilot_network::{
    compute_fitted_values, estimate_residual_design_effect, estimate_scales_against_fleet,
};
use super::pilot_result::PilotFit;
use super::settings::Auto;
use super::target_encoding::{ENCODING_ROUND_COUNT, TargetEncoder};
use crate::calibration::{
    FittedValue, estimate_noise_profiles, infer_target_limits, is_binary_target,
};
use crate::data::{
    EncodedDataset, Encoder, TaskSamples, TrainingProblem, WeightedSample, compute_mean,
    count_samples, iter_target_tasks, subsample_tasks,
};
use crate::error::Result;
use crate::model::{Imputer, Objective, OutlierFilter, TargetScale};
use crate::optim::estimate_design_effect;
use crate::progress::FitContext;

/// The number of rows on which the training error of the pilot network is measured.
const ERROR_SAMPLE_SIZE: usize = 8192;
/// The minimum number of complete rows for a residual variance that excludes incomplete rows.
const MIN_COMPLETE_ROWS: usize = 30;

impl Auto {
    /// Runs the pilot fit. Also writes the target encodings into `encoder` and `dataset`, and
    /// downweights the rows of `dataset` that have imputed inputs.
    pub(super) fn run_pilot_fit(
        &self,
        problem: TrainingProblem,
        encoder: &mut Encoder,
        dataset: &mut EncodedDataset,
        imputer: &Imputer,
        context: FitContext,
    ) -> Result<PilotFit> {
        let target_count = dataset.matrix.target_count;
        let mut pilot = self.initialise_pilot_fit(dataset, context)?;
        let mut inliers = pilot.select_inliers(&dataset.tasks);
        let mut target_encoder = TargetEncoder::new(encoder, problem.dataset);
        // The network of a round is trained before that round updates the outlier flags and target
        // encodings, so a substantial update requires another round.
        for round_index in 0.. {
            let previous_scales = std::mem::take(&mut pilot.scales);
            let matrix = &dataset.matrix;
            let network =
                self.train_pilot_network(matrix, &inliers, previous_scales.clone(), context)?;
            let fitted_values =
                compute_fitted_values(&network, matrix, &dataset.tasks, &previous_scales);
            pilot.outlier_filter.noise_profiles =
                estimate_noise_profiles(&pilot.select_inliers(&fitted_values), target_count);
            let previous_inlier_count = count_samples(&inliers);
            if self.objective == Objective::Normal {
                let outlier_flags = self.flag_outliers(
                    &pilot.outlier_filter,
                    &dataset.tasks,
                    &fitted_values,
                    OutlierFilter::is_outlier,
                );
                pilot.outlier_flags = self.clear_regime_flags(matrix, outlier_flags);
                inliers = pilot.select_inliers(&dataset.tasks);
            }
            let fitted_inliers = pilot.select_inliers(&fitted_values);
            pilot.outlier_filter.noise_profiles =
                estimate_noise_profiles(&fitted_inliers, target_count);

            pilot.scales = estimate_scales_against_fleet(
                &network,
                matrix,
                &inliers,
                &mut pilot.outlier_filter.noise_profiles,
                &previous_scales,
                estimate_residual_design_effect(&fitted_inliers),
            );
            let residuals = rescale_residuals(&fitted_inliers, &previous_scales, &pilot.scales);

            // The outliers of the first round are substantial if they exceed 0.5% of the rows.
            let has_many_new_outliers =
                round_index == 0 && 200 * count_samples(&inliers) < 199 * previous_inlier_count;
            let has_new_encodings = round_index < ENCODING_ROUND_COUNT
                && target_encoder.update_encodings(&residuals, encoder, &mut dataset.matrix);
            if has_many_new_outliers || has_new_encodings {
                continue;
            }

            if !dataset.incomplete_rows.is_empty() {
                let noise_variances: Vec<_> = (0..target_count)
                    .map(|target_index| {
                        let target_tasks =
                            iter_target_tasks(&fitted_inliers, target_index, target_count);
                        estimate_complete_case_variance(dataset, target_tasks.flatten())
                    })
                    .collect();
                imputer.downweight_incomplete_rows(dataset, &network, &noise_variances);
            }
            infer_target_limits(
                &mut pilot.scales,
                &fitted_inliers,
                &inliers,
                &previous_scales,
                target_count,
            );
            pilot.is_binary_by_target = (0..target_count)
                .map(|target_index| is_binary_target(&inliers, target_index, target_count))
                .collect();
            pilot.design_effect = estimate_design_effect(&residuals);
            pilot.training_error =
                compute_mean_rmse(&subsample_tasks(&residuals, ERROR_SAMPLE_SIZE));
            break;
        }
        Ok(pilot)
    }
}

/// Returns the residuals of `fitted_values`, converted from `previous_scales` to `new_scales`.
fn rescale_residuals(
    fitted_values: &[Vec<WeightedSample<FittedValue>>],
    previous_scales: &[TargetScale],
    new_scales: &[TargetScale],
) -> TaskSamples {
    fitted_values
        .iter()
        .zip(previous_scales.iter().zip(new_scales))
        .map(|(samples, (previous_scale, new_scale))| {
            let scale_ratio = if new_scale.std_dev > 0.0 {
                (previous_scale.std_dev / new_scale.std_dev) as f32
            } else {
                0.0
            };
            samples
                .iter()
                .map(|sample| sample.with_value(scale_ratio * sample.y.residual))
                .collect()
        })
        .collect()
}

/// Returns the mean squared residual of the rows without missing inputs, or of all rows if fewer
/// than [`MIN_COMPLETE_ROWS`] are complete.
fn estimate_complete_case_variance<'a>(
    dataset: &EncodedDataset,
    fitted_values: impl Iterator<Item = &'a WeightedSample<FittedValue>>,
) -> f32 {
    let all_samples: Vec<_> = fitted_values.collect();
    let complete_samples: Vec<_> = all_samples
        .iter()
        .copied()
        .filter(|sample| dataset.missing_input_indices(sample.row_index).is_empty())
        .collect();
    let samples = if complete_samples.len() < MIN_COMPLETE_ROWS {
        all_samples
    } else {
        complete_samples
    };
    let squared_residuals = samples
        .iter()
        .map(|sample| f64::from(sample.y.residual).powi(2));
    compute_mean(squared_residuals).max(1e-8) as f32
}
