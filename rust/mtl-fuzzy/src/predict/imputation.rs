//! Imputation of missing inputs at prediction time; see [`crate::Imputer`].

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::predictor::Predictor;
use super::workspace::BlockWorkspace;
use crate::kernel::RowBlock;

impl Predictor {
    /// Imputes the block's NaN inputs, and stores the standard deviation of each imputed value.
    #[simd]
    pub(super) fn impute_block<S: Simd>(&self, simd: S, workspace: &mut BlockWorkspace) {
        let imputer = &self.model.imputer;
        let input_count = workspace.inputs.len();
        self.compute_activations(simd, workspace, true);
        workspace.input_std_devs.resize(input_count, RowBlock::ZERO);
        let mut residual_means = vec![RowBlock::ZERO; input_count];
        for (input_index, residual_mean) in residual_means.iter_mut().enumerate() {
            if workspace.inputs[input_index].0.iter().any(|x| x.is_nan()) {
                let rule_means = &self.auxiliary().rule_residual_means[input_index];
                *residual_mean = self.aggregate_rules(simd, workspace, rule_means);
            }
        }
        let mut row_inputs = Vec::new();
        let mut missing_input_indices = Vec::new();
        workspace.input_std_devs.fill(RowBlock::ZERO);
        for row_index in 0..workspace.row_count {
            missing_input_indices.clear();
            missing_input_indices.extend(
                (0..input_count)
                    .filter(|&input_index| workspace.inputs[input_index].0[row_index].is_nan()),
            );
            if missing_input_indices.is_empty() {
                continue;
            }
            row_inputs.clear();
            row_inputs.extend(workspace.inputs.iter().map(|block| block.0[row_index]));
            imputer.impute_linear(&mut row_inputs, &missing_input_indices);
            for &input_index in &missing_input_indices {
                workspace.inputs[input_index].0[row_index] = imputer.clamp_to_range(
                    input_index,
                    row_inputs[input_index] + residual_means[input_index].0[row_index],
                );
                workspace.input_std_devs[input_index].0[row_index] =
                    imputer.residual_std_devs[input_index];
            }
        }
    }

    /// Returns the change in the network's output per standard deviation of the imputed inputs.
    ///
    /// This is a central difference. The inputs and activations are restored before returning.
    #[simd]
    pub(super) fn compute_imputation_sensitivity<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
    ) -> RowBlock {
        let original_inputs = workspace.inputs.clone();
        let mut sensitivities = RowBlock::ZERO;
        for sign in [-1.0, 1.0] {
            let input_pairs = workspace.inputs.iter_mut().zip(&original_inputs);
            for ((perturbed, original), std_dev) in input_pairs.zip(&workspace.input_std_devs) {
                *perturbed = RowBlock(std::array::from_fn(|row_index| {
                    original.0[row_index] + sign * std_dev.0[row_index]
                }));
            }
            self.compute_activations(simd, workspace, false);
            let outputs = self.compute_network_output(simd, workspace);
            sensitivities
                .0
                .iter_mut()
                .zip(outputs.0)
                .for_each(|(sensitivity, output)| *sensitivity += 0.5 * sign * output);
        }
        workspace.inputs = original_inputs;
        self.compute_activations(simd, workspace, false);
        sensitivities
    }
}
