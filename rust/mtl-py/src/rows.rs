//! Zero-copy access to the features and units of a batch, from Polars columns or NumPy arrays.

use mtl_fuzzy::{ColumnSource, InputRows, UnitSource, slice_with_prefetch};
use ndarray::ArrayView1;
use numpy::{PyArray1, PyArray2, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::arrow::{ArrowColumn, ArrowTable};
use crate::labels::{LabelIndex, map_keys};
use crate::to_mtl_error;

enum FeatureStorage {
    Float32(Py<PyArray2<f32>>),
    Float64(Py<PyArray2<f64>>),
    Arrow(ArrowTable),
}

enum UnitStorage {
    /// The unit index of every row.
    Constant(u32),
    /// A one-dimensional array of any integer dtype.
    Integer {
        labels: Py<PyUntypedArray>,
        label_index: Py<LabelIndex>,
    },
    /// A NumPy string array, viewed as one row of code points per label.
    Utf32 {
        labels: Py<PyArray2<u32>>,
        label_index: Py<LabelIndex>,
    },
    Arrow(ArrowColumn<u32>),
}

/// Rows of features, and the unit of each row.
#[pyclass(frozen, module = "mtl._native")]
pub struct FeatureBatch {
    features: FeatureStorage,
    units: UnitStorage,
}

#[pymethods]
impl FeatureBatch {
    #[new]
    #[pyo3(signature = (features, units, label_index=None, level_indices=Vec::new()))]
    fn new(
        features: &Bound<'_, PyAny>,
        units: &Bound<'_, PyAny>,
        label_index: Option<Py<LabelIndex>>,
        level_indices: Vec<Option<Py<LabelIndex>>>,
    ) -> PyResult<Self> {
        let features = if let Ok(array) = features.cast() {
            FeatureStorage::Float32(Bound::clone(array).unbind())
        } else if let Ok(array) = features.cast() {
            FeatureStorage::Float64(Bound::clone(array).unbind())
        } else {
            let columns = features.extract::<Vec<_>>()?;
            FeatureStorage::Arrow(ArrowTable::from_series(&columns, &level_indices)?)
        };
        let units = match label_index {
            None => UnitStorage::Constant(units.extract()?),
            Some(label_index) => {
                if let Ok(array) = units.cast() {
                    UnitStorage::Utf32 {
                        labels: Bound::clone(array).unbind(),
                        label_index,
                    }
                } else if let Ok(array) = units.cast() {
                    UnitStorage::Integer {
                        labels: Bound::clone(array).unbind(),
                        label_index,
                    }
                } else {
                    UnitStorage::Arrow(ArrowColumn::from_labels(units, &label_index)?)
                }
            }
        };
        Ok(Self { features, units })
    }
}

impl FeatureBatch {
    /// Returns whether the features are a float32 array, for which predictions are float32 too.
    pub fn is_float32(&self) -> bool {
        matches!(self.features, FeatureStorage::Float32(_))
    }

    /// Borrows the batch as [`InputRows`] for the duration of `callback`, and returns its result.
    pub fn borrow_rows<T>(
        &self,
        py: Python<'_>,
        callback: impl FnOnce(InputRows) -> PyResult<T>,
    ) -> PyResult<T> {
        let call_with_features = |features: &dyn ColumnSource| {
            let call_with_units = |units: &dyn UnitSource, label_count: usize| {
                let (row_count, _) = features.shape();
                if label_count != row_count {
                    return Err(to_mtl_error(format!(
                        "unit has {label_count} labels, expected {row_count}. Pass one label, or \
                         one label per row"
                    )));
                }
                callback(InputRows { features, units })
            };
            match &self.units {
                UnitStorage::Constant(unit_index) => {
                    call_with_units(unit_index, features.shape().0)
                }
                UnitStorage::Arrow(column) => call_with_units(column, column.len()),
                UnitStorage::Integer {
                    labels,
                    label_index,
                } => {
                    macro_rules! dispatch_dtype {
                        ($($integer:ty),*) => {$(
                            if let Ok(array) = labels.bind(py).cast::<PyArray1<$integer>>() {
                                let array = array.try_readonly()?;
                                let units = IntegerUnits {
                                    labels: array.as_array(),
                                    label_index: label_index.get(),
                                };
                                return call_with_units(&units, array.len());
                            }
                        )*};
                    }
                    dispatch_dtype!(i64, i32, i16, i8, u64, u32, u16, u8);
                    let array = labels.bind(py);
                    Err(to_mtl_error(format!(
                        "unit must be a 1-dimensional integer array, got a {}-dimensional {} array",
                        array.ndim(),
                        array.dtype()
                    )))
                }
                UnitStorage::Utf32 {
                    labels,
                    label_index,
                } => {
                    let array = labels.bind(py).try_readonly()?;
                    let units = Utf32Units {
                        code_points: array.as_slice()?,
                        label_len: array.shape()[1].max(1),
                        label_index: label_index.get(),
                    };
                    call_with_units(&units, array.shape()[0])
                }
            }
        };
        match &self.features {
            FeatureStorage::Float32(array) => {
                call_with_features(&array.bind(py).try_readonly()?.as_array())
            }
            FeatureStorage::Float64(array) => {
                call_with_features(&array.bind(py).try_readonly()?.as_array())
            }
            FeatureStorage::Arrow(table) => call_with_features(table),
        }
    }
}

/// Unit labels in a NumPy integer array, which may be strided.
struct IntegerUnits<'a, T> {
    labels: ArrayView1<'a, T>,
    label_index: &'a LabelIndex,
}

impl<T: Copy + PartialEq + Sync + Into<i128>> UnitSource for IntegerUnits<'_, T> {
    fn read_unit_indices(&self, first_row_index: usize, unit_indices: &mut [u32]) {
        let row_range = first_row_index..first_row_index + unit_indices.len();
        let get_index = |label: T| self.label_index.get_integer_index(label.into());
        match self.labels.as_slice() {
            Some(labels) => map_keys(
                slice_with_prefetch(labels, row_range),
                unit_indices,
                get_index,
            ),
            None => row_range
                .zip(unit_indices)
                .for_each(|(row_index, unit_index)| {
                    *unit_index = get_index(self.labels[row_index])
                }),
        }
    }
}

/// Unit labels in a NumPy string array, each padded to `label_len` code points.
struct Utf32Units<'a> {
    code_points: &'a [u32],
    label_len: usize,
    label_index: &'a LabelIndex,
}

impl UnitSource for Utf32Units<'_> {
    fn read_unit_indices(&self, first_row_index: usize, unit_indices: &mut [u32]) {
        let Self {
            code_points,
            label_len,
            label_index,
        } = *self;
        let end = first_row_index + unit_indices.len();
        let block = slice_with_prefetch(code_points, first_row_index * label_len..end * label_len);
        // All labels are equal if and only if the block equals itself shifted by one label.
        if block.len() >= label_len && block[label_len..] == block[..block.len() - label_len] {
            return unit_indices.fill(label_index.get_utf32_index(&block[..label_len]));
        }
        for (unit_index, label) in unit_indices.iter_mut().zip(block.chunks_exact(label_len)) {
            *unit_index = label_index.get_utf32_index(label);
        }
    }
}
