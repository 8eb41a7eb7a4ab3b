//! The Gram matrix of the task gradients.

use ndarray::ArrayView2;

use crate::{Error, Real, kernels};

/// The inner product of every pair of task gradients, in f64.
#[derive(Debug, Clone, PartialEq)]
pub struct GramMatrix {
    task_count: usize,
    inner_products: Vec<f64>,
}

impl GramMatrix {
    /// Computes the Gram matrix of `gradients`, which has shape (tasks, parameters).
    ///
    /// The result does not depend on the thread count.
    pub fn new<F: Real>(gradients: ArrayView2<'_, F>) -> Self {
        let gradients = gradients.as_standard_layout();
        let rows: Vec<&[F]> = gradients
            .outer_iter()
            .filter_map(|row| row.to_slice())
            .collect();
        Self::from_rows(&rows)
    }

    /// Computes the Gram matrix from one gradient slice per task.
    ///
    /// # Panics
    /// Panics if the slices differ in length.
    pub fn from_rows<F: Real>(gradients: &[&[F]]) -> Self {
        Self {
            task_count: gradients.len(),
            inner_products: kernels::compute_inner_products(gradients),
        }
    }

    /// Copies a precomputed Gram matrix, such as one from a GPU. Only the lower triangle is read.
    pub fn from_matrix(matrix: ArrayView2<'_, f64>) -> Result<Self, Error> {
        let (row_count, column_count) = matrix.dim();
        (row_count == column_count).ok_or(Error::NotSquare {
            row_count,
            column_count,
        })?;
        let inner_products = matrix
            .indexed_iter()
            .map(|((i, j), _)| matrix[[i.max(j), i.min(j)]])
            .collect();
        Ok(Self {
            task_count: row_count,
            inner_products,
        })
    }

    /// Returns the number of tasks.
    pub fn task_count(&self) -> usize {
        self.task_count
    }

    /// Returns the inner product of the gradients of tasks `i` and `j`.
    #[inline]
    pub fn get(&self, i: usize, j: usize) -> f64 {
        self.inner_products[i * self.task_count + j]
    }

    /// Returns the matrix in row-major order.
    pub fn as_slice(&self) -> &[f64] {
        &self.inner_products
    }

    /// Returns whether any pair of gradients has a negative inner product.
    pub fn has_conflict(&self) -> bool {
        self.inner_products.iter().any(|&product| product < 0.0)
    }

    /// Returns the mean cosine over all pairs of non-zero gradients, or 1 if there is no such pair.
    pub fn compute_mean_cosine(&self) -> f64 {
        struct NonzeroGradient {
            index: usize,
            inverse_norm: f64,
        }

        let mut visited: Vec<NonzeroGradient> = Vec::with_capacity(self.task_count);
        let (mut cosine_sum, mut pair_count) = (0.0, 0);
        for index in (0..self.task_count).filter(|&i| self.get(i, i) > 0.0) {
            let inverse_norm = self.get(index, index).sqrt().recip();
            let projections = visited
                .iter()
                .map(|other| self.get(index, other.index) * other.inverse_norm);
            cosine_sum += projections.sum::<f64>() * inverse_norm;
            pair_count += visited.len();
            visited.push(NonzeroGradient {
                index,
                inverse_norm,
            });
        }
        match pair_count {
            0 => 1.0,
            _ => (cosine_sum / pair_count as f64).clamp(-1.0, 1.0),
        }
    }

    /// Returns an error that names the first task whose gradient is not finite, if there is one.
    pub fn check_finite(&self) -> Result<(), Error> {
        let is_non_finite = |product: &f64| !product.is_finite();
        let Some(entry_index) = self.inner_products.iter().position(is_non_finite) else {
            return Ok(());
        };
        // A non-finite gradient affects its entire row and column, so the diagonal identifies it.
        let task_index = (0..self.task_count)
            .find(|&i| !self.get(i, i).is_finite())
            .unwrap_or(entry_index / self.task_count);
        Err(Error::NonFiniteGradient { task_index })
    }
}
