//! Estimation of the distribution of each rule's training rows.

use ndarray::{Array2, Axis};

use crate::data::{DesignMatrix, WeightedSample, count_samples, subsample_tasks};
use crate::kernel::{PackedMatrices, PackedRules, dispatch_simd};
use crate::model::{FuzzyNetwork, RuleStatistics};

/// The size of the subsample from which the statistics are computed.
const MAX_SAMPLE_COUNT: usize = 8192;
/// The number of quantiles that are stored for each input.
const INPUT_QUANTILE_COUNT: usize = 256;
/// The weight, in rows, with which a rule's statistics are shrunk towards those of all rows.
pub(super) const PRIOR_ROW_COUNT: f32 = 2.0;

/// Returns each rule's activation-weighted sums of per-row values, with shape (rules, values).
///
/// `write_values(row, values)` computes the `value_count` values of one row of `matrix`.
pub(super) fn compute_activation_weighted_sums(
    network: &FuzzyNetwork,
    antecedents: &PackedMatrices,
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample>],
    value_count: usize,
    write_values: impl Fn(&[f32], &mut [f32]),
) -> Array2<f32> {
    let slot_count = antecedents.slot_count;
    // Only the activations are needed, so the consequents are zero.
    let rules = PackedRules {
        antecedents,
        consequents: &PackedMatrices::new(slot_count, 1, vec![0; tasks.len()]),
    };
    let mut rule_sums = Array2::zeros((network.rule_count(), value_count));
    let mut values = vec![0.0; value_count];
    for (task_index, samples) in tasks.iter().enumerate() {
        let mut slot_sums = vec![0.0; value_count * slot_count];
        matrix.for_each_batch(rules, task_index, samples, |pass, batch| {
            dispatch_simd!(_simd => for row_index in 0..batch.len() {
                write_values(pass.row(row_index), &mut values);
                for (sums, value) in slot_sums.chunks_exact_mut(slot_count).zip(&values) {
                    sums.iter_mut()
                        .zip(pass.activations(row_index))
                        .for_each(|(sum, activation)| *sum += activation * value);
                }
            });
        });
        for (slot_index, rule_index) in network.iter_task_rules(task_index).enumerate() {
            for column_index in 0..value_count {
                rule_sums[[rule_index, column_index]] +=
                    slot_sums[column_index * slot_count + slot_index];
            }
        }
    }
    rule_sums
}

/// Returns the coverage and input moments of each rule, and the quantiles of each input.
pub(super) fn compute_rule_statistics(
    network: &FuzzyNetwork,
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample>],
) -> RuleStatistics {
    let tasks = subsample_tasks(tasks, MAX_SAMPLE_COUNT);
    let (rule_count, input_count) = network.centres.dim();
    // The columns are 1, then each x, then each x².
    let sums = compute_activation_weighted_sums(
        network,
        &network.pack_antecedents(),
        matrix,
        &tasks,
        2 * input_count + 1,
        |row_index, values| {
            let (linear_terms, squares) = values.split_at_mut(input_count + 1);
            linear_terms.copy_from_slice(&row_index[..=input_count]);
            squares
                .iter_mut()
                .zip(&row_index[1..])
                .for_each(|(square, x)| *square = x * x);
        },
    );
    let row_count = count_samples(&tasks).max(1) as f32;
    let overall_moments = sums.sum_axis(Axis(0)) / row_count;
    let estimate_moment = |rule_index: usize, column_index: usize| {
        (sums[[rule_index, column_index]] + PRIOR_ROW_COUNT * overall_moments[column_index])
            / (sums[[rule_index, 0]] + PRIOR_ROW_COUNT)
    };
    let means = Array2::from_shape_fn((rule_count, input_count), |(rule_index, input_index)| {
        estimate_moment(rule_index, 1 + input_index)
    });
    let std_devs = Array2::from_shape_fn((rule_count, input_count), |(rule_index, input_index)| {
        let (mean_column_index, square_column_index) =
            (1 + input_index, 1 + input_count + input_index);
        let overall_variance =
            overall_moments[square_column_index] - overall_moments[mean_column_index].powi(2);
        // Without a minimum, any change in an input that is constant within a rule would be novel.
        let min_variance = (0.01 * overall_variance).max(1e-4);
        (estimate_moment(rule_index, square_column_index)
            - means[[rule_index, input_index]].powi(2))
        .max(min_variance)
        .sqrt()
    });
    RuleStatistics {
        coverage: &sums.column(0) / row_count,
        means,
        std_devs,
        input_quantiles: compute_input_quantiles(matrix, &tasks.concat()),
    }
}

/// Returns evenly spaced nearest-rank quantiles, with shape (inputs, quantiles).
fn compute_input_quantiles(matrix: &DesignMatrix, samples: &[WeightedSample]) -> Array2<f32> {
    let mut quantiles = Array2::zeros((matrix.input_count, INPUT_QUANTILE_COUNT));
    for (input_index, mut input_quantiles) in quantiles.rows_mut().into_iter().enumerate() {
        let mut values: Vec<_> = samples
            .iter()
            .map(|sample| matrix.row(sample.row_index)[1 + input_index])
            .collect();
        values.sort_unstable_by(f32::total_cmp);
        let max_rank = values.len().saturating_sub(1);
        for (index, quantile) in input_quantiles.iter_mut().enumerate() {
            let rank =
                (index * max_rank + INPUT_QUANTILE_COUNT / 2 - 1) / (INPUT_QUANTILE_COUNT - 1);
            *quantile = values.get(rank).copied().unwrap_or_default();
        }
    }
    quantiles
}
