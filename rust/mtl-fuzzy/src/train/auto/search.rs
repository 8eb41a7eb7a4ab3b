//! The hyperparameter search, which produces the ensemble that the final network is distilled from.
//!
//! One inexpensive configuration is cross-validated first. Further trials run only if its errors
//! indicate underfitting, overfitting or a missing override rule.

use rayon::prelude::*;

use super::cross_validation::CrossValidationResult;
use super::folds::{FOLD_COUNT, compute_mean_rmse};
use super::link::{LinkFunction, has_logistic_link};
use super::override_rules::find_override_rules;
use super::pilot_result::PilotFit;
use super::trainer::{NetworkTrainer, TrainedNetwork, TrialConfig};
use crate::data::{DesignMatrix, TaskSamples, WeightedSample, count_samples};
use crate::error::Result;
use crate::kernel::PackedRules;
use crate::model::FuzzyNetwork;

/// The number of folds on which a larger network is evaluated.
const GROWTH_FOLD_COUNT: usize = 2;
/// The total row count above which a larger network may be evaluated.
const MIN_ROWS_FOR_GROWTH: usize = 4000;
/// The mean row count per task above which a larger network may be evaluated.
const MIN_TASK_ROWS_FOR_GROWTH: usize = 20;
/// The maximum number of rounds in which override rules are added.
const MAX_OVERRIDE_ROUNDS: usize = 3;

struct EnsembleMember {
    network: FuzzyNetwork,
    /// The weight in the ensemble mean. The weights of all members sum to 1.
    weight: f32,
}

/// The networks of the selected configuration, and its cross-validation results.
pub(super) struct Ensemble {
    pub config: TrialConfig,
    /// The first member, which is trained on all rows, with its parameters and learned prior.
    pub primary_member: TrainedNetwork,
    /// The out-of-fold residuals `y - ŷ`.
    pub held_out_residuals: TaskSamples,
    /// The mean RMSE of the fold networks on their training rows.
    pub training_error: f64,
    members: Vec<EnsembleMember>,
    /// The link function of each task, with which the members were trained.
    pub links: Vec<LinkFunction>,
}

impl Ensemble {
    /// Returns `tasks` with each value replaced by the weighted mean prediction of the members.
    pub fn predict_samples(
        &self,
        matrix: &DesignMatrix,
        tasks: &[Vec<WeightedSample>],
    ) -> TaskSamples {
        let mut weighted_sums: TaskSamples = tasks
            .iter()
            .map(|samples| {
                samples
                    .iter()
                    .map(|sample| sample.with_value(0.0))
                    .collect()
            })
            .collect();
        for EnsembleMember { network, weight } in &self.members {
            let packed_rules = PackedRules {
                antecedents: &network.pack_antecedents(),
                consequents: &network.pack_consequents(),
            };
            weighted_sums =
                matrix.map_predictions(packed_rules, &weighted_sums, |task_index, sum, output| {
                    sum + weight * self.links[task_index].apply_inverse(output)
                });
        }
        weighted_sums
    }

    /// Returns an estimate of the held-out residuals of `student`: the out-of-fold residuals plus
    /// the difference between the predictions of the ensemble and of `student`.
    pub fn estimate_held_out_residuals(
        &self,
        trainer: &NetworkTrainer,
        student: &FuzzyNetwork,
    ) -> TaskSamples {
        let mut pseudo_targets = self.predict_samples(trainer.matrix, &self.held_out_residuals);
        let residuals = self.held_out_residuals.iter().flatten();
        for (pseudo_target, residual) in pseudo_targets.iter_mut().flatten().zip(residuals) {
            pseudo_target.y += residual.y;
        }
        trainer.compute_residuals(student, &pseudo_targets)
    }
}

impl NetworkTrainer<'_> {
    /// Returns the default configuration, whose step count grows with the row count.
    fn build_default_config(&self, max_rule_count: usize) -> TrialConfig {
        let hyperparameters = &self.settings.hyperparameters;
        let relative_size = (count_samples(&self.tasks) as f32 / 2000.0).max(1.0);
        let step_multiplier = relative_size.powf(hyperparameters.step_count_exponent);
        TrialConfig {
            rule_count: self
                .settings
                .rule_count
                .unwrap_or(0)
                .max(hyperparameters.initial_rule_count as usize)
                .min(max_rule_count),
            step_count: (hyperparameters.base_step_count * step_multiplier) as usize,
            prior_strength: 1.0,
            time_block_count: hyperparameters.time_block_count as usize,
        }
    }

    /// Returns whether a short trial on `reduced_matrix`, which has a subset of the inputs, has a
    /// validation error no greater than that of the same trial on all inputs.
    pub(super) fn is_reduced_matrix_sufficient(
        &self,
        reduced_matrix: &DesignMatrix,
        max_rule_count: usize,
    ) -> Result<bool> {
        let default_config = self.build_default_config(max_rule_count);
        let short_config = TrialConfig {
            step_count: default_config.step_count / 2,
            ..default_config
        };
        let evaluate_trainer = |trainer: &NetworkTrainer| {
            trainer
                .cross_validate_config(short_config, 1, 0.01)
                .map(|trial| trial.compute_validation_error())
        };
        let (full_error, reduced_error) = rayon::join(
            || evaluate_trainer(self),
            || evaluate_trainer(&self.with_matrix(reduced_matrix)),
        );
        Ok(reduced_error? <= full_error?)
    }

    /// Returns the default configuration, adjusted for binary targets and for the signal-to-noise
    /// ratio of `pilot`.
    ///
    /// The adjustments are fixed thresholds, because validation errors are too noisy to rank
    /// configurations that differ by a few percent.
    fn build_initial_config(&self, pilot: &PilotFit, max_rule_count: usize) -> TrialConfig {
        let hyperparameters = &self.settings.hyperparameters;
        let mut config = self.build_default_config(max_rule_count);
        let observation_count = count_samples(&self.tasks) as f32 / self.rows_per_observation;
        let observations_per_term = observation_count / (self.matrix.input_count + 1) as f32;
        let pilot_mse = pilot.training_error.powi(2) as f32;
        if has_logistic_link(&self.links) {
            config.step_count =
                (hyperparameters.binary_step_multiplier * config.step_count as f32) as usize;
        } else if observations_per_term > hyperparameters.high_signal_threshold * pilot_mse {
            if observations_per_term > hyperparameters.observations_to_double_steps {
                config.step_count *= 2;
            }
            if observations_per_term > hyperparameters.observations_to_double_rules {
                config.rule_count = config
                    .rule_count
                    .max(2 * hyperparameters.initial_rule_count as usize)
                    .min(max_rule_count);
            }
        }
        config
    }

    /// Selects a configuration with at most `max_rule_count` trainable rules, and returns its
    /// ensemble. The accepted override rules are stored in `self.override_rules`.
    pub(super) fn search_ensemble(
        &mut self,
        pilot: &PilotFit,
        max_rule_count: usize,
    ) -> Result<Ensemble> {
        let hyperparameters = &self.settings.hyperparameters;
        // Only the ensemble uses logistic links. The identity links are restored for distillation.
        let identity_links = self.links.clone();
        for (task_index, link) in self.links.iter_mut().enumerate() {
            if pilot.is_binary_by_target[task_index % self.matrix.target_count] {
                *link = LinkFunction::new_logistic(self.scales[task_index].standardised_limits());
            }
        }
        let initial_config = self.build_initial_config(pilot, max_rule_count);
        let trial = self.cross_validate_config(initial_config, FOLD_COUNT, 0.3)?;

        let is_low_noise = trial.training_error.powi(2)
            < f64::from(hyperparameters.low_noise_threshold) * trial.compute_validation_error();
        let is_better_than_pilot = trial.training_error
            < f64::from(hyperparameters.underfit_error_ratio) * pilot.training_error;
        let min_row_count = MIN_ROWS_FOR_GROWTH.max(MIN_TASK_ROWS_FOR_GROWTH * self.tasks.len());
        let is_underfit =
            count_samples(&self.tasks) > min_row_count && (is_low_noise || is_better_than_pilot);

        let trial = self.add_override_rules(trial)?;
        let best_trial = if is_underfit {
            self.increase_capacity(trial, max_rule_count)?
        } else {
            self.strengthen_priors(trial)?
        };
        let ensemble = self.build_ensemble(best_trial);
        self.links = identity_links;
        ensemble
    }

    /// Returns the trial with the lowest validation error among `best_trial` and trials with
    /// stronger priors.
    ///
    /// One stronger prior is tried if the validation error is far above the training error, as
    /// when rules identify single days by their weather. Up to two are tried if R² is low, because
    /// a few large values, such as insurance claims, then dominate the fit.
    fn strengthen_priors(
        &self,
        mut best_trial: CrossValidationResult,
    ) -> Result<CrossValidationResult> {
        let hyperparameters = &self.settings.hyperparameters;
        let compute_pooled_mean_square =
            |tasks: &[Vec<WeightedSample>]| compute_mean_rmse(&[tasks.concat()]).powi(2);
        let residual_mean_square = compute_pooled_mean_square(&best_trial.collect_residuals());
        let r_squared = 1.0 - residual_mean_square / compute_pooled_mean_square(&self.tasks);
        let is_weak_signal = r_squared < hyperparameters.weak_signal_r_squared.into()
            && !has_logistic_link(&self.links);
        let is_overfit = best_trial.compute_validation_error()
            >= f64::from(hyperparameters.overfit_error_ratio) * best_trial.training_error;
        let max_trial_count = if is_weak_signal {
            2
        } else {
            u8::from(is_overfit)
        };
        for _ in 0..max_trial_count {
            let config = TrialConfig {
                prior_strength: hyperparameters.prior_strength_multiplier
                    * best_trial.config.prior_strength,
                ..best_trial.config
            };
            let trial = self.cross_validate_config(config, FOLD_COUNT, 0.1)?;
            if trial.compute_validation_error() >= best_trial.compute_validation_error() {
                break;
            }
            best_trial = trial;
        }
        Ok(best_trial)
    }

    /// Adds override rules that are found in the held-out residuals of `best_trial` while they
    /// reduce the validation error, and returns the last accepted trial.
    fn add_override_rules(
        &mut self,
        mut best_trial: CrossValidationResult,
    ) -> Result<CrossValidationResult> {
        let hyperparameters = &self.settings.hyperparameters;
        let min_error_reduction = hyperparameters.override_min_error_reduction;
        // At most half of a requested rule count is used for override rules.
        let max_override_count = self
            .settings
            .rule_count
            .map_or(usize::MAX, |rule_count| rule_count / 2)
            .min(hyperparameters.max_override_rules as usize);
        for _ in 0..MAX_OVERRIDE_ROUNDS {
            let accepted_count = self.override_rules.len();
            let residuals = best_trial.collect_residuals();
            let mut candidates = find_override_rules(
                self.matrix,
                &residuals,
                max_override_count - accepted_count,
                hyperparameters,
            );
            if has_logistic_link(&self.links) {
                candidates
                    .retain(|rule| rule.row_count >= hyperparameters.binary_override_min_rows);
            }
            let explained_fraction: f32 =
                candidates.iter().map(|rule| rule.explained_fraction).sum();
            if explained_fraction < 4.0 * min_error_reduction {
                break;
            }
            self.override_rules.extend(candidates);
            let trial = self.cross_validate_config(best_trial.config, FOLD_COUNT, 0.05)?;
            let max_error = f64::from(1.0 - min_error_reduction) * compute_mean_rmse(&residuals);
            if trial.compute_validation_error() > max_error {
                self.override_rules.truncate(accepted_count);
                break;
            }
            best_trial = trial;
        }
        Ok(best_trial)
    }

    /// Doubles the rule count and triples the step count while the training error falls by at
    /// least `growth_min_error_reduction`, and returns the trial with the lowest training error.
    fn increase_capacity(
        &self,
        mut best_trial: CrossValidationResult,
        max_rule_count: usize,
    ) -> Result<CrossValidationResult> {
        let hyperparameters = &self.settings.hyperparameters;
        // With an input such as the date, a long held-out block lies outside the training
        // distribution. Shorter blocks avoid that extrapolation.
        let has_large_generalisation_gap =
            best_trial.compute_validation_error() > 2.0 * best_trial.training_error;
        let time_block_count = if has_large_generalisation_gap {
            8 * best_trial.config.time_block_count
        } else {
            best_trial.config.time_block_count
        };
        for _ in 0..hyperparameters.max_growth_rounds as usize {
            // Underfitting causes autocorrelated residuals and so overstates the design effect.
            // Weaker priors compensate for that.
            let config = TrialConfig {
                rule_count: (2 * best_trial.config.rule_count).min(max_rule_count),
                step_count: 3 * best_trial.config.step_count,
                prior_strength: hyperparameters.growth_prior_multiplier
                    * best_trial.config.prior_strength,
                time_block_count,
            };
            let trial = self.cross_validate_config(config, GROWTH_FOLD_COUNT, 0.1)?;
            let error_reduction = (1.0 - trial.training_error / best_trial.training_error) as f32;
            if error_reduction > 0.0 {
                best_trial = trial;
            }
            if error_reduction < hyperparameters.growth_min_error_reduction {
                break;
            }
        }
        Ok(best_trial)
    }

    /// Returns the ensemble of the fold networks of `trial` and `full_data_member_count` networks
    /// that are trained on all rows with the same configuration.
    fn build_ensemble(&self, trial: CrossValidationResult) -> Result<Ensemble> {
        let hyperparameters = &self.settings.hyperparameters;
        let config = trial.config;
        let held_out_residuals = trial.collect_residuals();
        let full_data_member_count = hyperparameters.full_data_member_count as usize;
        let mut trained_networks: Vec<_> = (0..full_data_member_count)
            .into_par_iter()
            .map(|member_index| {
                let run_config = self.build_run_config(config, 0.2 / full_data_member_count as f64);
                let rng_stream = 10 + member_index as u64;
                self.train_network(
                    self.tasks.clone(),
                    config.rule_count,
                    run_config,
                    rng_stream,
                )
            })
            .collect::<Result<_>>()?;
        trained_networks.extend(trial.folds.into_iter().map(|fold| fold.trained_network));
        let get_member_weight = |member_index: usize| {
            if member_index < full_data_member_count {
                hyperparameters.full_data_member_weight
            } else {
                1.0
            }
        };
        let total_weight: f32 = (0..trained_networks.len()).map(get_member_weight).sum();
        let members = trained_networks
            .iter()
            .enumerate()
            .map(|(member_index, trained_network)| EnsembleMember {
                network: trained_network.network.clone(),
                weight: get_member_weight(member_index) / total_weight,
            })
            .collect();
        Ok(Ensemble {
            config,
            members,
            links: self.links.clone(),
            training_error: trial.training_error,
            primary_member: trained_networks.swap_remove(0),
            held_out_residuals,
        })
    }
}
