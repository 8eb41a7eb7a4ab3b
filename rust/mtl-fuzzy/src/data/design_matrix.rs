//! The matrix of encoded training rows, and the per-task samples that index into it.

use rayon::prelude::*;

use super::source::BLOCK_SIZE;
use crate::kernel::{ForwardBackward, PackedRules, TermChunk, count_term_chunks, dispatch_simd};

/// A reference to a row of a [`DesignMatrix`], with a weight and a value.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WeightedSample<T = f32> {
    /// The index of the row in the matrix.
    pub row_index: u32,
    /// The sample weight. Weights have a mean of 1 before any row is downweighted.
    pub weight: f32,
    /// The value for the row, such as its target or its residual.
    pub y: T,
}

impl<T> WeightedSample<T> {
    /// Returns a sample with a weight of 1.
    pub fn new(row_index: u32, y: T) -> Self {
        Self {
            row_index,
            weight: 1.0,
            y,
        }
    }

    /// Returns a sample with the same row and weight, and the value `y`.
    pub fn with_value<U>(&self, y: U) -> WeightedSample<U> {
        WeightedSample {
            row_index: self.row_index,
            weight: self.weight,
            y,
        }
    }
}

/// The samples of each task, indexed by task.
pub(crate) type TaskSamples<T = f32> = Vec<Vec<WeightedSample<T>>>;

/// Encoded rows in the memory layout of the training kernels.
#[derive(Clone)]
pub(crate) struct DesignMatrix {
    pub input_count: usize,
    pub target_count: usize,
    /// The rows, laid out as `[row][chunk]`.
    pub chunks: Vec<TermChunk>,
}

impl DesignMatrix {
    pub fn row_count(&self) -> u32 {
        (self.chunks.len() / count_term_chunks(self.input_count)) as u32
    }

    /// Returns one row as `[1, inputs..]`, without its padding.
    #[inline(always)]
    pub fn row(&self, row_index: u32) -> &[f32] {
        let chunks_per_row = count_term_chunks(self.input_count);
        let chunks = &self.chunks[row_index as usize * chunks_per_row..][..chunks_per_row];
        &chunks.as_flattened()[..=self.input_count]
    }

    pub fn row_mut(&mut self, row_index: u32) -> &mut [f32] {
        let chunks_per_row = count_term_chunks(self.input_count);
        let chunks = &mut self.chunks[row_index as usize * chunks_per_row..][..chunks_per_row];
        &mut chunks.as_flattened_mut()[..=self.input_count]
    }

    /// Returns a matrix with the same input and target counts and no rows.
    pub fn empty_like(&self) -> Self {
        Self {
            chunks: Vec::new(),
            ..*self
        }
    }

    /// Appends a copy of one row of `source`, and returns the index and the values of the new row.
    pub fn push_row(&mut self, source: &Self, row_index: u32) -> (u32, &mut [f32]) {
        let (chunks_per_row, start) = (count_term_chunks(self.input_count), self.chunks.len());
        self.chunks.extend_from_slice(
            &source.chunks[row_index as usize * chunks_per_row..][..chunks_per_row],
        );
        (
            (start / chunks_per_row) as u32,
            self.chunks[start..].as_flattened_mut(),
        )
    }

    /// Runs the forward pass over the `samples` of one task in batches, and calls `visit_batch`
    /// with the result and the samples of each batch.
    pub fn for_each_batch<T>(
        &self,
        rules: PackedRules,
        task_index: usize,
        samples: &[WeightedSample<T>],
        mut visit_batch: impl FnMut(&ForwardBackward, &[WeightedSample<T>]),
    ) {
        let PackedRules {
            antecedents,
            consequents,
        } = rules;
        let mut pass = ForwardBackward::new(
            self.input_count,
            antecedents.slot_count,
            BLOCK_SIZE.min(samples.len()),
        );
        for batch in samples.chunks(BLOCK_SIZE) {
            pass.gather_rows(&self.chunks, batch.iter().map(|sample| sample.row_index));
            dispatch_simd!(simd => pass.forward(simd, antecedents, consequents, task_index));
            visit_batch(&pass, batch);
        }
    }

    /// Returns the samples with each value `y` replaced by `map_value(task_index, y, prediction)`.
    pub fn map_predictions<T: Copy + Sync, U: Send>(
        &self,
        rules: PackedRules,
        tasks: &[Vec<WeightedSample<T>>],
        map_value: impl Fn(usize, T, f32) -> U + Sync,
    ) -> TaskSamples<U> {
        let map_task = |(task_index, samples): (usize, &Vec<WeightedSample<T>>)| {
            let mut mapped_samples = Vec::with_capacity(samples.len());
            self.for_each_batch(rules, task_index, samples, |pass, batch| {
                let pairs = batch.iter().zip(pass.predictions());
                mapped_samples.extend(pairs.map(|(sample, &prediction)| {
                    sample.with_value(map_value(task_index, sample.y, prediction))
                }));
            });
            mapped_samples
        };
        tasks.par_iter().enumerate().map(map_task).collect()
    }
}

/// Returns the samples for which `predicate(task_index, sample_index, task_sample_count)` is true.
pub(crate) fn filter_samples<T: Copy>(
    tasks: &[Vec<WeightedSample<T>>],
    predicate: impl Fn(usize, usize, usize) -> bool,
) -> TaskSamples<T> {
    tasks
        .iter()
        .enumerate()
        .map(|(task_index, samples)| {
            samples
                .iter()
                .enumerate()
                .filter(|&(sample_index, _)| predicate(task_index, sample_index, samples.len()))
                .map(|(_, sample)| *sample)
                .collect()
        })
        .collect()
}

/// Returns about `requested_count` samples, stratified by task and evenly spaced in time. Every
/// non-empty task retains at least one sample.
pub(crate) fn subsample_tasks<T: Copy>(
    tasks: &[Vec<WeightedSample<T>>],
    requested_count: usize,
) -> TaskSamples<T> {
    let total_count = count_samples(tasks).max(1);
    tasks
        .iter()
        .map(|samples| {
            let selected_count = (samples.len() * requested_count)
                .div_ceil(total_count)
                .min(samples.len());
            spread_indices(selected_count, samples.len())
                .map(|index| samples[index])
                .collect()
        })
        .collect()
}

/// Returns `index_count` ascending indices that cover `0..len` approximately uniformly.
pub(crate) fn spread_indices(index_count: usize, len: usize) -> impl Iterator<Item = usize> {
    // Golden-ratio jitter prevents the stride from aliasing with a daily cycle.
    let compute_fraction = move |i: f64| (i + (i * 0.618_034).fract()) / index_count as f64;
    (0..index_count).map(move |i| (compute_fraction(i as f64) * len as f64) as usize)
}

/// Returns the total number of samples in all `tasks`.
pub(crate) fn count_samples<T>(tasks: &[Vec<T>]) -> usize {
    tasks.iter().map(Vec::len).sum()
}

/// Returns the elements of `tasks` that belong to one target, in unit order.
pub(crate) fn iter_target_tasks<T>(
    tasks: &[T],
    target_index: usize,
    target_count: usize,
) -> impl Iterator<Item = &T> + Clone {
    tasks.iter().skip(target_index).step_by(target_count)
}
