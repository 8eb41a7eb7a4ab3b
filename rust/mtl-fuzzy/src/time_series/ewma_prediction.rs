//! Prediction from EWMA features, computed one window at a time instead of as full columns.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::ewma_config::EwmaConfig;
use super::ewma_state::EwmaScanner;
use super::time_order::TimestampedRows;
use crate::data::{BLOCK_SIZE, ColumnBlock, ColumnSource, InputRows, UNKNOWN_UNIT};
use crate::error::{Result, ensure};
use crate::predict::{PredictOptions, PredictionDiagnostics, Predictor};

/// The number of EWMA values in one window, which stay in a thread's cache until it predicts.
const WINDOW_VALUE_COUNT: usize = 1 << 15;

/// A range of rows of `source`, with their EWMA columns inserted at `first_ewma_column_index`.
struct EwmaWindow<'a> {
    source: &'a dyn ColumnSource,
    first_ewma_column_index: usize,
    ewma_column_count: usize,
    /// The number of columns that `means` holds for each block, including padding.
    padded_column_count: usize,
    /// The index in `source` of the window's first row.
    start_row_index: usize,
    unit_indices: Vec<u32>,
    /// The EWMAs, indexed by `[block][column]`.
    means: Vec<ColumnBlock>,
}

impl ColumnSource for EwmaWindow<'_> {
    fn shape(&self) -> (usize, usize) {
        let (_, source_column_count) = self.source.shape();
        (
            self.unit_indices.len(),
            source_column_count + self.ewma_column_count,
        )
    }

    fn read_columns(
        &self,
        row_range: Range<usize>,
        first_column_index: usize,
        columns: &mut [ColumnBlock],
    ) {
        let ewma_column_range =
            self.first_ewma_column_index..self.first_ewma_column_index + self.ewma_column_count;
        for (column_index, block) in (first_column_index..).zip(columns) {
            if !ewma_column_range.contains(&column_index) {
                let source_column_index = if column_index < ewma_column_range.start {
                    column_index
                } else {
                    column_index - self.ewma_column_count
                };
                let source_row_range =
                    self.start_row_index + row_range.start..self.start_row_index + row_range.end;
                self.source.read_columns(
                    source_row_range,
                    source_column_index,
                    std::slice::from_mut(block),
                );
                continue;
            }
            let get_mean_block = |row_index: usize| {
                &self.means[row_index / BLOCK_SIZE * self.padded_column_count + column_index
                    - ewma_column_range.start]
            };
            match row_range.start % BLOCK_SIZE {
                0 => *block = *get_mean_block(row_range.start),
                _ => block
                    .iter_mut()
                    .zip(row_range.clone())
                    .for_each(|(value, row_index)| {
                        *value = get_mean_block(row_index)[row_index % BLOCK_SIZE]
                    }),
            }
        }
    }
}

/// The state that the threads of one call share.
struct SharedScanState<'a> {
    scanner: EwmaScanner<'a>,
    /// The first row that has not been assigned to a thread.
    next_row_index: usize,
    output: &'a mut [f64],
    /// The merged diagnostics, or `None` once any thread has failed.
    diagnostics: Option<PredictionDiagnostics>,
}

/// The result of [`Predictor::predict_with_ewma`], apart from the predictions.
#[derive(Clone, Debug)]
pub struct EwmaPrediction {
    /// The problems with the input.
    pub diagnostics: PredictionDiagnostics,
    /// The number of rows that had too little history.
    pub short_history_count: usize,
}

impl Predictor {
    /// Writes the outputs of [`predict`](Self::predict) for rows that lack their EWMA columns.
    ///
    /// The EWMA columns of `config` are computed from the rows and `stored_states`, and inserted at
    /// `first_ewma_column_index`. The result is `None` if any unit is unknown, if a unit's
    /// timestamps decrease, or if `predict` fails.
    pub fn predict_with_ewma(
        &self,
        timestamped_rows: TimestampedRows,
        config: &EwmaConfig,
        first_ewma_column_index: usize,
        stored_states: &[f64],
        options: PredictOptions,
        output: &mut [f64],
    ) -> Result<Option<EwmaPrediction>> {
        let TimestampedRows { rows, timestamps } = timestamped_rows;
        let row_count = timestamps.len();
        let output_count = self.output_count(options);
        let checkpoints = vec![f64::NAN; self.model().network.unit_count()];
        config.validate_call(timestamped_rows, stored_states, checkpoints.len())?;
        self.validate_output_len(output.len(), row_count, options)?;
        let (_, source_column_count) = rows.features.shape();
        ensure!(
            first_ewma_column_index <= source_column_count,
            "first_ewma_column_index must be at most {source_column_count}, \
             got {first_ewma_column_index}",
        );
        let padded_column_count = config.padded_column_count();
        let window_row_count = (WINDOW_VALUE_COUNT / padded_column_count)
            .next_multiple_of(BLOCK_SIZE)
            .min(row_count.next_multiple_of(BLOCK_SIZE));
        let shared_state = Mutex::new(SharedScanState {
            scanner: EwmaScanner::new(config, stored_states, &checkpoints),
            next_row_index: 0,
            output,
            diagnostics: Some(PredictionDiagnostics::default()),
        });
        let lock_state = || shared_state.lock().unwrap_or_else(PoisonError::into_inner);
        // The EWMA recurrence is sequential, so it runs under the lock. Prediction is parallel.
        let predict_windows = || -> Option<()> {
            let mut window = EwmaWindow {
                source: rows.features,
                first_ewma_column_index,
                ewma_column_count: config.column_count(),
                padded_column_count,
                start_row_index: 0,
                unit_indices: Vec::new(),
                means: vec![[0.0; BLOCK_SIZE]; window_row_count / BLOCK_SIZE * padded_column_count],
            };
            let mut value_blocks = vec![[0.0; BLOCK_SIZE]; config.padded_feature_count()];
            let mut window_output = Vec::new();
            loop {
                let mut state = lock_state();
                let row_range =
                    state.next_row_index..row_count.min(state.next_row_index + window_row_count);
                if row_range.is_empty() || state.diagnostics.is_none() {
                    return Some(());
                }
                window.start_row_index = row_range.start;
                state.next_row_index = row_range.end;
                window.unit_indices.resize(row_range.len(), 0);
                let blocks = window
                    .unit_indices
                    .chunks_mut(BLOCK_SIZE)
                    .zip(window.means.chunks_mut(padded_column_count));
                let block_starts = row_range.clone().step_by(BLOCK_SIZE);
                for (block_start, (unit_indices, means)) in block_starts.zip(blocks) {
                    let block_row_range = block_start..block_start + unit_indices.len();
                    rows.units.read_unit_indices(block_start, unit_indices);
                    config.read_features(rows.features, block_row_range.clone(), &mut value_blocks);
                    let scanner = &mut state.scanner;
                    if unit_indices.contains(&UNKNOWN_UNIT)
                        || !scanner.scan_block(
                            unit_indices,
                            &timestamps[block_row_range],
                            &value_blocks,
                            means,
                        )
                    {
                        return None;
                    }
                }
                drop(state);

                window_output.resize(row_range.len() * output_count, 0.0);
                let window_rows = InputRows {
                    features: &window,
                    units: &&window.unit_indices[..],
                };
                let mut diagnostics = self
                    .predict(None, window_rows, options, &mut window_output)
                    .ok()?;
                if let Some(cell) = &mut diagnostics.first_unknown_cell {
                    cell.row_index += row_range.start;
                }
                let mut state = lock_state();
                let columns = state.output.chunks_exact_mut(row_count);
                for (column_index, values) in
                    columns.zip(window_output.chunks_exact(row_range.len()))
                {
                    column_index[row_range.clone()].copy_from_slice(values);
                }
                state.diagnostics = state
                    .diagnostics
                    .take()
                    .map(|merged_diagnostics| merged_diagnostics.merge(diagnostics));
            }
        };
        let thread_count =
            rayon::current_num_threads().min(row_count.div_ceil(4 * window_row_count.max(1)));
        let run_worker = || predict_windows().unwrap_or_else(|| lock_state().diagnostics = None);
        rayon::in_place_scope(|scope| {
            (1..thread_count).for_each(|_| scope.spawn(|_| run_worker()));
            run_worker();
        });
        let state = shared_state
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        Ok(state.diagnostics.map(|diagnostics| EwmaPrediction {
            diagnostics,
            short_history_count: state.scanner.short_history_count,
        }))
    }
}
