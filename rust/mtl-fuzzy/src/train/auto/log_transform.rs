//! Selection of the long-tailed features that are encoded on a logarithmic scale.
//!
//! Standardising a feature such as an income or a city population maps most rows to nearly the same
//! input, which no rule can resolve. A logarithm separates them, but makes a linear relationship
//! nonlinear, so short fits with and without it are compared.

use rayon::prelude::*;

use super::folds::compute_mean_rmse;
use super::settings::Auto;
use crate::calibration::{estimate_initial_scales, estimate_outlier_bounds, standardise_targets};
use crate::data::{
    DesignMatrix, EncodedDataset, Encoder, FeatureEncoder, FeatureKind, MeanStd, TaskSamples,
    compute_mean, compute_mean_std, compute_quantile, count_samples, filter_samples,
    subsample_tasks,
};
use crate::error::Result;
use crate::kernel::{PackedRules, symlog};
use crate::progress::FitContext;

/// The number of rows on which the transforms are selected.
const SELECTION_SAMPLE_SIZE: usize = 8192;
/// The minimum mean number of sampled rows per task, which enlarges the sample for many tasks.
const MIN_ROWS_PER_TASK: usize = 4;
/// The quantiles of the absolute values of a feature that are the candidates for its knee, the
/// scale in `ln(1 + |value| / knee)`.
const KNEE_QUANTILES: [f64; 5] = [0.0, 0.01, 0.05, 0.25, 0.5];
/// The maximum number of independent decisions. Any more candidates are selected in groups.
const MAX_GROUP_COUNT: usize = 6;

/// A feature with its candidate logarithmic encoding.
struct LogTransformCandidate {
    feature_index: usize,
    /// The index of the input of the feature in a design matrix row.
    term_index: usize,
    log_encoder: FeatureEncoder,
    /// The input that `log_encoder` produces for each sampled row.
    log_inputs: Vec<f32>,
}

/// A subsample of a dataset, with a design matrix that has only the sampled rows.
struct DatasetSubsample {
    matrix: DesignMatrix,
    raw_targets: TaskSamples<f64>,
}

impl Auto {
    /// Switches the features of `encoder` to a logarithmic scale where that substantially reduces
    /// the error of a short fit. Returns whether any feature was switched.
    pub(super) fn select_log_transforms(
        &self,
        encoder: &mut Encoder,
        dataset: &EncodedDataset,
        context: FitContext,
    ) -> Result<bool> {
        let hyperparameters = &self.hyperparameters;
        let DatasetSubsample {
            mut matrix,
            raw_targets,
        } = subsample_dataset(dataset);
        let min_likelihood_gain = hyperparameters.log_transform_min_likelihood_gain.into();
        let mut candidates = Vec::new();
        let mut term_index = 1;
        for (feature_index, feature) in encoder.features.iter().enumerate() {
            candidates.extend(LogTransformCandidate::new(
                feature_index,
                term_index,
                feature,
                &matrix,
                min_likelihood_gain,
            ));
            term_index += feature.kind.input_count();
        }
        if candidates.is_empty() {
            return Ok(false);
        }

        // The errors of rows in which a candidate is missing would mask the gain of its transform,
        // so those rows are excluded if more than a quarter of the rows remain.
        let complete_targets = filter_samples(&raw_targets, |task_index, sample_index, _| {
            let x = matrix.row(raw_targets[task_index][sample_index].row_index);
            candidates
                .iter()
                .all(|candidate| !x[candidate.term_index].is_nan())
        });
        let raw_targets = if 4 * count_samples(&complete_targets) > count_samples(&raw_targets) {
            complete_targets
        } else {
            raw_targets
        };
        // The inputs are standardised, so 0 imputes the mean.
        let inputs = matrix.chunks.as_flattened_mut().iter_mut();
        inputs.filter(|x| x.is_nan()).for_each(|x| *x = 0.0);

        let bounds = estimate_outlier_bounds(
            &raw_targets,
            matrix.target_count,
            self.objective,
            hyperparameters,
        );
        let inliers = filter_samples(&raw_targets, |task_index, sample_index, _| {
            !bounds[task_index].is_out_of_range(raw_targets[task_index][sample_index].y)
        });
        let scales = estimate_initial_scales(&inliers, matrix.target_count);
        let tasks = standardise_targets(&inliers, &scales);

        let group_size = candidates.len().div_ceil(MAX_GROUP_COUNT);
        let iter_selected_candidates = |group_mask: Vec<bool>| {
            candidates
                .chunks(group_size)
                .zip(group_mask)
                .filter_map(|(group, is_selected)| is_selected.then_some(group))
                .flatten()
        };
        let compute_error = |group_mask: &[bool]| -> Result<f64> {
            let mut trial_matrix = matrix.clone();
            for candidate in iter_selected_candidates(group_mask.to_vec()) {
                for (row_index, &input) in (0..).zip(&candidate.log_inputs) {
                    trial_matrix.row_mut(row_index)[candidate.term_index] = input;
                }
            }
            let network =
                self.train_pilot_network(&trial_matrix, &inliers, scales.clone(), context)?;
            let packed_rules = PackedRules {
                antecedents: &network.pack_antecedents(),
                consequents: &network.pack_consequents(),
            };
            let residuals =
                trial_matrix
                    .map_predictions(packed_rules, &tasks, |_, y, prediction| y - prediction);
            Ok(compute_mean_rmse(&residuals))
        };
        let group_mask = run_stepwise_selection(
            candidates.len().div_ceil(group_size),
            compute_error,
            hyperparameters.log_transform_min_error_reduction.into(),
        )?;
        let has_selection = group_mask.contains(&true);
        for candidate in iter_selected_candidates(group_mask) {
            encoder.features[candidate.feature_index] = candidate.log_encoder;
        }
        Ok(has_selection)
    }
}

fn subsample_dataset(dataset: &EncodedDataset) -> DatasetSubsample {
    let sample_size = SELECTION_SAMPLE_SIZE.max(MIN_ROWS_PER_TASK * dataset.tasks.len());
    let mut matrix = dataset.matrix.empty_like();
    let mut raw_targets = subsample_tasks(&dataset.tasks, sample_size);
    for sample in raw_targets.iter_mut().flatten() {
        (sample.row_index, _) = matrix.push_row(&dataset.matrix, sample.row_index);
    }
    DatasetSubsample {
        matrix,
        raw_targets,
    }
}

/// Returns a selection mask over `group_count` groups from one pass of stepwise selection.
///
/// If selecting all groups reduces the error by the fraction `min_error_reduction`, the pass is
/// backward and drops each group whose removal reduces it further. Otherwise the pass is forward
/// and adds each group that achieves that reduction alone.
fn run_stepwise_selection(
    group_count: usize,
    compute_error: impl Fn(&[bool]) -> Result<f64> + Sync,
    min_error_reduction: f64,
) -> Result<Vec<bool>> {
    let [empty_mask, full_mask] = [false, true].map(|is_selected| vec![is_selected; group_count]);
    let (baseline_error, full_error) =
        rayon::join(|| compute_error(&empty_mask), || compute_error(&full_mask));
    let required_error = (1.0 - min_error_reduction) * baseline_error?;
    let full_error = full_error?;
    let (initial_mask, error_threshold) = if full_error < required_error {
        (full_mask, full_error)
    } else {
        (empty_mask, required_error)
    };
    if group_count == 1 {
        return Ok(initial_mask);
    }
    (0..group_count)
        .into_par_iter()
        .map(|group_index| {
            let mut toggled_mask = initial_mask.clone();
            toggled_mask[group_index] ^= true;
            Ok(initial_mask[group_index] ^ (compute_error(&toggled_mask)? < error_threshold))
        })
        .collect()
}

impl LogTransformCandidate {
    /// Returns a candidate if `feature` is numeric and the transform increases its mean Gaussian
    /// log-likelihood by more than `min_likelihood_gain`.
    ///
    /// The knee is chosen by maximum likelihood, like the power of a Box-Cox transformation.
    fn new(
        feature_index: usize,
        term_index: usize,
        feature: &FeatureEncoder,
        matrix: &DesignMatrix,
        min_likelihood_gain: f64,
    ) -> Option<Self> {
        if feature.kind != FeatureKind::Numeric || feature.scale_factor == 0.0 {
            return None;
        }
        let raw_values = (0..matrix.row_count()).map(|row_index| {
            let value = feature.centre
                + f64::from(matrix.row(row_index)[term_index]) / feature.scale_factor;
            // A raw value of 0 does not survive the round trip through an `f32` input exactly.
            if value.abs() < 1e-6 * feature.centre.abs() {
                0.0
            } else {
                value
            }
        });
        // Zeros are excluded, because with them the smallest knee would maximise the likelihood.
        let nonzero_values: Vec<_> = raw_values
            .clone()
            .filter(|value| value.abs() > 0.0)
            .step_by(matrix.row_count() as usize / 1024 + 1)
            .collect();
        let mut magnitudes: Vec<_> = nonzero_values.iter().map(|value| value.abs()).collect();
        let raw_std_dev = compute_mean_std(nonzero_values.iter().copied()).std_dev;
        let transform_value = |value: f64, knee: f64| f64::from(symlog((value / knee) as f32));
        let compute_likelihood_gain = |knee: f64| {
            let log_values = nonzero_values
                .iter()
                .map(|&value| transform_value(value, knee));
            let negative_log_jacobian = compute_mean(log_values.clone().map(f64::abs)) + knee.ln();
            (raw_std_dev / compute_mean_std(log_values).std_dev).ln() - negative_log_jacobian
        };
        // The knee appears in printed rules, so it is rounded.
        let (_, knee) = KNEE_QUANTILES
            .map(|quantile| {
                round_to_two_significant_digits(compute_quantile(&mut magnitudes, quantile))
            })
            .into_iter()
            .map(|knee| (compute_likelihood_gain(knee), knee))
            .filter(|(gain, _)| gain.is_finite() && *gain > min_likelihood_gain)
            .max_by(|(left_gain, _), (right_gain, _)| left_gain.total_cmp(right_gain))?;

        let log_values = raw_values.map(|value| transform_value(value, knee));
        let MeanStd { mean, std_dev } =
            compute_mean_std(log_values.clone().filter(|value| !value.is_nan()));
        Some(Self {
            feature_index,
            term_index,
            log_encoder: FeatureEncoder {
                kind: FeatureKind::Logarithmic(knee),
                centre: mean,
                scale_factor: 1.0 / std_dev,
                ..*feature
            },
            log_inputs: log_values
                .map(|value| ((value - mean) / std_dev) as f32)
                .map(|x| if x.is_nan() { 0.0 } else { x })
                .collect(),
        })
    }
}

fn round_to_two_significant_digits(value: f64) -> f64 {
    format!("{value:.1e}").parse().unwrap_or(value)
}
