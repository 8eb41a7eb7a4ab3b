//! The crate's error type and shared validation functions.

use crate::Method;

/// The error of a failed call, which leaves the state of a [`Combiner`](crate::Combiner) unchanged.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("the surgery method must be one of {names}, got {0:?}", names = Method::join_names())]
    UnknownMethod(String),
    #[error(
        "the gradient of task {task_index} contains NaN or infinity, or its squared norm \
         overflows; expected finite values. Skip this step, or lower the learning rate"
    )]
    NonFiniteGradient { task_index: usize },
    #[error("{parameter} has length {actual}, expected {expected} (one entry per task)")]
    LengthMismatch {
        parameter: &'static str,
        actual: usize,
        expected: usize,
    },
    #[error("task_weights[{task_index}] must be between 0 and 1e50, got {value:?}")]
    InvalidTaskWeight { task_index: usize, value: f64 },
    #[error("losses is required for method {0}, got none. Pass one loss per task")]
    MissingLosses(Method),
    #[error(
        "losses[{task_index}] must be finite and non-negative for method {method}, which uses \
         ratios of losses, got {value}. Add a constant to that loss, or use another method"
    )]
    InvalidLoss {
        method: Method,
        task_index: usize,
        value: f64,
    },
    #[error(
        "this step has {actual} tasks, expected {expected} as in earlier steps, because method \
         {method} has per-task state. Pass the same tasks in the same order on every step, with \
         zero for an absent task"
    )]
    TaskCountChanged {
        method: Method,
        actual: usize,
        expected: usize,
    },
    #[error("gram must be a square matrix, got shape ({row_count}, {column_count})")]
    NotSquare {
        row_count: usize,
        column_count: usize,
    },
    #[error(
        "the saved state of task {task_index} is {values:?}, which is invalid for method \
         {method}. Load the state with the settings that it was saved with"
    )]
    InvalidTaskState {
        method: Method,
        task_index: usize,
        values: Vec<f64>,
    },
    #[error(
        "the saved learning-rate state has {actual} tasks, expected {expected}. Load the state \
         with the settings that it was saved with"
    )]
    RateStateLengthMismatch { actual: usize, expected: usize },
    #[error(
        "the saved learning rates and squared gradient norms must be finite and non-negative, \
         got {0}. Load the state with the settings that it was saved with"
    )]
    InvalidRateState(f64),
    #[error("{parameter} must be {expected}, got {value}")]
    InvalidParameter {
        parameter: &'static str,
        expected: &'static str,
        value: f64,
    },
    #[error("the eigendecomposition of the Gram matrix did not converge. Use another method")]
    NoConvergence,
}

/// Checks that `parameter`, which has `length` entries, has one entry per task.
pub(crate) fn check_length(
    parameter: &'static str,
    length: usize,
    task_count: usize,
) -> Result<(), Error> {
    (length == task_count).ok_or(Error::LengthMismatch {
        parameter,
        actual: length,
        expected: task_count,
    })
}

pub(crate) fn is_finite_nonnegative(value: f64) -> bool {
    (0.0..f64::INFINITY).contains(&value)
}
