//! Traits for reading raw columns block by block, and their implementations for arrays.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use ndarray::ArrayView2;
use prefetch_index::prefetch_index;

use crate::kernel::{ROW_BLOCK_SIZE, dispatch_simd, transpose};

/// The number of rows per read. It equals the block size of the kernels, so that the memory latency
/// of the next block overlaps with the arithmetic on the current one.
pub const BLOCK_SIZE: usize = ROW_BLOCK_SIZE;

const CACHE_LINE_BYTES: usize = 64;
/// The maximum number of columns of a row-major array that are transposed together. It is half the
/// lane count of the widest vector, which halves the shuffles for narrow tables.
const MAX_TILE_WIDTH: usize = 8;

/// The unit index of a row whose unit is not in the model.
pub const UNKNOWN_UNIT: u32 = u32::MAX;
/// The unit index of a row whose unit is null.
pub const MISSING_UNIT: u32 = u32::MAX - 1;
/// The raw value of a categorical feature whose level is not in the model.
pub const UNKNOWN_LEVEL: f64 = -1.0;

/// The raw values of one column for one block of rows.
pub type ColumnBlock = [f64; BLOCK_SIZE];

/// Columns of raw values, which are read one block at a time to avoid copying the table.
///
/// A null is read as NaN, and a categorical value as the index of its level.
pub trait ColumnSource: Sync {
    /// Returns the row count and the column count.
    fn shape(&self) -> (usize, usize);

    /// Writes `row_count` rows, starting at `first_row_index`, to `columns`.
    fn read_rows(&self, first_row_index: usize, row_count: usize, columns: &mut [ColumnBlock]) {
        self.read_columns(first_row_index..first_row_index + row_count, 0, columns);
    }

    /// Writes `row_range` of `columns.len()` columns, starting at `first_column_index`, to
    /// `columns`.
    fn read_columns(
        &self,
        row_range: Range<usize>,
        first_column_index: usize,
        columns: &mut [ColumnBlock],
    );
}

/// The unit index of each row of a table.
pub trait UnitSource: Sync {
    /// Fills `unit_indices` with the units of consecutive rows, starting at `first_row_index`.
    fn read_unit_indices(&self, first_row_index: usize, unit_indices: &mut [u32]);
}

/// A single index assigns every row to the same unit.
impl UnitSource for u32 {
    fn read_unit_indices(&self, _: usize, unit_indices: &mut [u32]) {
        unit_indices.fill(*self);
    }
}

impl UnitSource for &[u32] {
    fn read_unit_indices(&self, first_row_index: usize, unit_indices: &mut [u32]) {
        unit_indices.copy_from_slice(slice_with_prefetch(
            self,
            first_row_index..first_row_index + unit_indices.len(),
        ));
    }
}

/// The raw features and the unit of each row.
#[derive(Clone, Copy)]
pub struct InputRows<'a> {
    /// One column for each feature of the encoder.
    pub features: &'a dyn ColumnSource,
    /// The unit index of each row.
    pub units: &'a dyn UnitSource,
}

/// Returns a copy of every column of `source`.
pub(crate) fn read_all_columns(source: &dyn ColumnSource) -> Vec<Vec<f64>> {
    let (row_count, column_count) = source.shape();
    let mut columns: Vec<_> = (0..column_count)
        .map(|_| Vec::with_capacity(row_count))
        .collect();
    let mut blocks = vec![[0.0; BLOCK_SIZE]; column_count];
    for first_row_index in (0..row_count).step_by(BLOCK_SIZE) {
        let block_len = BLOCK_SIZE.min(row_count - first_row_index);
        source.read_rows(first_row_index, block_len, &mut blocks);
        for (column, block) in columns.iter_mut().zip(&blocks) {
            column.extend_from_slice(&block[..block_len]);
        }
    }
    columns
}

/// Returns `&values[range]`, and prefetches the next range of the same length.
///
/// The next range is then loaded while the caller processes this one. The hardware prefetcher does
/// not achieve that, because it stops whenever the reads do.
#[inline(always)]
pub fn slice_with_prefetch<T>(values: &[T], range: Range<usize>) -> &[T] {
    prefetch_values(values, range.end, range.len());
    &values[range]
}

/// Prefetches `values[start..start + len]`. The range may extend beyond the end of the slice.
#[inline(always)]
fn prefetch_values<T>(values: &[T], start: usize, len: usize) {
    let values_per_line = (CACHE_LINE_BYTES / size_of::<T>()).max(1);
    for line_index in 0..len.div_ceil(values_per_line) {
        prefetch_index(values, start + (line_index + 1) * values_per_line - 1);
    }
}

/// The element type of a feature array: `f32` or `f64`.
trait FloatElement: Copy + Into<f64> {
    type Vector<S: Simd>: SimdBase<S, Element = Self>;

    /// Converts the lanes of `vector` to `f64` and writes them to `output`.
    fn store_as_f64<S: Simd>(vector: Self::Vector<S>, output: &mut [f64]);
}

impl FloatElement for f32 {
    type Vector<S: Simd> = S::f32s;

    #[inline(always)]
    fn store_as_f64<S: Simd>(vector: S::f32s, output: &mut [f64]) {
        let (low_half, high_half) = vector.widen();
        low_half.store_slice(&mut output[..S::f64s::LEN]);
        high_half.store_slice(&mut output[S::f64s::LEN..]);
    }
}

impl FloatElement for f64 {
    type Vector<S: Simd> = S::f64s;

    #[inline(always)]
    fn store_as_f64<S: Simd>(vector: S::f64s, output: &mut [f64]) {
        vector.store_slice(output);
    }
}

impl<T: FloatElement + Sync> ColumnSource for ArrayView2<'_, T> {
    fn shape(&self) -> (usize, usize) {
        self.dim()
    }

    fn read_columns(
        &self,
        row_range: Range<usize>,
        first_column_index: usize,
        columns: &mut [ColumnBlock],
    ) {
        dispatch_simd!(simd => read_array(simd, self, row_range, first_column_index, columns));
    }
}

/// Implements [`ColumnSource::read_columns`] for an array with arbitrary strides.
#[simd]
fn read_array<S: Simd, T: FloatElement>(
    simd: S,
    array: &ArrayView2<T>,
    row_range: Range<usize>,
    first_column_index: usize,
    columns: &mut [ColumnBlock],
) {
    let row_stride = array.ncols();
    let copied_row_count = match array.as_slice() {
        Some(values) => transpose_row_major(
            simd,
            &values[row_range.start * row_stride..],
            row_range.len(),
            row_stride,
            first_column_index,
            columns,
        ),
        None => 0,
    };
    if copied_row_count == row_range.len() {
        return;
    }
    let remaining_row_range = row_range.start + copied_row_count..row_range.end;
    for (column_offset, column) in columns.iter_mut().enumerate() {
        let source_column = array.column(first_column_index + column_offset);
        let outputs = column[copied_row_count..].iter_mut();
        match source_column.as_slice() {
            Some(values) => outputs
                .zip(slice_with_prefetch(values, remaining_row_range.clone()))
                .for_each(|(output, &value)| *output = value.into()),
            None => outputs
                .zip(remaining_row_range.clone())
                .for_each(|(output, row_index)| *output = source_column[row_index].into()),
        }
    }
}

/// Transposes up to `row_count` rows of the row-major `values` into `columns`, in tiles of one row
/// per vector lane. Returns the number of rows copied, which is a multiple of the lane count.
#[inline(always)]
fn transpose_row_major<S: Simd, T: FloatElement>(
    simd: S,
    values: &[T],
    row_count: usize,
    row_stride: usize,
    first_column_index: usize,
    columns: &mut [ColumnBlock],
) -> usize {
    let (lane_count, column_count) = (T::Vector::<S>::LEN, columns.len());
    let tile_width = MAX_TILE_WIDTH.min(lane_count);
    let mut first_row_index = 0;
    // A vector load may extend into the following rows. Those extra lanes are discarded, but they
    // must be in bounds.
    while first_row_index + lane_count <= row_count.min(BLOCK_SIZE)
        && (first_row_index + lane_count) * row_stride + lane_count <= values.len()
    {
        for (tile_index, tile_columns) in columns.chunks_mut(tile_width).enumerate() {
            // Prefetch the next block incrementally, because the processor drops most requests of
            // a long burst.
            prefetch_values(
                values,
                BLOCK_SIZE * (row_stride + first_column_index)
                    + first_row_index * column_count
                    + tile_index * tile_width * lane_count,
                tile_columns.len() * lane_count,
            );
            let tile_values = &values
                [first_row_index * row_stride + first_column_index + tile_index * tile_width..];
            let mut tile = [T::Vector::<S>::from_slice(simd, &tile_values[..lane_count]); 16];
            for row_offset in (1..lane_count).rev() {
                tile[row_offset] = T::Vector::<S>::from_slice(
                    simd,
                    &tile_values[row_offset * row_stride..][..lane_count],
                );
            }
            let transposed_tile = transpose(tile);
            for (column_offset, &vector) in transposed_tile[..tile_width].iter().enumerate() {
                if let Some(column) = tile_columns.get_mut(column_offset) {
                    T::store_as_f64::<S>(vector, &mut column[first_row_index..][..lane_count]);
                }
            }
        }
        first_row_index += lane_count;
    }
    first_row_index
}
