//! The small network of a pilot fit, and the task scales that are estimated against it.

use super::run_config::RunConfig;
use super::settings::Auto;
use super::trainer::{NetworkTrainer, TrialConfig};
use crate::calibration::{
    FittedValue, estimate_fleet_scales, estimate_initial_scales, estimate_noise_profiles,
    standardise_targets,
};
use crate::data::{
    DesignMatrix, TaskSamples, WeightedSample, count_samples, filter_samples, iter_target_tasks,
    subsample_tasks,
};
use crate::error::Result;
use crate::kernel::PackedRules;
use crate::model::{FuzzyNetwork, NoiseProfile, Objective, TargetScale};
use crate::optim::{HuberLoss, estimate_design_effect};
use crate::progress::FitContext;

/// The approximate maximum number of training rows of a pilot network.
pub(super) const PILOT_SAMPLE_SIZE: usize = 65_536;

/// The maximum number of rows per task from which its scale is estimated.
const SCALE_SAMPLE_SIZE: usize = 512;

/// A Huber loss whose small delta makes it close to the absolute error, and so robust to outliers.
const ROBUST_LOSS: HuberLoss = HuberLoss { huber_delta: 0.3 };

impl Auto {
    /// Returns the task scales on which the first pilot network is trained.
    ///
    /// The marginal distribution of a target cannot distinguish a small unit from one that was
    /// observed only at low load, and a wrong scale would bias the shared regression function. If
    /// at least half of the rows of each target have the fleet scale, a network is therefore
    /// trained on those rows, and all scales are estimated against its predictions.
    pub(super) fn estimate_starting_scales(
        &self,
        matrix: &DesignMatrix,
        raw_targets: &[Vec<WeightedSample<f64>>],
        context: FitContext,
    ) -> Result<Vec<TargetScale>> {
        let target_count = matrix.target_count;
        let scales = estimate_initial_scales(raw_targets, target_count);
        let get_fleet_scale =
            |task_index: usize| &scales[raw_targets.len() + task_index % target_count];
        let typical_tasks = filter_samples(raw_targets, |task_index, _, _| {
            scales[task_index].has_same_transform(get_fleet_scale(task_index))
        });
        let count_target_rows = |tasks, target_index| {
            iter_target_tasks(tasks, target_index, target_count)
                .flatten()
                .count()
        };
        let has_typical_majority = |target_index| {
            2 * count_target_rows(&typical_tasks, target_index)
                >= count_target_rows(raw_targets, target_index)
        };
        if count_samples(&typical_tasks) == count_samples(raw_targets)
            || !(0..target_count).all(has_typical_majority)
        {
            return Ok(scales);
        }
        let network = self.train_pilot_network(matrix, &typical_tasks, scales.clone(), context)?;
        let fitted_values = compute_fitted_values(&network, matrix, &typical_tasks, &scales);
        let mut noise_profiles = estimate_noise_profiles(&fitted_values, target_count);
        let fleet_scales: Vec<_> = (0..scales.len())
            .map(|task_index| *get_fleet_scale(task_index))
            .collect();
        Ok(estimate_scales_against_fleet(
            &network,
            matrix,
            raw_targets,
            &mut noise_profiles,
            &fleet_scales,
            estimate_residual_design_effect(&fitted_values),
        ))
    }

    /// Trains a small network and centres its offsets, so that its shared consequents are the
    /// regression function of the fleet.
    pub(super) fn train_pilot_network(
        &self,
        matrix: &DesignMatrix,
        raw_targets: &[Vec<WeightedSample<f64>>],
        scales: Vec<TargetScale>,
        context: FitContext,
    ) -> Result<FuzzyNetwork> {
        let trainer = NetworkTrainer::new(self, matrix, raw_targets, scales, context);
        let rule_count = self
            .compute_max_rule_count(matrix.input_count, raw_targets.len())?
            .min(self.hyperparameters.initial_rule_count as usize);
        let trial_config = TrialConfig {
            rule_count,
            step_count: self.hyperparameters.pilot_step_count as usize,
            prior_strength: 1.0,
            time_block_count: 0,
        };
        let default_config = trainer.build_run_config(trial_config, 0.03);
        let run_config = match self.objective {
            Objective::Mean => default_config,
            Objective::Normal => RunConfig {
                loss: ROBUST_LOSS,
                weight_noise: default_config.weight_noise / 2.0,
                ..default_config
            },
        };
        let training_tasks = subsample_tasks(&trainer.tasks, PILOT_SAMPLE_SIZE);
        let mut network = trainer
            .train_network(training_tasks, rule_count, run_config, 0)?
            .network;
        network.centre_offsets(|task_index| !trainer.tasks[task_index].is_empty());
        Ok(network)
    }
}

/// Returns the prediction and residual of each of `raw_targets`, standardised by the `scales` on
/// which `network` was trained.
pub(super) fn compute_fitted_values(
    network: &FuzzyNetwork,
    matrix: &DesignMatrix,
    raw_targets: &[Vec<WeightedSample<f64>>],
    scales: &[TargetScale],
) -> TaskSamples<FittedValue> {
    let packed_rules = PackedRules {
        antecedents: &network.pack_antecedents(),
        consequents: &network.pack_consequents(),
    };
    matrix.map_predictions(
        packed_rules,
        &standardise_targets(raw_targets, scales),
        |_, y, prediction| FittedValue {
            prediction,
            residual: y - prediction,
        },
    )
}

/// Returns the scale of each task, estimated against the fleet predictions of `network`.
///
/// `network` was trained on `training_scales`, and its residuals have `design_effect`.
pub(super) fn estimate_scales_against_fleet(
    network: &FuzzyNetwork,
    matrix: &DesignMatrix,
    raw_targets: &[Vec<WeightedSample<f64>>],
    noise_profiles: &mut [NoiseProfile],
    training_scales: &[TargetScale],
    design_effect: f32,
) -> Vec<TargetScale> {
    let subsamples: TaskSamples<f64> = raw_targets
        .iter()
        .map(|samples| subsample_tasks(std::slice::from_ref(samples), SCALE_SAMPLE_SIZE).concat())
        .collect();
    let fleet_rules = PackedRules {
        antecedents: &network.pack_antecedents(),
        consequents: &network.pack_shared_coefficients(network.consequents.view()),
    };
    let fleet_predictions =
        matrix.map_predictions(fleet_rules, &subsamples, |_, _, prediction| prediction);
    // Subsampling separates correlated rows, which reduces the design effect.
    let subsample_design_effects: Vec<_> = subsamples
        .iter()
        .zip(raw_targets)
        .map(|(subsample, samples)| {
            1.0 + (design_effect - 1.0) * subsample.len() as f32 / samples.len().max(1) as f32
        })
        .collect();
    estimate_fleet_scales(
        &subsamples,
        &fleet_predictions,
        noise_profiles,
        training_scales,
        &subsample_design_effects,
    )
}

/// Returns the design effect of the residuals of `fitted_values`.
pub(super) fn estimate_residual_design_effect(
    fitted_values: &[Vec<WeightedSample<FittedValue>>],
) -> f32 {
    let residuals: TaskSamples = fitted_values
        .iter()
        .map(|samples| {
            samples
                .iter()
                .map(|sample| sample.with_value(sample.y.residual))
                .collect()
        })
        .collect();
    estimate_design_effect(&residuals)
}
