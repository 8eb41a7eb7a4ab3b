//! The settings of the default trainer.

use crate::error::{MAX_TRAINED_PARAMETERS, Result, check_limit, check_network_size};
use crate::kernel::RULE_GROUP_SIZE;
use crate::linear::can_store_statistics;
use crate::model::Objective;
use crate::optim::Hyperparameters;

/// The settings of the default trainer.
#[derive(Clone, Copy, Debug)]
pub struct Auto {
    /// The number of rules, or `None` to select it by cross-validation.
    pub rule_count: Option<usize>,
    /// Whether the consequents are linear functions of the inputs rather than constants.
    pub has_linear_consequents: bool,
    /// Whether each task has offsets (random effects) on the shared consequents.
    pub has_task_offsets: bool,
    /// The row count of the full dataset, if the training rows are a sample of it and the model
    /// will be refitted from its [`SufficientStatistics`](crate::SufficientStatistics).
    pub population_size: Option<usize>,
    /// The quantity that the model predicts.
    pub objective: Objective,
    /// The hyperparameters of the trainer.
    pub hyperparameters: Hyperparameters,
}

impl Default for Auto {
    fn default() -> Self {
        Self {
            rule_count: None,
            has_linear_consequents: true,
            has_task_offsets: true,
            population_size: None,
            objective: Objective::Mean,
            hyperparameters: Hyperparameters::default(),
        }
    }
}

impl Auto {
    /// Returns the number of coefficients of one consequent, including the intercept.
    pub(super) fn count_terms(&self, input_count: usize) -> usize {
        if self.has_linear_consequents {
            input_count + 1
        } else {
            1
        }
    }

    /// Returns the maximum rule count that the search may use within the parameter limits, or an
    /// error if the requested or the minimum rule count exceeds them.
    pub(super) fn compute_max_rule_count(
        &self,
        input_count: usize,
        task_count: usize,
    ) -> Result<usize> {
        let term_count = self.count_terms(input_count);
        let check_rule_count = |rule_count: usize| {
            check_network_size(input_count, rule_count, task_count)?;
            let parameter_count =
                task_count * rule_count.next_multiple_of(RULE_GROUP_SIZE) * term_count;
            check_limit(
                "trainable parameters (tasks × rules × inputs)",
                parameter_count,
                MAX_TRAINED_PARAMETERS,
            )
        };
        let is_within_limits = |&rule_count: &usize| {
            // More than one rule group is allowed only if four times as many rules would also fit.
            let safety_factor = if rule_count > RULE_GROUP_SIZE { 4 } else { 1 };
            check_rule_count(safety_factor * rule_count).is_ok()
                && (self.population_size.is_none()
                    || can_store_statistics(task_count, rule_count * term_count))
        };
        let max_rule_count = [64, 32, 16].into_iter().find(is_within_limits).unwrap_or(8);
        match self.rule_count {
            Some(requested_count) => {
                check_rule_count(requested_count)?;
                Ok(requested_count.max(max_rule_count.min(RULE_GROUP_SIZE)))
            }
            None => {
                check_rule_count(max_rule_count)?;
                Ok(max_rule_count)
            }
        }
    }
}
