//! The normal equations of a task's consequents, accumulated from its rows.

use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, Mat, MatRef, Par};
use rayon::prelude::*;

use crate::calibration::{FittedValue, standardise_targets};
use crate::data::{
    BLOCK_SIZE, DesignMatrix, EncodedDataset, RawDataset, TaskSamples, WeightedSample,
};
use crate::error::{Result, ensure};
use crate::kernel::{ForwardBackward, PackedMatrices, PackedRules, dispatch_simd};
use crate::model::Model;
use crate::optim::Cholesky;
use crate::progress::ProgressMonitor;

/// Returns the number of values in the packed normal equations of `parameter_count` parameters.
///
/// The layout is `Φᵀr`, and then the lower triangle of `ΦᵀΦ` in column-major order. `Φ` has one
/// column for each term of each rule.
pub(super) fn count_equation_values(parameter_count: usize) -> usize {
    parameter_count * (parameter_count + 3) / 2
}

/// Returns `dataset` encoded by `model`, with its missing inputs imputed.
pub(super) fn encode_and_impute(model: &Model, dataset: RawDataset) -> Result<EncodedDataset> {
    let (unit_count, target_count) = (model.network.unit_count(), model.network.target_count());
    ensure!(
        dataset.unit_count >= unit_count,
        "dataset has {} units, expected at least {unit_count}",
        dataset.unit_count,
    );
    let (_, column_count) = dataset.targets.shape();
    ensure!(
        column_count == target_count,
        "targets has {column_count} columns, expected {target_count}",
    );
    let mut encoded = EncodedDataset::new(&model.encoder, dataset)?;
    model.imputer.impute_dataset(&mut encoded);
    Ok(encoded)
}

/// Returns `activation`, or 0 if it is so small that products with it could be subnormal and slow.
#[inline(always)]
pub(super) fn flush_to_zero(activation: f32) -> f32 {
    if activation > 1e-9 { activation } else { 0.0 }
}

/// An accumulator of weighted rows into the packed normal equations of a task.
pub(super) struct NormalEquationBuilder<'a> {
    model: &'a Model,
    pub antecedents: PackedMatrices,
    pub consequents: PackedMatrices,
    /// The rule centres, indexed by `[input][rule]`.
    centres: Vec<f32>,
}

impl<'a> NormalEquationBuilder<'a> {
    pub fn new(model: &'a Model) -> Self {
        let network = &model.network;
        let centres = network.centres.t().iter().copied().collect();
        Self {
            model,
            antecedents: network.pack_antecedents(),
            consequents: network.pack_consequents(),
            centres,
        }
    }

    pub fn packed_rules(&self) -> PackedRules<'_> {
        PackedRules {
            antecedents: &self.antecedents,
            consequents: &self.consequents,
        }
    }

    /// Returns each row's prediction, and its residual from the clipped prediction.
    pub fn compute_fitted_values(&self, dataset: &EncodedDataset) -> TaskSamples<FittedValue> {
        let scales = &self.model.scales;
        let tasks = standardise_targets(&dataset.tasks, scales);
        dataset
            .matrix
            .map_predictions(self.packed_rules(), &tasks, |task, y, prediction| {
                let [low, high] = scales[task].standardised_limits();
                FittedValue {
                    prediction,
                    residual: y - prediction.max(low).min(high),
                }
            })
    }

    /// Adds the weighted residuals in `samples` to the packed normal equations in `sums`.
    pub fn add_rows(
        &self,
        matrix: &DesignMatrix,
        task: usize,
        samples: &[WeightedSample],
        sums: &mut [f64],
    ) {
        let size = self.model.network.rule_count() * self.model.network.term_count();
        let mut design = vec![0.0_f32; size * BLOCK_SIZE.min(samples.len())];
        let (mut gram, mut pending) = (Mat::<f32>::zeros(size, size), 0);
        let (right, triangle) = sums.split_at_mut(size);
        let mut left = samples.len();
        matrix.for_each_batch(self.packed_rules(), task, samples, |pass, batch| {
            let design = &mut design[..size * batch.len()];
            dispatch_simd!(_simd => self.fill_design(pass, batch, design, right));
            let design = MatRef::from_column_major_slice(design, size, batch.len());
            add_gram(
                &mut gram,
                design,
                if pending == 0 {
                    Accum::Replace
                } else {
                    Accum::Add
                },
            );
            (pending, left) = (pending + 1, left - batch.len());
            // `f32` holds a few thousand rows' sum well, and `f64` takes over from there.
            if pending == 8 || left == 0 {
                let mut rest = &mut *triangle;
                for column in 0..size {
                    let sums;
                    (sums, rest) = rest.split_at_mut(size - column);
                    for (sum, &value) in sums.iter_mut().zip(&gram.col_as_slice(column)[column..]) {
                        *sum += f64::from(value);
                    }
                }
                pending = 0;
            }
        });
    }

    /// Writes each of a batch's rows of `Φ`, times the root of its weight, and adds to `Φᵀr`.
    #[inline(always)]
    fn fill_design(
        &self,
        pass: &ForwardBackward,
        batch: &[WeightedSample],
        design: &mut [f32],
        right: &mut [f64],
    ) {
        let rules = self.model.network.rule_count();
        for (row, (design, sample)) in design.chunks_exact_mut(right.len()).zip(batch).enumerate() {
            let root = sample.weight.sqrt();
            let (levels, slopes) = design.split_at_mut(rules);
            for (level, &activation) in levels.iter_mut().zip(pass.activations(row)) {
                *level = root * flush_to_zero(activation);
            }
            let inputs = self.centres.chunks_exact(rules).zip(&pass.row(row)[1..]);
            for (slopes, (centres, x)) in slopes.chunks_exact_mut(rules).zip(inputs) {
                for ((slope, centre), level) in slopes.iter_mut().zip(centres).zip(&*levels) {
                    *slope = level * (x - centre);
                }
            }
            let residual = root * sample.y;
            for (sum, value) in right.iter_mut().zip(&*design) {
                *sum += f64::from(value * residual);
            }
        }
    }

    /// Performs [`add_rows`](Self::add_rows) in parallel, with periodic cancellation checks.
    ///
    /// The chunks are fixed and summed in order, so the result is independent of the thread count.
    pub fn add_rows_in_parallel(
        &self,
        matrix: &DesignMatrix,
        task: usize,
        samples: &[WeightedSample],
        sums: &mut [f64],
        monitor: &ProgressMonitor,
    ) -> Result<()> {
        monitor.check_cancelled()?;
        let Some(at_once) = (1_usize << 24).checked_div(sums.len()) else {
            return Ok(());
        };
        let rows = (8 * at_once).clamp(4 * BLOCK_SIZE, 32 * BLOCK_SIZE);
        if samples.len() <= rows {
            self.add_rows(matrix, task, samples, sums);
            return Ok(());
        }
        for samples in samples.chunks(rows * at_once.clamp(2, 64)) {
            monitor.check_cancelled()?;
            let pieces = samples.par_chunks(rows).map(|samples| {
                let mut piece = vec![0.0; sums.len()];
                self.add_rows(matrix, task, samples, &mut piece);
                piece
            });
            for piece in pieces.collect::<Vec<_>>() {
                add_elementwise(sums, &piece);
            }
        }
        Ok(())
    }
}

/// Adds `rows·rowsᵀ` to the lower triangle of `gram`, or replaces it.
fn add_gram(gram: &mut Mat<f32>, rows: MatRef<f32>, how: Accum) {
    let (whole, lower) = (BlockStructure::Rectangular, BlockStructure::TriangularLower);
    let columns = rows.transpose();
    matmul(gram, lower, how, rows, whole, columns, whole, 1.0, Par::Seq);
}

/// A penalised least-squares system.
pub(super) struct FactorisedSystem {
    /// The Cholesky factorisation of `ΦᵀΦ + penalty`.
    pub factor: Cholesky,
    /// `Φᵀr`.
    pub right_side: Mat<f64>,
}

/// Returns the system of the packed normal equations in `sums`, with `penalty` added.
pub(super) fn factorise_system(sums: &[f64], penalty: MatRef<f64>) -> FactorisedSystem {
    let size = penalty.nrows();
    let (mut matrix, mut rest) = (penalty.to_owned(), &sums[size..]);
    for column in 0..size {
        let values;
        (values, rest) = rest.split_at(size - column);
        matrix.col_as_slice_mut(column)[column..]
            .iter_mut()
            .zip(values)
            .for_each(|(sum, value)| *sum += value);
        // The sums were rounded to `f32`, which must not pass for evidence.
        matrix[(column, column)] += 2e-6 * values[0];
    }
    FactorisedSystem {
        factor: Cholesky::new(matrix.as_ref()),
        right_side: Mat::from_fn(size, 1, |index, _| sums[index]),
    }
}

/// Adds each of `values` to the corresponding entry of `sums`.
pub(super) fn add_elementwise(sums: &mut [f64], values: &[f64]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}
