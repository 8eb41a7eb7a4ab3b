//! Compares the SIMD kernels with ndarray's matrix products.

use mtl_surgery::{GramMatrix, combine_gradients};
use ndarray::{Array1, Array2, array};

fn generate_gradients(task_count: usize, parameter_count: usize) -> Array2<f32> {
    Array2::from_shape_fn((task_count, parameter_count), |(i, j)| {
        ((i * 37 + j * j % 1009) as f32).sin()
    })
}

fn compute_weighted_sum(gradients: &Array2<f32>, weights: &[f64]) -> Vec<f32> {
    let rows: Vec<&[f32]> = gradients
        .outer_iter()
        .map(|row| row.to_slice().unwrap())
        .collect();
    let mut output = vec![f32::NAN; gradients.ncols()];
    combine_gradients(&rows, weights, &mut output);
    output
}

fn assert_kernels_match_ndarray(task_count: usize, parameter_count: usize) {
    let shape = format!("{task_count} × {parameter_count}");
    let gradients_f32 = generate_gradients(task_count, parameter_count);
    let gradients_f64 = gradients_f32.mapv(f64::from);

    let expected_gram = gradients_f64.dot(&gradients_f64.t());
    let tolerance = 1e-13 * parameter_count as f64;
    for gram in [
        GramMatrix::new(gradients_f32.view()),
        GramMatrix::new(gradients_f64.view()),
    ] {
        assert_eq!(gram.as_slice().len(), expected_gram.len(), "{shape}");
        for (actual, expected) in gram.as_slice().iter().zip(&expected_gram) {
            assert!((actual - expected).abs() <= tolerance, "{shape}");
        }
    }

    let weights = Array1::linspace(-1.0, 2.0, task_count);
    let actual_sum = compute_weighted_sum(&gradients_f32, &weights.to_vec());
    for (actual, expected) in actual_sum.into_iter().zip(weights.dot(&gradients_f64)) {
        assert!((f64::from(actual) - expected).abs() < 1e-6, "{shape}");
    }
}

#[test]
fn kernels_match_ndarray_for_every_shape() {
    for task_count in 1..=7 {
        for parameter_count in (0..=70).chain([2049, 140_001]) {
            assert_kernels_match_ndarray(task_count, parameter_count);
        }
    }
}

#[test]
fn results_do_not_depend_on_thread_count_or_memory_layout() {
    let gradients = generate_gradients(4, 500_000);
    let run_kernels = |thread_count| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .build()
            .unwrap();
        pool.install(|| {
            let weighted_sum = compute_weighted_sum(&gradients, &[0.1, -2.0, 3.0, 0.7]);
            (GramMatrix::new(gradients.view()), weighted_sum)
        })
    };
    let (serial_gram, serial_sum) = run_kernels(1);
    let (parallel_gram, parallel_sum) = run_kernels(3);
    assert_eq!(parallel_gram, serial_gram);
    assert!(parallel_sum == serial_sum);
    let transposed = gradients.t().as_standard_layout().into_owned();
    assert_eq!(GramMatrix::new(transposed.t()), serial_gram);
}

#[test]
fn single_precision_gradients_neither_underflow_nor_overflow() {
    let gram = GramMatrix::new(array![[1e-30_f32], [1e30]].view());
    assert!((gram.get(0, 0) / 1e-60 - 1.0).abs() < 1e-6);
    assert!((gram.get(1, 1) / 1e60 - 1.0).abs() < 1e-6);
}

#[test]
fn mean_cosine_excludes_zero_gradients() {
    let gram = GramMatrix::new(array![[2.0, 0.0], [0.0, 0.0], [0.0, 3.0], [-5.0, 0.0]].view());
    assert!((gram.compute_mean_cosine() + 1.0 / 3.0).abs() < 1e-15);
    assert!(gram.has_conflict());

    let gram_without_pairs = GramMatrix::new(array![[2.0, 0.0], [0.0, 0.0]].view());
    assert_eq!(gram_without_pairs.compute_mean_cosine(), 1.0);
    assert!(!gram_without_pairs.has_conflict());
}
