//! Pseudo-inverses and matrix functions of a Gram matrix that may be singular.

use faer::linalg::solvers::Solve;
use faer::{MatMut, MatRef, Side};

use crate::Error;
use crate::vector::{add_scaled, dot};

/// An eigenvalue below this fraction of the largest is treated as zero. Rounding two parallel
/// gradients to f32 produces an eigenvalue of about 1e-15, whose inverse is only rounding error.
const RANK_TOLERANCE: f64 = 1e-12;

/// If every Cholesky pivot exceeds this value, the gradients are treated as linearly independent.
const MIN_CHOLESKY_PIVOT: f64 = 1e-3;

/// Returns the minimum-norm x that minimises ‖`cosines` · x − `rhs`‖.
pub(crate) fn solve_least_squares(cosines: &[f64], rhs: &[f64]) -> Result<Vec<f64>, Error> {
    let dimension = rhs.len();
    // The matrix typically has full rank, and Cholesky costs a tenth of an eigendecomposition.
    if let Ok(cholesky) =
        MatRef::from_column_major_slice(cosines, dimension, dimension).llt(Side::Lower)
        && (0..dimension).all(|k| cholesky.L()[(k, k)] > MIN_CHOLESKY_PIVOT)
    {
        let mut solution = rhs.to_vec();
        cholesky.solve_in_place(MatMut::from_column_major_slice_mut(
            &mut solution,
            dimension,
            1,
        ));
        return Ok(solution);
    }
    Ok(
        Eigendecomposition::new(cosines, dimension, RANK_TOLERANCE)?
            .apply_function(f64::recip, rhs),
    )
}

struct Eigenpair {
    value: f64,
    vector: Vec<f64>,
}

/// The eigenpairs of a positive semi-definite matrix with non-zero eigenvalues, in ascending order.
pub(crate) struct Eigendecomposition(Vec<Eigenpair>);

impl Eigendecomposition {
    /// Decomposes `matrix`, and discards eigenvalues of at most `tolerance` times the largest.
    pub fn new(matrix: &[f64], dimension: usize, tolerance: f64) -> Result<Self, Error> {
        let decomposition = MatRef::from_column_major_slice(matrix, dimension, dimension)
            .self_adjoint_eigen(Side::Lower)
            .map_err(|_| Error::NoConvergence)?;
        let (eigenvalues, eigenvectors) = (decomposition.S(), decomposition.U());
        let pairs = (0..dimension)
            .filter(|&k| eigenvalues[k] > tolerance * eigenvalues[dimension - 1])
            .map(|k| Eigenpair {
                value: eigenvalues[k],
                vector: eigenvectors.col(k).iter().copied().collect(),
            });
        Ok(Self(pairs.collect()))
    }

    pub fn min_eigenvalue(&self) -> f64 {
        self.0.first().map_or(0.0, |pair| pair.value)
    }

    /// Returns V f(Λ) Vᵀ `vector`, where f is `function`.
    pub fn apply_function(&self, function: impl Fn(f64) -> f64, vector: &[f64]) -> Vec<f64> {
        // Drop components within rounding error, which a caller's normalisation would amplify.
        let threshold = RANK_TOLERANCE * dot(vector, vector).sqrt();
        let mut result = vec![0.0; vector.len()];
        for pair in &self.0 {
            let component = dot(&pair.vector, vector);
            if component.abs() > threshold {
                add_scaled(&mut result, function(pair.value) * component, &pair.vector);
            }
        }
        result
    }
}
