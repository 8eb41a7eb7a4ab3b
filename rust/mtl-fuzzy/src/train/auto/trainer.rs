//! Training of one network with one configuration, as used by the pilot fit, the search and
//! distillation.

use super::initialisation::{LinearBaseline, ParameterInitialiser};
use super::link::LinkFunction;
use super::override_rules::OverrideRule;
use super::prior::ParameterPrior;
use super::run_config::RunConfig;
use super::settings::Auto;
use super::weights::{ParameterLayout, TrainableParameters};
use crate::calibration::standardise_targets;
use crate::data::{DesignMatrix, TaskSamples, WeightedSample};
use crate::error::Result;
use crate::kernel::PackedRules;
use crate::model::{FuzzyNetwork, TargetScale};
use crate::optim::{HuberLoss, create_rng};
use crate::progress::{FitContext, ProgressMonitor};

/// The hyperparameters that the search varies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TrialConfig {
    /// The number of rules, excluding override rules.
    pub rule_count: usize,
    pub step_count: usize,
    /// The multiplier on the rows per observation, and so on the priors and the weight noise.
    pub prior_strength: f32,
    /// The number of contiguous time blocks per task that are assigned to the folds.
    pub time_block_count: usize,
}

/// The result of one training run.
pub(crate) struct TrainedNetwork {
    pub parameters: TrainableParameters,
    /// The network that `parameters` define.
    pub network: FuzzyNetwork,
    /// The prior, with the offset variances that were estimated during the run.
    pub prior: ParameterPrior,
}

/// The standardised samples of one dataset, and the state that all training runs on it share.
#[derive(Clone)]
pub(crate) struct NetworkTrainer<'a> {
    pub settings: &'a Auto,
    pub matrix: &'a DesignMatrix,
    pub tasks: TaskSamples,
    pub scales: Vec<TargetScale>,
    /// The link function of each task.
    pub links: Vec<LinkFunction>,
    /// The number of rows that count as one independent observation at a prior strength of 1.
    pub rows_per_observation: f32,
    /// The equivalent of `rows_per_observation` for the offsets, which is proportional to the
    /// design effect.
    pub offset_rows_per_observation: f32,
    pub override_rules: Vec<OverrideRule>,
    pub seed: u64,
    pub monitor: &'a ProgressMonitor,
}

impl<'a> NetworkTrainer<'a> {
    pub fn new(
        settings: &'a Auto,
        matrix: &'a DesignMatrix,
        raw_targets: &[Vec<WeightedSample<f64>>],
        scales: Vec<TargetScale>,
        FitContext { seed, monitor }: FitContext<'a>,
    ) -> Self {
        let mut tasks = standardise_targets(raw_targets, &scales);
        // The scale alone predicts a constant target, so its samples are dropped. If all targets
        // are constant they remain, because initialising the rule centres requires rows.
        let has_varying_task = tasks
            .iter()
            .zip(&scales)
            .any(|(samples, scale)| scale.std_dev > 0.0 && !samples.is_empty());
        if has_varying_task {
            for (samples, scale) in tasks.iter_mut().zip(&scales) {
                if scale.std_dev == 0.0 {
                    samples.clear();
                }
            }
        }
        Self {
            links: scales
                .iter()
                .map(|scale| LinkFunction::new_identity(scale.standardised_limits()))
                .collect(),
            rows_per_observation: settings.hyperparameters.base_rows_per_observation,
            offset_rows_per_observation: settings.hyperparameters.base_rows_per_observation,
            override_rules: Vec::new(),
            settings,
            matrix,
            tasks,
            scales,
            seed,
            monitor,
        }
    }

    /// Returns a copy of this trainer for a `matrix` with the same rows and different inputs.
    pub fn with_matrix(&self, matrix: &'a DesignMatrix) -> Self {
        Self {
            matrix,
            ..self.clone()
        }
    }

    /// Returns the configuration of a run of `config` that advances the monitor by
    /// `progress_fraction`.
    pub fn build_run_config(&self, config: TrialConfig, progress_fraction: f64) -> RunConfig<'_> {
        let hyperparameters = &self.settings.hyperparameters;
        let relative_step_count =
            (config.step_count as f32 / hyperparameters.base_step_count).max(1.0);
        // With a single unit, the offsets are confounded with the shared consequents.
        let has_multiple_units = self.tasks.len() > self.matrix.target_count;
        RunConfig {
            hyperparameters,
            step_count: config.step_count,
            learning_rate: hyperparameters.learning_rate
                * relative_step_count.powf(-hyperparameters.learning_rate_exponent),
            weight_noise: hyperparameters.weight_noise,
            rows_per_observation: self.rows_per_observation * config.prior_strength,
            offset_rows_per_observation: self.offset_rows_per_observation
                * config.prior_strength.sqrt(),
            loss: HuberLoss::new(self.settings.objective, hyperparameters),
            has_task_offsets: self.settings.has_task_offsets && has_multiple_units,
            links: &self.links,
            monitor: self.monitor,
            progress_fraction,
        }
    }

    /// Returns initial parameters for `rule_count` trainable rules plus the override rules.
    /// `tasks` indexes the rows of `matrix`, and `rng_stream` selects the random initialisation.
    pub fn initialise_parameters(
        &self,
        matrix: &DesignMatrix,
        tasks: &[Vec<WeightedSample>],
        rule_count: usize,
        run_config: RunConfig,
        rng_stream: u64,
    ) -> TrainableParameters {
        let layout = ParameterLayout {
            input_count: matrix.input_count,
            rule_count: rule_count + self.override_rules.len(),
            term_count: self.settings.count_terms(matrix.input_count),
        };
        // The baseline is fitted to the working response: the targets mapped through the link
        // function, linearised at 0.
        let working_responses: TaskSamples = tasks
            .iter()
            .zip(run_config.links)
            .map(|(samples, link)| {
                let derivative = link.compute_inverse_derivative(0.0);
                samples
                    .iter()
                    .map(|sample| sample.with_value(sample.y / derivative))
                    .collect()
            })
            .collect();
        let baseline = LinearBaseline::new(
            matrix,
            &working_responses,
            layout.term_count,
            run_config.has_task_offsets,
        );
        let task_row_counts: Vec<_> = self.tasks.iter().map(Vec::len).collect();
        let initialiser = ParameterInitialiser {
            matrix,
            tasks,
            layout,
            override_rules: &self.override_rules,
            baseline: &baseline,
            task_row_counts: &task_row_counts,
            hyperparameters: run_config.hyperparameters,
        };
        initialiser.build_parameters(&mut create_rng(self.seed, 2 * rng_stream))
    }

    /// Initialises a network and trains it on `tasks`, which is a subset of `self.tasks`.
    pub fn train_network(
        &self,
        tasks: TaskSamples,
        rule_count: usize,
        run_config: RunConfig,
        rng_stream: u64,
    ) -> Result<TrainedNetwork> {
        let mut parameters =
            self.initialise_parameters(self.matrix, &tasks, rule_count, run_config, rng_stream);
        let mut rng = create_rng(self.seed, 2 * rng_stream + 1);
        let prior = run_config.train_parameters(&mut parameters, self.matrix, tasks, &mut rng)?;
        Ok(TrainedNetwork {
            network: parameters.to_network(),
            parameters,
            prior,
        })
    }

    /// Returns the prediction for a network `output`, within the limits of task `task_index`.
    pub fn apply_inverse_link(&self, task_index: usize, output: f32) -> f32 {
        self.links[task_index].apply_inverse(output)
    }

    /// Returns the residuals `y - ŷ` of `tasks`, with `ŷ` clipped as in the final model.
    pub fn compute_residuals(
        &self,
        network: &FuzzyNetwork,
        tasks: &[Vec<WeightedSample>],
    ) -> TaskSamples {
        let packed_rules = PackedRules {
            antecedents: &network.pack_antecedents(),
            consequents: &network.pack_consequents(),
        };
        self.matrix
            .map_predictions(packed_rules, tasks, |task_index, y, output| {
                y - self.apply_inverse_link(task_index, output)
            })
    }
}
