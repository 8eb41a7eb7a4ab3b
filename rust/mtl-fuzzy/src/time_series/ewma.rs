//! Computation of the features' EWMAs as columns, for rows in any order.

use super::ewma_config::EwmaConfig;
use super::ewma_state::EwmaScanner;
use super::time_order::{TimestampedRows, sort_rows_by_time};
use crate::data::{BLOCK_SIZE, UNKNOWN_UNIT};
use crate::error::{Result, ensure};

/// The result of [`EwmaConfig::compute_ewma`], apart from the EWMA columns.
#[derive(Clone, Debug, Default)]
pub struct EwmaResult {
    /// Shape (units, 2, [`compute_ewma_state_size`](crate::compute_ewma_state_size)): each unit's
    /// state at its checkpoint, and at its last row.
    pub states: Vec<f64>,
    /// The number of rows that had too little history.
    pub short_history_count: usize,
    /// The number of rows whose unit is unknown.
    pub unknown_unit_row_count: usize,
}

impl EwmaConfig<'_> {
    /// Writes the [`column_count`](Self::column_count) EWMA columns to `output`, column-major.
    ///
    /// `checkpoints` has one timestamp for each unit, at which its state is saved in addition to
    /// that at its last row. `stored_states` is the [`EwmaResult::states`] of an earlier call.
    pub fn compute_ewma(
        &self,
        timestamped_rows: TimestampedRows,
        stored_states: &[f64],
        checkpoints: &[f64],
        output: &mut [f64],
    ) -> Result<EwmaResult> {
        self.validate_call(timestamped_rows, stored_states, checkpoints.len())?;
        let TimestampedRows { rows, timestamps } = timestamped_rows;
        let row_count = timestamps.len();
        let half_life_count = self.half_lives.len();
        ensure!(
            output.len() == row_count * self.column_count(),
            "output has {} values, expected {row_count} rows × {} columns",
            output.len(),
            self.column_count(),
        );
        let mut unit_indices = vec![0; row_count];
        rows.units.read_unit_indices(0, &mut unit_indices);
        let mut value_blocks = vec![[0.0; BLOCK_SIZE]; self.padded_feature_count()];
        let mut mean_blocks = vec![[0.0; BLOCK_SIZE]; self.padded_column_count()];
        // The feature values are staged in `output`, where each row's EWMAs later overwrite them.
        for block_start in (0..row_count).step_by(BLOCK_SIZE) {
            let row_range = block_start..row_count.min(block_start + BLOCK_SIZE);
            self.read_features(rows.features, row_range.clone(), &mut value_blocks);
            for (column_index, column) in output.chunks_exact_mut(row_count).enumerate() {
                let values = &value_blocks[column_index / half_life_count];
                column[row_range.clone()].copy_from_slice(&values[..row_range.len()]);
            }
        }
        let sorted_row_indices = sort_rows_by_time(&unit_indices, timestamps, checkpoints.len());
        let mut scanner = EwmaScanner::new(self, stored_states, checkpoints);
        for block_row_indices in sorted_row_indices.chunks(BLOCK_SIZE) {
            let iter_row_indices = || {
                block_row_indices
                    .iter()
                    .map(|&row_index| row_index as usize)
            };
            let staged_columns = output.chunks_exact(row_count).step_by(half_life_count);
            for (values, column) in value_blocks.iter_mut().zip(staged_columns) {
                iter_row_indices()
                    .zip(values)
                    .for_each(|(row_index, value)| *value = column[row_index]);
            }
            let (block_unit_indices, block_timestamps): (Vec<_>, Vec<_>) = iter_row_indices()
                .map(|row_index| (unit_indices[row_index], timestamps[row_index]))
                .unzip();
            scanner.scan_block(
                &block_unit_indices,
                &block_timestamps,
                &value_blocks,
                &mut mean_blocks,
            );
            for (column, means) in output.chunks_exact_mut(row_count).zip(&mean_blocks) {
                iter_row_indices()
                    .zip(means)
                    .for_each(|(row_index, &mean)| column[row_index] = mean);
            }
        }
        let missing_timestamps = timestamps.iter().filter(|timestamp| !timestamp.is_finite());
        Ok(EwmaResult {
            short_history_count: scanner.short_history_count + missing_timestamps.count(),
            unknown_unit_row_count: unit_indices
                .iter()
                .filter(|&&unit_index| unit_index == UNKNOWN_UNIT)
                .count(),
            states: scanner.into_states(),
        })
    }
}

#[cfg(test)]
mod tests {
    use ndarray::ArrayView2;

    use super::*;
    use crate::data::{Encoder, FeatureEncoder, FeatureKind, InputRows};
    use crate::time_series::compute_ewma_state_size;

    const SAMPLING_INTERVAL: f64 = 10.0;
    const HALF_LIVES: [f64; 2] = [1.5, 8.0];
    /// The gaps range from 0.1 to 9 sampling intervals.
    const TIMESTAMPS: [f64; 8] = [0.0, 10.0, 13.0, 35.0, 125.0, 126.0, 140.0, 175.0];
    const VALUES: [f64; 8] = [3.0, -1.0, 4.0, f64::NAN, 5.0, -9.0, 2.0, 6.0];

    /// Returns the weighted mean of the values up to `row_index`, computed without recursion.
    fn compute_expected_ewma(row_index: usize, half_life: f64) -> f64 {
        let compute_decay = |gap: f64| 0.5_f64.powf(gap / SAMPLING_INTERVAL / half_life);
        let (mut weighted_sum, mut total_weight) = (0.0, 0.0);
        for index in (0..=row_index).filter(|&index| !VALUES[index].is_nan()) {
            // A row represents the time since the previous row, up to four sampling intervals.
            let gap = match index {
                0 => f64::INFINITY,
                _ => TIMESTAMPS[index] - TIMESTAMPS[index - 1],
            };
            let weight = (1.0 - compute_decay(gap.min(4.0 * SAMPLING_INTERVAL)))
                * compute_decay(TIMESTAMPS[row_index] - TIMESTAMPS[index]);
            weighted_sum += weight * VALUES[index];
            total_weight += weight;
        }
        weighted_sum / total_weight
    }

    fn create_empty_states() -> Vec<f64> {
        let mut state = vec![0.0; compute_ewma_state_size(1, HALF_LIVES.len())];
        state[0] = f64::MIN;
        state.repeat(2)
    }

    /// Asserts that the EWMAs of one unit's `row_indices` match the definition, and returns its
    /// states.
    fn assert_matches_definition(row_indices: &[usize], stored_states: &[f64]) -> Vec<f64> {
        let encoder = Encoder {
            features: vec![FeatureEncoder {
                kind: FeatureKind::Numeric,
                valid_min: f64::MIN,
                valid_max: f64::MAX,
                centre: 0.0,
                scale_factor: 1.0,
            }],
            sentinels: Vec::new(),
            typical_ranges: vec![[f64::MIN, f64::MAX]],
            target_encodings: Vec::new(),
        };
        let config = EwmaConfig {
            encoder: &encoder,
            feature_indices: &[0],
            sampling_interval: SAMPLING_INTERVAL,
            half_lives: &HALF_LIVES,
        };
        let values: Vec<_> = row_indices
            .iter()
            .map(|&row_index| VALUES[row_index])
            .collect();
        let timestamps: Vec<_> = row_indices
            .iter()
            .map(|&row_index| TIMESTAMPS[row_index])
            .collect();
        let timestamped_rows = TimestampedRows {
            rows: InputRows {
                features: &ArrayView2::from_shape((row_indices.len(), 1), &values).unwrap(),
                units: &0_u32,
            },
            timestamps: &timestamps,
        };
        let mut output = vec![0.0; row_indices.len() * HALF_LIVES.len()];
        let result = config
            .compute_ewma(timestamped_rows, stored_states, &[f64::NAN], &mut output)
            .unwrap();
        for (column, half_life) in output.chunks(row_indices.len()).zip(HALF_LIVES) {
            for (&mean, &row_index) in column.iter().zip(row_indices) {
                let expected = compute_expected_ewma(row_index, half_life);
                assert!(
                    (mean - expected).abs() < 1e-12,
                    "row {row_index} at half-life {half_life}: got {mean}, expected {expected}",
                );
            }
        }
        result.states
    }

    #[test]
    fn ewma_matches_its_definition_on_uneven_timestamps() {
        assert_matches_definition(&[0, 1, 2, 3, 4, 5, 6, 7], &create_empty_states());
    }

    #[test]
    fn ewma_does_not_depend_on_row_order() {
        assert_matches_definition(&[5, 2, 7, 0, 3, 6, 1, 4], &create_empty_states());
    }

    #[test]
    fn ewma_resumes_from_stored_states() {
        let states = assert_matches_definition(&[0, 1, 2], &create_empty_states());
        assert_matches_definition(&[3, 4, 5, 6, 7], &states);
    }
}
