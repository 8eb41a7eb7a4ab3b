//! The prediction kernels, which process one block of rows per call.
//!
//! If all rows of a block use the same matrix, each vector lane holds one row. Otherwise each lane
//! holds one rule of a single row, and the results are transposed. Both paths perform the same
//! operations in the same order, so a row's result does not depend on the other rows of its block.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::math::{exp2, transpose};
use super::packed_parameters::{PackedMatrices, RULE_GROUP_SIZE, RuleGroup};

/// The number of rows in a block.
pub(crate) const ROW_BLOCK_SIZE: usize = 64;
/// The number of row vectors in a register tile. A tile has `TILE_VECTORS × TILE_RULES`
/// accumulators, which hide the latency of a multiply-add and fit in the 16 registers of AVX2.
const TILE_VECTORS: usize = 4;
/// The number of rules in a register tile.
const TILE_RULES: usize = 2;
/// The number of rows that are accumulated together when the lanes hold rules.
const TILE_ROWS: usize = 4;

/// One value for each row of a block.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct RowBlock(pub [f32; ROW_BLOCK_SIZE]);

impl RowBlock {
    pub const ZERO: Self = Self([0.0; ROW_BLOCK_SIZE]);

    /// Returns one zeroed block per slot, padded to a multiple of [`RULE_GROUP_SIZE`].
    pub fn allocate_per_rule(slot_count: usize) -> Vec<Self> {
        vec![Self::ZERO; slot_count.next_multiple_of(RULE_GROUP_SIZE)]
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, vector_index: usize) -> S::f32s {
        S::f32s::from_slice(
            simd,
            &self.0[vector_index * S::f32s::LEN % ROW_BLOCK_SIZE..][..S::f32s::LEN],
        )
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, vector_index: usize, values: S::f32s) {
        values.store_slice(
            &mut self.0[vector_index * S::f32s::LEN % ROW_BLOCK_SIZE..][..S::f32s::LEN],
        );
    }
}

/// The task of each row of a block.
#[derive(Clone, Copy)]
pub(crate) struct BlockTasks<'a> {
    pub task_indices: &'a [u32; ROW_BLOCK_SIZE],
    /// The number of leading rows that hold data. The remaining rows are padding.
    pub row_count: usize,
    /// Whether all of those rows belong to the same task.
    pub is_uniform: bool,
    /// Whether missing (NaN) inputs are excluded from distances.
    pub skips_missing_inputs: bool,
}

impl<'a> BlockTasks<'a> {
    #[inline(always)]
    pub fn new(
        task_indices: &'a [u32; ROW_BLOCK_SIZE],
        row_count: usize,
        is_uniform: bool,
    ) -> Self {
        Self {
            task_indices,
            row_count,
            is_uniform,
            skips_missing_inputs: false,
        }
    }

    /// Returns the matrix that all rows share, if [`fold_across_rows`] applies and is faster.
    #[inline(always)]
    fn find_shared_matrix<'b>(&self, matrices: &'b PackedMatrices) -> Option<&'b [RuleGroup]> {
        let is_shared = self.is_uniform || matrices.matrix_count() == 1;
        (is_shared && !self.skips_missing_inputs && self.row_count > ROW_BLOCK_SIZE / 8)
            .then(|| matrices.matrix(self.task_indices[0] as usize))
    }
}

/// Writes the distance from each row to each rule's antecedent, as one block per rule.
#[simd]
pub(crate) fn compute_distances<S: Simd>(
    simd: S,
    antecedents: &PackedMatrices,
    tasks: BlockTasks,
    inputs: &[RowBlock],
    distances: &mut [RowBlock],
) {
    if let Some(matrix) = tasks.find_shared_matrix(antecedents) {
        return fold_across_rows::<S, 2>(
            simd,
            antecedents,
            matrix,
            inputs,
            distances,
            #[inline(always)]
            |sum, x, [a, b]| {
                let scaled_difference = x.mul_add(a, b);
                scaled_difference.mul_add(scaled_difference, sum)
            },
        );
    }
    fold_across_rules::<S, 2>(
        simd,
        antecedents,
        tasks,
        inputs,
        distances,
        #[inline(always)]
        |sum, x, [a, b]| {
            if tasks.skips_missing_inputs && x.is_nan() {
                return sum;
            }
            let scaled_difference = a.mul_add(x, b);
            scaled_difference.mul_add(scaled_difference, sum)
        },
    );
}

/// Writes the value of each rule's consequent at each row, as one block per rule.
#[simd]
pub(crate) fn evaluate_consequents<S: Simd>(
    simd: S,
    consequents: &PackedMatrices,
    tasks: BlockTasks,
    inputs: &[RowBlock],
    outputs: &mut [RowBlock],
) {
    if let Some(matrix) = tasks.find_shared_matrix(consequents) {
        return fold_across_rows::<S, 1>(
            simd,
            consequents,
            matrix,
            inputs,
            outputs,
            #[inline(always)]
            |sum, x, [slope]| x.mul_add(slope, sum),
        );
    }
    fold_across_rules::<S, 1>(
        simd,
        consequents,
        tasks,
        inputs,
        outputs,
        #[inline(always)]
        |sum, x, [slope]| slope.mul_add(x, sum),
    );
}

/// Folds the inputs into one sum per rule and row, with one row in each lane.
///
/// A sum starts at the rule's first term in `matrix`. `accumulate(sum, x, coefficients)` is then
/// applied for each input `x`, with the next `TERMS_PER_INPUT` terms as its coefficients.
#[inline(always)]
fn fold_across_rows<S: Simd, const TERMS_PER_INPUT: usize>(
    simd: S,
    matrices: &PackedMatrices,
    matrix: &[RuleGroup],
    inputs: &[RowBlock],
    outputs: &mut [RowBlock],
    accumulate: impl Fn(S::f32s, S::f32s, [f32; TERMS_PER_INPUT]) -> S::f32s,
) {
    let zero = S::f32s::splat(simd, 0.0);
    let rule_tiles = outputs.as_chunks_mut::<TILE_RULES>().0;
    for (rule_tile_index, tile_outputs) in rule_tiles[..matrices.slot_count.div_ceil(TILE_RULES)]
        .iter_mut()
        .enumerate()
    {
        let terms = &matrix[rule_tile_index * TILE_RULES / RULE_GROUP_SIZE * matrices.term_count..]
            [..matrices.term_count];
        let first_lane_index = rule_tile_index * TILE_RULES % RULE_GROUP_SIZE;
        for row_tile_index in 0..ROW_BLOCK_SIZE / S::f32s::LEN / TILE_VECTORS {
            let mut sums = [[zero; TILE_VECTORS]; TILE_RULES];
            for (rule_offset, rule_sums) in sums.iter_mut().enumerate() {
                *rule_sums = [S::f32s::splat(simd, terms[0].0[first_lane_index + rule_offset]);
                    TILE_VECTORS];
            }
            for (input_terms, input) in terms[1..]
                .as_chunks::<TERMS_PER_INPUT>()
                .0
                .iter()
                .zip(inputs)
            {
                for (rule_offset, rule_sums) in sums.iter_mut().enumerate() {
                    let coefficients =
                        std::array::from_fn(|i| input_terms[i].0[first_lane_index + rule_offset]);
                    for (vector_offset, sum) in rule_sums.iter_mut().enumerate() {
                        *sum = accumulate(
                            *sum,
                            input.load(simd, row_tile_index * TILE_VECTORS + vector_offset),
                            coefficients,
                        );
                    }
                }
            }
            for (output, rule_sums) in tile_outputs.iter_mut().zip(sums) {
                for (vector_offset, sum) in rule_sums.into_iter().enumerate() {
                    output.store::<S>(row_tile_index * TILE_VECTORS + vector_offset, sum);
                }
            }
        }
    }
}

/// Computes the same sums as [`fold_across_rows`] with one rule in each lane, so that each row can
/// use the matrix of a different task.
#[inline(always)]
fn fold_across_rules<S: Simd, const TERMS_PER_INPUT: usize>(
    simd: S,
    matrices: &PackedMatrices,
    tasks: BlockTasks,
    inputs: &[RowBlock],
    outputs: &mut [RowBlock],
    accumulate: impl Fn(S::f32s, f32, [S::f32s; TERMS_PER_INPUT]) -> S::f32s,
) {
    let (lane_count, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    let inputs = &inputs[..(matrices.term_count - 1) / TERMS_PER_INPUT];
    let mut tile = [zero; 16];
    for (rule_vector_index, rule_outputs) in outputs
        .chunks_exact_mut(lane_count)
        .take(matrices.slot_count.div_ceil(lane_count))
        .enumerate()
    {
        let group_start = rule_vector_index * lane_count / RULE_GROUP_SIZE * matrices.term_count;
        for row_vector_index in 0..tasks.row_count.div_ceil(lane_count) {
            let first_row_indices =
                (row_vector_index * lane_count..tasks.row_count).step_by(TILE_ROWS);
            for (first_row_index, tile_rows) in
                first_row_indices.zip(tile[..lane_count].as_chunks_mut::<TILE_ROWS>().0)
            {
                // This leaves the value unchanged, but lets the compiler remove bounds checks.
                let first_row_index = first_row_index % ROW_BLOCK_SIZE / TILE_ROWS * TILE_ROWS;
                let mut sums = [zero; TILE_ROWS];
                let mut input_terms: [&[[RuleGroup; TERMS_PER_INPUT]]; TILE_ROWS] =
                    [&[]; TILE_ROWS];
                for row_offset in 0..TILE_ROWS {
                    let terms = &matrices
                        .matrix(tasks.task_indices[first_row_index + row_offset] as usize)
                        [group_start..];
                    sums[row_offset] = terms[0].load(simd, rule_vector_index);
                    input_terms[row_offset] = &terms[1..].as_chunks().0[..inputs.len()];
                }
                for (input_index, input) in inputs.iter().enumerate() {
                    for row_offset in 0..TILE_ROWS {
                        let mut coefficients = [zero; TERMS_PER_INPUT];
                        for (coefficient, term) in coefficients
                            .iter_mut()
                            .zip(&input_terms[row_offset][input_index])
                        {
                            *coefficient = term.load(simd, rule_vector_index);
                        }
                        sums[row_offset] = accumulate(
                            sums[row_offset],
                            input.0[first_row_index + row_offset],
                            coefficients,
                        );
                    }
                }
                *tile_rows = sums;
            }
            let columns = transpose(tile);
            for rule_offset in 0..lane_count {
                rule_outputs[rule_offset].store::<S>(row_vector_index, columns[rule_offset]);
            }
        }
    }
}

/// Replaces each rule's distances in `rule_blocks` with its unnormalised activations.
///
/// Returns each row's normaliser, which is the reciprocal of the sum of its activations.
#[simd]
pub(crate) fn compute_activations<S: Simd>(simd: S, rule_blocks: &mut [RowBlock]) -> RowBlock {
    let mut normalisers = RowBlock::ZERO;
    for tile_index in 0..ROW_BLOCK_SIZE / S::f32s::LEN / TILE_VECTORS {
        // Subtract the minimum distance first: far from every rule, all activations would
        // otherwise underflow, and normalising them would give 0/0.
        let mut min_distances = [S::f32s::splat(simd, f32::MAX); TILE_VECTORS];
        for block in rule_blocks.iter() {
            for (vector_offset, min_distance) in min_distances.iter_mut().enumerate() {
                *min_distance =
                    min_distance.min(block.load(simd, tile_index * TILE_VECTORS + vector_offset));
            }
        }
        let mut sums = [S::f32s::splat(simd, 0.0); TILE_VECTORS];
        for block in rule_blocks.iter_mut() {
            for (vector_offset, sum) in sums.iter_mut().enumerate() {
                let vector_index = tile_index * TILE_VECTORS + vector_offset;
                let activation = exp2(
                    simd,
                    min_distances[vector_offset] - block.load(simd, vector_index),
                );
                block.store::<S>(vector_index, activation);
                *sum += activation;
            }
        }
        for (vector_offset, sum) in sums.into_iter().enumerate() {
            normalisers.store::<S>(tile_index * TILE_VECTORS + vector_offset, sum.recip());
        }
    }
    normalisers
}

/// Returns each row's mean of the per-rule `values`, weighted by the rules' `activations`.
#[simd]
pub(crate) fn compute_weighted_mean<S: Simd>(
    simd: S,
    activations: &[RowBlock],
    normalisers: &RowBlock,
    values: &[RowBlock],
) -> RowBlock {
    let mut means = RowBlock::ZERO;
    for tile_index in 0..ROW_BLOCK_SIZE / S::f32s::LEN / TILE_VECTORS {
        let mut sums = [S::f32s::splat(simd, 0.0); TILE_VECTORS];
        for (activation, value) in activations.iter().zip(values) {
            for (vector_offset, sum) in sums.iter_mut().enumerate() {
                let vector_index = tile_index * TILE_VECTORS + vector_offset;
                *sum = activation
                    .load(simd, vector_index)
                    .mul_add(value.load(simd, vector_index), *sum);
            }
        }
        for (vector_offset, sum) in sums.into_iter().enumerate() {
            let vector_index = tile_index * TILE_VECTORS + vector_offset;
            means.store::<S>(vector_index, sum * normalisers.load(simd, vector_index));
        }
    }
    means
}
