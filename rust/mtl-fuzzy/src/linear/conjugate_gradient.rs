//! Penalised least squares on few rows, by the conjugate gradient method.
//!
//! This solves `(ΦᵀWΦ + A)·δ = ΦᵀWr` like [`normal_equations`](super::normal_equations), but never
//! forms `ΦᵀWΦ`. That is much faster if there are few rows per parameter, as in one day of data.

use faer::{Col, Mat, Scale};

use super::normal_equations::{NormalEquationBuilder, flush_to_zero};
use crate::data::{DesignMatrix, WeightedSample};

const MAX_ITERATIONS: usize = 40;
/// The share of the first gradient's square at which the solver stops.
const TOLERANCE: f32 = 1e-4;

/// The design matrix `Φ`, stored as the activations and inputs whose products are its entries.
///
/// Coefficients and their gradients have shape (rules, terms).
pub(super) struct FactoredDesign {
    /// Shape (rules, rows).
    activations: Mat<f32>,
    /// Shape (terms, rows).
    inputs: Mat<f32>,
}

impl FactoredDesign {
    /// Evaluates the activations of `task` on `rows`.
    pub fn new(
        builder: &NormalEquationBuilder,
        matrix: &DesignMatrix,
        task: usize,
        rows: &[WeightedSample],
    ) -> Self {
        let (rules, terms) = (
            builder.consequents.slot_count,
            builder.consequents.term_count,
        );
        let [mut activations, mut inputs] = [rules, terms].map(|size| Mat::zeros(size, rows.len()));
        let mut at = 0;
        matrix.for_each_batch(builder.packed_rules(), task, rows, |pass, batch| {
            for row in 0..batch.len() {
                let column = activations.col_as_slice_mut(at).iter_mut();
                (column.zip(pass.activations(row)))
                    .for_each(|(out, &own)| *out = flush_to_zero(own));
                (inputs.col_as_slice_mut(at)).copy_from_slice(&pass.row(row)[..terms]);
                at += 1;
            }
        });
        Self {
            activations,
            inputs,
        }
    }

    /// Returns `Φ·coefficients`.
    pub fn predict(&self, coefficients: &Mat<f32>) -> Col<f32> {
        let values = coefficients * &self.inputs;
        Col::from_fn(values.ncols(), |row| {
            dot(values.col_as_slice(row), self.activations.col_as_slice(row))
        })
    }

    /// `ΦᵀW·values`.
    fn gradient(&self, weights: &[f32], values: &Col<f32>) -> Mat<f32> {
        let mut weighted = self.activations.clone();
        for (row, weight) in weights.iter().enumerate() {
            let value = weight * values[row];
            (weighted.col_as_slice_mut(row).iter_mut()).for_each(|each| *each *= value);
        }
        weighted * self.inputs.transpose()
    }

    /// Returns the step `δ`, where `apply_covariance` multiplies by `A⁻¹`.
    ///
    /// With `A⁻¹` as the preconditioner, `A` itself is never needed: its product with the search
    /// direction follows the same recurrence as that direction.
    pub fn solve(
        &self,
        weights: &[f32],
        residuals: &Col<f32>,
        apply_covariance: impl Fn(&Mat<f32>) -> Mat<f32>,
    ) -> Mat<f32> {
        let mut gradient = self.gradient(weights, residuals);
        // `penalty` is `A·direction`.
        let (mut direction, mut penalty) = (apply_covariance(&gradient), gradient.clone());
        let mut step = Mat::zeros(gradient.nrows(), gradient.ncols());
        let first = compute_inner_product(&gradient, &direction);
        let mut square = first;
        for _ in 0..MAX_ITERATIONS {
            let change = self.gradient(weights, &self.predict(&direction)) + &penalty;
            let length = square / compute_inner_product(&direction, &change);
            if !(length.is_finite() && square > TOLERANCE * first) {
                break;
            }
            step += &direction * Scale(length);
            gradient -= change * Scale(length);
            let next = apply_covariance(&gradient);
            let before = std::mem::replace(&mut square, compute_inner_product(&gradient, &next));
            direction = next + direction * Scale(square / before);
            penalty = &gradient + penalty * Scale(square / before);
        }
        step
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Returns the Frobenius inner product of `a` and `b`.
pub(super) fn compute_inner_product(a: &Mat<f32>, b: &Mat<f32>) -> f32 {
    (0..a.ncols())
        .map(|term| dot(a.col_as_slice(term), b.col_as_slice(term)))
        .sum()
}

#[cfg(test)]
mod tests {
    use faer::linalg::solvers::Solve;

    use super::*;

    const RULE_COUNT: usize = 3;
    const TERM_COUNT: usize = 4;
    const ROW_COUNT: usize = 20;
    const PARAMETER_COUNT: usize = RULE_COUNT * TERM_COUNT;

    /// Returns a deterministic, irregular value in `[-1, 1]`.
    fn generate_value(i: usize, j: usize) -> f32 {
        ((i * i + 3 * j * j + 7 * i * j + 1) as f32).sin()
    }

    #[test]
    fn solution_matches_dense_ridge_regression() {
        let design = FactoredDesign {
            activations: Mat::from_fn(RULE_COUNT, ROW_COUNT, |i, j| generate_value(i, j).abs()),
            inputs: Mat::from_fn(TERM_COUNT, ROW_COUNT, |i, j| generate_value(i + 5, j)),
        };
        let weights: Vec<_> = (0..ROW_COUNT).map(|row| 1.0 + (row % 3) as f32).collect();
        let residuals = Col::from_fn(ROW_COUNT, |row| generate_value(11, row));
        let penalties = Mat::from_fn(RULE_COUNT, TERM_COUNT, |_, term| 4.0 + term as f32);

        let step = design.solve(&weights, &residuals, |gradient| {
            Mat::from_fn(RULE_COUNT, TERM_COUNT, |rule, term| {
                gradient[(rule, term)] / penalties[(rule, term)]
            })
        });

        let split_index = |parameter: usize| (parameter % RULE_COUNT, parameter / RULE_COUNT);
        let weighted_design = Mat::from_fn(ROW_COUNT, PARAMETER_COUNT, |row, parameter| {
            let (rule, term) = split_index(parameter);
            weights[row].sqrt() * design.activations[(rule, row)] * design.inputs[(term, row)]
        });
        let weighted_residuals =
            Col::from_fn(ROW_COUNT, |row| weights[row].sqrt() * residuals[row]);
        let mut hessian = weighted_design.transpose() * &weighted_design;
        for parameter in 0..PARAMETER_COUNT {
            hessian[(parameter, parameter)] += penalties[split_index(parameter)];
        }
        let right_side = weighted_design.transpose() * weighted_residuals;
        let expected = hessian.partial_piv_lu().solve(&right_side);
        // The stopping rule bounds the gradient's `A⁻¹`-norm, which bounds the error's `A`-norm.
        let (mut squared_error, mut squared_initial_gradient) = (0.0, 0.0);
        for parameter in 0..PARAMETER_COUNT {
            let index = split_index(parameter);
            squared_error += penalties[index] * (step[index] - expected[parameter]).powi(2);
            squared_initial_gradient += right_side[parameter].powi(2) / penalties[index];
        }
        assert!(
            squared_error <= TOLERANCE * squared_initial_gradient,
            "got {step:?}, expected {expected:?}",
        );
    }
}
