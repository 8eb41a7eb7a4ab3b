//! The crate's error type and its size limits.

use crate::kernel::RULE_GROUP_SIZE;

/// The maximum number of network inputs. A circular feature has two inputs, and a one-hot encoded
/// feature has one per level.
pub const MAX_INPUTS: usize = 1024;
/// The maximum number of levels of a target-encoded feature.
pub const MAX_LEVELS: usize = 200_000;
/// The maximum number of rules per task, shared rules included.
pub const MAX_RULES: usize = 512;
/// The maximum number of tasks, which are (unit, target) pairs.
pub const MAX_TASKS: usize = 200_000;
/// The maximum number of consequent parameters, summed over all tasks: 2 GiB of `f32`.
pub const MAX_PARAMETERS: usize = 1 << 29;
/// The maximum number of parameters that [`Auto`](crate::Auto) trains. It is lower than
/// [`MAX_PARAMETERS`] because that trainer keeps about a dozen networks in memory.
pub const MAX_TRAINED_PARAMETERS: usize = 1 << 25;

/// The error type of every fallible function in this crate.
#[derive(Debug, thiserror::Error, PartialEq)]
pub enum Error {
    /// A size exceeds its limit.
    #[error("the number of {quantity} is {count}, which exceeds the limit of {limit}. Use fewer")]
    LimitExceeded {
        /// The name of the counted quantity, in the plural.
        quantity: &'static str,
        /// The actual count.
        count: usize,
        /// The maximum allowed count.
        limit: usize,
    },
    /// A setting, the data or a stored array is invalid. The string is the complete message.
    #[error("{0}")]
    Invalid(String),
    /// The caller cancelled training through its [`ProgressMonitor`](crate::ProgressMonitor).
    #[error("training was cancelled")]
    Cancelled,
}

/// A result whose error type is [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Invalid`] from the enclosing function unless the condition holds.
///
/// The remaining arguments are those of [`format!`], and are evaluated only on failure.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            return Err($crate::error::Error::Invalid(format!($($message)+)));
        }
    }};
}
pub(crate) use ensure;

/// Returns [`Error::LimitExceeded`] if `count` is greater than `limit`.
pub(crate) fn check_limit(quantity: &'static str, count: usize, limit: usize) -> Result<()> {
    if count > limit {
        return Err(Error::LimitExceeded {
            quantity,
            count,
            limit,
        });
    }
    Ok(())
}

/// Returns [`Error::LimitExceeded`] if a network of the given dimensions exceeds a size limit.
pub(crate) fn check_network_size(
    input_count: usize,
    max_rules_per_task: usize,
    task_count: usize,
) -> Result<()> {
    check_limit(
        "inputs (features, with one per category level)",
        input_count,
        MAX_INPUTS,
    )?;
    check_limit("rules", max_rules_per_task, MAX_RULES)?;
    check_limit("tasks (units × targets)", task_count, MAX_TASKS)?;
    let padded_rule_count = max_rules_per_task.next_multiple_of(RULE_GROUP_SIZE);
    let parameter_count = task_count * padded_rule_count * (input_count + 1);
    check_limit(
        "parameters (tasks × rules × inputs)",
        parameter_count,
        MAX_PARAMETERS,
    )
}
