//! Level-1 BLAS operations on vectors with one entry per task.

pub(crate) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(x, y)| x * y).sum()
}

/// Computes `sums` += `factor` · `values`.
pub(crate) fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    sums.iter_mut()
        .zip(values)
        .for_each(|(sum, value)| *sum += factor * value);
}

pub(crate) fn scale_in_place(values: &mut [f64], factor: f64) {
    values.iter_mut().for_each(|value| *value *= factor);
}
