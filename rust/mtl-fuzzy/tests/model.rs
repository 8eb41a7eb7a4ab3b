//! End-to-end tests of fitting, serialisation and prediction through the crate's public API.

use std::sync::LazyLock;

use mtl_fuzzy::{
    Auto, CellIndex, CellIssue, Error, FeatureKind, InputRows, MISSING_UNIT, Model, Parallelism,
    PredictOptions, Predictor, ProgressMonitor, RawDataset, TargetBounds, Tensor, TrainingProblem,
    UNKNOWN_UNIT,
};
use ndarray::{Array2, ArrayD, Axis, IxDyn, Slice};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rayon::ThreadPoolBuilder;

const ROW_COUNT: usize = 600;

static MODEL: LazyLock<Model> = LazyLock::new(|| fit_model(&ProgressMonitor::default()).unwrap());

/// Returns two features that form a low-discrepancy sequence in the unit square.
fn generate_features() -> Array2<f64> {
    Array2::from_shape_fn((ROW_COUNT, 2), |(row_index, feature_index)| {
        (row_index as f64 * [0.618_034, 0.414_214][feature_index]).fract()
    })
}

fn generate_unit_indices() -> Vec<u32> {
    (0..ROW_COUNT as u32)
        .map(|row_index| row_index % 3)
        .collect()
}

fn fit_model(monitor: &ProgressMonitor) -> Result<Model, Error> {
    let (features, unit_indices) = (generate_features(), generate_unit_indices());
    let targets = Array2::from_shape_fn((ROW_COUNT, 1), |(row_index, _)| {
        (6.0 * features[[row_index, 0]]).sin() + 0.1 * f64::from(unit_indices[row_index])
    });
    let rows = InputRows {
        features: &features.view(),
        units: &unit_indices.as_slice(),
    };
    let problem = TrainingProblem {
        declared_values: &[],
        dataset: RawDataset {
            rows,
            targets: &targets.view(),
            weights: None,
            unit_count: 3,
        },
        feature_kinds: &[FeatureKind::Numeric, FeatureKind::Circular(1.0)],
        sentinels: &[-999.0],
        bounds: &[TargetBounds::default()],
    };
    let trainer = Auto {
        rule_count: Some(4),
        ..Auto::default()
    };
    Ok(trainer.fit(problem, 0, monitor)?.model)
}

#[test]
fn fit_is_independent_of_thread_count() {
    let pool = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let single_threaded_model = pool
        .install(|| fit_model(&ProgressMonitor::default()))
        .unwrap();
    assert!(single_threaded_model == *MODEL);
}

#[test]
fn fit_returns_error_when_cancelled() {
    let monitor = ProgressMonitor::default();
    monitor.cancel();
    assert_eq!(fit_model(&monitor), Err(Error::Cancelled));
}

#[test]
fn model_round_trips_through_tensors() {
    assert!(Model::from_tensors(MODEL.to_tensors()).unwrap() == *MODEL);
}

#[test]
fn from_tensors_reports_name_and_actual_and_expected_value() {
    let shape = MODEL.network.widths.shape();
    let cases = [
        (None, "is missing, expected an array of float32".to_owned()),
        (
            Some(Tensor::F64(ArrayD::ones(shape))),
            "has dtype float64, expected float32".to_owned(),
        ),
        (
            Some(Tensor::F32(ArrayD::ones(IxDyn(&[5])))),
            "has shape [5], expected a 2-dimensional array".to_owned(),
        ),
        (
            Some(Tensor::F32(ArrayD::ones(IxDyn(&[5, 7])))),
            format!("has shape [5, 7], expected {shape:?}"),
        ),
        (
            Some(Tensor::F32(ArrayD::zeros(shape))),
            "has the value 0.0, expected at least 1e-5 and less than 1e9".to_owned(),
        ),
    ];
    for (replacement, expected_message) in cases {
        let mut tensors = MODEL.to_tensors();
        tensors.remove("network.widths");
        tensors.extend(replacement.map(|tensor| ("network.widths".to_owned(), tensor)));
        let error = Model::from_tensors(tensors).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("array network.widths {expected_message}")
        );
    }
}

#[test]
fn diagnostics_count_null_rows_by_column_and_issue_for_any_thread_count() {
    let row_count = 100_003;
    let mut features = Array2::from_elem((row_count, 2), 0.5);
    features[[5, 0]] = f64::NAN;
    features[[5, 1]] = -999.0;
    features[[64, 0]] = 1e9;
    features[[row_count - 1, 1]] = f64::INFINITY;
    let mut unit_indices = vec![1; row_count];
    unit_indices[7] = MISSING_UNIT;
    unit_indices[50_000] = UNKNOWN_UNIT;
    unit_indices[90_000] = UNKNOWN_UNIT;
    let rows = InputRows {
        features: &features.view(),
        units: &unit_indices.as_slice(),
    };
    let predictor = Predictor::new(MODEL.clone());
    let mut predictions = vec![0.0_f32; row_count];
    let pool = ThreadPoolBuilder::new().build().unwrap();
    for parallelism in [
        None,
        Some(Parallelism {
            pool: &pool,
            thread_count: 3,
        }),
    ] {
        let diagnostics = predictor
            .predict(
                parallelism,
                rows,
                PredictOptions::default(),
                &mut predictions,
            )
            .unwrap();
        assert_eq!(diagnostics.null_row_count, 6);
        assert_eq!(
            diagnostics.first_unknown_cell,
            Some(CellIndex {
                row_index: 50_000,
                column_index: 2
            })
        );
        assert_eq!(diagnostics.count_by_column(CellIssue::Missing), [1, 2, 1]);
        assert_eq!(
            diagnostics.count_by_column(CellIssue::OutOfRange),
            [1, 0, 0]
        );
        assert_eq!(diagnostics.count_by_column(CellIssue::Unknown), [0, 0, 2]);
    }
}

/// Overwrites one element of `array` with `value`, and truncates one axis to `max_axis_len` if that
/// is given. `index` selects both the element and the axis, modulo their counts.
fn corrupt_array<T: Copy>(
    array: &mut ArrayD<T>,
    index: usize,
    value: T,
    max_axis_len: Option<usize>,
) {
    let element_index = index % array.len().max(1);
    if let Some(element) = array.iter_mut().nth(element_index) {
        *element = value;
    }
    if let Some(max_len) = max_axis_len {
        let axis = Axis(index % array.ndim());
        array.slice_axis_inplace(axis, Slice::from(..max_len.min(array.len_of(axis))));
    }
}

const EDGE_CASE_VALUES: &[f64] = &[0.0, -1.0, 1.0, 2.0, 3.0, 1e8, 1e18, 1e30, f64::NAN];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn corrupt_tensors_are_rejected_or_predict_without_panic(
        tensor_selector: prop::sample::Index,
        index in 0..10_000_usize,
        value in prop_oneof![any::<f64>(), prop::sample::select(EDGE_CASE_VALUES)],
        max_axis_len in prop::option::weighted(0.3, 0..4_usize),
    ) {
        let mut tensors = MODEL.to_tensors();
        let tensor_index = tensor_selector.index(tensors.len());
        match tensors.values_mut().nth(tensor_index).unwrap() {
            Tensor::F32(array) => corrupt_array(array, index, value as f32, max_axis_len),
            Tensor::F64(array) => corrupt_array(array, index, value, max_axis_len),
        }
        if let Ok(model) = Model::from_tensors(tensors) {
            let predictor = Predictor::new(model);
            let (features, unit_indices) = (generate_features(), generate_unit_indices());
            let rows = InputRows { features: &features.view(), units: &unit_indices.as_slice() };
            let options = PredictOptions {
                imputable_features: &[true; 2],
                interval: Some(0.9),
                ..PredictOptions::default()
            };
            let mut outputs = vec![0.0_f64; 3 * ROW_COUNT];
            let diagnostics = predictor.predict(None, rows, options, &mut outputs).unwrap();
            let nan_count = outputs[..ROW_COUNT].iter().filter(|y| y.is_nan()).count();
            prop_assert_eq!(diagnostics.null_row_count, nan_count);
            let explanation = predictor.explain_rows(rows, options, 2).unwrap();
            prop_assert_eq!(explanation.diagnostics, diagnostics);
        }
    }
}
