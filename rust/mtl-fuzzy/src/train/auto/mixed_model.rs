//! An exact linear mixed-model solve for the global linear offsets, the gain and the per-rule
//! intercept offsets of each task.
//!
//! Adam updates a task infrequently, and converges slowly on correlated inputs. These few offsets
//! have the largest effect on accuracy, and solving for them costs less than 100 gradient steps.

use faer::{Mat, MatRef};

use super::prior::{ParameterPrior, VarianceStatistics};
use super::run_config::RunConfig;
use super::weights::{ParameterLayout, TaskBlocks, TrainableParameters, pad_offsets};
use crate::data::{DesignMatrix, WeightedSample, subsample_tasks};
use crate::kernel::{PackedMatrices, PackedRules, RULE_GROUP_SIZE, RuleGroup, dispatch_simd};
use crate::optim::{Cholesky, flatten_groups, flatten_groups_mut};

/// The approximate number of tasks from which the variance components are estimated.
const VARIANCE_TASK_COUNT: usize = 32;
/// The maximum term count for which the global slopes are solved. The cost per row is quadratic in
/// the number of unknowns, so with more terms only Adam trains the slopes.
const MAX_SOLVED_TERMS: usize = 64;

/// The point of a training run at which the offsets are solved, which sets the sample size.
#[derive(Clone, Copy)]
pub(crate) enum SolveStage {
    /// Between two gradient steps.
    Intermediate,
    /// After the last gradient step.
    Final,
}

impl SolveStage {
    fn sample_size(self) -> usize {
        match self {
            Self::Intermediate => 8192,
            Self::Final => 65_536,
        }
    }
}

/// An offset that the mixed model solves for.
#[derive(Clone, Copy)]
struct RandomEffect {
    /// The index in the flattened offset block of the task.
    offset_index: usize,
    /// The index of the variance component of the offset.
    component_index: usize,
}

/// Returns the global terms, the gain and, unless the offset block of length `block` is truncated,
/// the per-rule intercepts.
fn list_random_effects(layout: ParameterLayout, block: usize) -> Vec<RandomEffect> {
    let matrix_len = block - (layout.term_count + 1).div_ceil(RULE_GROUP_SIZE);
    let line = (0..count_solved_terms(layout)).map(|term| RandomEffect {
        offset_index: matrix_len * RULE_GROUP_SIZE + term,
        component_index: layout.term_count + term,
    });
    let rules = if matrix_len > 0 { layout.rule_count } else { 0 };
    let levels = (0..rules).map(|rule| RandomEffect {
        offset_index: rule / RULE_GROUP_SIZE * layout.term_count * RULE_GROUP_SIZE
            + rule % RULE_GROUP_SIZE,
        component_index: 0,
    });
    let gain = RandomEffect {
        offset_index: matrix_len * RULE_GROUP_SIZE + layout.term_count,
        component_index: 2 * layout.term_count,
    };
    line.chain([gain]).chain(levels).collect()
}

fn count_solved_terms(layout: ParameterLayout) -> usize {
    if layout.term_count <= MAX_SOLVED_TERMS {
        layout.term_count
    } else {
        1
    }
}

/// The normal equations of one task for a step from its current offsets.
struct TaskEquations {
    unknowns: Vec<RandomEffect>,
    /// The difference between the current value and the prior mean of each unknown.
    deviations: Vec<f64>,
    /// `[Φ r]ᵀ[Φ r]`, scaled from the sampled rows to `observation_count`.
    gram: Mat<f64>,
    /// The effective sample size of the task.
    observation_count: f64,
    /// The noise variance of the task divided by that of the fleet.
    relative_variance: f64,
    /// The dispersion of a logistic link, which replaces the noise variance.
    dispersion: Option<f64>,
}

impl TaskEquations {
    fn new(
        run: &RunConfig,
        (parameters, premises): (&TrainableParameters, &PackedMatrices),
        matrix: &DesignMatrix,
        task: usize,
        (samples, rows): (&[WeightedSample], usize),
        rmse: f32,
    ) -> Self {
        let (layout, own) = (parameters.layout, &parameters.offsets[task].values);
        let shared = &parameters.consequents[task % matrix.target_count].values;
        let lines_with = |own: &[RuleGroup]| {
            let (mut offsets, regions) = (shared.clone(), &parameters.antecedents.values);
            let mut lines = PackedMatrices::new(layout.rule_count, layout.term_count, vec![0]);
            pad_offsets(own, &mut offsets);
            let blocks = TaskBlocks::<&[RuleGroup]> {
                antecedents: regions,
                consequents: shared,
                offsets: &offsets,
            };
            dispatch_simd!(simd => layout.pack_consequents(simd, blocks, lines.matrix_mut(0)));
            lines
        };
        let mut fleet = Vec::with_capacity(samples.len());
        matrix.for_each_batch(
            PackedRules {
                antecedents: premises,
                consequents: &lines_with(&[]),
            },
            0,
            samples,
            |pass, _| fleet.extend_from_slice(pass.predictions()),
        );

        let (unknowns, terms, link) = (
            list_random_effects(layout, own.len()),
            count_solved_terms(layout),
            run.links[task],
        );
        let size = unknowns.len() + 1;
        let mut design = vec![0.0; size * samples.len()];
        let mut out = design.chunks_exact_mut(size).zip(fleet);
        matrix.for_each_batch(
            PackedRules {
                antecedents: premises,
                consequents: &lines_with(own),
            },
            0,
            samples,
            |pass, batch| {
                for (row, (sample, (out, fleet))) in batch.iter().zip(&mut out).enumerate() {
                    let prediction = link.apply_inverse(pass.predictions()[row]);
                    let (error, slope) = (
                        sample.y - prediction,
                        link.compute_inverse_derivative(prediction),
                    );
                    let root =
                        (sample.weight * slope * run.loss.compute_weight(error, rmse)).sqrt();
                    let (line, levels) = out.split_at_mut(terms);
                    line.iter_mut()
                        .zip(pass.row(row))
                        .for_each(|(out, x)| *out = root * x);
                    // Products of two tiny strengths would be subnormal, and slow.
                    levels[1..]
                        .iter_mut()
                        .zip(pass.activations(row))
                        .for_each(|(out, f)| *out = root * f.max(1e-9));
                    (out[terms], out[size - 1]) = (root * fleet, root * error / slope);
                }
            },
        );
        let design = MatRef::from_column_major_slice(&design, size, samples.len());
        let sums = design * design.transpose();
        // The rows that were left out of the sums cannot make up for the chance in those taken.
        let observations = (rows as f64 / f64::from(run.offset_rows_per_observation))
            .min(4.0 * samples.len() as f64);
        let means = flatten_groups(&parameters.offsets[task].prior_means);
        let per_row = observations / samples.len() as f64;
        Self {
            deviations: unknowns
                .iter()
                .map(|unknown| {
                    (flatten_groups(own)[unknown.offset_index] - means[unknown.offset_index]).into()
                })
                .collect(),
            gram: Mat::from_fn(size, size, |row, column| {
                per_row * f64::from(sums[(row, column)])
            }),
            unknowns,
            observation_count: observations,
            relative_variance: 1.0,
            dispersion: link.dispersion().map(f64::from),
        }
    }

    fn squares(&self) -> f64 {
        self.gram[(self.deviations.len(), self.deviations.len())]
    }

    /// The step, the factored equations and each unknown's ridge penalty.
    fn solve(&self, variances: &[f32], noise: f64) -> (Mat<f64>, Cholesky, Vec<f64>) {
        let size = self.deviations.len();
        let noise = self.dispersion.unwrap_or(noise * self.relative_variance);
        let penalty =
            |unknown: &RandomEffect| noise / f64::from(variances[unknown.component_index]);
        let penalties: Vec<_> = self.unknowns.iter().map(penalty).collect();
        let mut penalised_gram = self.gram.submatrix(0, 0, size, size).to_owned();
        // The sums were rounded to `f32`, which must not pass for evidence.
        (0..size)
            .for_each(|at| penalised_gram[(at, at)] += penalties[at] + 1e-6 * self.gram[(at, at)]);
        let right = Mat::from_fn(size, 1, |at, _| {
            self.gram[(size, at)] - penalties[at] * self.deviations[at]
        });
        let factor = Cholesky::new(penalised_gram.as_ref());
        (factor.solve(right.as_ref()), factor, penalties)
    }

    /// Adds the solution to the `totals` of MacKay's update. Returns the squares that it leaves,
    /// and their degrees of freedom.
    fn weigh(
        &self,
        variances: &[f32],
        noise: f64,
        totals: &mut [VarianceStatistics],
    ) -> (f64, f64) {
        let (step, factor, penalties) = self.solve(variances, noise);
        let (size, inverse) = (penalties.len(), factor.inverse());
        let (mut left, mut freedom) = (self.squares(), self.observation_count);
        for (at, unknown) in self.unknowns.iter().enumerate() {
            let (value, share) = (
                self.deviations[at] + step[(at, 0)],
                1.0 - penalties[at] * inverse[(at, at)],
            );
            totals[unknown.component_index] += VarianceStatistics {
                sum_of_squares: (value * value) as f32,
                effective_count: share as f32,
            };
            left -= step[(at, 0)] * (self.gram[(size, at)] + penalties[at] * value);
            freedom -= share;
        }
        (left.max(0.0), freedom.max(0.1 * self.observation_count))
    }
}

impl RunConfig<'_> {
    /// Solves for the random effects of each task in `parameters`, and updates their variance
    /// components in `prior`. `rmse` sets the Huber threshold.
    pub fn solve_offsets(
        &self,
        parameters: &mut TrainableParameters,
        prior: &mut ParameterPrior,
        matrix: &DesignMatrix,
        tasks: &[Vec<WeightedSample>],
        rmse: f32,
        stage: SolveStage,
    ) {
        let (layout, mut premises) = (
            parameters.layout,
            parameters.layout.allocate_packed_antecedents(),
        );
        let antecedents = &parameters.antecedents.values;
        dispatch_simd!(simd => parameters.pack_antecedents(simd, antecedents, &mut premises));
        let some = subsample_tasks(tasks, stage.sample_size().max(256 * tasks.len()));
        let borrowed = f64::from(self.hyperparameters.noise_prior_observations);
        for target in 0..matrix.target_count {
            let all = (target..tasks.len()).step_by(matrix.target_count);
            let filled: Vec<_> = all.filter(|&task| !tasks[task].is_empty()).collect();
            let equations = |parameters: &TrainableParameters, task: usize| {
                TaskEquations::new(
                    self,
                    (parameters, &premises),
                    matrix,
                    task,
                    (&some[task], tasks[task].len()),
                    rmse,
                )
            };
            // Tasks with few rows are cheap, and it takes more of them to learn from.
            let rows = filled.iter().map(|&task| tasks[task].len()).sum::<usize>();
            let stride = (filled.len() / VARIANCE_TASK_COUNT).min(rows / 2048).max(1);
            let mut known: Vec<_> = filled
                .iter()
                .step_by(stride)
                .map(|&task| equations(parameters, task))
                .collect();
            let pooled = |each: &[(f64, f64)]| {
                let (squares, freedom) = each
                    .iter()
                    .fold((0.0, 0.0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
                (squares / freedom).max(1e-8)
            };
            let mut noise = pooled(
                &known
                    .iter()
                    .map(|own| (own.squares(), own.observation_count))
                    .collect::<Vec<_>>(),
            );
            for _ in 0..2 {
                let mut totals = prior.initialise_statistics();
                let left: Vec<_> = known
                    .iter()
                    .map(|own| own.weigh(&prior.offset_variances[target], noise, &mut totals))
                    .collect();
                noise = pooled(&left);
                for (own, (squares, freedom)) in known.iter_mut().zip(left) {
                    own.relative_variance = (squares / noise + borrowed) / (freedom + borrowed);
                }
                prior.update_variances(layout, target, &totals);
            }
            let mut known = known.into_iter();
            for (at, &task) in filled.iter().enumerate() {
                let own = (at % stride == 0)
                    .then(|| known.next())
                    .flatten()
                    .unwrap_or_else(|| equations(parameters, task));
                let (step, block) = (
                    own.solve(&prior.offset_variances[target], noise).0,
                    flatten_groups_mut(&mut parameters.offsets[task].values),
                );
                own.unknowns
                    .iter()
                    .zip(step.col_as_slice(0))
                    .for_each(|(unknown, &step)| block[unknown.offset_index] += step as f32);
            }
        }
    }
}
