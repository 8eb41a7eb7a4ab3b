//! The features and half-lives of the exponentially weighted moving averages.

use std::ops::Range;

use super::time_order::TimestampedRows;
use crate::data::{ColumnBlock, ColumnSource, Encoder};
use crate::error::{Result, check_limit, ensure};

const MAX_HALF_LIFE_COUNT: usize = 4;

/// The number of features that are updated in one SIMD vector.
pub(super) const LANE_COUNT: usize = 4;

/// Returns the number of values in one stored EWMA state.
pub fn compute_ewma_state_size(feature_count: usize, half_life_count: usize) -> usize {
    2 + 2 * LANE_COUNT * half_life_count * feature_count.div_ceil(LANE_COUNT)
}

/// The EWMAs to compute.
///
/// A row's EWMA covers the row itself, its unit's earlier rows, and any stored state that ends
/// before it. A state holds the EWMAs of one unit at one timestamp.
#[derive(Clone, Copy)]
pub struct EwmaConfig<'a> {
    /// The encoder that identifies missing and out-of-range values.
    pub encoder: &'a Encoder,
    /// The indices of the features to average.
    pub feature_indices: &'a [usize],
    /// The typical time between consecutive rows of a unit.
    pub sampling_interval: f64,
    /// The half-lives in sampling intervals, with the longest last.
    pub half_lives: &'a [f64],
}

impl EwmaConfig<'_> {
    pub(super) fn state_size(&self) -> usize {
        compute_ewma_state_size(self.feature_indices.len(), self.half_lives.len())
    }

    /// Returns the number of EWMA columns, which are ordered by feature and then by half-life.
    pub fn column_count(&self) -> usize {
        self.feature_indices.len() * self.half_lives.len()
    }

    /// Returns the number of features, rounded up to a multiple of [`LANE_COUNT`].
    pub(super) fn padded_feature_count(&self) -> usize {
        self.feature_indices.len().next_multiple_of(LANE_COUNT)
    }

    /// Returns the number of EWMA columns, including those of the padding features.
    pub(super) fn padded_column_count(&self) -> usize {
        self.padded_feature_count() * self.half_lives.len()
    }

    /// Validates the configuration, and the shapes of the rows and of `stored_states`.
    pub(super) fn validate_call(
        &self,
        TimestampedRows { rows, timestamps }: TimestampedRows,
        stored_states: &[f64],
        unit_count: usize,
    ) -> Result<()> {
        let (row_count, column_count) = rows.features.shape();
        check_limit("rows in memory", row_count, u32::MAX as usize)?;
        ensure!(
            (1..=MAX_HALF_LIFE_COUNT).contains(&self.half_lives.len()),
            "half_lives has {} values, expected 1 to {MAX_HALF_LIFE_COUNT}",
            self.half_lives.len(),
        );
        ensure!(
            self.half_lives.iter().all(|&half_life| half_life > 0.0),
            "half_lives must be positive, got {:?}",
            self.half_lives,
        );
        ensure!(
            self.sampling_interval > 0.0,
            "sampling_interval must be positive, got {}",
            self.sampling_interval,
        );
        ensure!(
            !self.feature_indices.is_empty(),
            "feature_indices has 0 values, expected at least 1",
        );
        let feature_count = column_count.min(self.encoder.features.len());
        for &feature_index in self.feature_indices {
            ensure!(
                feature_index < feature_count,
                "feature_indices must be below {feature_count}, got {feature_index}",
            );
        }
        ensure!(
            timestamps.len() == row_count,
            "timestamps has {} rows, expected {row_count}",
            timestamps.len(),
        );
        ensure!(
            stored_states.len() == unit_count * 2 * self.state_size(),
            "stored_states has {} values, expected {unit_count} units × 2 states × {} values",
            stored_states.len(),
            self.state_size(),
        );
        Ok(())
    }

    /// Reads `row_range` of each feature into `blocks`, with NaN if missing or out of range.
    pub(super) fn read_features(
        &self,
        source: &dyn ColumnSource,
        row_range: Range<usize>,
        blocks: &mut [ColumnBlock],
    ) {
        let encoder = self.encoder;
        for (&feature_index, block) in self.feature_indices.iter().zip(blocks) {
            source.read_columns(
                row_range.clone(),
                feature_index,
                std::slice::from_mut(block),
            );
            let values = &mut block[..row_range.len()];
            let [min, max] = encoder.typical_ranges[feature_index];
            // Unlike `all`, a fold without short-circuiting is vectorised.
            if encoder.sentinels.is_empty()
                && values.iter().fold(true, |is_typical, &value| {
                    is_typical & (min <= value) & (value <= max)
                })
            {
                continue;
            }
            for value in values {
                if encoder.is_missing(feature_index, *value)
                    || encoder.is_out_of_range(feature_index, *value)
                {
                    *value = f64::NAN;
                }
            }
        }
    }
}
