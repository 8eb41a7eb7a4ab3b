//! Test support: a scalar `f64` implementation of the network, and generators of test data.

use ndarray::{Array, Array2, Array3};
use rand::RngExt;

use super::forward_backward::{TERM_CHUNK_SIZE, count_term_chunks};
use crate::data::DesignMatrix;
use crate::model::FuzzyNetwork;
use crate::optim::create_rng;

/// Returns the output of `network` for one task and one row of encoded `inputs`.
pub(crate) fn predict(network: &FuzzyNetwork, task_index: usize, inputs: &[f32]) -> f64 {
    let compute_logit = |rule_index: usize| -> f64 {
        let squared_distances = inputs.iter().enumerate().map(|(input_index, &x)| {
            let difference = f64::from(x) - f64::from(network.centres[[rule_index, input_index]]);
            (difference / f64::from(network.widths[[rule_index, input_index]])).powi(2)
        });
        f64::from(network.log_weights[rule_index]) - 0.5 * squared_distances.sum::<f64>()
    };
    let target_index = task_index % network.target_count();
    let evaluate_consequent = |rule_index: usize| -> f64 {
        let terms = [1.0].iter().chain(inputs).take(network.term_count());
        let products = terms.enumerate().map(|(term_index, &x)| {
            let coefficient = network.consequents[[target_index, rule_index, term_index]];
            let offset = network
                .offsets
                .get([task_index, rule_index, term_index])
                .unwrap_or(&0.0);
            (f64::from(coefficient) + f64::from(*offset)) * f64::from(x)
        });
        products.sum()
    };
    let max_logit = network
        .iter_task_rules(task_index)
        .map(compute_logit)
        .fold(f64::MIN, f64::max);
    let compute_activation = |rule_index| (compute_logit(rule_index) - max_logit).exp();
    let activation_sum: f64 = network
        .iter_task_rules(task_index)
        .map(compute_activation)
        .sum();
    network
        .iter_task_rules(task_index)
        .map(|rule_index| {
            compute_activation(rule_index) * evaluate_consequent(rule_index) / activation_sum
        })
        .sum()
}

/// Returns a network with one target and random parameters, in which task `t` has
/// `specific_rule_counts[t]` task-specific rules.
pub(crate) fn generate_network(
    input_count: usize,
    shared_rule_count: usize,
    specific_rule_counts: &[usize],
    has_linear_consequents: bool,
) -> FuzzyNetwork {
    let mut rule_count = shared_rule_count;
    let mut rule_starts = vec![rule_count];
    for specific_rule_count in specific_rule_counts {
        rule_count += specific_rule_count;
        rule_starts.push(rule_count);
    }
    let task_count = specific_rule_counts.len();
    let term_count = if has_linear_consequents {
        input_count + 1
    } else {
        1
    };
    let mut rng = create_rng(7, 0);
    let mut sample_uniform = || rng.random_range(-1.0..1.0_f32);
    FuzzyNetwork {
        centres: Array2::from_shape_simple_fn((rule_count, input_count), &mut sample_uniform),
        widths: Array2::from_shape_simple_fn((rule_count, input_count), || {
            1.0 + 0.4 * sample_uniform()
        }),
        log_weights: Array::from_shape_fn(rule_count, |rule_index| (rule_index % 3) as f32),
        consequents: Array3::from_shape_simple_fn((1, rule_count, term_count), &mut sample_uniform),
        offsets: Array3::from_shape_simple_fn(
            (task_count, shared_rule_count, term_count),
            &mut sample_uniform,
        ),
        rule_starts,
    }
}

/// Returns a (rows × inputs) array of random encoded inputs.
pub(crate) fn generate_rows(row_count: usize, input_count: usize) -> Array2<f32> {
    let mut rng = create_rng(8, 0);
    Array::from_shape_simple_fn((row_count, input_count), || rng.random_range(-1.5..1.5))
}

/// Returns `rows` of encoded inputs as a design matrix with one target.
pub(crate) fn build_design_matrix(rows: &Array2<f32>) -> DesignMatrix {
    let row_stride = count_term_chunks(rows.ncols()) * TERM_CHUNK_SIZE;
    let padded_values = rows.rows().into_iter().flat_map(|row| {
        [1.0]
            .into_iter()
            .chain(row.to_vec())
            .chain([0.0; TERM_CHUNK_SIZE])
            .take(row_stride)
    });
    DesignMatrix {
        input_count: rows.ncols(),
        target_count: 1,
        chunks: padded_values.collect::<Vec<_>>().as_chunks().0.to_vec(),
    }
}

/// Returns the central-difference derivative of `compute_loss` with respect to the parameter of
/// `model` that `select_parameter` returns.
pub(crate) fn estimate_derivative<T: Clone>(
    model: &T,
    select_parameter: impl Fn(&mut T) -> &mut f32,
    compute_loss: impl Fn(&T) -> f64,
) -> f64 {
    let [(left_value, left_loss), (right_value, right_loss)] = [-4e-3, 4e-3].map(|step| {
        let mut perturbed_model = model.clone();
        *select_parameter(&mut perturbed_model) += step;
        (
            f64::from(*select_parameter(&mut perturbed_model)),
            compute_loss(&perturbed_model),
        )
    });
    (right_loss - left_loss) / (right_value - left_value)
}

/// Panics unless `|actual - expected|` is at most `tolerance · max(|expected|, 1)`.
#[track_caller]
pub(crate) fn assert_close(actual: f32, expected: f64, tolerance: f64) {
    let absolute_error = (f64::from(actual) - expected).abs();
    assert!(
        absolute_error <= tolerance * expected.abs().max(1.0),
        "got {actual}, expected {expected} with tolerance {tolerance}"
    );
}
