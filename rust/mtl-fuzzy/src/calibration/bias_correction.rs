//! Intercept correction, so that the predictions sum to the total of the target.

use ndarray::s;

use crate::data::{DesignMatrix, WeightedSample, iter_target_tasks};
use crate::kernel::PackedRules;
use crate::model::{FuzzyNetwork, TargetScale};

const MAX_NEWTON_ITERATIONS: usize = 4;

/// Shifts each target's intercepts until the clipped predictions sum to the total of `tasks`.
///
/// Priors and early stopping otherwise leave a small bias in the total of a skewed target.
pub(crate) fn correct_bias(
    network: &mut FuzzyNetwork,
    scales: &[TargetScale],
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample>],
) {
    let target_count = matrix.target_count;
    let rules = PackedRules {
        antecedents: &network.pack_antecedents(),
        consequents: &network.pack_consequents(),
    };
    let task_predictions = matrix.map_predictions(rules, tasks, |_, _, prediction| prediction);
    for target_index in 0..target_count {
        let mut shift = 0.0;
        for _ in 0..MAX_NEWTON_ITERATIONS {
            let (mut residual_sum, mut derivative) = (0.0, 0.0);
            let target_tasks = iter_target_tasks(tasks, target_index, target_count)
                .zip(iter_target_tasks(
                    &task_predictions,
                    target_index,
                    target_count,
                ))
                .zip(iter_target_tasks(scales, target_index, target_count));
            for ((samples, predictions), scale) in target_tasks {
                let [lower, upper] = scale.standardised_limits();
                for (sample, prediction) in samples.iter().zip(predictions) {
                    let shifted_prediction = prediction.y + shift;
                    let weight = f64::from(sample.weight);
                    residual_sum +=
                        weight * f64::from(sample.y - shifted_prediction.max(lower).min(upper));
                    // A clipped prediction has a derivative of 0. Using 0.1 damps the step.
                    derivative += if (lower..=upper).contains(&shifted_prediction) {
                        weight
                    } else {
                        0.1 * weight
                    };
                }
            }
            let step = (residual_sum / derivative.max(1e-12)) as f32;
            shift += step;
            if step.abs() < 1e-4 {
                break;
            }
        }
        let mut intercepts = network.consequents.slice_mut(s![target_index, .., 0]);
        intercepts += shift;
    }
}
