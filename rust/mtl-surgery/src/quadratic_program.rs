//! The non-negative quadratic program that `mgda`, `cagrad`, `upgrad` and `dualproj` solve.

use crate::vector::{add_scaled, dot};

/// A gradient entry or pivot below this fraction of the terms of its sum is rounding error.
const ROUNDING_TOLERANCE: f64 = 1e-14;

/// Returns the x ≥ 0 that minimises ½ xᵀQx − bᵀx, by Lawson and Hanson's exact active-set method.
///
/// `q` must be positive semi-definite with a diagonal near 1, and `b` must lie in its range.
pub(crate) fn solve_nonnegative_qp(q: &[f64], b: &[f64]) -> Vec<f64> {
    let variable_count = b.len();
    let mut free_set = FreeSet::new(q, b);
    let mut x = vec![0.0; variable_count];
    let mut is_excluded = vec![false; variable_count];
    let mut negative_gradient = b.to_vec();
    // The method terminates in exact arithmetic. The limit prevents cycling from rounding error.
    for _ in 0..10 * variable_count {
        let threshold = ROUNDING_TOLERANCE * x.iter().sum::<f64>();
        let steepest_index = (0..variable_count)
            .filter(|&i| x[i] == 0.0 && !is_excluded[i] && negative_gradient[i] > threshold)
            .max_by(|&i, &j| {
                let ordering = negative_gradient[i].total_cmp(&negative_gradient[j]);
                ordering.then(j.cmp(&i))
            });
        let Some(entering_index) = steepest_index else {
            break;
        };
        if free_set.try_add_variable(entering_index) {
            free_set.move_to_minimum(&mut x);
        }
        if x[entering_index] == 0.0 {
            is_excluded[entering_index] = true;
            continue;
        }
        is_excluded.fill(false);
        negative_gradient.copy_from_slice(b);
        for &i in &free_set.indices {
            add_scaled(
                &mut negative_gradient,
                -x[i],
                &q[i * variable_count..][..variable_count],
            );
        }
    }
    x
}

/// The variables that are not fixed at zero, with the Cholesky factor L of their block of Q.
///
/// The factor is extended one row at a time, which reduces a solve from O(n⁴) to O(n³).
struct FreeSet<'a> {
    q: &'a [f64],
    b: &'a [f64],
    indices: Vec<usize>,
    /// L in packed row-major storage.
    cholesky: Vec<f64>,
    /// The result L⁻¹ b of forward substitution.
    forward_solution: Vec<f64>,
}

/// Returns the offset of a row in a packed lower-triangular matrix.
const fn get_row_offset(row_index: usize) -> usize {
    row_index * (row_index + 1) / 2
}

impl<'a> FreeSet<'a> {
    fn new(q: &'a [f64], b: &'a [f64]) -> Self {
        Self {
            q,
            b,
            indices: Vec::with_capacity(b.len()),
            cholesky: Vec::with_capacity(get_row_offset(b.len())),
            forward_solution: Vec::with_capacity(b.len()),
        }
    }

    /// Adds variable `i`, or returns false if its column depends linearly on the free columns.
    fn try_add_variable(&mut self, i: usize) -> bool {
        let column = &self.q[i * self.b.len()..];
        let offset = self.cholesky.len();
        for (k, &j) in self.indices.iter().enumerate() {
            let row = &self.cholesky[get_row_offset(k)..get_row_offset(k + 1)];
            let entry = (column[j] - dot(&row[..k], &self.cholesky[offset..])) * row[k].recip();
            self.cholesky.push(entry);
        }
        let new_row = &self.cholesky[offset..];
        let pivot = column[i] - dot(new_row, new_row);
        if pivot <= ROUNDING_TOLERANCE {
            self.cholesky.truncate(offset);
            return false;
        }
        self.forward_solution
            .push((self.b[i] - dot(new_row, &self.forward_solution)) / pivot.sqrt());
        self.cholesky.push(pivot.sqrt());
        self.indices.push(i);
        true
    }

    /// Returns the minimiser over the free variables without the non-negativity constraint.
    fn solve_unconstrained(&self) -> Vec<f64> {
        let mut solution = self.forward_solution.clone();
        for k in (0..solution.len()).rev() {
            let row = &self.cholesky[get_row_offset(k)..get_row_offset(k + 1)];
            let value = solution[k] * row[k].recip();
            add_scaled(&mut solution[..k], -value, row);
            solution[k] = value;
        }
        solution
    }

    /// Moves `x` to the minimiser over the free set, and removes each variable that reaches zero.
    fn move_to_minimum(&mut self, x: &mut [f64]) {
        loop {
            let minimiser = self.solve_unconstrained();
            let targets = self.indices.iter().copied().zip(minimiser.iter().copied());
            let blocking_constraint = targets
                .clone()
                .enumerate()
                .filter(|&(_, (_, target))| target <= 0.0)
                .map(|(k, (i, target))| (k, x[i] / (x[i] - target).max(f64::MIN_POSITIVE)))
                .min_by(|(_, left), (_, right)| left.total_cmp(right));
            let Some((blocking_index, step_size)) = blocking_constraint else {
                targets.for_each(|(i, target)| x[i] = target);
                return;
            };
            targets.for_each(|(i, target)| x[i] = (x[i] + step_size * (target - x[i])).max(0.0));

            // Removing a variable invalidates the later rows of L, so they are recomputed.
            let removed_indices = self.indices.split_off(blocking_index);
            self.cholesky.truncate(get_row_offset(blocking_index));
            self.forward_solution.truncate(blocking_index);
            for &i in &removed_indices {
                if i == removed_indices[0] || !self.try_add_variable(i) {
                    x[i] = 0.0;
                }
            }
        }
    }
}
