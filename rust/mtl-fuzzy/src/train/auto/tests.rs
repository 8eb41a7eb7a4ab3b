//! Tests of the parameterisation of the default trainer against the `f64` reference network.

use rand::RngExt;

use super::weights::{ParameterLayout, TaskBlocks, TrainableParameters};
use crate::kernel::reference::{assert_close, estimate_derivative};
use crate::kernel::{ForwardBackward, GradientSums, RuleGroup, dispatch_simd, reference};
use crate::optim::{Adam, create_rng, flatten_groups, flatten_groups_mut};

const INPUT_COUNT: usize = 3;
const ROW_COUNT: usize = 5;

#[derive(Clone, Copy)]
enum BlockKind {
    Antecedents,
    Consequents,
    Offsets,
}

/// Returns the values of the block of `kind` that belongs to task 0.
fn get_block_mut(parameters: &mut TrainableParameters, kind: BlockKind) -> &mut [f32] {
    flatten_groups_mut(match kind {
        BlockKind::Antecedents => &mut parameters.antecedents.values,
        BlockKind::Consequents => &mut parameters.consequents[0].values,
        BlockKind::Offsets => &mut parameters.offsets[0].values,
    })
}

/// Returns parameters for one target, drawn uniformly from `-max_magnitude..max_magnitude`.
fn generate_parameters(
    layout: ParameterLayout,
    task_count: usize,
    max_magnitude: f32,
    seed: u64,
) -> TrainableParameters {
    let mut rng = create_rng(seed, 0);
    let mut randomise_block = |mut block: Vec<RuleGroup>| {
        flatten_groups_mut(&mut block)
            .fill_with(|| rng.random_range(-max_magnitude..max_magnitude));
        Adam::new(block)
    };
    TrainableParameters {
        layout,
        antecedents: randomise_block(layout.build_antecedent_block(|_, _| 0.0, 0.0, 0.0)),
        consequents: vec![randomise_block(layout.build_zero_block())],
        offsets: (0..task_count)
            .map(|_| randomise_block(layout.build_zero_block()))
            .collect(),
        override_rules: Vec::new(),
    }
}

#[test]
fn parameter_gradients_match_finite_differences() {
    for (rule_count, term_count) in [(3, 1), (18, INPUT_COUNT + 1)] {
        let layout = ParameterLayout {
            input_count: INPUT_COUNT,
            rule_count,
            term_count,
        };
        let parameters = generate_parameters(layout, 1, 0.4, 1);
        let rows = reference::generate_rows(ROW_COUNT, INPUT_COUNT);
        let sum_predictions = |parameters: &TrainableParameters| -> f64 {
            let network = parameters.to_network();
            rows.rows()
                .into_iter()
                .map(|x| reference::predict(&network, 0, &x.to_vec()))
                .sum()
        };

        let blocks = TaskBlocks::<&[RuleGroup]> {
            antecedents: &parameters.antecedents.values,
            consequents: &parameters.consequents[0].values,
            offsets: &parameters.offsets[0].values,
        };
        let mut antecedent_gradient = vec![RuleGroup::default(); blocks.antecedents.len()];
        let mut kernel_gradient = antecedent_gradient.clone();
        let mut consequent_gradient = layout.build_zero_block();
        let mut offset_gradient = layout.build_zero_block();
        let network = parameters.to_network();
        let packed_antecedents = network.pack_antecedents();
        let mut gradient_sums = GradientSums::new(INPUT_COUNT, rule_count);
        let mut pass = ForwardBackward::new(INPUT_COUNT, rule_count, ROW_COUNT);
        pass.gather_rows(
            &reference::build_design_matrix(&rows).chunks,
            0..ROW_COUNT as u32,
        );
        dispatch_simd!(simd => {
            pass.forward(simd, &packed_antecedents, &network.pack_consequents(), 0);
            pass.backward(simd, rule_count, &[1.0; ROW_COUNT], &mut gradient_sums);
            let gradients = TaskBlocks::<&mut [RuleGroup]> {
                antecedents: &mut antecedent_gradient,
                consequents: &mut consequent_gradient,
                offsets: &mut offset_gradient,
            };
            layout.backpropagate_consequents(simd, blocks, &gradient_sums, gradients);
            gradient_sums.compute_antecedent_gradients(
                simd,
                &packed_antecedents,
                0,
                &mut kernel_gradient,
            );
        });
        layout.backpropagate_antecedents(&kernel_gradient, &mut antecedent_gradient);

        for (kind, gradient) in [
            (BlockKind::Antecedents, antecedent_gradient),
            (BlockKind::Consequents, consequent_gradient),
            (BlockKind::Offsets, offset_gradient),
        ] {
            for (index, &actual) in flatten_groups(&gradient).iter().enumerate() {
                let expected = estimate_derivative(
                    &parameters,
                    |perturbed_parameters| &mut get_block_mut(perturbed_parameters, kind)[index],
                    sum_predictions,
                );
                assert_close(actual, expected, 1e-3);
            }
        }
    }
}

#[test]
fn centre_offsets_preserves_predictions_and_zeroes_the_weighted_mean_intercept() {
    let layout = ParameterLayout {
        input_count: INPUT_COUNT,
        rule_count: 18,
        term_count: INPUT_COUNT + 1,
    };
    let mut parameters = generate_parameters(layout, 2, 0.3, 2);
    let original_network = parameters.to_network();
    parameters.centre_offsets(&[300, 100]);
    let centred_network = parameters.to_network();

    for x in reference::generate_rows(ROW_COUNT, INPUT_COUNT).rows() {
        for task_index in 0..2 {
            let expected = reference::predict(&original_network, task_index, &x.to_vec());
            let actual = reference::predict(&centred_network, task_index, &x.to_vec());
            assert_close(actual as f32, expected, 1e-4);
        }
    }
    let get_intercept =
        |task_index: usize| flatten_groups(&parameters.offsets[task_index].values)[0];
    assert!((3.0 * get_intercept(0) + get_intercept(1)).abs() < 1e-5);
}
