//! Quantile regression of the residuals on the rule activations and the inputs.

use ndarray::Array3;

use crate::data::{DesignMatrix, TaskSamples, compute_quantile, count_samples, iter_target_tasks};
use crate::error::Result;
use crate::kernel::{
    ForwardBackward, GradientSums, PackedMatrices, RULE_GROUP_SIZE, RuleGroup, dispatch_simd,
};
use crate::model::FuzzyNetwork;
use crate::optim::{
    Adam, BatchSampler, Rng, compute_rate_multiplier, flatten_groups, flatten_groups_mut,
};
use crate::progress::ProgressMonitor;

const LEARNING_RATE: f32 = 0.1;
const INTERCEPT_PRIOR_PRECISION: f32 = 3.0;
const SLOPE_PRIOR_PRECISION: f32 = 30.0;
/// The cap on the number of observations that the priors are weighed against.
const MAX_OBSERVATION_COUNT: f32 = 20_000.0;

/// A regression of the logarithm of a residual quantile.
///
/// Each target has one intercept for each rule, and one slope for each input.
pub(super) struct QuantileRegression<'a> {
    pub network: &'a FuzzyNetwork,
    pub matrix: &'a DesignMatrix,
    pub step_count: usize,
    pub monitor: &'a ProgressMonitor,
}

impl QuantileRegression<'_> {
    /// Returns the coefficients of `ln q`, where `q` is the `level` quantile of `residuals`.
    ///
    /// The result has shape (targets, rules, terms).
    pub fn fit(&self, residuals: TaskSamples, level: f32, rng: &mut Rng) -> Result<Array3<f32>> {
        let Self {
            network,
            matrix,
            step_count,
            monitor,
        } = *self;
        let target_count = network.target_count();
        let rule_count = network.rule_count();
        let input_count = network.input_count();
        let term_count = input_count + 1;
        // The regression models the log ratio of the quantile to this unconditional estimate.
        let base_quantiles: Vec<_> = (0..target_count)
            .map(|target_index| {
                let mut values: Vec<_> = iter_target_tasks(&residuals, target_index, target_count)
                    .flatten()
                    .map(|residual| f64::from(residual.y))
                    .collect();
                let quantile = compute_quantile(&mut values, level.into());
                values.iter_mut().for_each(|value| *value = value.abs());
                quantile.max(compute_quantile(&mut values, 0.5)).max(1e-5) as f32
            })
            .collect();
        let row_count = count_samples(&residuals) as f32;
        let prior_weight = 1.0 / row_count.min(MAX_OBSERVATION_COUNT);
        let mut sampler = BatchSampler::new(residuals, 128, 4);

        // A target's parameters are its rule intercepts, and then the terms that all rules share.
        let zeros = vec![RuleGroup::default(); (rule_count + term_count).div_ceil(RULE_GROUP_SIZE)];
        let mut optimisers = vec![Adam::new(zeros.clone()); target_count];
        let mut gradients = vec![zeros.clone(); target_count];
        let mut precisions = zeros;
        flatten_groups_mut(&mut precisions).fill(SLOPE_PRIOR_PRECISION);
        flatten_groups_mut(&mut precisions)[..=rule_count].fill(INTERCEPT_PRIOR_PRECISION);
        let write_rule_terms =
            |optimiser: &Adam,
             offset: f32,
             rule_index: usize,
             set_term: &mut dyn FnMut(usize, f32)| {
                let (intercepts, shared_terms) =
                    flatten_groups(&optimiser.values).split_at(rule_count);
                set_term(0, offset + intercepts[rule_index] + shared_terms[0]);
                (1..term_count)
                    .for_each(|term_index| set_term(term_index, shared_terms[term_index]));
            };

        let antecedents = network.pack_antecedents();
        let slot_count = antecedents.slot_count;
        let mut consequents =
            PackedMatrices::new(slot_count, term_count, vec![0; network.task_count()]);
        let mut pass = ForwardBackward::new(input_count, slot_count, sampler.rows_per_task);
        let mut gradient_sums = GradientSums::new(input_count, slot_count);
        let mut loss_gradients = vec![0.0; sampler.rows_per_task];

        for step_index in 0..step_count * usize::from(sampler.tasks_per_step > 0) {
            monitor.check_cancelled()?;
            for gradient in &mut gradients {
                gradient.fill(RuleGroup::default());
            }
            let mut packed_key = None;
            for _ in 0..sampler.tasks_per_step {
                let batch = sampler.next_batch(rng);
                let (task_index, target_index) =
                    (batch.task_index, batch.task_index % target_count);
                // If all rules are shared, the tasks of one target have the same consequents.
                let key = Some(if rule_count == network.shared_rule_count() {
                    target_index
                } else {
                    task_index
                });
                if std::mem::replace(&mut packed_key, key) != key {
                    for (slot_index, rule_index) in network.iter_task_rules(task_index).enumerate()
                    {
                        write_rule_terms(
                            &optimisers[target_index],
                            0.0,
                            rule_index,
                            &mut |term_index, value| {
                                consequents.set(task_index, slot_index, term_index, value)
                            },
                        );
                    }
                }
                let row_indices = batch.samples.iter().map(|sample| sample.row_index);
                pass.gather_rows(&matrix.chunks, row_indices);
                dispatch_simd!(simd => pass.forward(simd, &antecedents, &consequents, task_index));
                let pairs = loss_gradients.iter_mut().zip(batch.samples);
                for ((loss_gradient, sample), log_ratio) in pairs.zip(pass.predictions()) {
                    // The geometric mean of the gradients of the absolute and the relative
                    // pinball loss.
                    let log_ratio = log_ratio.clamp(-8.0, 4.0);
                    let sqrt_ratio = (0.5 * log_ratio).exp();
                    let is_covered = sample.y <= base_quantiles[target_index] * log_ratio.exp();
                    *loss_gradient = (f32::from(is_covered) - level) * sqrt_ratio * batch.weight
                        / batch.samples.len() as f32;
                }
                dispatch_simd!(simd => {
                    pass.backward(simd, slot_count, &loss_gradients, &mut gradient_sums)
                });
                let (intercept_gradients, shared_gradients) =
                    flatten_groups_mut(&mut gradients[target_index]).split_at_mut(rule_count);
                for (slot_index, rule_index) in network.iter_task_rules(task_index).enumerate() {
                    intercept_gradients[rule_index] +=
                        gradient_sums.consequent_gradient(slot_index, 0);
                    for (term_index, gradient) in
                        shared_gradients[..term_count].iter_mut().enumerate()
                    {
                        *gradient += gradient_sums.consequent_gradient(slot_index, term_index);
                    }
                }
            }
            let progress = (step_index as f32 + 0.5) / step_count as f32;
            let learning_rate = LEARNING_RATE * compute_rate_multiplier(progress);
            for (optimiser, gradient) in optimisers.iter_mut().zip(&gradients) {
                dispatch_simd!(_simd => {
                    optimiser.apply_gradient(gradient, &precisions, prior_weight, learning_rate)
                });
            }
        }

        let mut coefficients = Array3::zeros((target_count, rule_count, term_count));
        for (target_index, optimiser) in optimisers.iter().enumerate() {
            let log_base_quantile = base_quantiles[target_index].ln();
            for rule_index in 0..rule_count {
                write_rule_terms(
                    optimiser,
                    log_base_quantile,
                    rule_index,
                    &mut |term_index, value| {
                        coefficients[[target_index, rule_index, term_index]] = value
                    },
                );
            }
        }
        Ok(coefficients)
    }
}
