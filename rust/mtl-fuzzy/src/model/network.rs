//! The Takagi-Sugeno rule base that both trainers produce.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use ndarray::{Array1, Array2, Array3, ArrayView2, ArrayView3, Axis};

use super::validation::{check_magnitudes, check_shape, check_values};
use crate::error::{Result, check_network_size, ensure};
use crate::kernel::PackedMatrices;

/// Rules with Gaussian antecedents and linear or constant consequents over the encoded inputs `x`:
///
/// ```text
/// z_r = b_r - Σ_i (x_i - c_ri)² / (2 σ_ri²)     f = softmax(z)     ŷ = Σ_r f_r · w_r·[1, x]
/// ```
///
/// The index of a task is `unit_index * target_count + target_index`. A task uses the shared rules,
/// with its offsets added to their coefficients `w`, and its task-specific rules. The shared rules
/// are stored first, followed by the specific rules in task order.
///
/// The index `task_count + target_index` denotes the fleet model of a target, which has no offsets
/// and no specific rules.
#[derive(Clone, Debug, PartialEq)]
pub struct FuzzyNetwork {
    /// The centres `c`, with shape (rules, inputs).
    pub centres: Array2<f32>,
    /// The widths `σ`, with shape (rules, inputs).
    pub widths: Array2<f32>,
    /// The logit biases `b`, with shape (rules,). Only an override rule has a non-zero bias.
    pub log_weights: Array1<f32>,
    /// The coefficients `w`, with shape (targets, rules, terms). The first term is the intercept,
    /// which is the only term of a constant consequent.
    pub consequents: Array3<f32>,
    /// The per-task offsets to `w`, with shape (tasks, shared rules, terms).
    pub offsets: Array3<f32>,
    /// The specific rules of task `t` are `rule_starts[t]..rule_starts[t + 1]`, so `rule_starts[0]`
    /// is the number of shared rules.
    pub rule_starts: Vec<usize>,
}

impl FuzzyNetwork {
    /// Returns the number of encoded inputs.
    pub fn input_count(&self) -> usize {
        self.centres.ncols()
    }

    /// Returns the total number of shared and task-specific rules.
    pub fn rule_count(&self) -> usize {
        self.centres.nrows()
    }

    /// Returns the number of rules that all tasks share.
    pub fn shared_rule_count(&self) -> usize {
        self.rule_starts[0]
    }

    /// Returns the number of targets.
    pub fn target_count(&self) -> usize {
        self.consequents.dim().0
    }

    /// Returns the number of tasks, which are (unit, target) pairs.
    pub fn task_count(&self) -> usize {
        self.rule_starts.len() - 1
    }

    /// Returns the number of units.
    pub fn unit_count(&self) -> usize {
        self.task_count() / self.target_count()
    }

    /// Returns the number of coefficients per consequent.
    pub(crate) fn term_count(&self) -> usize {
        self.consequents.dim().2
    }

    /// Returns the index range of a task's specific rules, which is empty for a fleet model.
    fn specific_rule_range(&self, task_index: usize) -> Range<usize> {
        match self.rule_starts.get(task_index..task_index + 2) {
            Some(&[start, end]) => start..end,
            _ => 0..0,
        }
    }

    /// Returns the indices of the rules that a task uses, in slot order.
    pub(crate) fn iter_task_rules(&self, task_index: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.shared_rule_count()).chain(self.specific_rule_range(task_index))
    }

    /// Returns the maximum number of rules that one task uses.
    pub fn slot_count(&self) -> usize {
        let specific_rule_counts =
            (0..self.task_count()).map(|task_index| self.specific_rule_range(task_index).len());
        self.shared_rule_count() + specific_rule_counts.max().unwrap_or(0)
    }

    /// Moves the mean offset of the tasks that satisfy `is_trained` into the shared consequents.
    ///
    /// The fleet model then represents an average unit. The predictions of those tasks do not
    /// change.
    pub(crate) fn centre_offsets(&mut self, is_trained: impl Fn(usize) -> bool) {
        for target_index in 0..self.target_count() {
            let task_indices: Vec<_> = (target_index..self.task_count())
                .step_by(self.target_count())
                .filter(|&task_index| is_trained(task_index))
                .collect();
            if let Some(mean_offsets) = self
                .offsets
                .select(Axis(0), &task_indices)
                .mean_axis(Axis(0))
            {
                self.consequents
                    .index_axis_mut(Axis(0), target_index)
                    .scaled_add(1.0, &mean_offsets);
                for task_index in task_indices {
                    self.offsets
                        .index_axis_mut(Axis(0), task_index)
                        .scaled_add(-1.0, &mean_offsets);
                }
            }
        }
    }

    /// Returns an error if an array has an invalid shape or value, or a size limit is exceeded.
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_rule_starts()?;
        let (rule_count, input_count) = self.centres.dim();
        let (target_count, _, term_count) = self.consequents.dim();
        let task_count = self.task_count();
        ensure!(
            input_count > 0,
            "array network.centres has 0 columns, expected at least 1"
        );
        ensure!(
            target_count > 0 && task_count.is_multiple_of(target_count),
            "array network.consequents has {target_count} targets, expected a divisor of the \
             {task_count} tasks in network.starts",
        );
        ensure!(
            term_count == 1 || term_count == input_count + 1,
            "array network.consequents has {term_count} terms per rule, expected 1 or {}",
            input_count + 1,
        );
        check_shape(
            "network.consequents",
            self.consequents.shape(),
            &[target_count, rule_count, term_count],
        )?;
        check_shape("network.widths", self.widths.shape(), self.centres.shape())?;
        check_shape(
            "network.log_weights",
            self.log_weights.shape(),
            &[rule_count],
        )?;
        check_shape(
            "network.offsets",
            self.offsets.shape(),
            &[task_count, self.shared_rule_count(), term_count],
        )?;
        check_network_size(input_count, self.slot_count(), task_count)?;
        check_magnitudes("network.centres", &self.centres)?;
        check_magnitudes("network.log_weights", &self.log_weights)?;
        check_magnitudes("network.consequents", &self.consequents)?;
        check_magnitudes("network.offsets", &self.offsets)?;
        check_values(
            "network.widths",
            &self.widths,
            "at least 1e-5 and less than 1e9",
            |width| (1e-5..1e9).contains(&width),
        )
    }

    /// Returns an error unless `rule_starts` partitions at least one rule among at least one task.
    fn validate_rule_starts(&self) -> Result<()> {
        ensure!(
            self.rule_starts.len() > 1,
            "array network.starts has {} entries, expected at least 2",
            self.rule_starts.len(),
        );
        for [start, end] in self.rule_starts.array_windows() {
            ensure!(
                start <= end,
                "array network.starts has {end} after {start}, expected ascending values"
            );
        }
        let (last_entry, rule_count) = (self.rule_starts[self.task_count()], self.rule_count());
        ensure!(
            last_entry == rule_count,
            "array network.starts ends with {last_entry}, expected {rule_count} (the number of \
             rows of network.centres)",
        );
        ensure!(
            rule_count > 0,
            "array network.centres has 0 rows, expected at least 1"
        );
        Ok(())
    }

    /// Returns `get_value(task_index, rule_index, term_index)` for every task and fleet model,
    /// packed for the kernels.
    ///
    /// Tasks with the same `get_matrix_index(task_index)` share one matrix, unless the network has
    /// task-specific rules.
    pub(crate) fn pack_values(
        &self,
        term_count: usize,
        get_matrix_index: impl Fn(usize) -> usize,
        get_value: impl Fn(usize, usize, usize) -> f32,
    ) -> PackedMatrices {
        let has_specific_rules = self.rule_count() > self.shared_rule_count();
        let matrix_indices = (0..self.task_count() + self.target_count()).map(|task_index| {
            if has_specific_rules {
                task_index
            } else {
                get_matrix_index(task_index)
            }
        });
        let mut matrices =
            PackedMatrices::new(self.slot_count(), term_count, matrix_indices.collect());
        for task_index in 0..matrices.matrix_count() {
            for (slot_index, rule_index) in self.iter_task_rules(task_index).enumerate() {
                for term_index in 0..term_count {
                    let value = get_value(task_index, rule_index, term_index);
                    matrices.set(task_index, slot_index, term_index, value);
                }
            }
        }
        matrices
    }

    /// Returns the packed form of `coefficients`, which have shape (targets, rules, terms) and are
    /// the same for all units.
    pub(crate) fn pack_shared_coefficients(&self, coefficients: ArrayView3<f32>) -> PackedMatrices {
        let target_count = self.target_count();
        self.pack_values(
            coefficients.dim().2,
            |task_index| task_index % target_count,
            |task_index, rule_index, term_index| {
                coefficients[[task_index % target_count, rule_index, term_index]]
            },
        )
    }

    /// Returns the packed form of one Gaussian per rule, with a bias of 0. `centres` and `widths`
    /// have shape (rules, inputs).
    pub(crate) fn pack_gaussians(
        &self,
        centres: ArrayView2<f32>,
        widths: ArrayView2<f32>,
    ) -> PackedMatrices {
        let mut matrices = self.pack_values(2 * self.input_count() + 1, |_| 0, |_, _, _| 0.0);
        for task_index in 0..matrices.matrix_count() {
            let rule_indices: Vec<_> = self.iter_task_rules(task_index).collect();
            matrices.set_antecedents(task_index, rule_indices.len(), |slot_index, input_index| {
                let index = [rule_indices[slot_index], input_index];
                (centres[index], widths[index])
            });
        }
        matrices
    }

    /// Returns the packed antecedents, including their logit biases.
    pub(crate) fn pack_antecedents(&self) -> PackedMatrices {
        let mut matrices = self.pack_gaussians(self.centres.view(), self.widths.view());
        for task_index in 0..matrices.matrix_count() {
            for (slot_index, rule_index) in self.iter_task_rules(task_index).enumerate() {
                let distance_bias = -self.log_weights[rule_index] * LOG2_E;
                matrices.set(task_index, slot_index, 0, distance_bias);
            }
        }
        matrices
    }

    /// Returns the packed consequents, including each task's offsets.
    pub(crate) fn pack_consequents(&self) -> PackedMatrices {
        self.pack_values(
            self.term_count(),
            |task_index| task_index,
            |task_index, rule_index, term_index| {
                let offset = self
                    .offsets
                    .get([task_index, rule_index, term_index])
                    .unwrap_or(&0.0);
                self.consequents[[task_index % self.target_count(), rule_index, term_index]]
                    + offset
            },
        )
    }
}
