//! Distillation of the ensemble into the smallest single network that reproduces its predictions.

use super::folds::compute_mean_rmse;
use super::link::has_logistic_link;
use super::mixed_model::SolveStage;
use super::run_config::RunConfig;
use super::search::Ensemble;
use super::synthetic_samples::{SampleSplit, SyntheticSampler, SyntheticSamples};
use super::trainer::NetworkTrainer;
use super::weights::TrainableParameters;
use crate::data::count_samples;
use crate::error::Result;
use crate::kernel::PackedRules;
use crate::model::FuzzyNetwork;
use crate::optim::{HuberLoss, create_rng};

/// The number of synthetic training samples per training step of a student.
const SAMPLES_PER_STEP: usize = 16;
/// The maximum number of synthetic training samples that are requested.
const MAX_TRAINING_SAMPLES: usize = 200_000;
/// The number of synthetic samples on which a student is compared with the ensemble.
const VALIDATION_SAMPLE_SIZE: usize = 4096;

/// The teacher, the data and the step count that all students share.
struct DistillationProblem<'a> {
    ensemble: &'a Ensemble,
    training_set: SyntheticSamples,
    validation_set: SyntheticSamples,
    step_count: usize,
}

/// A network that was trained on the predictions of the ensemble.
struct StudentNetwork {
    parameters: TrainableParameters,
    /// The mean squared difference from the ensemble on the validation set.
    distillation_mse: f64,
}

impl NetworkTrainer<'_> {
    /// Returns one network that approximates the mean prediction of `ensemble`.
    pub(super) fn distil_ensemble(&self, ensemble: &Ensemble) -> Result<FuzzyNetwork> {
        let hyperparameters = &self.settings.hyperparameters;
        let step_count =
            (ensemble.config.step_count as f32 * hyperparameters.student_step_multiplier) as usize;
        let training_sample_count = (SAMPLES_PER_STEP * step_count).min(MAX_TRAINING_SAMPLES);
        let sampler = SyntheticSampler::new(self, ensemble);
        let (training_set, validation_set) = rayon::join(
            || sampler.generate_samples(training_sample_count, SampleSplit::Training, 220),
            || sampler.generate_samples(VALIDATION_SAMPLE_SIZE, SampleSplit::Validation, 221),
        );
        let problem = DistillationProblem {
            ensemble,
            training_set,
            validation_set,
            step_count,
        };

        // The held-out time blocks are long, so their error can far exceed the error on rows that
        // are interleaved with the training rows. It is capped at twice the training error.
        let ensemble_rmse =
            compute_mean_rmse(&ensemble.held_out_residuals).min(2.0 * ensemble.training_error);
        // Bernoulli noise dominates the RMSE of a binary target, so the full tolerance would admit
        // miscalibrated probabilities.
        let has_binary_target = has_logistic_link(&ensemble.links);
        let reference_rmse = if has_binary_target {
            ensemble_rmse / 2.0
        } else {
            ensemble_rmse
        };
        let student = match self.settings.rule_count {
            Some(rule_count) => {
                self.train_student(&problem, rule_count - self.override_rules.len())?
            }
            None => self.select_smallest_student(&problem, reference_rmse)?,
        };
        let mut parameters = student.parameters;

        // The synthetic samples are too few to determine the offsets of every task, so these are
        // refitted to the real rows. Binary targets are skipped, because a linear fit to the few
        // positives of a task would undo the logistic shrinkage.
        let run_config = self.build_run_config(ensemble.config, 0.0);
        if run_config.has_task_offsets && !has_binary_target {
            // The prior is centred on the distilled offsets, which then apply wherever a task has
            // no rows.
            for block in &mut parameters.offsets {
                block.prior_means.clone_from(&block.values);
            }
            let mut prior = ensemble.primary_member.prior.clone();
            prior.scale_variances(hyperparameters.student_offset_variance_ratio);
            run_config.solve_offsets(
                &mut parameters,
                &mut prior,
                self.matrix,
                &self.tasks,
                ensemble_rmse as f32,
                SolveStage::Final,
            );
        }
        Ok(parameters.to_network())
    }

    /// Returns the student with the fewest rules whose distillation error is within the tolerance,
    /// which is relative to `reference_rmse`. The candidates have 1 rule, and a quarter, half and
    /// all of the rule count of the ensemble.
    fn select_smallest_student(
        &self,
        problem: &DistillationProblem,
        reference_rmse: f64,
    ) -> Result<StudentNetwork> {
        // A refit on the full population resolves smaller differences than its sample does, so the
        // tolerance shrinks with the sampling fraction.
        let sampling_fraction = self
            .settings
            .population_size
            .map_or(1.0, |population_size| {
                count_samples(&self.tasks) as f64 / population_size as f64
            });
        let tolerance = f64::from(self.settings.hyperparameters.distillation_tolerance)
            * sampling_fraction.max(0.2)
            * reference_rmse
            * reference_rmse;
        let train_student_pair =
            |smaller_rule_count: usize, larger_rule_count: usize| -> Result<_> {
                let (smaller_student, larger_student) = rayon::join(
                    || self.train_student(problem, smaller_rule_count),
                    || self.train_student(problem, larger_rule_count),
                );
                Ok([smaller_student?, larger_student?])
            };
        let max_rule_count = problem.ensemble.config.rule_count;
        let [half_size_student, full_size_student] =
            train_student_pair(max_rule_count / 2, max_rule_count)?;
        // The error of the full-size student is irreducible: it is either noise in the ensemble or
        // beyond the capacity of any student.
        let max_mse = tolerance.max(full_size_student.distillation_mse + tolerance / 2.0);
        if half_size_student.distillation_mse > max_mse {
            return Ok(full_size_student);
        }
        // Halving the rule count roughly doubles the error, so smaller students would fail.
        if half_size_student.distillation_mse > 0.7 * max_mse {
            return Ok(half_size_student);
        }
        Ok(train_student_pair(1, max_rule_count / 4)?
            .into_iter()
            .find(|student| student.distillation_mse <= max_mse)
            .unwrap_or(half_size_student))
    }

    /// Trains and evaluates a student with `rule_count` trainable rules, but at least one.
    fn train_student(
        &self,
        problem: &DistillationProblem,
        rule_count: usize,
    ) -> Result<StudentNetwork> {
        let &DistillationProblem {
            ensemble,
            ref training_set,
            ref validation_set,
            step_count,
        } = problem;
        let rule_count = rule_count.max(1);
        let mut run_config = RunConfig {
            step_count: if rule_count == 1 {
                step_count / 4
            } else {
                step_count
            },
            weight_noise: 0.0,
            rows_per_observation: self.settings.hyperparameters.synthetic_rows_per_observation,
            offset_rows_per_observation: 0.3,
            loss: HuberLoss { huber_delta: 5.0 },
            ..self.build_run_config(ensemble.config, 0.08)
        };
        let can_warm_start =
            rule_count == ensemble.config.rule_count && !has_logistic_link(&ensemble.links);
        let mut parameters = if can_warm_start {
            run_config.learning_rate /= 3.0;
            ensemble.primary_member.parameters.clone()
        } else {
            self.initialise_parameters(
                &training_set.matrix,
                &training_set.tasks,
                rule_count,
                run_config,
                22,
            )
        };
        let mut rng = create_rng(self.seed, 100);
        run_config.train_parameters(
            &mut parameters,
            &training_set.matrix,
            training_set.tasks.clone(),
            &mut rng,
        )?;

        let network = parameters.to_network();
        let packed_rules = PackedRules {
            antecedents: &network.pack_antecedents(),
            consequents: &network.pack_consequents(),
        };
        let residuals = validation_set.matrix.map_predictions(
            packed_rules,
            &validation_set.tasks,
            |task_index, y, output| y - self.apply_inverse_link(task_index, output),
        );
        Ok(StudentNetwork {
            parameters,
            distillation_mse: compute_mean_rmse(&residuals).powi(2),
        })
    }
}
