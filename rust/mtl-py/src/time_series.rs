//! Bindings of the time series functions: EWMA features, residual correction and online updates.

use mtl_fuzzy::{
    CorrectionSource, Encoder, EwmaConfig, FeatureEncoder, FeatureKind, Hyperparameters,
    TimeSeriesDataset, TimestampedRows, Timestamps,
};
use numpy::{IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1, PyReadonlyArrayDyn};
use pyo3::prelude::*;

use crate::arrow::ArrowTable;
use crate::fit::TrainingBatch;
use crate::model::NativeModel;
use crate::prediction::{PredictionMode, allocate_output, build_diagnostics_record};
use crate::rows::FeatureBatch;
use crate::schema::extract_auto;
use crate::threads::run_in_pool;
use crate::{RecordResult, to_mtl_error};

/// A Python pair of arrays: the absolute timestamp and the local time of each row.
#[derive(FromPyObject)]
pub struct TimestampArrays<'py>(PyReadonlyArray1<'py, f64>, PyReadonlyArray1<'py, f64>);

impl TimestampArrays<'_> {
    fn as_timestamps(&self) -> PyResult<Timestamps<'_>> {
        let Self(absolute, local) = self;
        Ok(Timestamps {
            absolute: absolute.as_slice()?,
            local: local.as_slice()?,
        })
    }
}

/// The fields of a Python `TimeFeatureConfig` that define the EWMA features.
#[derive(FromPyObject)]
pub struct TimeFeatureConfig {
    ewma_features: Vec<usize>,
    half_lives: Vec<f64>,
    sampling_interval: f64,
}

impl TimeFeatureConfig {
    fn as_ewma_config<'a>(&'a self, encoder: &'a Encoder) -> EwmaConfig<'a> {
        EwmaConfig {
            encoder,
            feature_indices: &self.ewma_features,
            sampling_interval: self.sampling_interval,
            half_lives: &self.half_lives,
        }
    }
}

/// Returns an encoder with the ranges of a Python `Encoding` and no scaling. It can only be used to
/// detect missing and out-of-range values.
fn build_range_encoder(encoding: &Bound<'_, PyAny>, sentinels: Vec<f64>) -> PyResult<Encoder> {
    let valid_minima: Vec<f64> = encoding.getattr("low")?.extract()?;
    let valid_maxima: Vec<f64> = encoding.getattr("high")?.extract()?;
    let features = valid_minima
        .into_iter()
        .zip(valid_maxima)
        .map(|(valid_min, valid_max)| FeatureEncoder {
            kind: FeatureKind::Numeric,
            valid_min,
            valid_max,
            centre: 0.0,
            scale_factor: 1.0,
        });
    Ok(Encoder {
        features: features.collect(),
        typical_ranges: encoding.getattr("typical_ranges")?.extract()?,
        sentinels,
        target_encodings: Vec::new(),
    })
}

/// Returns the median time between consecutive rows of a unit, or `None` if no unit has two
/// distinct timestamps.
#[pyfunction]
pub fn estimate_sampling_interval(
    py: Python<'_>,
    unit_indices: PyReadonlyArray1<u32>,
    timestamps: PyReadonlyArray1<f64>,
    unit_count: usize,
) -> PyResult<Option<f64>> {
    let unit_indices = unit_indices.as_slice()?;
    let timestamps = timestamps.as_slice()?;
    if timestamps.len() != unit_indices.len() {
        return Err(to_mtl_error(format!(
            "timestamps has {} rows, expected {}, the length of unit_indices",
            timestamps.len(),
            unit_indices.len()
        )));
    }
    run_in_pool(py, || {
        mtl_fuzzy::estimate_sampling_interval(unit_indices, timestamps, unit_count)
    })
}

/// Returns the number of values in one EWMA state of one unit.
#[pyfunction]
pub fn get_ewma_state_size(feature_count: usize, half_life_count: usize) -> usize {
    mtl_fuzzy::compute_ewma_state_size(feature_count, half_life_count)
}

/// Returns the EWMA features of `batch` as an `EwmaResult`, continuing from `initial_states`.
///
/// The result has two states per unit: one at its entry of `checkpoint_timestamps`, and one at its
/// last row.
#[pyfunction]
pub fn compute_ewma<'py>(
    batch: &FeatureBatch,
    timestamps: PyReadonlyArray1<f64>,
    time_config: TimeFeatureConfig,
    encoding: &Bound<'py, PyAny>,
    sentinels: Vec<f64>,
    initial_states: PyReadonlyArrayDyn<f64>,
    checkpoint_timestamps: PyReadonlyArray1<f64>,
) -> RecordResult<'py> {
    let py = encoding.py();
    let timestamps = timestamps.as_slice()?;
    let encoder = build_range_encoder(encoding, sentinels)?;
    let ewma_config = time_config.as_ewma_config(&encoder);
    let state_values = initial_states.as_slice()?;
    let checkpoint_timestamps = checkpoint_timestamps.as_slice()?;
    let means = allocate_output::<f64>(py, ewma_config.column_count(), timestamps.len())?;
    let mut output = means.try_readwrite()?;
    let output = output.as_slice_mut()?;
    let result = batch
        .borrow_rows(py, |rows| {
            let rows = TimestampedRows { rows, timestamps };
            run_in_pool(py, || {
                ewma_config.compute_ewma(rows, state_values, checkpoint_timestamps, output)
            })
        })?
        .map_err(to_mtl_error)?;
    let final_states: Bound<PyArray1<f64>> = result.states.into_pyarray(py);
    build_record! { py, EwmaResult(
        means = &means,
        states = final_states.reshape(initial_states.as_array().shape())?,
        short_history_count = result.short_history_count,
        unknown_unit_count = result.unknown_unit_row_count,
    )}
}

/// Computes the EWMA features and the predictions in one pass, and returns a `PredictionResult`.
///
/// `batch` omits the EWMA columns, which follow the model's first `base_feature_count` features.
/// The result is `None` unless all units are known and their rows are in time order.
#[pyfunction]
pub fn predict_with_ewma<'py>(
    model: &NativeModel,
    batch: &FeatureBatch,
    mode: &Bound<'py, PyAny>,
    timestamps: PyReadonlyArray1<f64>,
    time_config: TimeFeatureConfig,
    base_feature_count: usize,
    initial_states: PyReadonlyArrayDyn<f64>,
) -> RecordResult<'py> {
    let py = mode.py();
    let mode = PredictionMode::from_python(mode)?;
    let options = mode.as_options();
    let timestamps = timestamps.as_slice()?;
    let predictor = &model.predictor;
    let ewma_config = time_config.as_ewma_config(&predictor.model().encoder);
    let initial_states = initial_states.as_slice()?;
    let predictions =
        allocate_output::<f64>(py, predictor.output_count(options), timestamps.len())?;
    let mut output = predictions.try_readwrite()?;
    let output = output.as_slice_mut()?;
    let result = batch.borrow_rows(py, |rows| {
        run_in_pool(py, || {
            predictor.predict_with_ewma(
                TimestampedRows { rows, timestamps },
                &ewma_config,
                base_feature_count,
                initial_states,
                options,
                output,
            )
        })
    })?;
    let Some(report) = result.map_err(to_mtl_error)? else {
        return Ok(py.None().into_bound(py));
    };
    build_record! { py, PredictionResult(
        values = &predictions,
        diagnostics = build_diagnostics_record(py, &report.diagnostics)?,
        short_history_count = report.short_history_count,
    )}
}

/// Returns a `PredictionResult` that is corrected by the residuals of neighbouring units, or by the
/// model's stored residuals if `targets` is `None`.
#[pyfunction]
pub fn predict_with_correction<'py>(
    model: &NativeModel,
    batch: &FeatureBatch,
    mode: &Bound<'py, PyAny>,
    timestamps: TimestampArrays,
    targets: Option<Vec<Bound<'py, PyAny>>>,
) -> RecordResult<'py> {
    let py = mode.py();
    let mode = PredictionMode::from_python(mode)?;
    let options = mode.as_options();
    let timestamps = timestamps.as_timestamps()?;
    let targets = targets
        .map(|columns| ArrowTable::from_series(&columns, &[]))
        .transpose()?;
    let source = match &targets {
        Some(targets) => CorrectionSource::Neighbours(targets),
        None => CorrectionSource::History,
    };
    let hyperparameters = &Hyperparameters::default();
    let predictor = &model.predictor;
    let row_count = timestamps.absolute.len();
    let predictions = allocate_output::<f64>(py, predictor.output_count(options), row_count)?;
    let mut output = predictions.try_readwrite()?;
    let output = output.as_slice_mut()?;
    let report = batch
        .borrow_rows(py, |rows| {
            run_in_pool(py, || {
                predictor.predict_corrected(
                    rows,
                    timestamps,
                    source,
                    options,
                    hyperparameters,
                    output,
                )
            })
        })?
        .map_err(to_mtl_error)?;
    build_record! { py, PredictionResult(
        values = &predictions,
        diagnostics = build_diagnostics_record(py, &report.diagnostics)?,
        uncorrected_count = report.uncorrected_row_count,
    )}
}

/// Returns a copy of `model` with a residual model, fitted to its training rows in `batch`.
///
/// `day_length` is in the units of `timestamps`, or 0 if they are not calendar times. `settings` is
/// a Python `Auto`, or `None` for the default hyperparameters.
#[pyfunction]
pub fn fit_residual_model(
    py: Python<'_>,
    model: &NativeModel,
    batch: &TrainingBatch,
    timestamps: TimestampArrays,
    day_length: f64,
    settings: Option<&Bound<'_, PyAny>>,
) -> PyResult<NativeModel> {
    let timestamps = timestamps.as_timestamps()?;
    let hyperparameters = match settings {
        Some(settings) => extract_auto(settings)?.hyperparameters,
        None => Hyperparameters::default(),
    };
    batch.run_training(py, None, |problem, _| {
        let dataset = TimeSeriesDataset {
            dataset: problem.dataset,
            timestamps,
        };
        model
            .predictor
            .fit_residual_model(dataset, day_length, &hyperparameters)
            .map(NativeModel::from)
    })
}

/// Returns a `FitResult` with `model` updated by the later rows in `batch`.
///
/// `past_row_counts` has each task's row count before `batch`, and is returned unchanged. The
/// report is the outlier count.
#[pyfunction]
pub fn update_model<'py>(
    model: &NativeModel,
    batch: &TrainingBatch,
    timestamps: TimestampArrays,
    day_length: f64,
    past_row_counts: Vec<usize>,
    settings: &Bound<'py, PyAny>,
) -> RecordResult<'py> {
    let py = settings.py();
    let timestamps = timestamps.as_timestamps()?;
    let trainer = extract_auto(settings)?;
    let result = batch.run_training(py, None, |problem, _| {
        model.predictor.update(
            TimeSeriesDataset {
                dataset: problem.dataset,
                timestamps,
            },
            day_length,
            &past_row_counts,
            problem.bounds,
            trainer.has_task_offsets,
            &trainer.hyperparameters,
        )
    })?;
    build_record! { py, FitResult(
        core = NativeModel { predictor: result.predictor },
        row_counts = past_row_counts,
        out_of_range_counts = result.out_of_range_counts,
        report = result.outlier_count,
    )}
}
