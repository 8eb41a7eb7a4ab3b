//! Fitting of the [`Imputer`], and the preparation of incomplete rows for training.

use faer::Mat;
use ndarray::Array2;
use rayon::prelude::*;

use super::rule_statistics::{PRIOR_ROW_COUNT, compute_activation_weighted_sums};
use crate::data::{
    DesignMatrix, EncodedDataset, IncompleteRow, TaskSamples, WeightedSample, compute_mean,
    compute_quantile, subsample_tasks,
};
use crate::error::Result;
use crate::kernel::PackedRules;
use crate::model::{FuzzyNetwork, Imputer};
use crate::optim::Cholesky;
use crate::progress::ProgressMonitor;

/// Returns the samples to fit an imputer to. The cost per row is quadratic in the input count.
fn subsample_for_imputer<T: Copy>(
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample<T>>],
) -> TaskSamples<T> {
    let max_row_count = (2_000_000 / (matrix.input_count * matrix.input_count)).clamp(256, 4096);
    subsample_tasks(tasks, max_row_count)
}

impl Imputer {
    /// Regresses each input on the others, and leaves `rule_residual_means` empty.
    fn fit_regressions(dataset: &EncodedDataset) -> Self {
        let matrix = &dataset.matrix;
        let input_count = matrix.input_count;
        let samples = subsample_for_imputer(matrix, &dataset.tasks).concat();
        let row_count = samples.len().max(1) as f64;
        let mut observed_values = vec![Vec::new(); input_count];
        for sample in &samples {
            let missing_input_indices = dataset.missing_input_indices(sample.row_index);
            for (input_index, values) in observed_values.iter_mut().enumerate() {
                if !missing_input_indices.contains(&input_index) {
                    values.push(f64::from(matrix.row(sample.row_index)[1 + input_index]));
                }
            }
        }
        let means: Vec<_> = observed_values
            .iter()
            .map(|values| compute_mean(values.iter().copied()))
            .collect();
        let centred_inputs = Mat::from_fn(samples.len(), input_count, |index, input_index| {
            let value = f64::from(matrix.row(samples[index].row_index)[1 + input_index])
                - means[input_index];
            if value.is_nan() { 0.0 } else { value }
        });
        let mut covariance = centred_inputs.transpose() * &centred_inputs / row_count;
        // The ridge keeps the matrix invertible with duplicate inputs, or more inputs than rows.
        let ridge_factor = 1.001 + input_count as f64 / row_count;
        for input_index in 0..input_count {
            covariance[(input_index, input_index)] =
                ridge_factor * covariance[(input_index, input_index)] + 1e-9;
        }
        let precision = Cholesky::new(covariance.as_ref()).inverse();
        let get_diagonal = |input_index: usize| precision[(input_index, input_index)].max(1e-12);
        // Imputed values have a residual of 0, so the variance is rescaled to the observed rows.
        let estimate_residual_std_dev = |input_index: usize| {
            let observed_count = observed_values[input_index].len().max(1) as f64;
            (row_count / observed_count / get_diagonal(input_index)).sqrt() as f32
        };
        Self {
            input_means: means.iter().map(|&mean| mean as f32).collect(),
            slopes: Array2::from_shape_fn(
                (input_count, input_count),
                |(input_index, regressor_index)| {
                    if input_index == regressor_index {
                        0.0
                    } else {
                        (-precision[(input_index, regressor_index)] / get_diagonal(input_index))
                            as f32
                    }
                },
            ),
            residual_std_devs: (0..input_count).map(estimate_residual_std_dev).collect(),
            input_ranges: Array2::from_shape_fn((input_count, 2), |(input_index, bound_index)| {
                compute_quantile(&mut observed_values[input_index], [0.01, 0.99][bound_index])
                    as f32
            }),
            rule_residual_means: Array2::zeros((0, input_count)),
        }
    }

    /// Fits the regressions to `dataset`, and imputes its incomplete rows.
    pub(crate) fn fit_and_impute(dataset: &mut EncodedDataset) -> Self {
        let mut imputer = Self::fit_regressions(dataset);
        if !dataset.incomplete_rows.is_empty() {
            // The first round's imputed values improve the regressions of the second round.
            imputer.impute_dataset(dataset);
            imputer = Self::fit_regressions(dataset);
            imputer.impute_dataset(dataset);
        }
        imputer
    }

    /// Overwrites each missing input of `dataset` with its imputed value.
    pub(crate) fn impute_dataset(&self, dataset: &mut EncodedDataset) {
        for IncompleteRow {
            row_index,
            missing_input_indices,
        } in &dataset.incomplete_rows
        {
            let x = &mut dataset.matrix.row_mut(*row_index)[1..];
            self.impute_linear(x, missing_input_indices);
            for &input_index in missing_input_indices {
                x[input_index] = self.clamp_to_range(input_index, x[input_index]);
            }
        }
    }

    /// Multiplies each incomplete row's weight by `noise / (noise + imputation variance)`.
    ///
    /// Rows that lack an influential input would otherwise attenuate the regression function.
    /// `noise_variances` has the residual variance of each target.
    pub(crate) fn downweight_incomplete_rows(
        &self,
        dataset: &mut EncodedDataset,
        network: &FuzzyNetwork,
        noise_variances: &[f32],
    ) {
        if dataset.incomplete_rows.is_empty() {
            return;
        }
        let matrix = &dataset.matrix;
        let rules = PackedRules {
            antecedents: &network.pack_antecedents(),
            consequents: &network.pack_consequents(),
        };
        let compute_weight_factor = |task_index: usize, row_index: u32| {
            let mut perturbed_matrix = matrix.empty_like();
            let mut perturbed_samples = Vec::new();
            for &input_index in dataset.missing_input_indices(row_index) {
                for sign in [-1.0, 0.0, 1.0] {
                    let (perturbed_row_index, x) = perturbed_matrix.push_row(matrix, row_index);
                    x[1 + input_index] += sign * self.residual_std_devs[input_index];
                    perturbed_samples.push(WeightedSample::new(perturbed_row_index, ()));
                }
            }
            let mut predictions = Vec::new();
            if !perturbed_samples.is_empty() {
                perturbed_matrix.for_each_batch(
                    rules,
                    task_index,
                    &perturbed_samples,
                    |pass, _| predictions.extend(pass.predictions()),
                );
            }
            let (prediction_triples, _) = predictions.as_chunks();
            let squared_changes =
                prediction_triples
                    .iter()
                    .map(|[lower, centre, upper]: &[f32; 3]| {
                        (lower - centre).powi(2) + (upper - centre).powi(2)
                    });
            let noise_variance = noise_variances[task_index % matrix.target_count];
            noise_variance / (noise_variance + squared_changes.sum::<f32>() / 2.0)
        };
        let weight_factors: Vec<Vec<_>> = dataset
            .tasks
            .par_iter()
            .enumerate()
            .map(|(task_index, samples)| {
                samples
                    .iter()
                    .map(|sample| compute_weight_factor(task_index, sample.row_index))
                    .collect()
            })
            .collect();
        let samples = dataset.tasks.iter_mut().flatten();
        for (sample, factor) in samples.zip(weight_factors.into_iter().flatten()) {
            sample.weight *= factor;
        }
    }

    /// Returns the imputer with each rule's activation-weighted mean of the regression residuals.
    pub(super) fn with_rule_residual_means(
        mut self,
        network: &FuzzyNetwork,
        matrix: &DesignMatrix,
        tasks: &[Vec<WeightedSample>],
        monitor: &ProgressMonitor,
    ) -> Result<Self> {
        let tasks = subsample_for_imputer(matrix, tasks);
        let means_by_input = (0..matrix.input_count).into_par_iter().map(|input_index| {
            monitor.check_cancelled()?;
            // An infinite width removes the input from the activations, as if it were missing.
            let mut widths = network.widths.clone();
            widths.column_mut(input_index).fill(f32::INFINITY);
            let antecedents = network.pack_gaussians(network.centres.view(), widths.view());
            let write_residual = |x: &[f32], values: &mut [f32]| {
                values.copy_from_slice(&[
                    1.0,
                    x[1 + input_index] - self.predict_input(input_index, &x[1..]),
                ]);
            };
            let sums = compute_activation_weighted_sums(
                network,
                &antecedents,
                matrix,
                &tasks,
                2,
                write_residual,
            );
            Ok(&sums.column(1) / (&sums.column(0) + PRIOR_ROW_COUNT))
        });
        let means_by_input = means_by_input.collect::<Result<Vec<_>>>()?;
        self.rule_residual_means = Array2::from_shape_fn(
            (network.rule_count(), matrix.input_count),
            |(rule_index, input_index)| means_by_input[input_index][rule_index],
        );
        Ok(self)
    }
}
