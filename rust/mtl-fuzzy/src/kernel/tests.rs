//! Tests of the kernels against the scalar reference, on each supported instruction set.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use ndarray::Array2;

use super::forward_backward::{ForwardBackward, GradientSums};
use super::math::{exp2, sin_turns, symlog};
use super::packed_parameters::{RULE_GROUP_SIZE, RuleGroup};
use super::reference::{self, assert_close, estimate_derivative};
use super::row_blocks::{self, BlockTasks, ROW_BLOCK_SIZE, RowBlock};
use crate::model::FuzzyNetwork;

fn detect_simd_levels() -> Vec<Level> {
    let levels = [Level::new(), Level::baseline()].into_iter();
    #[cfg(target_arch = "x86_64")]
    let levels = levels.chain(Level::new().as_avx2().map(Level::Avx2));
    levels.collect()
}

/// Returns every pair of a SIMD level and a test network. The networks cover shared and
/// task-specific rules, constant and linear consequents, and one to three rule groups.
fn generate_test_cases() -> impl Iterator<Item = (Level, FuzzyNetwork)> {
    detect_simd_levels().into_iter().flat_map(|level| {
        let networks = [
            reference::generate_network(1, 1, &[0, 0], true),
            reference::generate_network(3, 2, &[7, 4], false),
            reference::generate_network(6, 16, &[0, 0], true),
            reference::generate_network(9, 30, &[1, 5], true),
        ];
        networks.map(|network| (level, network))
    })
}

/// Returns the state of the training kernel after a forward pass over `rows`.
fn run_forward_pass(
    level: Level,
    network: &FuzzyNetwork,
    task_index: usize,
    rows: &Array2<f32>,
) -> ForwardBackward {
    let (antecedents, consequents) = (network.pack_antecedents(), network.pack_consequents());
    let mut pass = ForwardBackward::new(network.input_count(), network.slot_count(), rows.nrows());
    pass.gather_rows(
        &reference::build_design_matrix(rows).chunks,
        0..rows.nrows() as u32,
    );
    dispatch!(level, simd => pass.forward(simd, &antecedents, &consequents, task_index));
    pass
}

/// Returns the output of the prediction kernels for at most one block of `rows`.
fn predict_block(
    level: Level,
    network: &FuzzyNetwork,
    task_indices: &[u32; ROW_BLOCK_SIZE],
    rows: &Array2<f32>,
) -> RowBlock {
    let inputs: Vec<_> = (0..network.input_count())
        .map(|input_index| {
            RowBlock(std::array::from_fn(|row_index| {
                *rows.get([row_index, input_index]).unwrap_or(&0.0)
            }))
        })
        .collect();
    let is_uniform = task_indices
        .iter()
        .all(|&task_index| task_index == task_indices[0]);
    let tasks = BlockTasks::new(task_indices, rows.nrows(), is_uniform);
    let (antecedents, consequents) = (network.pack_antecedents(), network.pack_consequents());
    let slot_count = network.slot_count();
    let mut activations = RowBlock::allocate_per_rule(slot_count);
    let mut outputs = RowBlock::allocate_per_rule(slot_count);
    dispatch!(level, simd => {
        row_blocks::compute_distances(simd, &antecedents, tasks, &inputs, &mut activations);
        let normalisers = row_blocks::compute_activations(simd, &mut activations[..slot_count]);
        row_blocks::evaluate_consequents(simd, &consequents, tasks, &inputs, &mut outputs);
        row_blocks::compute_weighted_mean(simd, &activations[..slot_count], &normalisers, &outputs)
    })
}

#[test]
fn training_and_prediction_kernels_match_reference_for_every_row_count() {
    let mixed_task_indices = std::array::from_fn(|row_index| (row_index % 3 % 2) as u32);
    for (level, network) in generate_test_cases() {
        for row_count in 0..=ROW_BLOCK_SIZE {
            let rows = reference::generate_rows(row_count, network.input_count());
            let pass = run_forward_pass(level, &network, 1, &rows);
            let uniform_block = predict_block(level, &network, &[1; ROW_BLOCK_SIZE], &rows);
            let mixed_block = predict_block(level, &network, &mixed_task_indices, &rows);
            assert_eq!(pass.predictions().len(), row_count);
            for (row_index, row) in rows.rows().into_iter().enumerate() {
                let compute_expected =
                    |task_index| reference::predict(&network, task_index, &row.to_vec());
                let task_index = mixed_task_indices[row_index] as usize;
                assert_close(pass.predictions()[row_index], compute_expected(1), 1e-5);
                assert_close(uniform_block.0[row_index], compute_expected(1), 1e-5);
                assert_close(mixed_block.0[row_index], compute_expected(task_index), 1e-5);
                if task_index == 1 {
                    assert_eq!(
                        uniform_block.0[row_index], mixed_block.0[row_index],
                        "the prediction of row {row_index} depends on the tasks of other rows"
                    );
                }
            }
        }
    }
}

#[test]
fn kernels_match_reference_for_inputs_far_from_all_centres() {
    for (level, network) in generate_test_cases() {
        // Every input is about a million widths from every centre.
        let rows = reference::generate_rows(ROW_BLOCK_SIZE, network.input_count())
            .mapv(|x| 2e6 * x.signum() + 1e6 * x);
        let pass = run_forward_pass(level, &network, 0, &rows);
        let block = predict_block(level, &network, &[0; ROW_BLOCK_SIZE], &rows);
        for (row_index, row) in rows.rows().into_iter().enumerate() {
            let expected = reference::predict(&network, 0, &row.to_vec());
            assert_close(pass.predictions()[row_index], expected, 1e-2);
            assert_close(block.0[row_index], expected, 1e-2);
        }
    }
}

#[test]
fn gradients_match_finite_differences_for_every_parameter() {
    let task_index = 1;
    for (level, network) in generate_test_cases() {
        let (input_count, slot_count) = (network.input_count(), network.slot_count());
        let rows = reference::generate_rows(7, input_count);
        // The loss is half of the squared error for a constant target of 1.
        let compute_loss = |network: &FuzzyNetwork| -> f64 {
            rows.rows()
                .into_iter()
                .map(|row| reference::predict(network, task_index, &row.to_vec()))
                .map(|prediction| 0.5 * (prediction - 1.0).powi(2))
                .sum()
        };
        let mut pass = run_forward_pass(level, &network, task_index, &rows);
        let loss_gradients: Vec<_> = pass
            .predictions()
            .iter()
            .map(|prediction| prediction - 1.0)
            .collect();
        let antecedents = network.pack_antecedents();
        let mut sums = GradientSums::new(input_count, slot_count);
        let mut gradients =
            vec![RuleGroup::default(); slot_count.div_ceil(RULE_GROUP_SIZE) * 2 * input_count];
        dispatch!(level, simd => {
            pass.backward(simd, slot_count, &loss_gradients, &mut sums);
            sums.compute_antecedent_gradients(simd, &antecedents, task_index, &mut gradients);
        });

        for (slot_index, rule_index) in network.iter_task_rules(task_index).enumerate() {
            let group_gradients = &gradients[slot_index / RULE_GROUP_SIZE * 2 * input_count..];
            let lane_index = slot_index % RULE_GROUP_SIZE;
            for input_index in 0..input_count {
                let index = [rule_index, input_index];
                assert_close(
                    group_gradients[input_index].0[lane_index],
                    estimate_derivative(&network, |model| &mut model.centres[index], compute_loss),
                    1e-3,
                );
                let log_width_gradient = group_gradients[input_count + input_index].0[lane_index];
                assert_close(
                    log_width_gradient / network.widths[index],
                    estimate_derivative(&network, |model| &mut model.widths[index], compute_loss),
                    1e-3,
                );
            }
            for term_index in 0..network.term_count() {
                let actual = sums.consequent_gradient(slot_index, term_index);
                let index = [0, rule_index, term_index];
                let expected = estimate_derivative(
                    &network,
                    |model| &mut model.consequents[index],
                    compute_loss,
                );
                assert_close(actual, expected, 1e-4);
                if rule_index < network.shared_rule_count() {
                    let index = [task_index, rule_index, term_index];
                    let expected = estimate_derivative(
                        &network,
                        |model| &mut model.offsets[index],
                        compute_loss,
                    );
                    assert_close(actual, expected, 1e-4);
                }
            }
        }
    }
}

#[test]
fn exp2_is_accurate_to_f32_precision() {
    fn evaluate_exp2<S: Simd>(simd: S, x: f32) -> f32 {
        exp2(simd, S::f32s::splat(simd, x))[0]
    }
    for level in detect_simd_levels() {
        for index in 0..=4000 {
            let x = index as f32 * -0.01;
            let actual = f64::from(dispatch!(level, simd => evaluate_exp2(simd, x)));
            let expected = f64::from(x).exp2();
            assert!(
                (actual / expected - 1.0).abs() < 4e-7,
                "exp2({x}) is {actual}, expected {expected}"
            );
        }
    }
}

#[test]
fn sin_turns_is_accurate_to_f32_precision() {
    for index in 0..=4000 {
        let turns = index as f32 / 3200.0 - 0.5;
        let expected = (f64::from(turns) * std::f64::consts::TAU).sin();
        assert_close(sin_turns(turns), expected, 4e-7);
    }
}

#[test]
fn symlog_is_accurate_and_maps_non_finite_values_to_nan() {
    for exponent in -300..300 {
        let x = 1.13_f32.powi(exponent);
        let (actual, expected) = (f64::from(symlog(x)), f64::from(x).ln_1p());
        assert!(
            (actual - expected).abs() < 2e-7 * (1.0 + expected),
            "symlog({x}) is {actual}, expected {expected}"
        );
        assert_eq!(symlog(-x), -symlog(x));
    }
    assert_eq!(symlog(0.0), 0.0);
    assert!(symlog(f32::NAN).is_nan() && symlog(f32::INFINITY).is_nan());
}
