//! The initial parameters of a training run, which are also the means of their priors.

use faer::Mat;
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::override_rules::OverrideRule;
use super::weights::{ParameterLayout, TrainableParameters};
use crate::data::{DesignMatrix, WeightedSample, compute_mean, iter_target_tasks, subsample_tasks};
use crate::kernel::RULE_GROUP_SIZE;
use crate::optim::{Adam, Cholesky, Hyperparameters, Rng};

/// The number of rows per target to which the linear baseline is fitted.
const BASELINE_SAMPLE_SIZE: usize = 4096;
/// The number of alternating updates of the random intercepts and the coefficients.
const BACKFITTING_ITERATION_COUNT: usize = 3;
const KMEANS_ITERATION_COUNT: usize = 5;

/// A linear model for each target, with a random intercept for each task.
pub(crate) struct LinearBaseline {
    /// The coefficients of each target, starting with the intercept.
    coefficients: Vec<Vec<f32>>,
    /// With many tasks, each receives too few gradient steps to learn its intercept from 0.
    task_intercepts: Vec<f32>,
}

impl LinearBaseline {
    /// Fits a ridge regression on the first `term_count` terms, with random intercepts by
    /// backfitting if `has_task_offsets` is set.
    pub fn new(
        matrix: &DesignMatrix,
        tasks: &[Vec<WeightedSample>],
        term_count: usize,
        has_task_offsets: bool,
    ) -> Self {
        let target_count = matrix.target_count;
        let sample_size = (BASELINE_SAMPLE_SIZE * target_count).max(8 * tasks.len());
        let subsamples = subsample_tasks(tasks, sample_size);
        let iteration_count = if has_task_offsets {
            BACKFITTING_ITERATION_COUNT
        } else {
            0
        };
        let mut baseline = Self {
            coefficients: Vec::new(),
            task_intercepts: vec![0.0; subsamples.len()],
        };
        for target_index in 0..target_count {
            let target_tasks = iter_target_tasks(&subsamples, target_index, target_count);
            let samples: Vec<_> = target_tasks.clone().flatten().collect();
            let x = Mat::from_fn(samples.len(), term_count, |sample_index, term_index| {
                f64::from(matrix.row(samples[sample_index].row_index)[term_index])
            });
            let y = Mat::from_fn(samples.len(), 1, |sample_index, _| {
                f64::from(samples[sample_index].y)
            });
            let penalised_gram = x.transpose() * &x + Mat::<f64>::identity(term_count, term_count);
            let cholesky = Cholesky::new(penalised_gram.as_ref());
            let mut row_intercepts = Mat::<f64>::zeros(samples.len(), 1);
            let mut coefficients = cholesky.solve((x.transpose() * &y).as_ref());
            for _ in 0..iteration_count {
                let residuals = &y - &x * &coefficients;
                let mut remaining_residuals = residuals.col_as_slice(0);
                let residuals_by_unit: Vec<_> = target_tasks
                    .clone()
                    .map(|unit_samples| {
                        remaining_residuals
                            .split_off(..unit_samples.len())
                            .unwrap_or_default()
                    })
                    .collect();
                let variance_ratio = estimate_variance_ratio(residuals_by_unit.iter().copied());
                let mut remaining_intercepts = row_intercepts.col_as_slice_mut(0);
                for (unit_index, unit_residuals) in residuals_by_unit.iter().enumerate() {
                    let row_count = unit_residuals.len();
                    let intercept =
                        unit_residuals.iter().sum::<f64>() / (row_count as f64 + variance_ratio);
                    baseline.task_intercepts[unit_index * target_count + target_index] =
                        intercept as f32;
                    remaining_intercepts
                        .split_off_mut(..row_count)
                        .unwrap_or_default()
                        .fill(intercept);
                }
                coefficients = cholesky.solve((x.transpose() * (&y - &row_intercepts)).as_ref());
            }
            let coefficients = coefficients.col_as_slice(0).iter();
            baseline.coefficients.push(
                coefficients
                    .map(|&coefficient| coefficient as f32)
                    .collect(),
            );
        }
        baseline
    }
}

/// Returns the ANOVA estimate of the within-group variance divided by the variance of the true
/// group means about 0.
///
/// The random effect of a group of n values is their sum divided by `n + ratio`, so the ratio acts
/// as a number of pseudo-observations of 0. It is in [1e-6, 1e9], and 1e9 if it is undefined.
pub(super) fn estimate_variance_ratio<'a>(groups: impl Iterator<Item = &'a [f64]>) -> f64 {
    let (mut within_sum_of_squares, mut between_sum_of_squares) = (0.0, 0.0);
    let (mut row_count, mut group_count) = (0.0, 0.0);
    for group in groups.filter(|group| !group.is_empty()) {
        let mean = compute_mean(group.iter().copied());
        within_sum_of_squares += group
            .iter()
            .map(|value| (value - mean).powi(2))
            .sum::<f64>();
        between_sum_of_squares += group.len() as f64 * mean * mean;
        row_count += group.len() as f64;
        group_count += 1.0;
    }
    let within_variance: f64 = within_sum_of_squares / (row_count - group_count);
    let ratio = within_variance * row_count
        / (between_sum_of_squares - group_count * within_variance).max(0.0);
    if ratio < 1e9 { ratio.max(1e-6) } else { 1e9 }
}

/// Returns the k-means centroids of a sample of the rows, indexed as `[input][cluster]`.
fn compute_kmeans_centroids(
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample>],
    cluster_count: usize,
    rng: &mut Rng,
) -> Vec<Vec<f32>> {
    let sample_size = 32 * cluster_count.max(16);
    let candidates = subsample_tasks(tasks, sample_size).concat();
    let rows: Vec<_> = candidates
        .sample(rng, sample_size)
        .map(|sample| &matrix.row(sample.row_index)[1..])
        .collect();
    // The jitter separates centroids that are initialised from identical rows.
    let mut centroids: Vec<Vec<f32>> = (0..matrix.input_count)
        .map(|input_index| {
            (0..cluster_count)
                .map(|cluster_index| {
                    rows[cluster_index % rows.len()][input_index] + rng.random_range(-0.1..0.1)
                })
                .collect()
        })
        .collect();
    let mut squared_distances = vec![0.0_f32; cluster_count];
    for _ in 0..KMEANS_ITERATION_COUNT {
        // Each centroid counts as a member of its cluster, so no cluster is empty.
        let mut coordinate_sums = centroids.clone();
        let mut cluster_sizes = vec![1.0; cluster_count];
        for row in &rows {
            squared_distances.fill(0.0);
            for (x, coordinates) in row.iter().zip(&centroids) {
                squared_distances
                    .iter_mut()
                    .zip(coordinates)
                    .for_each(|(sum, coordinate)| *sum += (x - coordinate) * (x - coordinate));
            }
            // Non-negative floats have the same order as their bit patterns.
            let nearest_index = (0..cluster_count)
                .min_by_key(|&cluster_index| squared_distances[cluster_index].to_bits())
                .unwrap_or(0);
            cluster_sizes[nearest_index] += 1.0;
            coordinate_sums
                .iter_mut()
                .zip(*row)
                .for_each(|(sums, x)| sums[nearest_index] += x);
        }
        for (coordinates, sums) in centroids.iter_mut().zip(coordinate_sums) {
            *coordinates = sums
                .iter()
                .zip(&cluster_sizes)
                .map(|(sum, cluster_size)| sum / cluster_size)
                .collect();
        }
    }
    centroids
}

/// The inputs from which the initial parameters of a network are built.
pub(super) struct ParameterInitialiser<'a> {
    pub matrix: &'a DesignMatrix,
    /// The samples whose rows are clustered to obtain the rule centres.
    pub tasks: &'a [Vec<WeightedSample>],
    pub layout: ParameterLayout,
    pub override_rules: &'a [OverrideRule],
    pub baseline: &'a LinearBaseline,
    /// The row count of each task in the full training set, of which `tasks` may be a subset.
    pub task_row_counts: &'a [usize],
    pub hyperparameters: &'a Hyperparameters,
}

impl ParameterInitialiser<'_> {
    /// Returns wide, overlapping rules that all predict the baseline, followed by the override
    /// rules, which add their mean effects to it.
    pub fn build_parameters(&self, rng: &mut Rng) -> TrainableParameters {
        let (layout, hyperparameters) = (self.layout, self.hyperparameters);
        let trainable_rule_count = layout.rule_count - self.override_rules.len();
        let centroids =
            compute_kmeans_centroids(self.matrix, self.tasks, trainable_rule_count, rng);
        let get_centre = |rule_index: usize, input_index: usize| {
            centroids[input_index]
                .get(rule_index)
                .map_or(0.0, |coordinate| {
                    hyperparameters.initial_centre_scale * coordinate
                })
        };
        // Distances grow with the input count, so the widths must grow too for rules to overlap.
        let sharpness = hyperparameters.initial_sharpness
            - 0.5 * (layout.input_count as f32 / 12.0).max(1.0).ln();
        let consequents = self.baseline.coefficients.iter().map(|coefficients| {
            let mut block =
                layout.build_consequent_block(|_| 0.0, |term_index| coefficients[term_index], 0.0);
            for (rule_index, rule) in (trainable_rule_count..).zip(self.override_rules) {
                let intercepts = &mut block[rule_index / RULE_GROUP_SIZE * layout.term_count];
                intercepts.0[rule_index % RULE_GROUP_SIZE] = rule.mean_effect;
            }
            Adam::new(block)
        });
        let zero_block = layout.build_zero_block();
        let matrix_len = layout.consequent_matrix_len();
        let task_intercepts = self.baseline.task_intercepts.iter();
        let offsets = task_intercepts
            .zip(self.task_row_counts)
            .map(|(&intercept, &row_count)| {
                // A task with few rows has only global offsets. Its per-rule offsets would not be
                // identifiable, and storing them for many such tasks would exhaust the memory.
                let has_rule_offsets =
                    row_count as f32 >= hyperparameters.min_rows_for_rule_offsets;
                let start_index = if has_rule_offsets { 0 } else { matrix_len };
                let mut block = Adam::new(zero_block[start_index..].to_vec());
                block.values[matrix_len - start_index].0[0] += intercept;
                block
            });
        TrainableParameters {
            layout,
            antecedents: Adam::new(layout.build_antecedent_block(get_centre, 0.0, sharpness)),
            consequents: consequents.collect(),
            offsets: offsets.collect(),
            override_rules: self.override_rules.to_vec(),
        }
    }
}
