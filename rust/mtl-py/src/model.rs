//! Bindings of a fitted model: serialisation, parameters, predictions and explanations.

use std::collections::BTreeMap;

use mtl_fuzzy::{
    Encoder, FeatureEncoder, FeatureKind, InputRows, Model, OutputFloat, Parallelism,
    PredictOptions, PredictionBreakdown, Predictor, RuleContribution, ShapleyBackground,
    TargetScale, Tensor,
};
use numpy::{
    Element, IntoPyArray, PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray2, PyReadonlyArrayDyn,
    ToPyArray,
};
use pyo3::prelude::*;

use crate::prediction::{PredictionMode, allocate_output, build_diagnostics_record};
use crate::rows::FeatureBatch;
use crate::schema::Schema;
use crate::threads::{get_thread_pool, run_in_pool};
use crate::{RecordResult, to_mtl_error};

/// The maximum number of dimensions of a model's array. It must be checked before the conversion,
/// because NumPy allows more than 32 dimensions, on which the `numpy` crate panics.
const MAX_ARRAY_DIMENSIONS: usize = 4;

/// Returns the parameters of `encoder` as a Python `Encoding`.
pub fn build_encoding_record<'py>(py: Python<'py>, encoder: &Encoder) -> RecordResult<'py> {
    let collect_field = |get_field: fn(&FeatureEncoder) -> f64| {
        PyArray1::from_iter(py, encoder.features.iter().map(get_field))
    };
    build_record! { py, Encoding(
        low = collect_field(|feature| feature.valid_min),
        high = collect_field(|feature| feature.valid_max),
        typical_ranges = &encoder.typical_ranges,
        effects = encoder.target_encodings.to_pyarray(py),
        centre = collect_field(|feature| feature.centre),
        gain = collect_field(|feature| feature.scale_factor),
        knee = collect_field(|feature| feature.kind.knee().unwrap_or(0.0)),
    )}
}

/// Returns a row-major copy of `array`. `name` identifies the array in error messages.
fn extract_tensor(name: &str, array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let dimension_count: usize = array.getattr("ndim")?.extract()?;
    if dimension_count > MAX_ARRAY_DIMENSIONS {
        return Err(to_mtl_error(format!(
            "array {name} has {dimension_count} dimensions, expected at most {MAX_ARRAY_DIMENSIONS}"
        )));
    }
    if let Ok(array) = array.extract::<PyReadonlyArrayDyn<f32>>() {
        Ok(Tensor::F32(
            array.as_array().as_standard_layout().into_owned(),
        ))
    } else if let Ok(array) = array.extract::<PyReadonlyArrayDyn<f64>>() {
        Ok(Tensor::F64(
            array.as_array().as_standard_layout().into_owned(),
        ))
    } else {
        let dtype = array.getattr("dtype")?;
        Err(to_mtl_error(format!(
            "array {name} has dtype {dtype}, expected float32 or float64"
        )))
    }
}

/// A fitted encoder and network with their statistics. Columns and units are identified by index.
#[pyclass(frozen, module = "mtl._native")]
pub struct NativeModel {
    pub predictor: Predictor,
}

impl From<Model> for NativeModel {
    fn from(model: Model) -> Self {
        Self {
            predictor: Predictor::new(model),
        }
    }
}

#[pymethods]
impl NativeModel {
    #[new]
    fn new(py: Python<'_>, arrays: BTreeMap<String, Bound<'_, PyAny>>) -> PyResult<Self> {
        let tensors = arrays
            .into_iter()
            .map(|(name, array)| extract_tensor(&name, &array).map(|tensor| (name, tensor)))
            .collect::<PyResult<_>>()?;
        py.detach(|| Model::from_tensors(tensors).map(Self::from))
            .map_err(to_mtl_error)
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> (BTreeMap<String, Bound<'py, PyAny>>,) {
        (self.to_arrays(py),)
    }

    /// Returns the model's arrays, keyed by their names in a model file.
    fn to_arrays<'py>(&self, py: Python<'py>) -> BTreeMap<String, Bound<'py, PyAny>> {
        let tensors = self.predictor.model().to_tensors().into_iter();
        let arrays = tensors.map(|(name, tensor)| match tensor {
            Tensor::F32(array) => (name, array.into_pyarray(py).into_any()),
            Tensor::F64(array) => (name, array.into_pyarray(py).into_any()),
        });
        arrays.collect()
    }

    /// Returns whether the model has the feature kinds, unit count and target count of `schema`,
    /// and has variance components exactly if `has_fleet` is true.
    fn matches_schema(&self, schema: &Bound<'_, PyAny>, has_fleet: bool) -> PyResult<bool> {
        let model = self.predictor.model();
        let schema = Schema::from_python(schema)?;
        // The fit selects the log transform, so the schema declares such a feature as numeric.
        let declared_kinds = model
            .encoder
            .features
            .iter()
            .map(|feature| match feature.kind {
                FeatureKind::Logarithmic(_) => FeatureKind::Numeric,
                kind => kind,
            });
        Ok(declared_kinds.eq(schema.feature_kinds)
            && model.network.unit_count() == schema.unit_count
            && model.network.target_count() == schema.target_bounds.len()
            && model.variance_components.is_some() == has_fleet)
    }

    /// Returns a copy that uses `sentinels`, and whose valid ranges are extended to include each
    /// `(feature_index, value)` of `real_values`.
    fn with_sentinels(
        &self,
        sentinels: Vec<f64>,
        real_values: Vec<(usize, f64)>,
    ) -> PyResult<Self> {
        let mut model = self.predictor.model().clone();
        model.encoder.sentinels = sentinels;
        for (feature_index, value) in real_values {
            model.encoder.extend_valid_range(feature_index, value);
        }
        model.validate().map_err(to_mtl_error)?;
        Ok(model.into())
    }

    /// Returns a copy in which, for each `(feature_index, source_index)` of `index_pairs`, the
    /// feature has the valid range and the typical range of the source feature.
    fn with_copied_ranges(&self, index_pairs: Vec<(usize, usize)>) -> PyResult<Self> {
        let mut model = self.predictor.model().clone();
        let Encoder {
            features,
            typical_ranges,
            ..
        } = &mut model.encoder;
        for (feature_index, source_index) in index_pairs {
            let max_index = feature_index.max(source_index);
            if max_index >= features.len() {
                return Err(to_mtl_error(format!(
                    "index_pairs has feature index {max_index}, expected less than {}",
                    features.len()
                )));
            }
            features[feature_index].valid_min = features[source_index].valid_min;
            features[feature_index].valid_max = features[source_index].valid_max;
            typical_ranges[feature_index] = typical_ranges[source_index];
        }
        model.validate().map_err(to_mtl_error)?;
        Ok(model.into())
    }

    /// Returns the sampling interval of the residual model, or `None` if there is no such model.
    fn get_sampling_interval(&self) -> Option<f64> {
        let residual_model = self.predictor.model().residual_model.as_ref()?;
        Some(residual_model.sampling_interval())
    }

    /// Returns the encoder's parameters as an `Encoding`.
    fn get_encoding<'py>(&self, py: Python<'py>) -> RecordResult<'py> {
        build_encoding_record(py, &self.predictor.model().encoder)
    }

    /// Returns the network's inputs for `batch`, with the shape (inputs, rows).
    fn encode<'py>(
        &self,
        py: Python<'py>,
        batch: &FeatureBatch,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        batch.borrow_rows(py, |rows| {
            let inputs = py.detach(|| {
                self.predictor
                    .model()
                    .encoder
                    .encode_features(rows.features)
            });
            Ok(inputs.map_err(to_mtl_error)?.into_pyarray(py))
        })
    }

    /// Returns a copy of the network's parameters and rule statistics as `NetworkParameters`.
    fn get_parameters<'py>(&self, py: Python<'py>) -> RecordResult<'py> {
        let Model {
            network,
            rule_statistics,
            imputer,
            scales,
            ..
        } = self.predictor.model();
        let collect_field = |get_field: fn(&TargetScale) -> f64| {
            PyArray1::from_iter(py, scales.iter().map(get_field))
        };
        build_record! { py, NetworkParameters(
            centres = network.centres.to_pyarray(py),
            widths = network.widths.to_pyarray(py),
            log_weights = network.log_weights.to_pyarray(py),
            consequents = network.consequents.to_pyarray(py),
            offsets = network.offsets.to_pyarray(py),
            first_rules = &network.rule_starts,
            coverage = rule_statistics.coverage.to_pyarray(py),
            means = rule_statistics.means.to_pyarray(py),
            standard_deviations = rule_statistics.std_devs.to_pyarray(py),
            quantiles = rule_statistics.input_quantiles.to_pyarray(py),
            imputer_slopes = imputer.slopes.to_pyarray(py),
            imputer_residual_sds = imputer.residual_std_devs.to_pyarray(py),
            target_centre = collect_field(|scale| scale.centre),
            target_scale = collect_field(TargetScale::std_dev_or_nan),
            low = collect_field(|scale| scale.lower),
            high = collect_field(|scale| scale.upper),
        )}
    }

    /// Returns a `PredictionResult`, which is float32 if the features are a float32 array.
    #[pyo3(signature = (batch, mode, max_threads=None))]
    fn predict<'py>(
        &self,
        batch: &FeatureBatch,
        mode: &Bound<'py, PyAny>,
        max_threads: Option<usize>,
    ) -> RecordResult<'py> {
        let py = mode.py();
        let mode = PredictionMode::from_python(mode)?;
        let options = mode.as_options();
        batch.borrow_rows(py, |rows| {
            if batch.is_float32() {
                self.predict_rows::<f32>(py, rows, options, max_threads)
            } else {
                self.predict_rows::<f64>(py, rows, options, max_threads)
            }
        })
    }

    /// Returns a `RuleExplanation` with the `top_rule_count` most active rules of each prediction.
    fn explain<'py>(
        &self,
        batch: &FeatureBatch,
        mode: &Bound<'py, PyAny>,
        top_rule_count: usize,
    ) -> RecordResult<'py> {
        let py = mode.py();
        let mode = PredictionMode::from_python(mode)?;
        let options = mode.as_options();
        let explanation = batch
            .borrow_rows(py, |rows| {
                run_in_pool(py, || {
                    self.predictor.explain_rows(rows, options, top_rule_count)
                })
            })?
            .map_err(to_mtl_error)?;
        let collect_breakdown_field = |get_field: fn(PredictionBreakdown) -> f64| {
            let breakdowns = explanation.breakdowns.iter();
            PyArray1::from_iter(
                py,
                breakdowns.map(|breakdown| breakdown.map_or(f64::NAN, get_field)),
            )
        };
        let collect_rule_field = |get_field: fn(RuleContribution) -> f64| {
            explanation
                .top_contributions
                .mapv(|contribution| contribution.map_or(f64::NAN, get_field))
                .into_pyarray(py)
        };
        build_record! { py, RuleExplanation(
            prediction = collect_breakdown_field(|breakdown| breakdown.prediction),
            novelty = collect_breakdown_field(|breakdown| breakdown.novelty),
            others = collect_breakdown_field(|breakdown| breakdown.other_contributions),
            clipping = collect_breakdown_field(|breakdown| breakdown.clipping_adjustment),
            rule = collect_rule_field(|contribution| contribution.rule_index as f64),
            strength = collect_rule_field(|contribution| contribution.activation),
            contribution = collect_rule_field(|contribution| contribution.value),
            diagnostics = build_diagnostics_record(py, &explanation.diagnostics)?,
        )}
    }

    /// Returns the Shapley values of each prediction, relative to the encoded `background` rows.
    ///
    /// The values are exact if `permutations` has no rows.
    fn compute_shapley_values<'py>(
        &self,
        batch: &FeatureBatch,
        mode: &Bound<'py, PyAny>,
        background: PyReadonlyArray2<f32>,
        permutations: PyReadonlyArray2<u32>,
    ) -> RecordResult<'py> {
        let py = mode.py();
        let mode = PredictionMode::from_python(mode)?;
        let options = mode.as_options();
        let background = ShapleyBackground {
            inputs: background.as_array(),
            permutations: permutations.as_array(),
        };
        let shapley_values = batch
            .borrow_rows(py, |rows| {
                run_in_pool(py, || {
                    self.predictor
                        .compute_shapley_values(rows, options, background)
                })
            })?
            .map_err(to_mtl_error)?;
        let diagnostics = build_diagnostics_record(py, &shapley_values.diagnostics)?;
        build_record! { py, PredictionResult(
            values = shapley_values.values.into_pyarray(py),
            diagnostics = diagnostics,
        )}
    }
}

impl NativeModel {
    /// Returns a `PredictionResult` whose values have the element type `T`.
    fn predict_rows<'py, T: OutputFloat + Element>(
        &self,
        py: Python<'py>,
        rows: InputRows,
        options: PredictOptions,
        max_threads: Option<usize>,
    ) -> RecordResult<'py> {
        let (row_count, _) = rows.features.shape();
        let predictions =
            allocate_output::<T>(py, self.predictor.output_count(options), row_count)?;
        let mut output = predictions.try_readwrite()?;
        let output = output.as_slice_mut()?;
        // A small or single-threaded call runs on the calling thread and does not start the pool.
        let max_threads = max_threads.unwrap_or(usize::MAX);
        let is_parallel = max_threads > 1 && row_count > self.predictor.min_chunk_size();
        let pool = is_parallel.then(|| get_thread_pool(py)).transpose()?;
        let parallelism = pool.as_deref().map(|pool| Parallelism {
            pool,
            thread_count: max_threads.min(pool.current_num_threads()),
        });
        let diagnostics = py
            .detach(|| self.predictor.predict(parallelism, rows, options, output))
            .map_err(to_mtl_error)?;
        let diagnostics = build_diagnostics_record(py, &diagnostics)?;
        build_record! { py, PredictionResult(values = &predictions, diagnostics = diagnostics) }
    }
}
