//! Backpropagation for one batch of one task, and the gradient descent update.
//!
//! A gradient is a flat array with one chunk per rule. A chunk holds the partial derivatives with
//! respect to the centres, then the widths, then the consequent of each target.

use crate::data::{DesignMatrix, WeightedSample};
use crate::kernel::{
    ForwardBackward, GradientSums, PackedMatrices, RULE_GROUP_SIZE, RuleGroup, dispatch_simd,
};
use crate::model::FuzzyNetwork;

/// The maximum L2 norm of one update, in min-max scaled units.
///
/// The gradient of a narrow rule grows with 1/σ³. Without clipping, a single batch could move the
/// rule so far from the data that its gradient vanishes permanently.
const MAX_UPDATE_NORM: f64 = 0.25;

/// Returns the length of one rule's chunk of a gradient.
pub(super) fn count_parameters_per_rule(network: &FuzzyNetwork) -> usize {
    2 * network.input_count() + network.target_count()
}

/// Applies one clipped gradient descent update to the rules from `first_rule_index` on.
pub(super) fn apply_gradient(
    network: &mut FuzzyNetwork,
    first_rule_index: usize,
    gradient: &[f32],
    learning_rate: f64,
    min_width: f32,
) {
    let input_count = network.input_count();
    let squared_norm = ndarray::aview1(gradient).dot(&ndarray::aview1(gradient));
    let step_size = learning_rate.min(MAX_UPDATE_NORM / f64::from(squared_norm).sqrt()) as f32;
    let rule_gradients = gradient.chunks_exact(count_parameters_per_rule(network));
    for (rule_index, rule_gradient) in (first_rule_index..).zip(rule_gradients) {
        let (centre_gradient, remainder) = rule_gradient.split_at(input_count);
        let (width_gradient, consequent_gradient) = remainder.split_at(input_count);
        let mut centres = network.centres.row_mut(rule_index);
        for (centre, derivative) in centres.iter_mut().zip(centre_gradient) {
            *centre -= step_size * derivative;
        }
        let mut widths = network.widths.row_mut(rule_index);
        for (width, derivative) in widths.iter_mut().zip(width_gradient) {
            *width = (*width - step_size * derivative).max(min_width);
        }
        for (target_index, derivative) in consequent_gradient.iter().enumerate() {
            network.consequents[[target_index, rule_index, 0]] -= step_size * derivative;
        }
    }
}

/// The buffers of the forward and backward passes, reused across tasks.
pub(super) struct Backpropagation {
    pass: ForwardBackward,
    antecedents: PackedMatrices,
    consequents: PackedMatrices,
    gradient_sums: GradientSums,
    /// ∂L/∂ŷ for each row of the batch.
    output_gradients: Vec<f32>,
    antecedent_gradients: Vec<RuleGroup>,
    gradient: Vec<f32>,
}

/// The loss of one task on a batch, and its gradient.
pub(super) struct TaskGradient<'a> {
    /// Half the weighted mean squared error.
    pub loss: f64,
    /// The gradient with respect to the shared rules.
    pub shared: &'a [f32],
    /// The gradient with respect to the task-specific rules.
    pub specific: &'a [f32],
}

impl Backpropagation {
    /// Allocates buffers for batches of up to `max_batch_size` rows.
    pub fn new(network: &FuzzyNetwork, max_batch_size: usize) -> Self {
        let input_count = network.input_count();
        let slot_count = network.slot_count();
        let group_count = slot_count.div_ceil(RULE_GROUP_SIZE);
        Self {
            pass: ForwardBackward::new(input_count, slot_count, max_batch_size),
            antecedents: PackedMatrices::new(slot_count, 2 * input_count + 1, vec![0]),
            consequents: PackedMatrices::new(slot_count, 1, vec![0]),
            gradient_sums: GradientSums::new(input_count, slot_count),
            output_gradients: Vec::new(),
            antecedent_gradients: vec![RuleGroup::default(); group_count * 2 * input_count],
            gradient: vec![0.0; slot_count * count_parameters_per_rule(network)],
        }
    }

    /// Returns the loss and the exact gradient of task `task_index` on `batch`.
    pub fn compute_gradient(
        &mut self,
        network: &FuzzyNetwork,
        matrix: &DesignMatrix,
        task_index: usize,
        batch: &[WeightedSample],
    ) -> TaskGradient<'_> {
        self.pack_task_rules(network, task_index);
        let row_indices = batch.iter().map(|sample| sample.row_index);
        self.pass.gather_rows(&matrix.chunks, row_indices);
        dispatch_simd!(simd => self.pass.forward(simd, &self.antecedents, &self.consequents, 0));

        let row_count = batch.len() as f32;
        let predictions = self.pass.predictions().iter();
        self.output_gradients.clear();
        self.output_gradients.extend(
            predictions
                .zip(batch)
                .map(|(prediction, sample)| sample.weight * (prediction - sample.y) / row_count),
        );
        self.gradient_sums.clear();
        dispatch_simd!(simd => {
            self.pass.backward(
                simd,
                self.antecedents.slot_count,
                &self.output_gradients,
                &mut self.gradient_sums,
            );
            self.gradient_sums.compute_antecedent_gradients(
                simd,
                &self.antecedents,
                0,
                &mut self.antecedent_gradients,
            );
        });

        let scaled_squared_errors = self
            .output_gradients
            .iter()
            .zip(batch)
            .map(|(derivative, sample)| derivative * derivative / sample.weight);
        let loss = 0.5 * row_count * scaled_squared_errors.sum::<f32>();
        let shared_parameter_count =
            network.shared_rule_count() * count_parameters_per_rule(network);
        let (shared, specific) = self
            .unpack_gradient(network, task_index)
            .split_at(shared_parameter_count);
        TaskGradient {
            loss: f64::from(loss),
            shared,
            specific,
        }
    }

    /// Packs the shared rules and the specific rules of task `task_index` into the kernel layout.
    fn pack_task_rules(&mut self, network: &FuzzyNetwork, task_index: usize) {
        let shared_rule_count = network.shared_rule_count();
        let first_specific_index = network.rule_starts[task_index];
        let get_centre_and_width = |slot_index: usize, input_index: usize| {
            let rule_index = if slot_index < shared_rule_count {
                slot_index
            } else {
                first_specific_index + slot_index - shared_rule_count
            };
            (
                network.centres[[rule_index, input_index]],
                network.widths[[rule_index, input_index]],
            )
        };
        let rule_count = network.iter_task_rules(task_index).count();
        self.antecedents
            .set_antecedents(0, rule_count, get_centre_and_width);
        let target_index = task_index % network.target_count();
        for (slot_index, rule_index) in network.iter_task_rules(task_index).enumerate() {
            let consequent = network.consequents[[target_index, rule_index, 0]];
            self.consequents.set(0, slot_index, 0, consequent);
        }
    }

    /// Returns the gradient of the last backward pass, converted to one chunk per rule.
    fn unpack_gradient(&mut self, network: &FuzzyNetwork, task_index: usize) -> &[f32] {
        let input_count = network.input_count();
        let parameters_per_rule = count_parameters_per_rule(network);
        let target_index = task_index % network.target_count();
        let rule_indices = network.iter_task_rules(task_index).enumerate();
        let rule_gradients = self.gradient.chunks_exact_mut(parameters_per_rule);
        for ((slot_index, rule_index), rule_gradient) in rule_indices.zip(rule_gradients) {
            let (antecedent_gradient, consequent_gradient) =
                rule_gradient.split_at_mut(2 * input_count);
            let group_start = slot_index / RULE_GROUP_SIZE * 2 * input_count;
            let group_gradients = &self.antecedent_gradients[group_start..];
            for (derivative, lanes) in antecedent_gradient.iter_mut().zip(group_gradients) {
                *derivative = lanes.0[slot_index % RULE_GROUP_SIZE];
            }
            // The kernel computes ∂L/∂ln σ, but JGDA updates σ itself.
            let width_gradient = antecedent_gradient[input_count..].iter_mut();
            for (derivative, width) in width_gradient.zip(network.widths.row(rule_index)) {
                *derivative /= width;
            }
            consequent_gradient.fill(0.0);
            consequent_gradient[target_index] =
                self.gradient_sums.consequent_gradient(slot_index, 0);
        }
        &self.gradient[..network.iter_task_rules(task_index).count() * parameters_per_rule]
    }
}
