//! The settings of the gradient descent trainer, and their validation.

use mtl_surgery::{Method, RateSettings};

use crate::error::{Result, check_limit, ensure};

/// Returns the task limit of `surgery`, which bounds the duration of one uncancellable step.
fn get_max_task_count(surgery: Method) -> usize {
    match surgery {
        Method::UpGrad => 200,
        Method::CaGrad | Method::ConFig | Method::ImtlG | Method::Aligned | Method::Nash => 1000,
        _ => 2000,
    }
}

/// Gradient descent on shared and task-specific rules with constant consequents.
#[derive(Clone, Debug)]
pub struct Descent {
    /// For each unit, the number of task-specific rules of each of its tasks.
    pub specific_rule_counts: Vec<usize>,
    /// The number of rules that all tasks share.
    pub shared_rule_count: usize,
    /// The method that combines the per-task gradients of the shared rules.
    pub surgery: Method,
    /// The number of passes over the rows of the largest task.
    pub epoch_count: usize,
    /// The number of rows per task in each step.
    pub batch_size: usize,
    /// The initial value of the global and per-task learning rates.
    pub learning_rate: f64,
    /// The per-epoch adaptation of the learning rates (eq. 39–46), or `None` for fixed rates.
    pub rate_adaptation: Option<RateSettings>,
    /// Whether tasks are weighted by grey relational analysis (eq. 34–38).
    pub use_grey_weights: bool,
    /// λ, the L2 penalty on the consequents of the shared rules (eq. 29).
    pub l2_penalty: f32,
    /// The minimum width of a rule, as a fraction of the input range.
    pub min_width: f32,
}

impl Descent {
    /// Checks the settings against a dataset with `unit_count` units and `target_count` targets.
    pub(super) fn validate_settings(&self, unit_count: usize, target_count: usize) -> Result<()> {
        ensure!(
            self.specific_rule_counts.len() == unit_count,
            "specific_rule_counts has {} entries, expected {unit_count} (one per unit)",
            self.specific_rule_counts.len(),
        );
        ensure!(
            self.shared_rule_count > 0 || !self.specific_rule_counts.contains(&0),
            "each of specific_rule_counts must be at least 1 if shared_rule_count is 0, got 0",
        );
        ensure!(
            self.epoch_count > 0,
            "epoch_count must be at least 1, got 0"
        );
        ensure!(self.batch_size > 0, "batch_size must be at least 1, got 0");
        ensure!(
            self.min_width > 0.0,
            "min_width must be positive, got {}",
            self.min_width,
        );
        ensure!(
            self.l2_penalty >= 0.0,
            "l2_penalty must be non-negative, got {}",
            self.l2_penalty,
        );
        check_limit(
            "tasks for Descent with this surgery method (Auto supports more)",
            unit_count * target_count,
            get_max_task_count(self.surgery),
        )
    }
}
