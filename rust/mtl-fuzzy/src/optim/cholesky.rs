//! A single-threaded solver for symmetric positive definite systems.

use faer::linalg::solvers::{DenseSolveCore, Llt, Solve};
use faer::{Mat, MatRef, Side};

/// The relative amounts that are added to the diagonal, in turn, until factorisation succeeds.
const RELATIVE_JITTERS: [f64; 5] = [1e-9, 1e-6, 1e-3, 1.0, 1e3];

/// The Cholesky factorisation of a symmetric matrix `A`.
pub(crate) struct Cholesky(Llt<f64>);

impl Cholesky {
    /// Returns the factorisation of `matrix`, of which only the lower triangle is read.
    ///
    /// If `matrix` is numerically singular, jitter is added to its diagonal. This acts as a ridge
    /// penalty, which shrinks the solution only in directions that the data does not determine.
    pub fn new(matrix: MatRef<f64>) -> Self {
        let dimension = matrix.nrows();
        let factorise_with_jitter = |relative_jitter: f64| {
            let mut regularised_matrix = matrix.to_owned();
            for i in 0..dimension {
                regularised_matrix[(i, i)] += relative_jitter * matrix[(i, i)].abs() + 1e-100;
            }
            regularised_matrix.llt(Side::Lower).ok()
        };
        let factorisation = matrix
            .llt(Side::Lower)
            .ok()
            .or_else(|| RELATIVE_JITTERS.into_iter().find_map(factorise_with_jitter));
        // Only a non-finite matrix needs the fallback, and validation then rejects the model.
        Self(
            factorisation
                .unwrap_or_else(|| Self::new(Mat::identity(dimension, dimension).as_ref()).0),
        )
    }

    /// Returns `A⁻¹ · rhs`.
    pub fn solve(&self, rhs: MatRef<f64>) -> Mat<f64> {
        self.0.solve(rhs)
    }

    /// Returns `A⁻¹`.
    pub fn inverse(&self) -> Mat<f64> {
        self.0.inverse()
    }

    /// Returns `ln det A`.
    pub fn log_determinant(&self) -> f64 {
        self.0
            .L()
            .diagonal()
            .column_vector()
            .iter()
            .map(|diagonal_entry| 2.0 * diagonal_entry.ln())
            .sum()
    }
}
