//! Rule parameters in the memory layout of the kernels.
//!
//! A *slot* is the index of a rule among the rules of one task.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;

use super::math::GAUSSIAN_EXPONENT_SCALE;

/// The number of rules in a [`RuleGroup`], which equals the lane count of the widest vector.
pub(crate) const RULE_GROUP_SIZE: usize = 16;

/// The distance assigned to a slot without a rule, which makes its activation negligible.
const EMPTY_SLOT_DISTANCE: f32 = 1e36;

/// One value for each of [`RULE_GROUP_SIZE`] rules, aligned to a cache line.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct RuleGroup(pub [f32; RULE_GROUP_SIZE]);

impl RuleGroup {
    /// Returns the vector at `vector_index`, modulo the number of vectors in a group. That number
    /// is greater than 1 on instruction sets with fewer than [`RULE_GROUP_SIZE`] lanes.
    #[inline(always)]
    pub fn load<S: Simd>(&self, simd: S, vector_index: usize) -> S::f32s {
        let lane_count = S::f32s::LEN;
        S::f32s::from_slice(
            simd,
            &self.0[vector_index * lane_count % RULE_GROUP_SIZE..][..lane_count],
        )
    }

    /// Overwrites the vector that [`Self::load`] returns for `vector_index`.
    #[inline(always)]
    pub fn store<S: Simd>(&mut self, vector_index: usize, values: S::f32s) {
        let lane_count = S::f32s::LEN;
        values
            .store_slice(&mut self.0[vector_index * lane_count % RULE_GROUP_SIZE..][..lane_count]);
    }
}

/// A (terms × rules) matrix for each task, laid out as `[group][term]`.
///
/// The terms of a consequent are `[intercept, slopes..]`. The terms of an antecedent are
/// `[bias, (a, b)..]`, with one pair per input, such that the distance `bias + Σ (a·x + b)²` equals
/// `-z / ln 2` for the rule's logit `z`. This takes two multiply-adds per input and no division.
#[derive(Clone, Debug)]
pub(crate) struct PackedMatrices {
    pub slot_count: usize,
    pub term_count: usize,
    /// The index of each task's matrix. Rows whose tasks share a matrix are evaluated together.
    matrix_indices: Vec<usize>,
    values: Vec<RuleGroup>,
}

impl PackedMatrices {
    /// Returns zero-filled matrices, of which task `t` uses the one at `matrix_indices[t]`.
    pub fn new(slot_count: usize, term_count: usize, matrix_indices: Vec<usize>) -> Self {
        let matrix_count = matrix_indices
            .iter()
            .max()
            .map_or(0, |max_index| max_index + 1);
        let group_count = slot_count.div_ceil(RULE_GROUP_SIZE);
        let values = vec![RuleGroup::default(); matrix_count * group_count * term_count];
        Self {
            slot_count,
            term_count,
            matrix_indices,
            values,
        }
    }

    /// Returns the number of [`RuleGroup`]s in one matrix.
    #[inline(always)]
    fn matrix_len(&self) -> usize {
        self.slot_count.div_ceil(RULE_GROUP_SIZE) * self.term_count
    }

    pub fn matrix_count(&self) -> usize {
        self.values.len() / self.matrix_len()
    }

    #[inline(always)]
    pub fn matrix(&self, task_index: usize) -> &[RuleGroup] {
        &self.values[self.matrix_indices[task_index] * self.matrix_len()..][..self.matrix_len()]
    }

    #[inline(always)]
    pub fn matrix_mut(&mut self, task_index: usize) -> &mut [RuleGroup] {
        let matrix_len = self.matrix_len();
        &mut self.values[self.matrix_indices[task_index] * matrix_len..][..matrix_len]
    }

    #[inline(always)]
    pub fn get(&self, task_index: usize, slot_index: usize, term_index: usize) -> f32 {
        self.matrix(task_index)[slot_index / RULE_GROUP_SIZE * self.term_count + term_index].0
            [slot_index % RULE_GROUP_SIZE]
    }

    #[inline(always)]
    pub fn set(&mut self, task_index: usize, slot_index: usize, term_index: usize, value: f32) {
        let index = slot_index / RULE_GROUP_SIZE * self.term_count + term_index;
        self.matrix_mut(task_index)[index].0[slot_index % RULE_GROUP_SIZE] = value;
    }

    /// Writes the antecedents of a task's first `rule_count` slots, and marks the others as empty.
    ///
    /// `get_gaussian(slot_index, input_index)` returns the centre and the width of one Gaussian.
    #[inline(always)]
    pub fn set_antecedents(
        &mut self,
        task_index: usize,
        rule_count: usize,
        get_gaussian: impl Fn(usize, usize) -> (f32, f32),
    ) {
        let term_count = self.term_count;
        for (group_index, terms) in self
            .matrix_mut(task_index)
            .chunks_exact_mut(term_count)
            .enumerate()
        {
            let first_slot_index = group_index * RULE_GROUP_SIZE;
            let used_lane_count = rule_count
                .saturating_sub(first_slot_index)
                .min(RULE_GROUP_SIZE);
            terms[0].0 = std::array::from_fn(|lane_index| {
                if lane_index < used_lane_count {
                    0.0
                } else {
                    EMPTY_SLOT_DISTANCE
                }
            });
            for (input_index, [a, b]) in terms[1..].as_chunks_mut().0.iter_mut().enumerate() {
                for lane_index in 0..used_lane_count {
                    let (centre, width) = get_gaussian(first_slot_index + lane_index, input_index);
                    a.0[lane_index] = GAUSSIAN_EXPONENT_SCALE / width;
                    b.0[lane_index] = -centre * a.0[lane_index];
                }
            }
        }
    }
}

/// The two sets of packed matrices that a forward pass reads.
#[derive(Clone, Copy)]
pub(crate) struct PackedRules<'a> {
    pub antecedents: &'a PackedMatrices,
    pub consequents: &'a PackedMatrices,
}
