//! The training range of each input, and the slopes that widen intervals outside that range.

use ndarray::Array2;

use crate::data::{DesignMatrix, WeightedSample, compute_mean, iter_target_tasks, subsample_tasks};
use crate::kernel::PackedRules;
use crate::model::FuzzyNetwork;

/// The number of samples per target on which slopes are estimated.
const SLOPE_SAMPLE_COUNT: usize = 128;
/// The finite-difference step, as a fraction of the input's range.
const STEP_FRACTION: f32 = 0.25;

/// Returns the minimum and maximum of each input, with shape (inputs, 2), or 0 without samples.
pub(super) fn compute_input_ranges(
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample>],
) -> Array2<f32> {
    let mut minima = vec![f32::MAX; matrix.input_count];
    let mut maxima = vec![f32::MIN; matrix.input_count];
    for sample in tasks.iter().flatten() {
        let inputs = &matrix.row(sample.row_index)[1..];
        for ((min, max), &x) in minima.iter_mut().zip(&mut maxima).zip(inputs) {
            (*min, *max) = (min.min(x), max.max(x));
        }
    }
    Array2::from_shape_fn((matrix.input_count, 2), |(input_index, bound_index)| {
        if minima[input_index] > maxima[input_index] {
            0.0
        } else {
            [&minima, &maxima][bound_index][input_index]
        }
    })
}

/// Returns the root mean square of the network's partial derivatives, with shape (targets, inputs).
pub(super) fn estimate_extrapolation_slopes(
    network: &FuzzyNetwork,
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample>],
    input_ranges: &Array2<f32>,
) -> Array2<f32> {
    let target_count = matrix.target_count;
    let mut slopes = Array2::zeros((target_count, matrix.input_count));
    let rules = PackedRules {
        antecedents: &network.pack_antecedents(),
        consequents: &network.pack_consequents(),
    };
    let subsample = subsample_tasks(tasks, SLOPE_SAMPLE_COUNT * target_count);
    let unit_stride = (subsample.len() / target_count).div_ceil(SLOPE_SAMPLE_COUNT);
    for ((target_index, input_index), slope) in slopes.indexed_iter_mut() {
        let (min, max) = (
            input_ranges[[input_index, 0]],
            input_ranges[[input_index, 1]],
        );
        let mut squared_slopes = Vec::new();
        let units = iter_target_tasks(&subsample, target_index, target_count)
            .enumerate()
            .step_by(unit_stride);
        for (unit_index, samples) in units.filter(|_| max > min) {
            // Each sample gives two rows: the original, and one step towards the range's midpoint.
            let mut paired_matrix = matrix.empty_like();
            let mut paired_samples = Vec::new();
            for sample in samples {
                for step_count in [0.0, 1.0] {
                    let (row_index, x) = paired_matrix.push_row(matrix, sample.row_index);
                    let direction = (0.5 * (min + max) - x[1 + input_index]).signum();
                    x[1 + input_index] += step_count * STEP_FRACTION * (max - min) * direction;
                    paired_samples.push(WeightedSample::new(row_index, ()));
                }
            }
            let task_index = unit_index * target_count + target_index;
            paired_matrix.for_each_batch(rules, task_index, &paired_samples, |pass, _| {
                let (prediction_pairs, _) = pass.predictions().as_chunks();
                squared_slopes.extend(prediction_pairs.iter().map(|[original, perturbed]| {
                    let slope = (perturbed - original) / (STEP_FRACTION * (max - min));
                    f64::from(slope * slope)
                }));
            });
        }
        *slope = compute_mean(squared_slopes).sqrt() as f32;
    }
    slopes
}
