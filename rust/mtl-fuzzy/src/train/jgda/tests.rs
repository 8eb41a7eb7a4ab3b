//! Finite-difference checks of the gradient, and tests of the clipped update.

use mtl_surgery::Method;

use super::gradient::{Backpropagation, apply_gradient, count_parameters_per_rule};
use super::settings::Descent;
use super::training_loop::initialise_network;
use crate::data::{DesignMatrix, WeightedSample};
use crate::kernel::reference;
use crate::model::FuzzyNetwork;

const TARGET_COUNT: usize = 2;

/// The dimensions of a test network and its dataset.
struct TestCase<'a> {
    input_count: usize,
    row_count: u32,
    shared_rule_count: usize,
    specific_rule_counts: &'a [usize],
}

impl TestCase<'_> {
    fn build_matrix(&self) -> DesignMatrix {
        let rows = reference::generate_rows(self.row_count as usize, self.input_count) / 3.0 + 0.5;
        DesignMatrix {
            target_count: TARGET_COUNT,
            ..reference::build_design_matrix(&rows)
        }
    }

    /// Returns an untrained network.
    fn build_network(&self) -> FuzzyNetwork {
        let settings = Descent {
            specific_rule_counts: self.specific_rule_counts.to_vec(),
            shared_rule_count: self.shared_rule_count,
            surgery: Method::Jgda,
            epoch_count: 1,
            batch_size: 1,
            learning_rate: 0.1,
            rate_adaptation: None,
            use_grey_weights: false,
            l2_penalty: 0.0,
            min_width: 0.4,
        };
        initialise_network(&settings, &self.build_matrix(), 3)
    }

    /// Returns one sample for each row of the matrix.
    fn build_batch(&self) -> Vec<WeightedSample> {
        (0..self.row_count)
            .map(|row_index| WeightedSample::new(row_index, (row_index as f32).sin().abs()))
            .collect()
    }
}

/// Returns the parameter that corresponds to `parameter_index` in the gradient chunk of a rule.
fn get_parameter_mut(
    network: &mut FuzzyNetwork,
    rule_index: usize,
    parameter_index: usize,
) -> &mut f32 {
    let input_count = network.input_count();
    match parameter_index / input_count {
        0 => &mut network.centres[[rule_index, parameter_index]],
        1 => &mut network.widths[[rule_index, parameter_index - input_count]],
        _ => &mut network.consequents[[parameter_index - 2 * input_count, rule_index, 0]],
    }
}

fn assert_gradients_match_finite_differences(case: TestCase) {
    let (network, matrix, batch) = (
        case.build_network(),
        case.build_matrix(),
        case.build_batch(),
    );
    let parameters_per_rule = count_parameters_per_rule(&network);
    // The buffers are reused across tasks, as in training, so stale values would fail the test.
    let mut backpropagation = Backpropagation::new(&network, batch.len());
    for task_index in 0..network.task_count() {
        let compute_loss = |network: &FuzzyNetwork| {
            let squared_errors = batch.iter().map(|sample| {
                let prediction =
                    reference::predict(network, task_index, &matrix.row(sample.row_index)[1..]);
                (prediction - f64::from(sample.y)).powi(2)
            });
            0.5 * squared_errors.sum::<f64>() / batch.len() as f64
        };
        let gradient = backpropagation.compute_gradient(&network, &matrix, task_index, &batch);
        assert!((gradient.loss - compute_loss(&network)).abs() < 1e-6);
        assert_eq!(
            gradient.shared.len(),
            case.shared_rule_count * parameters_per_rule
        );

        let derivatives = [gradient.shared, gradient.specific].concat();
        assert_eq!(
            derivatives.len(),
            network.iter_task_rules(task_index).count() * parameters_per_rule
        );
        let rule_gradients = derivatives.chunks_exact(parameters_per_rule);
        for (rule_index, rule_gradient) in network.iter_task_rules(task_index).zip(rule_gradients) {
            for (parameter_index, &actual) in rule_gradient.iter().enumerate() {
                let expected = reference::estimate_derivative(
                    &network,
                    |perturbed_network| {
                        get_parameter_mut(perturbed_network, rule_index, parameter_index)
                    },
                    compute_loss,
                );
                assert!(
                    (f64::from(actual) - expected).abs() < 1e-5 + 1e-3 * expected.abs(),
                    "the derivative for task {task_index}, rule {rule_index}, parameter \
                     {parameter_index} is {actual}, expected {expected}"
                );
            }
        }
    }
}

#[test]
fn shared_and_specific_gradients_match_finite_differences() {
    assert_gradients_match_finite_differences(TestCase {
        input_count: 3,
        row_count: 9,
        shared_rule_count: 2,
        specific_rule_counts: &[3, 1],
    });
}

#[test]
fn gradients_match_finite_differences_without_shared_rules() {
    assert_gradients_match_finite_differences(TestCase {
        input_count: 1,
        row_count: 1,
        shared_rule_count: 0,
        specific_rule_counts: &[2, 4],
    });
}

#[test]
fn gradients_match_finite_differences_without_specific_rules() {
    assert_gradients_match_finite_differences(TestCase {
        input_count: 4,
        row_count: 8,
        shared_rule_count: 3,
        specific_rule_counts: &[0, 0],
    });
}

#[test]
fn gradients_match_finite_differences_across_rule_groups() {
    assert_gradients_match_finite_differences(TestCase {
        input_count: 5,
        row_count: 6,
        shared_rule_count: 14,
        specific_rule_counts: &[21, 1],
    });
}

#[test]
fn apply_gradient_subtracts_the_scaled_gradient_from_the_selected_rules() {
    let case = TestCase {
        input_count: 2,
        row_count: 1,
        shared_rule_count: 1,
        specific_rule_counts: &[2],
    };
    let mut initial_network = case.build_network();
    let mut updated_network = initial_network.clone();
    let parameters_per_rule = count_parameters_per_rule(&initial_network);
    let gradient: Vec<_> = (1..=2 * parameters_per_rule)
        .map(|index| -0.01 * index as f32)
        .collect();
    let (first_rule_index, learning_rate) = (3, 0.5);
    apply_gradient(
        &mut updated_network,
        first_rule_index,
        &gradient,
        learning_rate,
        0.05,
    );
    for rule_index in 0..initial_network.rule_count() {
        for parameter_index in 0..parameters_per_rule {
            let derivative = rule_index
                .checked_sub(first_rule_index)
                .map_or(0.0, |chunk_index| {
                    gradient[chunk_index * parameters_per_rule + parameter_index]
                });
            let initial_value =
                *get_parameter_mut(&mut initial_network, rule_index, parameter_index);
            let actual = *get_parameter_mut(&mut updated_network, rule_index, parameter_index);
            assert_eq!(actual, initial_value - learning_rate as f32 * derivative);
        }
    }
}

#[test]
fn apply_gradient_clips_the_update_norm_and_enforces_min_width() {
    let case = TestCase {
        input_count: 1,
        row_count: 1,
        shared_rule_count: 1,
        specific_rule_counts: &[0],
    };
    let initial_network = case.build_network();
    let mut updated_network = initial_network.clone();
    let min_width = initial_network.widths[[0, 0]] - 0.01;
    apply_gradient(
        &mut updated_network,
        0,
        &[3e9, 4e9, 0.0, 0.0],
        0.1,
        min_width,
    );
    let centre_change = initial_network.centres[[0, 0]] - updated_network.centres[[0, 0]];
    assert!((centre_change - 0.15).abs() < 1e-6);
    assert_eq!(updated_network.widths[[0, 0]], min_width);
}
