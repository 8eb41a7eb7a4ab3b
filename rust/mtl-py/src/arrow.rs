//! Zero-copy access to Polars columns through the Arrow C stream interface.

use std::iter::repeat;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::ffi_stream::ArrayStreamReader;
use arrow_array::types::{Decimal128Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, PrimitiveArray, downcast_integer_array};
use arrow_schema::DataType;
use mtl_fuzzy::{
    BLOCK_SIZE, ColumnBlock, ColumnSource, MISSING_UNIT, UNKNOWN_LEVEL, UNKNOWN_UNIT, UnitSource,
    slice_with_prefetch,
};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::labels::{LabelIndex, map_keys};
use crate::to_mtl_error;

/// Converts a range of a chunk's rows into an output slice, ignoring the validity bitmap.
///
/// The closure is specialised to the chunk's data type, so the type is not matched for each block.
type ChunkReader<T> = Box<dyn Fn(Range<usize>, &mut [T]) + Send + Sync>;

/// One contiguous Arrow array of a column.
struct Chunk<T> {
    /// The chunk's row indices in the column.
    row_range: Range<usize>,
    /// The array, or `None` if it has no nulls.
    nullable_array: Option<ArrayRef>,
    reader: ChunkReader<T>,
}

/// A chunked Polars column whose values are read as `T`.
pub struct ArrowColumn<T> {
    chunks: Vec<Chunk<T>>,
}

impl<T: Copy> ArrowColumn<T> {
    /// Borrows the buffers of `series`. `build_reader` returns `None` for an unsupported data type.
    ///
    /// Each series is imported separately, because Polars may copy a data frame's columns to align
    /// their chunks.
    fn import_series(
        series: &Bound<'_, PyAny>,
        expected_types: &str,
        build_reader: impl Fn(&dyn Array) -> Option<ChunkReader<T>>,
    ) -> PyResult<Self> {
        let method_name = pyo3::intern!(series.py(), "__arrow_c_stream__");
        let capsule = series.call_method0(method_name)?.cast_into::<PyCapsule>()?;
        let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: A capsule with this name holds a valid `ArrowArrayStream`. `from_raw` moves the
        // stream out and marks the original as released, as the protocol requires of a consumer.
        #[allow(unsafe_code)]
        let arrays = unsafe { ArrayStreamReader::from_raw(stream.as_ptr().cast()) };
        let mut column = Self { chunks: Vec::new() };
        for array in arrays.map_err(to_mtl_error)? {
            let array = array.map_err(to_mtl_error)?;
            let reader = build_reader(&array).ok_or_else(|| {
                to_mtl_error(format!(
                    "column has Arrow type {}, expected {expected_types}",
                    array.data_type()
                ))
            })?;
            column.chunks.push(Chunk {
                row_range: column.len()..column.len() + array.len(),
                reader,
                nullable_array: (array.null_count() > 0).then_some(array),
            });
        }
        Ok(column)
    }

    pub fn len(&self) -> usize {
        self.chunks.last().map_or(0, |chunk| chunk.row_range.end)
    }

    /// Fills `output` with the values from `row_index` on, and writes `null_value` for each null.
    fn read_values(&self, mut row_index: usize, mut output: &mut [T], null_value: T) {
        let first_chunk_index = self
            .chunks
            .partition_point(|chunk| chunk.row_range.end <= row_index);
        for chunk in &self.chunks[first_chunk_index..] {
            let start = row_index - chunk.row_range.start;
            let row_count = output.len().min(chunk.row_range.end - row_index);
            let chunk_output;
            (chunk_output, output) = output.split_at_mut(row_count);
            (chunk.reader)(start..start + row_count, chunk_output);
            if let Some(validity) = chunk
                .nullable_array
                .as_ref()
                .and_then(|array| array.nulls())
            {
                let words = validity
                    .buffer()
                    .bit_chunks(validity.offset() + start, row_count);
                for (valid_bits, values) in words.iter_padded().zip(chunk_output.chunks_mut(64)) {
                    let mut null_bits = !valid_bits & (u64::MAX >> (64 - values.len()));
                    while null_bits != 0 {
                        values[null_bits.trailing_zeros() as usize] = null_value;
                        null_bits &= null_bits - 1;
                    }
                }
            }
            row_index += row_count;
            if output.is_empty() {
                break;
            }
        }
    }
}

const NUMERIC_TYPES: &str = "a float, integer, decimal or Boolean type";
const LABEL_TYPES: &str = "a string view, dictionary or integer type";

impl ArrowColumn<u32> {
    /// Borrows a series of string or integer labels, which are read as their indices.
    pub fn from_labels(series: &Bound<'_, PyAny>, label_index: &Py<LabelIndex>) -> PyResult<Self> {
        Self::import_series(series, LABEL_TYPES, |array| {
            build_label_reader(array, label_index.clone_ref(series.py()))
        })
    }
}

impl UnitSource for ArrowColumn<u32> {
    fn read_unit_indices(&self, first_row_index: usize, unit_indices: &mut [u32]) {
        self.read_values(first_row_index, unit_indices, MISSING_UNIT);
    }
}

/// Returns a reader that applies `convert_value` to each element of `array`.
fn build_primitive_reader<P: ArrowPrimitiveType, T>(
    array: &PrimitiveArray<P>,
    convert_value: impl Fn(P::Native) -> T + Send + Sync + 'static,
) -> ChunkReader<T> {
    let values = array.values().clone();
    Box::new(move |row_range, output| {
        for (element, &value) in output
            .iter_mut()
            .zip(slice_with_prefetch(&values, row_range))
        {
            *element = convert_value(value);
        }
    })
}

/// Returns a reader of a numeric or Boolean array.
fn build_numeric_reader(array: &dyn Array) -> Option<ChunkReader<f64>> {
    Some(match *array.data_type() {
        DataType::Float64 => {
            let values = array.as_primitive::<Float64Type>().values().clone();
            Box::new(move |row_range, output| {
                output.copy_from_slice(slice_with_prefetch(&values, row_range));
            })
        }
        DataType::Float32 => build_primitive_reader(array.as_primitive::<Float32Type>(), f64::from),
        DataType::Decimal128(_, scale) => {
            let divisor = 10_f64.powi(scale.into());
            build_primitive_reader(array.as_primitive::<Decimal128Type>(), move |value| {
                value as f64 / divisor
            })
        }
        DataType::Boolean => {
            let booleans = array.as_boolean().clone();
            Box::new(move |row_range, output| {
                row_range
                    .zip(output)
                    .for_each(|(row_index, element)| *element = booleans.value(row_index).into());
            })
        }
        _ => downcast_integer_array!(
            array => build_primitive_reader(array, |value| value as f64),
            _ => return None,
        ),
    })
}

/// Returns a reader that maps string, dictionary-encoded or integer labels to their indices.
fn build_label_reader(array: &dyn Array, label_index: Py<LabelIndex>) -> Option<ChunkReader<u32>> {
    if let Some(labels) = array.as_string_view_opt().cloned() {
        return Some(Box::new(move |row_range, output| {
            label_index
                .get()
                .map_string_views(&labels, row_range, output);
        }));
    }
    if let Some(dictionary) = array.as_any_dictionary_opt() {
        let keys = dictionary.keys();
        let labels = dictionary.values().as_string_view_opt()?;
        let mut indices = vec![MISSING_UNIT; labels.len()];
        label_index
            .get()
            .map_string_views(labels, 0..labels.len(), &mut indices);
        // The key of a null is undefined, so it may be out of bounds.
        let get_index = move |key: usize| indices.get(key).copied().unwrap_or(MISSING_UNIT);
        return downcast_integer_array!(
            keys => Some(build_primitive_reader(keys, move |key| get_index(key as usize))),
            _ => None,
        );
    }
    downcast_integer_array!(
        array => {
            let labels = array.values().clone();
            Some(Box::new(move |row_range, output| {
                map_keys(slice_with_prefetch(&labels, row_range), output, |label| {
                    label_index.get().get_integer_index(label.into())
                });
            }))
        },
        _ => None,
    )
}

/// Returns a reader of a categorical feature in the encoder's format: the level index as a float,
/// NaN for a missing label, or `UNKNOWN_LEVEL`.
fn build_level_reader(array: &dyn Array, label_index: Py<LabelIndex>) -> Option<ChunkReader<f64>> {
    let label_reader = build_label_reader(array, label_index)?;
    Some(Box::new(move |row_range, output| {
        let mut level_indices = [0; BLOCK_SIZE];
        label_reader(row_range, &mut level_indices[..output.len()]);
        for (element, level_index) in output.iter_mut().zip(level_indices) {
            *element = match level_index {
                MISSING_UNIT => f64::NAN,
                UNKNOWN_UNIT => UNKNOWN_LEVEL,
                _ => level_index.into(),
            };
        }
    }))
}

/// Columns of equal length whose values are read as `f64`.
pub struct ArrowTable {
    columns: Vec<ArrowColumn<f64>>,
}

impl ArrowTable {
    /// Borrows `columns`, which are Polars series.
    ///
    /// `level_indices` has `Some` for each categorical column. Columns past its end are numeric.
    pub fn from_series(
        columns: &[Bound<'_, PyAny>],
        level_indices: &[Option<Py<LabelIndex>>],
    ) -> PyResult<Self> {
        let columns = columns
            .iter()
            .zip(level_indices.iter().chain(repeat(&None)))
            .map(|(series, label_index)| match label_index {
                None => ArrowColumn::import_series(series, NUMERIC_TYPES, build_numeric_reader),
                Some(label_index) => ArrowColumn::import_series(series, LABEL_TYPES, |array| {
                    build_level_reader(array, label_index.clone_ref(series.py()))
                }),
            })
            .collect::<PyResult<_>>()?;
        Ok(Self { columns })
    }
}

impl ColumnSource for ArrowTable {
    fn shape(&self) -> (usize, usize) {
        let row_count = self.columns.iter().map(ArrowColumn::len).min().unwrap_or(0);
        (row_count, self.columns.len())
    }

    fn read_columns(
        &self,
        row_range: Range<usize>,
        first_column_index: usize,
        blocks: &mut [ColumnBlock],
    ) {
        for (column, block) in self.columns[first_column_index..].iter().zip(blocks) {
            column.read_values(row_range.start, &mut block[..row_range.len()], f64::NAN);
        }
    }
}
