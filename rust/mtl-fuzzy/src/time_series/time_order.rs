//! Ordering of rows by timestamp, and the decay of an EWMA between consecutive rows.

use rayon::prelude::*;

use crate::data::InputRows;

/// A row is weighted by the time since the previous row, up to this many sampling intervals.
const MAX_ROW_DURATION: f64 = 4.0;

/// Rows of features with the timestamp of each.
#[derive(Clone, Copy)]
pub struct TimestampedRows<'a> {
    /// The features and units.
    pub rows: InputRows<'a>,
    /// One timestamp for each row, or NaN where it is unknown.
    pub timestamps: &'a [f64],
}

/// The update of an EWMA's total weight at one row: `weight = decay_factor · weight + gain`.
///
/// For evenly spaced rows, the total weight converges to 1.
#[derive(Clone, Copy, Default)]
pub(super) struct DecayStep {
    /// The factor by which the earlier rows' weights decay.
    pub decay_factor: f64,
    /// The weight of the new row.
    pub gain: f64,
}

impl DecayStep {
    /// Returns the step after `gap`. Both `gap` and `half_life` are in sampling intervals.
    pub fn new(gap: f64, half_life: f64) -> Self {
        let row_duration = gap.min(MAX_ROW_DURATION);
        let gain = -(-row_duration / half_life * std::f64::consts::LN_2).exp_m1();
        Self {
            decay_factor: (-gap / half_life).max(-200.0).exp2(),
            gain: gain.max(1e-30),
        }
    }
}

/// Returns row indices in an order in which each unit's timestamps are non-decreasing.
///
/// Rows with a non-finite timestamp, or with a unit of `unit_count` or above, are omitted.
pub(super) fn sort_rows_by_time(
    unit_indices: &[u32],
    timestamps: &[f64],
    unit_count: usize,
) -> Vec<u32> {
    let is_valid = |&row_index: &usize| {
        (unit_indices[row_index] as usize) < unit_count && timestamps[row_index].is_finite()
    };
    let iter_valid_row_indices = || (0..unit_indices.len()).filter(is_valid);
    let mut last_timestamps = vec![f64::MIN; unit_count];
    let is_sorted = iter_valid_row_indices().all(|row_index| {
        let timestamp = timestamps[row_index];
        std::mem::replace(
            &mut last_timestamps[unit_indices[row_index] as usize],
            timestamp,
        ) <= timestamp
    });
    if is_sorted {
        return iter_valid_row_indices()
            .map(|row_index| row_index as u32)
            .collect();
    }
    let mut keyed_row_indices: Vec<_> = iter_valid_row_indices()
        .map(|row_index| (timestamps[row_index], row_index as u32))
        .collect();
    keyed_row_indices.par_sort_unstable_by(|(left, _), (right, _)| left.total_cmp(right));
    keyed_row_indices
        .into_iter()
        .map(|(_, row_index)| row_index)
        .collect()
}

/// Returns the median positive gap between consecutive rows of a unit.
///
/// The result is `None` if no unit below `unit_count` has two distinct timestamps.
pub fn estimate_sampling_interval(
    unit_indices: &[u32],
    timestamps: &[f64],
    unit_count: usize,
) -> Option<f64> {
    let mut last_timestamps = vec![f64::NAN; unit_count];
    let mut gaps: Vec<_> = sort_rows_by_time(unit_indices, timestamps, unit_count)
        .into_iter()
        .map(|row_index| {
            let (unit_index, timestamp) = (
                unit_indices[row_index as usize] as usize,
                timestamps[row_index as usize],
            );
            timestamp - std::mem::replace(&mut last_timestamps[unit_index], timestamp)
        })
        .filter(|&gap| gap > 0.0)
        .collect();
    // Use the lower of two middle gaps, because the upper one may span missing rows.
    let median_index = gaps.len().checked_sub(1)? / 2;
    let (_, median, _) = gaps.select_nth_unstable_by(median_index, f64::total_cmp);
    Some(*median)
}
