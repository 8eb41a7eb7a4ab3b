//! Progress reporting and cancellation for a running fit.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result};

/// Progress is stored in fixed point, because there is no atomic addition of floats.
const FIXED_POINT_SCALE: f64 = (1u64 << 40) as f64;

/// A handle through which any thread can read the progress of a fit or cancel it.
#[derive(Debug, Default)]
pub struct ProgressMonitor {
    /// The completed fraction of the work, multiplied by [`FIXED_POINT_SCALE`].
    scaled_progress: AtomicU64,
    is_cancelled: AtomicBool,
}

impl ProgressMonitor {
    /// Returns the completed fraction of the work, from 0 to 1.
    pub fn progress(&self) -> f64 {
        (self.scaled_progress.load(Relaxed) as f64 / FIXED_POINT_SCALE).min(1.0)
    }

    /// Requests cancellation. The trainer returns [`Error::Cancelled`] at its next step.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Adds `fraction` of the total work to the progress, and then checks for cancellation.
    pub(crate) fn advance_progress(&self, fraction: f64) -> Result<()> {
        self.scaled_progress
            .fetch_add((fraction * FIXED_POINT_SCALE) as u64, Relaxed);
        self.check_cancelled()
    }

    /// Returns [`Error::Cancelled`] if [`Self::cancel`] has been called.
    pub(crate) fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled.load(Relaxed) {
            return Err(Error::Cancelled);
        }
        Ok(())
    }
}

/// The random seed and the progress monitor that every stage of one fit uses.
#[derive(Clone, Copy)]
pub(crate) struct FitContext<'a> {
    pub seed: u64,
    pub monitor: &'a ProgressMonitor,
}
