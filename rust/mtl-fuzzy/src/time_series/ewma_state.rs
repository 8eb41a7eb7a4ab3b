//! The row-by-row recurrence of the features' EWMAs.

use bytemuck::{Pod, Zeroable};

use super::ewma_config::{EwmaConfig, LANE_COUNT};
use super::time_order::DecayStep;
use crate::data::{BLOCK_SIZE, ColumnBlock};
use crate::kernel::dispatch_simd;

/// An EWMA is NaN once missing values have reduced its weight below this fraction of a row's.
const MIN_WEIGHT_FRACTION: f64 = 0.25;
/// A gap longer than this multiple of the longest half-life starts a new history.
const MAX_GAP_HALF_LIVES: f64 = 2.0;
/// A history is short until it spans this multiple of the longest half-life.
const MIN_HISTORY_HALF_LIVES: f64 = 0.5;

/// One value for each feature of a group.
type Lanes = [f64; LANE_COUNT];

/// The EWMAs of one group of features at one half-life. Model files store this layout.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WeightedLanes {
    means: Lanes,
    weights: Lanes,
}

/// The minimum and maximum of one group of features over the rows of one timestamp.
#[derive(Clone, Copy, Default)]
struct LaneRange {
    min: Lanes,
    max: Lanes,
}

/// The EWMAs of one unit at one timestamp.
#[derive(Clone)]
struct EwmaState {
    timestamp: f64,
    /// The timestamp of the first row after the most recent long gap.
    history_start: f64,
    /// Indexed by `[feature group][half-life]`.
    averages: Vec<WeightedLanes>,
}

/// A unit's state during a scan, in which the order of rows with equal timestamps has no effect.
struct UnitEwmaState {
    current: EwmaState,
    /// The averages at the previous distinct timestamp.
    previous_averages: Vec<WeightedLanes>,
    /// The time from the previous distinct timestamp to the current one.
    gap: f64,
    /// The range of each feature group at the current timestamp.
    value_ranges: Vec<LaneRange>,
    /// The earliest timestamp of a stored state or checkpoint that the scan has not passed.
    next_sync_timestamp: f64,
}

/// The decay of each half-life over the most recent gap, which regular sampling repeats.
struct DecayCache {
    gap: f64,
    steps: Vec<DecayStep>,
}

/// A scan over rows that are in time order within each unit.
pub(super) struct EwmaScanner<'a> {
    config: &'a EwmaConfig<'a>,
    /// Two states for each unit: at its checkpoint, and at its last row.
    stored_states: &'a [f64],
    /// For each unit, the timestamp at which its state is saved in addition to its last row.
    checkpoints: &'a [f64],
    /// The state of each unit, or `None` before its first row.
    unit_states: Vec<Option<UnitEwmaState>>,
    /// The index and state of each unit whose checkpoint the scan has passed.
    checkpoint_states: Vec<(usize, EwmaState)>,
    decay_cache: DecayCache,
    /// The number of rows that had too little history.
    pub short_history_count: usize,
}

impl EwmaState {
    fn from_slice(values: &[f64]) -> Self {
        Self {
            timestamp: values[0],
            history_start: values[1],
            averages: bytemuck::cast_slice(&values[2..]).to_vec(),
        }
    }

    fn write_to_slice(&self, values: &mut [f64]) {
        values[..2].copy_from_slice(&[self.timestamp, self.history_start]);
        values[2..].copy_from_slice(bytemuck::cast_slice(&self.averages));
    }
}

impl<'a> EwmaScanner<'a> {
    pub fn new(config: &'a EwmaConfig, stored_states: &'a [f64], checkpoints: &'a [f64]) -> Self {
        Self {
            config,
            stored_states,
            checkpoints,
            unit_states: checkpoints.iter().map(|_| None).collect(),
            checkpoint_states: Vec::new(),
            decay_cache: DecayCache {
                gap: f64::NAN,
                steps: Vec::new(),
            },
            short_history_count: 0,
        }
    }

    /// Writes the EWMAs of one block of rows to `mean_blocks`.
    ///
    /// Returns false if a row is earlier than the previous row of its unit. `value_blocks` and
    /// `mean_blocks` have the padded feature and column counts of the configuration.
    pub fn scan_block(
        &mut self,
        unit_indices: &[u32],
        timestamps: &[f64],
        value_blocks: &[ColumnBlock],
        mean_blocks: &mut [ColumnBlock],
    ) -> bool {
        dispatch_simd!(_simd => match self.config.half_lives.len() {
            1 => self.scan_rows::<1>(unit_indices, timestamps, value_blocks, mean_blocks),
            2 => self.scan_rows::<2>(unit_indices, timestamps, value_blocks, mean_blocks),
            3 => self.scan_rows::<3>(unit_indices, timestamps, value_blocks, mean_blocks),
            _ => self.scan_rows::<4>(unit_indices, timestamps, value_blocks, mean_blocks),
        })
    }

    #[inline(always)]
    fn scan_rows<const HALF_LIFE_COUNT: usize>(
        &mut self,
        unit_indices: &[u32],
        timestamps: &[f64],
        value_blocks: &[ColumnBlock],
        mean_blocks: &mut [ColumnBlock],
    ) -> bool {
        let max_half_life =
            self.config.half_lives[HALF_LIFE_COUNT - 1] * self.config.sampling_interval;
        let (value_groups, _) = value_blocks.as_chunks::<LANE_COUNT>();
        let (feature_outputs, _) = mean_blocks.as_chunks_mut::<HALF_LIFE_COUNT>();
        let (output_groups, _) = feature_outputs.as_chunks_mut::<LANE_COUNT>();
        for (row_index, (&unit_index, &timestamp)) in
            (0..BLOCK_SIZE).zip(unit_indices.iter().zip(timestamps))
        {
            let unit_index = unit_index as usize;
            // A row without a known unit and timestamp has no history, so its EWMAs are its values.
            let Some(state) = self
                .unit_states
                .get(unit_index)
                .filter(|_| timestamp.is_finite())
            else {
                let features = output_groups
                    .as_flattened_mut()
                    .iter_mut()
                    .zip(value_groups.as_flattened());
                features.for_each(|(outputs, values)| {
                    outputs
                        .iter_mut()
                        .for_each(|means| means[row_index] = values[row_index])
                });
                self.short_history_count += usize::from(!timestamp.is_finite());
                continue;
            };
            if state
                .as_ref()
                .is_none_or(|state| timestamp > state.next_sync_timestamp)
            {
                self.sync_unit_state(unit_index, timestamp);
            }
            let Some(state) = &mut self.unit_states[unit_index] else {
                continue;
            };
            if timestamp < state.current.timestamp {
                return false;
            }
            let is_new_timestamp = timestamp > state.current.timestamp;
            if is_new_timestamp {
                state.gap = timestamp - std::mem::replace(&mut state.current.timestamp, timestamp);
                if state.gap > MAX_GAP_HALF_LIVES * max_half_life {
                    state.current.history_start = timestamp;
                }
                std::mem::swap(&mut state.current.averages, &mut state.previous_averages);
            }
            self.short_history_count += usize::from(
                timestamp - state.current.history_start < MIN_HISTORY_HALF_LIVES * max_half_life,
            );
            let decay_steps = self
                .decay_cache
                .get_steps::<HALF_LIFE_COUNT>(state.gap, self.config);
            let (previous_groups, _) = state.previous_averages.as_chunks::<HALF_LIFE_COUNT>();
            let (current_groups, _) = state.current.averages.as_chunks_mut::<HALF_LIFE_COUNT>();
            let state_groups = previous_groups
                .iter()
                .zip(current_groups)
                .zip(&mut state.value_ranges);
            for (((previous, current), value_range), (value_group, outputs)) in
                state_groups.zip(value_groups.iter().zip(&mut *output_groups))
            {
                let values: Lanes =
                    std::array::from_fn(|lane_index| value_group[lane_index][row_index]);
                for index in 0..HALF_LIFE_COUNT {
                    let average = previous[index].with_values(values, decay_steps[index]);
                    current[index] = average;
                    let min_weight = MIN_WEIGHT_FRACTION * decay_steps[index].gain;
                    let means: Lanes = std::array::from_fn(|lane_index| {
                        if average.weights[lane_index] >= min_weight {
                            average.means[lane_index]
                        } else {
                            f64::NAN
                        }
                    });
                    (0..LANE_COUNT).for_each(|lane_index| {
                        outputs[lane_index][index][row_index] = means[lane_index]
                    });
                }
                if is_new_timestamp {
                    *value_range = LaneRange {
                        min: values,
                        max: values,
                    };
                } else {
                    // Rows with equal timestamps contribute their midrange to later EWMAs.
                    let midrange = value_range.update_midrange(values);
                    *current = std::array::from_fn(|index| {
                        previous[index].with_values(midrange, decay_steps[index])
                    });
                }
            }
        }
        true
    }

    /// Prepares the state of `unit_index` for a row at `timestamp`.
    ///
    /// This saves the state if the row passes the unit's checkpoint, and resumes from a stored
    /// state that precedes the row if that is more recent than the scanned rows.
    #[cold]
    fn sync_unit_state(&mut self, unit_index: usize, timestamp: f64) {
        let state_size = self.config.state_size();
        let (stored_checkpoint, stored_last) = self.stored_states[unit_index * 2 * state_size..]
            [..2 * state_size]
            .split_at(state_size);
        let state = self.unit_states[unit_index].get_or_insert_with(|| {
            let mut current = EwmaState::from_slice(&vec![0.0; state_size]);
            current.timestamp = f64::MIN;
            let group_count = self.config.feature_indices.len().div_ceil(LANE_COUNT);
            UnitEwmaState {
                previous_averages: current.averages.clone(),
                gap: 0.0,
                value_ranges: vec![LaneRange::default(); group_count],
                current,
                next_sync_timestamp: f64::MIN,
            }
        });
        let checkpoint = self.checkpoints[unit_index];
        if timestamp > checkpoint && state.current.timestamp <= checkpoint {
            self.checkpoint_states
                .push((unit_index, state.current.clone()));
        }
        let (stored_checkpoint_time, stored_last_time) = (stored_checkpoint[0], stored_last[0]);
        if stored_checkpoint_time < timestamp && stored_checkpoint_time >= state.current.timestamp {
            state.current = EwmaState::from_slice(stored_checkpoint);
        }
        if stored_last_time < timestamp && stored_last_time > state.current.timestamp {
            state.current = EwmaState::from_slice(stored_last);
        }
        state.next_sync_timestamp = [stored_checkpoint_time, stored_last_time, checkpoint]
            .into_iter()
            .filter(|&sync_timestamp| sync_timestamp >= timestamp)
            .fold(f64::MAX, f64::min);
    }

    /// Returns the stored states, each replaced by the scanned state unless that is older.
    pub fn into_states(self) -> Vec<f64> {
        let mut states = self.stored_states.to_vec();
        let state_size = self.config.state_size();
        let mut store_state = |index: usize, state: &EwmaState| {
            if state.timestamp >= states[index * state_size] {
                state.write_to_slice(&mut states[index * state_size..][..state_size]);
            }
        };
        for (unit_index, state) in &self.checkpoint_states {
            store_state(2 * unit_index, state);
        }
        for (unit_index, state) in self.unit_states.iter().enumerate() {
            let Some(state) = state else { continue };
            if state.current.timestamp <= self.checkpoints[unit_index] {
                store_state(2 * unit_index, &state.current);
            }
            store_state(2 * unit_index + 1, &state.current);
        }
        states
    }
}

impl DecayCache {
    /// Returns the decay of each half-life over `gap`, which is recomputed only if `gap` changed.
    #[inline(always)]
    fn get_steps<const HALF_LIFE_COUNT: usize>(
        &mut self,
        gap: f64,
        config: &EwmaConfig,
    ) -> [DecayStep; HALF_LIFE_COUNT] {
        if gap != self.gap {
            self.gap = gap;
            self.steps.clear();
            let half_lives = config.half_lives.iter();
            self.steps.extend(
                half_lives
                    .map(|&half_life| DecayStep::new(gap / config.sampling_interval, half_life)),
            );
        }
        std::array::from_fn(|index| self.steps[index])
    }
}

impl WeightedLanes {
    /// Returns the averages after one more row. A NaN in `values` only decays that lane's weight.
    #[inline(always)]
    fn with_values(&self, values: Lanes, step: DecayStep) -> Self {
        let is_present = values.map(|value| !value.is_nan());
        let gains: Lanes = std::array::from_fn(|lane_index| {
            if is_present[lane_index] {
                step.gain
            } else {
                0.0
            }
        });
        // The 1e-200 keeps the weight of a long-missing feature from becoming subnormal and slow.
        let weights: Lanes = std::array::from_fn(|lane_index| {
            step.decay_factor * self.weights[lane_index] + (gains[lane_index] + 1e-200)
        });
        let innovations: Lanes = std::array::from_fn(|lane_index| {
            if is_present[lane_index] {
                values[lane_index] - self.means[lane_index]
            } else {
                0.0
            }
        });
        Self {
            means: std::array::from_fn(|lane_index| {
                self.means[lane_index]
                    + gains[lane_index] / weights[lane_index] * innovations[lane_index]
            }),
            weights,
        }
    }
}

impl LaneRange {
    /// Extends the range to include `values`, and returns its midpoint.
    #[cold]
    fn update_midrange(&mut self, values: Lanes) -> Lanes {
        std::array::from_fn(|lane_index| {
            self.min[lane_index] = self.min[lane_index].min(values[lane_index]);
            self.max[lane_index] = self.max[lane_index].max(values[lane_index]);
            0.5 * self.min[lane_index] + 0.5 * self.max[lane_index]
        })
    }
}
