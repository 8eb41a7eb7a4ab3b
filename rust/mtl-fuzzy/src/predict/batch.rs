//! Distribution of the rows of one prediction call across threads.

use std::sync::{Mutex, PoisonError};
use std::vec;

use rayon::ThreadPool;

use super::diagnostics::PredictionDiagnostics;
use super::options::PredictOptions;
use super::outputs::OutputFloat;
use super::predictor::Predictor;
use crate::data::{BLOCK_SIZE, InputRows};
use crate::error::Result;
use crate::kernel::dispatch_simd;

/// The minimum number of multiply-adds in a chunk. They take about 30 µs, as does waking a thread.
const MIN_CHUNK_OPERATIONS: usize = 1 << 21;
/// Long chunks keep threads from writing to the same pages, and many chunks balance the load.
const CHUNKS_PER_THREAD: usize = 16;

/// The threads that one prediction call may use.
#[derive(Clone, Copy)]
pub struct Parallelism<'a> {
    /// The pool that supplies the worker threads.
    pub pool: &'a ThreadPool,
    /// The maximum number of threads, including the calling thread.
    pub thread_count: usize,
}

/// The output of a contiguous range of rows.
struct OutputChunk<'a, T> {
    start_row_index: usize,
    /// The slice of each output column that belongs to these rows.
    columns: Vec<&'a mut [T]>,
}

/// The state that the threads of one call share.
struct ChunkQueue<'a, T> {
    pending_chunks: vec::IntoIter<OutputChunk<'a, T>>,
    /// The merged diagnostics of the completed chunks.
    diagnostics: PredictionDiagnostics,
}

impl Predictor {
    /// Returns the minimum number of rows that justifies a thread.
    ///
    /// A call with at most this many rows never enters rayon.
    pub fn min_chunk_size(&self) -> usize {
        let operations_per_row = (self.antecedents.slot_count + 8)
            * (self.antecedents.term_count + self.consequents.term_count + 12);
        (MIN_CHUNK_OPERATIONS / operations_per_row)
            .max(1)
            .next_multiple_of(BLOCK_SIZE)
    }

    /// Writes the [`Self::output_count`] output columns of `rows` to `output`, column-major.
    ///
    /// Without `parallelism`, all rows are predicted on the calling thread.
    pub fn predict<T: OutputFloat>(
        &self,
        parallelism: Option<Parallelism>,
        rows: InputRows,
        options: PredictOptions,
        output: &mut [T],
    ) -> Result<PredictionDiagnostics> {
        let row_count = self.validate_call(rows, options)?;
        self.validate_output_len(output.len(), row_count, options)?;
        let max_thread_count = parallelism.map_or(1, |parallelism| parallelism.thread_count);
        let chunk_size = match max_thread_count {
            1 => row_count.max(1),
            _ => (row_count / (CHUNKS_PER_THREAD * max_thread_count)).max(self.min_chunk_size()),
        };
        let chunks = split_output(output, row_count, chunk_size.next_multiple_of(BLOCK_SIZE));
        let thread_count = max_thread_count.min(chunks.len());

        let queue = Mutex::new(ChunkQueue {
            pending_chunks: chunks.into_iter(),
            diagnostics: PredictionDiagnostics::default(),
        });
        // One lock both records the previous chunk's diagnostics and dequeues the next chunk.
        let take_next_chunk = |previous_diagnostics: PredictionDiagnostics| {
            let mut queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
            queue.diagnostics = std::mem::take(&mut queue.diagnostics).merge(previous_diagnostics);
            queue.pending_chunks.next()
        };
        let run_worker = || {
            let mut diagnostics = PredictionDiagnostics::default();
            while let Some(mut chunk) = take_next_chunk(diagnostics) {
                diagnostics = dispatch_simd!(simd => {
                    self.predict_chunk(
                        simd, rows, chunk.start_row_index, options, &mut chunk.columns
                    )
                });
            }
        };
        match parallelism {
            None => run_worker(),
            // The calling thread participates: it is already running, and may have the rows cached.
            Some(Parallelism { pool, .. }) => pool.in_place_scope(|scope| {
                (1..thread_count).for_each(|_| scope.spawn(|_| run_worker()));
                run_worker();
            }),
        }
        let queue = queue.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok(queue.diagnostics)
    }
}

/// Splits the column-major `output` of `row_count` rows into chunks of `chunk_size` rows.
fn split_output<T>(
    output: &mut [T],
    row_count: usize,
    chunk_size: usize,
) -> Vec<OutputChunk<'_, T>> {
    let mut chunks: Vec<_> = (0..row_count)
        .step_by(chunk_size)
        .map(|start_row_index| OutputChunk {
            start_row_index,
            columns: Vec::new(),
        })
        .collect();
    for column in output.chunks_mut(row_count.max(1)) {
        for (chunk, column_slice) in chunks.iter_mut().zip(column.chunks_mut(chunk_size)) {
            chunk.columns.push(column_slice);
        }
    }
    chunks
}
