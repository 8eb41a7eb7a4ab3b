//! SIMD kernels for the two passes over the gradients: the inner products and the weighted sum.
//!
//! Both accumulate in f64 for any input type. The square of an f32 gradient below 1e-19 underflows,
//! and an f32 sum over millions of parameters is too imprecise to distinguish parallel gradients
//! from nearly parallel ones.

use std::{array, ops::Range};

use fearless_simd::{Level, Simd, dispatch, prelude::*};
use rayon::prelude::*;

use crate::vector::add_scaled;

/// The number of columns per parallel chunk. Chunks are reduced in order, so the result does not
/// depend on the thread count.
const CHUNK_SIZE: usize = 1 << 16;
/// The number of columns per cache block. A block stays in cache while all its tiles are computed.
const BLOCK_SIZE: usize = 1 << 11;
/// The number of tasks per tile dimension: 9 accumulators and 6 operands fit in the 16 registers
/// of AVX2.
const TILE_SIZE: usize = 3;

/// The floating-point element type of a gradient.
pub trait Real: Copy + Send + Sync + Into<f64> + 'static {
    /// Rounds `value` to the nearest value of this type.
    fn from_f64(value: f64) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as Self
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }
}

/// Returns whether the kernels use rayon's thread pool for gradients of length `parameter_count`.
pub const fn is_parallel(parameter_count: usize) -> bool {
    parameter_count > 2 * CHUNK_SIZE
}

/// Returns the symmetric matrix of the inner products of `gradients`, in row-major order.
pub(crate) fn compute_inner_products<F: Real>(gradients: &[&[F]]) -> Vec<f64> {
    let task_count = gradients.len();
    let parameter_count = gradients.first().map_or(0, |row| row.len());
    assert!(
        gradients.iter().all(|row| row.len() == parameter_count),
        "each row of gradients must have {parameter_count} elements, got lengths {:?}",
        gradients.iter().map(|row| row.len()).collect::<Vec<_>>()
    );
    let level = Level::new();
    let compute_chunk = |column_range: Range<usize>| {
        let mut sums = vec![0.0; task_count * task_count];
        dispatch!(level, simd => accumulate_products(simd, gradients, column_range, &mut sums));
        sums
    };
    let mut sums = if is_parallel(parameter_count) {
        let chunks = Vec::from_iter(split_range(0..parameter_count, CHUNK_SIZE)).into_par_iter();
        let partial_sums: Vec<Vec<f64>> = chunks.with_max_len(4).map(compute_chunk).collect();
        let mut sums = vec![0.0; task_count * task_count];
        for partial_sum in &partial_sums {
            add_scaled(&mut sums, 1.0, partial_sum);
        }
        sums
    } else {
        compute_chunk(0..parameter_count)
    };
    for i in 0..task_count {
        for j in 0..i {
            sums[j * task_count + i] = sums[i * task_count + j];
        }
    }
    sums
}

/// Writes Σ `weights[t]` · `gradients[t]` to `output`.
///
/// # Panics
/// Panics unless there is one weight per gradient and every gradient has the length of `output`.
pub fn combine_gradients<F: Real>(gradients: &[&[F]], weights: &[f64], output: &mut [F]) {
    assert_eq!(
        gradients.len(),
        weights.len(),
        "weights must have one element per row of gradients"
    );
    assert!(
        gradients.iter().all(|row| row.len() == output.len()),
        "each row of gradients must have {} elements, as output does, got lengths {:?}",
        output.len(),
        gradients.iter().map(|row| row.len()).collect::<Vec<_>>()
    );
    let level = Level::new();
    let fill_chunk = |first_column_index: usize, chunk: &mut [F]| {
        dispatch!(level, simd => write_weighted_sum(
            simd, gradients, weights, first_column_index, chunk
        ));
    };
    if is_parallel(output.len()) {
        let chunks = output.par_chunks_mut(CHUNK_SIZE).enumerate();
        chunks.for_each(|(chunk_index, chunk)| fill_chunk(chunk_index * CHUNK_SIZE, chunk));
    } else {
        fill_chunk(0, output);
    }
}

/// Splits `range` into consecutive ranges of at most `max_length` elements.
#[inline(always)]
fn split_range(range: Range<usize>, max_length: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(max_length)
        .map(move |start| start..end.min(start + max_length))
}

/// Adds the inner products of `gradients` over `column_range` to the lower triangle of `sums`.
#[inline(always)]
fn accumulate_products<S: Simd, F: Real>(
    simd: S,
    gradients: &[&[F]],
    column_range: Range<usize>,
    sums: &mut [f64],
) {
    let task_count = gradients.len();
    for block in split_range(column_range, BLOCK_SIZE) {
        // A partial tile is padded with the last task, and the padding's sums are discarded.
        let get_operands = |first_task_index: usize| {
            array::from_fn(|k| {
                &gradients[(first_task_index + k).min(task_count - 1)][block.clone()]
            })
        };
        for left_task_range in split_range(0..task_count, TILE_SIZE) {
            for right_task_range in split_range(0..left_task_range.end, TILE_SIZE) {
                let (left, right) = (left_task_range.start, right_task_range.start);
                let tile = if right_task_range == left_task_range {
                    compute_tile::<S, F, true>(simd, get_operands(left), get_operands(left))
                } else {
                    compute_tile::<S, F, false>(simd, get_operands(left), get_operands(right))
                };
                for (i, products) in left_task_range.clone().zip(&tile) {
                    for (j, product) in (right..=i).zip(products) {
                        sums[i * task_count + j] += product.reduce_sum();
                    }
                }
            }
        }
    }
}

/// Returns the inner products of `left_rows` with `right_rows` as per-lane partial sums.
#[inline(always)]
fn compute_tile<S: Simd, F: Real, const IS_DIAGONAL: bool>(
    simd: S,
    left_rows: [&[F]; TILE_SIZE],
    right_rows: [&[F]; TILE_SIZE],
) -> [[S::f64s; TILE_SIZE]; TILE_SIZE] {
    let zero = S::f64s::splat(simd, 0.0);
    let mut sums = [[zero; TILE_SIZE]; TILE_SIZE];
    let (length, lane_count) = (left_rows[0].len(), S::f64s::LEN);
    macro_rules! accumulate_columns {
        ($load:ident, $column_range:expr) => {{
            let (mut left, mut right) = ([zero; TILE_SIZE], [zero; TILE_SIZE]);
            for k in 0..TILE_SIZE {
                left[k] = $load(simd, &left_rows[k][..length][$column_range]);
                right[k] = match IS_DIAGONAL {
                    true => left[k],
                    false => $load(simd, &right_rows[k][..length][$column_range]),
                };
            }
            for i in 0..TILE_SIZE {
                for j in 0..if IS_DIAGONAL { i + 1 } else { TILE_SIZE } {
                    sums[i][j] = left[i].mul_add(right[j], sums[i][j]);
                }
            }
        }};
    }
    for index in 0..length / lane_count {
        accumulate_columns!(load_vector, index * lane_count..(index + 1) * lane_count);
    }
    if length % lane_count > 0 {
        accumulate_columns!(load_padded_vector, length - length % lane_count..);
    }
    sums
}

#[inline(always)]
fn load_vector<S: Simd, F: Real>(simd: S, values: &[F]) -> S::f64s {
    S::f64s::from_fn(simd, |lane_index| values[lane_index].into())
}

#[inline(always)]
fn load_padded_vector<S: Simd, F: Real>(simd: S, values: &[F]) -> S::f64s {
    S::f64s::from_fn(simd, |lane_index| {
        values.get(lane_index).map_or(0.0, |&x| x.into())
    })
}

/// Fills `output` with the weighted sum of `gradients`, starting at `first_column_index`.
#[inline(always)]
fn write_weighted_sum<S: Simd, F: Real>(
    _: S,
    gradients: &[&[F]],
    weights: &[f64],
    first_column_index: usize,
    output: &mut [F],
) {
    // This many accumulators fit in registers, so the only memory reads are one sequential stream
    // per task.
    const ACCUMULATOR_COUNT: usize = 32;
    let (chunks, remainder) = output.as_chunks_mut::<ACCUMULATOR_COUNT>();
    let remainder_start = first_column_index + chunks.len() * ACCUMULATOR_COUNT;
    for (chunk_index, chunk) in chunks.iter_mut().enumerate() {
        let chunk_start = first_column_index + chunk_index * ACCUMULATOR_COUNT;
        sum_columns::<F, ACCUMULATOR_COUNT>(gradients, weights, chunk_start, chunk);
    }
    for (column_index, element) in (remainder_start..).zip(remainder) {
        sum_columns::<F, 1>(gradients, weights, column_index, array::from_mut(element));
    }
}

#[inline(always)]
fn sum_columns<F: Real, const N: usize>(
    gradients: &[&[F]],
    weights: &[f64],
    first_column_index: usize,
    output: &mut [F; N],
) {
    let mut sums = [0.0; N];
    for (gradient, weight) in gradients.iter().zip(weights) {
        let values = &gradient[first_column_index..first_column_index + N];
        for k in 0..N {
            sums[k] += weight * values[k].into();
        }
    }
    for k in 0..N {
        output[k] = F::from_f64(sums[k]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TASK_COUNT: usize = 7;
    const MAX_LENGTH: usize = 70;

    fn generate_entry(task_index: usize, column_index: usize) -> f32 {
        ((task_index * 5 + column_index * column_index) % 11) as f32 - 5.0
    }

    fn assert_kernels_are_exact(level: Level, length: usize) {
        let matrix: [[f32; MAX_LENGTH]; TASK_COUNT] =
            array::from_fn(|i| array::from_fn(|k| generate_entry(i, k)));
        let gradients = matrix.each_ref().map(|row| &row[..length]);
        let weights: [f64; TASK_COUNT] = array::from_fn(|i| i as f64);

        let mut sums = [0.0; TASK_COUNT * TASK_COUNT];
        dispatch!(level, simd => accumulate_products(simd, &gradients, 0..length, &mut sums));
        for i in 0..TASK_COUNT {
            for j in 0..=i {
                let expected: f32 = (0..length).map(|k| matrix[i][k] * matrix[j][k]).sum();
                assert_eq!(sums[i * TASK_COUNT + j], f64::from(expected), "{level:?}");
            }
        }

        let mut output = vec![f32::NAN; length];
        dispatch!(level, simd => write_weighted_sum(simd, &gradients, &weights, 0, &mut output));
        for (k, actual) in output.into_iter().enumerate() {
            let expected: f32 = (0..TASK_COUNT).map(|i| i as f32 * matrix[i][k]).sum();
            assert_eq!(actual, expected, "{level:?}");
        }
    }

    /// The integration tests exercise only the widest instruction set that the processor supports.
    #[test]
    fn every_instruction_set_is_exact_on_integers() {
        let levels = [
            Some(Level::baseline()),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx2().map(Level::Avx2),
        ];
        for level in levels.into_iter().flatten() {
            for length in 0..=MAX_LENGTH {
                assert_kernels_are_exact(level, length);
            }
        }
    }
}
