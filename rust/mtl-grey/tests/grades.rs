//! Compares grades with manual calculations, and the batched analysis with the in-memory one.

use mtl_grey::{Analysis, Error, ObservationBatch, compute_grades, compute_task_weights};
use ndarray::{Array1, Array2, array, s};

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = actual.len() == expected.len()
        && actual
            .iter()
            .zip(expected)
            .all(|(x, y)| (x - y).abs() < 1e-12);
    assert!(is_close, "got {actual:?}, expected {expected:?}");
}

/// Returns three features and a target that is a linear function of the first two.
fn generate_dataset(row_count: usize) -> (Array2<f64>, Array1<f64>) {
    let features = Array2::from_shape_fn((row_count, 3), |(i, j)| ((i * (j + 2)) as f64).sin());
    let target = &features.column(0) * 3.0 + features.column(1);
    (features, target)
}

#[test]
fn grades_match_manual_calculation() {
    // After normalisation, the target is (0, ½, 1) and the features are (0, ½, 1), (1, ½, 0),
    // (0, ¼, 1) and (0, 0, 0). Δ is (0, 0, 0), (1, 0, 1), (0, ¼, 0) and (0, ½, 1), so
    // ζ = ½ / (Δ + ½).
    let features = array![
        [1.0_f32, 9.0, 0.0, 7.0],
        [2.0, 6.0, 1.0, 7.0],
        [3.0, 3.0, 4.0, 7.0]
    ];
    let actual = compute_grades(features.view(), array![10.0, 20.0, 30.0].view());
    assert_close(&actual, &[1.0, 5.0 / 9.0, 8.0 / 9.0, 11.0 / 18.0]);
}

#[test]
fn grade_includes_min_difference() {
    // Δ is (1, ½, ½), so ζ = (½ + ½) / (Δ + ½) is (⅔, 1, 1).
    let (features, target) = (array![[2.0], [0.0], [1.0]], array![0.0, 1.0, 2.0]);
    assert_close(
        &compute_grades(features.view(), target.view()),
        &[8.0 / 9.0],
    );
}

#[test]
fn affine_function_of_feature_has_grade_one_despite_rounding() {
    let (features, _) = generate_dataset(100);
    let target = &features.column(0) * 0.3 + 7.0;
    assert_close(
        &compute_grades(features.slice(s![.., ..1]), target.view()),
        &[1.0],
    );
}

#[test]
fn range_wider_than_max_float_does_not_overflow() {
    let features = array![[-1e308, 1.0], [0.0, 0.0], [1e308, -1.0]];
    let actual = compute_grades(features.view(), array![1.0, 2.0, 3.0].view());
    assert_close(&actual, &[1.0, 5.0 / 9.0]);
}

#[test]
fn non_finite_rows_are_excluded() {
    let (mut features, mut target) = generate_dataset(20);
    let expected = compute_grades(features.slice(s![2.., ..]), target.slice(s![2..]));
    (features[[0, 1]], target[1]) = (f64::NAN, f64::INFINITY);
    assert_close(&compute_grades(features.view(), target.view()), &expected);

    let grades_without_rows = compute_grades(features.slice(s![..2, ..]), target.slice(s![..2]));
    assert_eq!(grades_without_rows.len(), 3);
    assert!(grades_without_rows.iter().all(|grade| grade.is_nan()));
}

#[test]
fn weights_are_proportional_to_grades() {
    assert_close(
        &compute_task_weights(&[0.6, f64::NAN, 0.9]),
        &[0.4, 0.0, 0.6],
    );
}

#[test]
fn merged_batches_of_interleaved_tasks_match_single_task_grades() {
    let (features, target) = generate_dataset(101);
    let task_indices = Array1::from_shape_fn(101, |row_index| row_index as u32 % 2);
    let mut analysis = Analysis::new(2, 3);
    let actual = loop {
        for row_indices in [0..7, 7..7, 7..101] {
            let batch = ObservationBatch {
                task_indices: Some(task_indices.slice(s![row_indices.clone()])),
                features: features.slice(s![row_indices.clone(), ..]),
                target: target.slice(s![row_indices]),
            };
            let mut partial = analysis.create_partial();
            partial.add_batch(&batch).unwrap();
            analysis.merge_partial(&partial).unwrap();
        }
        if let Some(task_grades) = analysis.finish_pass() {
            break task_grades;
        }
    };
    for task_index in 0..2 {
        let task_features = features.slice(s![task_index..;2, ..]);
        let expected = compute_grades(task_features, target.slice(s![task_index..;2]));
        assert_close(&actual.row(task_index).to_vec(), &expected);
    }
}

#[test]
fn grades_do_not_depend_on_thread_count() {
    let (features, target) = generate_dataset(150_000);
    let run_analysis = |thread_count| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .build()
            .unwrap();
        pool.install(|| compute_grades(features.view(), target.view()))
    };
    assert_eq!(run_analysis(1), run_analysis(3));
}

#[test]
fn invalid_batch_is_rejected() {
    let ((features, target), task_indices) = (generate_dataset(2), array![0, 2]);
    let batch = ObservationBatch {
        task_indices: Some(task_indices.view()),
        features: features.view(),
        target: target.view(),
    };
    let expected_error = Error::TaskIndexOutOfRange {
        task_index: 2,
        task_count: 2,
    };
    assert_eq!(Analysis::new(2, 3).add_batch(&batch), Err(expected_error));

    let expected_error = Error::FeatureCountMismatch {
        actual: 3,
        expected: 4,
    };
    assert_eq!(Analysis::new(3, 4).add_batch(&batch), Err(expected_error));
}

#[test]
fn analyses_in_different_passes_cannot_be_merged() {
    let mut analysis = Analysis::new(2, 3);
    analysis.finish_pass();
    let result = analysis.merge_partial(&Analysis::new(2, 3));
    let expected_error = Error::IncompatibleAnalysis {
        property: "pass index",
        actual: 0,
        expected: 1,
    };
    assert_eq!(result, Err(expected_error));
}
