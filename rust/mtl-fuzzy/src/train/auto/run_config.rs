//! The configuration of one training run.

use super::link::LinkFunction;
use crate::optim::{HuberLoss, Hyperparameters};
use crate::progress::ProgressMonitor;

/// The optimiser settings, loss and progress reporting of one training run.
#[derive(Clone, Copy)]
pub(crate) struct RunConfig<'a> {
    pub hyperparameters: &'a Hyperparameters,
    pub step_count: usize,
    /// The peak of the learning rate schedule.
    pub learning_rate: f32,
    /// The scale of the parameter perturbation, in posterior standard deviations.
    pub weight_noise: f32,
    /// The number of rows that count as one independent observation in gradient steps.
    pub rows_per_observation: f32,
    /// The number of rows that count as one independent observation in the mixed-model solve.
    pub offset_rows_per_observation: f32,
    pub loss: HuberLoss,
    /// Whether the per-task offsets are trained.
    pub has_task_offsets: bool,
    /// The link function of each task.
    pub links: &'a [LinkFunction],
    pub monitor: &'a ProgressMonitor,
    /// The fraction by which this run advances `monitor`.
    pub progress_fraction: f64,
}
