//! One training run: Adam, with gradients evaluated at samples from a diagonal Gaussian
//! approximation of the posterior.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::mixed_model::SolveStage;
use super::prior::ParameterPrior;
use super::run_config::RunConfig;
use super::weights::{TaskBlocks, TrainableParameters, pad_offsets};
use crate::data::{DesignMatrix, TaskSamples, count_samples};
use crate::error::Result;
use crate::kernel::{ForwardBackward, GradientSums, PackedMatrices, RuleGroup, dispatch_simd};
use crate::optim::{BatchSampler, Rng, compute_rate_multiplier, flatten_groups_mut};

/// The number of steps between progress updates.
const STEPS_PER_PROGRESS_UPDATE: usize = 16;
/// The smoothing factor of the EWMA of the pooled residual variance.
const VARIANCE_SMOOTHING: f32 = 0.03;
/// The smoothing factor of the EWMA of the relative residual variance of a task.
const TASK_VARIANCE_SMOOTHING: f32 = 0.05;

/// A posterior sample of one parameter block, and the gradient of the loss at that sample.
#[derive(Clone)]
struct PosteriorSample {
    values: Vec<RuleGroup>,
    gradient: Vec<RuleGroup>,
}

impl PosteriorSample {
    fn from_block(block: &[RuleGroup]) -> Self {
        Self {
            values: block.to_vec(),
            gradient: vec![RuleGroup::default(); block.len()],
        }
    }
}

/// The contribution of one task batch to the pooled residual variance.
struct BatchError {
    /// The mean squared residual, divided by the relative variance of the task.
    normalised_mse: f32,
    /// The weight of the batch within its step.
    weight: f32,
}

/// The optimiser state and buffers of one training run.
struct TrainingState<'a> {
    config: RunConfig<'a>,
    parameters: &'a mut TrainableParameters,
    matrix: &'a DesignMatrix,
    rng: &'a mut Rng,
    prior: ParameterPrior,
    batch_sampler: BatchSampler,
    /// The effective sample size.
    observation_count: f32,
    /// The EWMA of the mean squared residual, pooled over the tasks.
    residual_variance: f32,
    /// The EWMA of the residual variance of each task, relative to `residual_variance`.
    relative_variances: Vec<f32>,
    /// The fraction of the targets that are strictly within their limits. The others, such as the
    /// night rows of a solar plant, have no error and would shrink the Huber threshold.
    interior_fraction: f32,
    /// For each task, the factor that converts a mean squared gradient to a data precision (the
    /// empirical Fisher information).
    fisher_scales: Vec<f32>,

    antecedent_sample: PosteriorSample,
    /// One sample per target.
    consequent_samples: Vec<PosteriorSample>,
    /// The sample for the task of the current batch.
    offset_sample: PosteriorSample,
    packed_antecedents: PackedMatrices,
    packed_antecedent_gradient: Vec<RuleGroup>,
    packed_consequents: PackedMatrices,
    pass: ForwardBackward,
    gradient_sums: GradientSums,
    /// The derivative of the loss with respect to the output for each row of the current batch.
    output_gradients: Vec<f32>,
}

impl RunConfig<'_> {
    /// Trains `parameters` on `tasks`, and returns the prior with its estimated offset variances.
    pub fn train_parameters(
        self,
        parameters: &mut TrainableParameters,
        matrix: &DesignMatrix,
        tasks: TaskSamples,
        rng: &mut Rng,
    ) -> Result<ParameterPrior> {
        let (layout, hyperparameters) = (parameters.layout, self.hyperparameters);
        let row_count = count_samples(&tasks);
        let observation_count = row_count as f32 / self.rows_per_observation;
        let batch_sampler = BatchSampler::new(
            tasks.clone(),
            hyperparameters.batch_size as usize,
            hyperparameters.tasks_per_step as usize,
        );
        // With many tasks, the run is extended so that the offsets of each task are updated at
        // least once per 100 configured steps.
        let steps_per_round = batch_sampler.steps_per_round();
        let step_count = self
            .step_count
            .max(steps_per_round * self.step_count.div_ceil(100));
        let steps_per_prior_update = (step_count / 25).max(steps_per_round).max(1);
        let steps_per_solve =
            step_count.div_ceil(hyperparameters.offset_solve_count.max(1.0) as usize);
        let limit_row_count: usize = tasks
            .iter()
            .zip(self.links)
            .map(|(samples, link)| {
                samples
                    .iter()
                    .filter(|sample| link.is_at_limit(sample.y))
                    .count()
            })
            .sum();
        let consequent_sample = PosteriorSample::from_block(&parameters.consequents[0].values);
        let mut state = TrainingState {
            config: self,
            matrix,
            rng,
            prior: ParameterPrior::new(parameters, hyperparameters),
            observation_count,
            residual_variance: 0.5,
            interior_fraction: (1.0 - limit_row_count as f32 / row_count.max(1) as f32).max(0.01),
            relative_variances: vec![1.0; parameters.offsets.len()],
            fisher_scales: vec![0.0; parameters.offsets.len()],
            antecedent_sample: PosteriorSample::from_block(&parameters.antecedents.values),
            consequent_samples: vec![consequent_sample.clone(); matrix.target_count],
            offset_sample: consequent_sample,
            packed_antecedents: layout.allocate_packed_antecedents(),
            packed_antecedent_gradient: parameters.antecedents.values.clone(),
            packed_consequents: PackedMatrices::new(layout.rule_count, layout.term_count, vec![0]),
            pass: ForwardBackward::new(
                layout.input_count,
                layout.rule_count,
                batch_sampler.rows_per_task,
            ),
            gradient_sums: GradientSums::new(layout.input_count, layout.rule_count),
            output_gradients: Vec::new(),
            batch_sampler,
            parameters,
        };
        let task_row_counts: Vec<_> = tasks.iter().map(Vec::len).collect();
        let solve_offsets = |state: &mut TrainingState, stage: SolveStage| {
            let rmse = (state.residual_variance / state.interior_fraction).sqrt();
            self.solve_offsets(
                state.parameters,
                &mut state.prior,
                matrix,
                &tasks,
                rmse,
                stage,
            );
        };
        for step_index in 0..step_count * usize::from(observation_count > 0.0) {
            if step_index % STEPS_PER_PROGRESS_UPDATE == 0 {
                self.monitor.advance_progress(
                    STEPS_PER_PROGRESS_UPDATE as f64 * self.progress_fraction / step_count as f64,
                )?;
            }
            if self.has_task_offsets && step_index > 0 && step_index % steps_per_solve == 0 {
                solve_offsets(&mut state, SolveStage::Intermediate);
            }
            let progress = (step_index as f32 + 0.5) / step_count as f32;
            let warmup_factor =
                (progress / hyperparameters.regularisation_warmup_fraction).min(1.0);
            let learning_rate = self.learning_rate * compute_rate_multiplier(progress);
            dispatch_simd!(simd => state.run_step(simd, warmup_factor, learning_rate));
            if self.has_task_offsets && step_index % steps_per_prior_update == 0 {
                state.parameters.centre_offsets(&task_row_counts);
                if warmup_factor == 1.0 {
                    state
                        .prior
                        .update_slope_variances(state.parameters, &state.fisher_scales);
                }
            }
        }
        if self.has_task_offsets {
            solve_offsets(&mut state, SolveStage::Final);
        }
        Ok(state.prior)
    }
}

impl TrainingState<'_> {
    /// Updates the shared parameters, and the offsets of the tasks that this step samples.
    /// `warmup_factor`, in [0, 1], scales the priors and the weight noise.
    #[simd]
    fn run_step<S: Simd>(&mut self, simd: S, warmup_factor: f32, learning_rate: f32) {
        let (layout, hyperparameters) = (self.parameters.layout, self.config.hyperparameters);
        let weight_noise = self.config.weight_noise * warmup_factor;
        let fisher_scale = self.observation_count * self.batch_sampler.rows_per_step
            / (self.residual_variance * self.residual_variance);
        self.parameters.antecedents.sample_posterior(
            &self.prior.antecedent_precisions,
            fisher_scale,
            weight_noise * hyperparameters.secondary_noise_ratio,
            self.rng,
            &mut self.antecedent_sample.values,
        );
        self.antecedent_sample.gradient.fill(RuleGroup::default());
        for (block, sample) in self
            .parameters
            .consequents
            .iter()
            .zip(&mut self.consequent_samples)
        {
            block.sample_posterior(
                &self.prior.consequent_precisions,
                fisher_scale,
                weight_noise,
                self.rng,
                &mut sample.values,
            );
            sample.gradient.fill(RuleGroup::default());
        }
        self.parameters.pack_antecedents(
            simd,
            &self.antecedent_sample.values,
            &mut self.packed_antecedents,
        );
        self.gradient_sums.clear();

        let (mut weighted_mse_sum, mut weight_sum) = (0.0, 0.0);
        for _ in 0..self.batch_sampler.tasks_per_step {
            let batch_error = self.process_task_batch(simd, warmup_factor, learning_rate);
            weighted_mse_sum += batch_error.weight * batch_error.normalised_mse;
            weight_sum += batch_error.weight;
        }
        let variance_change = weighted_mse_sum / weight_sum - self.residual_variance;
        self.residual_variance =
            (self.residual_variance + VARIANCE_SMOOTHING * variance_change).max(1e-7);

        for slot_index in self.parameters.trainable_rule_count()..layout.rule_count {
            self.gradient_sums.clear_antecedent_gradient(slot_index);
        }
        self.gradient_sums.compute_antecedent_gradients(
            simd,
            &self.packed_antecedents,
            0,
            &mut self.packed_antecedent_gradient,
        );
        layout.backpropagate_antecedents(
            &self.packed_antecedent_gradient,
            &mut self.antecedent_sample.gradient,
        );
        let prior_weight = warmup_factor * self.residual_variance / self.observation_count;
        self.parameters.antecedents.apply_gradient(
            &self.antecedent_sample.gradient,
            &self.prior.antecedent_precisions,
            prior_weight,
            learning_rate,
        );
        for (block, sample) in self
            .parameters
            .consequents
            .iter_mut()
            .zip(&self.consequent_samples)
        {
            block.apply_gradient(
                &sample.gradient,
                &self.prior.consequent_precisions,
                prior_weight,
                learning_rate,
            );
        }
    }

    /// Accumulates the gradients of the shared parameters on a batch of the next task, and updates
    /// the offsets of that task.
    #[simd]
    fn process_task_batch<S: Simd>(
        &mut self,
        simd: S,
        warmup_factor: f32,
        learning_rate: f32,
    ) -> BatchError {
        let (layout, config) = (self.parameters.layout, self.config);
        let hyperparameters = config.hyperparameters;
        let variance = self.residual_variance;
        let batch = self.batch_sampler.next_batch(self.rng);
        self.pass.gather_rows(
            &self.matrix.chunks,
            batch.samples.iter().map(|sample| sample.row_index),
        );
        let task_index = batch.task_index;
        let target_index = task_index % self.matrix.target_count;
        let row_count = batch.samples.len() as f32;
        let task_observation_count = batch.task_row_count as f32 / config.rows_per_observation;
        let antecedent_sample = &mut self.antecedent_sample;
        let consequent_sample = &mut self.consequent_samples[target_index];
        let offset_sample = &mut self.offset_sample;
        let offset_block = &mut self.parameters.offsets[task_index];
        // A truncated offset block aligns with the end of a full block.
        let start_index = offset_sample.values.len() - offset_block.values.len();
        let offset_precisions = &self.prior.offset_precisions[target_index][start_index..];

        // Sample the offsets and run the forward pass.
        self.fisher_scales[task_index] = task_observation_count * row_count / (variance * variance);
        let offset_noise = f32::from(u8::from(config.has_task_offsets))
            * config.weight_noise
            * warmup_factor
            * hyperparameters.secondary_noise_ratio;
        pad_offsets(&[], &mut offset_sample.values[..start_index]);
        offset_block.sample_posterior(
            offset_precisions,
            self.fisher_scales[task_index],
            offset_noise,
            self.rng,
            &mut offset_sample.values[start_index..],
        );
        let blocks = TaskBlocks::<&[RuleGroup]> {
            antecedents: &antecedent_sample.values,
            consequents: &consequent_sample.values,
            offsets: &offset_sample.values,
        };
        layout.pack_consequents(simd, blocks, self.packed_consequents.matrix_mut(0));
        self.pass
            .forward(simd, &self.packed_antecedents, &self.packed_consequents, 0);

        // Differentiate the loss, with each task weighted by its inverse relative variance.
        let relative_variance =
            self.relative_variances[task_index].powf(hyperparameters.task_variance_exponent);
        let rmse = (variance * relative_variance / self.interior_fraction).sqrt();
        let link = config.links[task_index];
        let relative_dispersion = link.dispersion().map(|dispersion| dispersion / variance);
        let row_weight =
            batch.weight / row_count / relative_dispersion.unwrap_or(relative_variance);
        // Squared errors are capped so that a spike cannot inflate the Huber threshold.
        let max_squared_error =
            config.loss.huber_delta.max(5.0).powi(2) * variance / self.interior_fraction;
        let mut batch_mse = 0.0;
        let outputs = self.pass.predictions().iter();
        self.output_gradients.clear();
        self.output_gradients
            .extend(outputs.zip(batch.samples).map(|(output, sample)| {
                let error = link.apply_inverse(*output) - sample.y;
                batch_mse += sample.weight * (error * error).min(max_squared_error) / row_count;
                row_weight * sample.weight * config.loss.compute_gradient(error, rmse)
            }));

        // The variance of a task with few observations is shrunk towards the pooled variance.
        let shrinkage = hyperparameters.noise_prior_observations
            / (hyperparameters.noise_prior_observations + task_observation_count);
        let variance_ratio =
            (shrinkage + (1.0 - shrinkage) * batch_mse / variance).clamp(0.05, 20.0);
        self.relative_variances[task_index] +=
            TASK_VARIANCE_SMOOTHING * (variance_ratio - self.relative_variances[task_index]);

        self.pass.backward(
            simd,
            layout.rule_count,
            &self.output_gradients,
            &mut self.gradient_sums,
        );
        let gradients = TaskBlocks::<&mut [RuleGroup]> {
            antecedents: &mut antecedent_sample.gradient,
            consequents: &mut consequent_sample.gradient,
            offsets: &mut offset_sample.gradient,
        };
        layout.backpropagate_consequents(simd, blocks, &self.gradient_sums, gradients);
        if config.has_task_offsets {
            // The offsets minimise the mean loss of their task, so the batch weight is divided out.
            let offset_gradient = &mut offset_sample.gradient[start_index..];
            flatten_groups_mut(offset_gradient)
                .iter_mut()
                .for_each(|derivative| *derivative *= 1.0 / batch.weight);
            let prior_weight = warmup_factor * variance / task_observation_count;
            offset_block.apply_gradient(
                offset_gradient,
                offset_precisions,
                prior_weight,
                hyperparameters.offset_learning_rate_ratio * learning_rate,
            );
        }
        BatchError {
            normalised_mse: relative_dispersion.map_or(batch_mse / relative_variance, |_| variance),
            weight: batch.weight,
        }
    }
}
