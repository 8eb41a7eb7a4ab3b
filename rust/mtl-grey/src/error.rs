//! The crate's error type.

/// The error of a failed call, which leaves the [`Analysis`](crate::Analysis) unchanged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("features has {actual} columns, expected {expected}")]
    FeatureCountMismatch { actual: usize, expected: usize },
    #[error("{parameter} has {actual} rows, expected {expected}")]
    RowCountMismatch {
        parameter: &'static str,
        actual: usize,
        expected: usize,
    },
    #[error("task_indices must be less than the task count {task_count}, got {task_index}")]
    TaskIndexOutOfRange { task_index: u32, task_count: usize },
    #[error("cannot merge an analysis whose {property} is {actual}, expected {expected}")]
    IncompatibleAnalysis {
        property: &'static str,
        actual: usize,
        expected: usize,
    },
}
