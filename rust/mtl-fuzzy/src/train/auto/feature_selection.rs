//! Marginal screening of the inputs of a wide design matrix. Rules are learned far more accurately
//! once the irrelevant inputs are removed.

use ndarray::{Array2, Array3, Axis};

use super::override_rules::UNBOUNDED_WIDTH;
use crate::data::{DesignMatrix, WeightedSample, compute_mean, iter_target_tasks, subsample_tasks};
use crate::kernel::{TERM_CHUNK_SIZE, count_term_chunks};
use crate::model::FuzzyNetwork;

/// The minimum input count for screening. With fewer, the priors suppress irrelevant inputs.
const MIN_INPUT_COUNT: usize = 24;
/// The number of rows per target on which the inputs are tested.
const SCREENING_SAMPLE_SIZE: usize = 8192;
/// The number of quantile bins per input.
const QUANTILE_BIN_COUNT: usize = 8;
/// The number of backfitting rounds. Weak effects become significant once strong ones are removed.
const BACKFITTING_ROUND_COUNT: usize = 3;

/// A subset of the inputs of a design matrix.
pub(super) struct InputSelection {
    /// The indices of the selected inputs, in ascending order.
    selected_indices: Vec<usize>,
    /// The input count of the full design matrix.
    full_input_count: usize,
}

impl InputSelection {
    /// Returns the inputs with a significant effect on the mean or the dispersion of any target.
    /// The dispersion test detects inputs that act only through an interaction.
    ///
    /// Returns `None` if `matrix` has fewer than [`MIN_INPUT_COUNT`] inputs, or if none or more
    /// than half of them are significant.
    pub fn screen_inputs(matrix: &DesignMatrix, tasks: &[Vec<WeightedSample>]) -> Option<Self> {
        let (input_count, target_count) = (matrix.input_count, matrix.target_count);
        if input_count < MIN_INPUT_COUNT {
            return None;
        }
        let subsamples = subsample_tasks(tasks, SCREENING_SAMPLE_SIZE * target_count);
        let log_test_count = (input_count as f32).ln();
        let mut significance_mask = vec![false; input_count];
        for target_index in 0..target_count {
            let (mut rows, mut residuals) = (Vec::new(), Vec::new());
            for samples in iter_target_tasks(&subsamples, target_index, target_count) {
                // A task with at most four rows is not centred, which would remove its signal.
                let task_mean = compute_mean(samples.iter().map(|sample| sample.y.into())) as f32
                    * f32::from(u8::from(samples.len() > 4));
                rows.extend(samples.iter().map(|sample| matrix.row(sample.row_index)));
                residuals.extend(samples.iter().map(|sample| sample.y - task_mean));
            }
            let binned_inputs: Vec<_> = (1..=input_count)
                .map(|term_index| BinnedInput::new(rows.iter().map(|x| x[term_index]).collect()))
                .collect();
            for round_index in 0..=BACKFITTING_ROUND_COUNT {
                // The extra round tests the absolute residuals for effects on the dispersion.
                if round_index == BACKFITTING_ROUND_COUNT {
                    residuals
                        .iter_mut()
                        .for_each(|residual| *residual = residual.abs());
                }
                for (input, is_significant) in binned_inputs.iter().zip(&mut significance_mask) {
                    *is_significant |=
                        input.remove_significant_effect(&mut residuals, log_test_count);
                }
            }
        }
        let selected_indices: Vec<_> = (0..input_count)
            .filter(|&input_index| significance_mask[input_index])
            .collect();
        (1..=input_count / 2)
            .contains(&selected_indices.len())
            .then_some(Self {
                selected_indices,
                full_input_count: input_count,
            })
    }

    /// Returns the indices of the constant term and the selected inputs in a full-width row.
    fn iter_term_indices(&self) -> impl Iterator<Item = usize> {
        std::iter::once(0).chain(
            self.selected_indices
                .iter()
                .map(|input_index| 1 + input_index),
        )
    }

    /// Returns the full-width term count for consequents with `reduced_term_count` terms.
    fn expand_term_count(&self, reduced_term_count: usize) -> usize {
        if reduced_term_count == 1 {
            1
        } else {
            1 + self.full_input_count
        }
    }

    /// Returns a copy of `matrix` with only the selected inputs.
    pub fn select_columns(&self, matrix: &DesignMatrix) -> DesignMatrix {
        let input_count = self.selected_indices.len();
        let row_count = matrix.chunks.len() / count_term_chunks(matrix.input_count);
        let mut reduced_matrix = DesignMatrix {
            input_count,
            target_count: matrix.target_count,
            chunks: vec![[0.0; TERM_CHUNK_SIZE]; row_count * count_term_chunks(input_count)],
        };
        for row_index in 0..row_count as u32 {
            reduced_matrix
                .row_mut(row_index)
                .iter_mut()
                .zip(self.iter_term_indices())
                .for_each(|(x, term_index)| *x = matrix.row(row_index)[term_index]);
        }
        reduced_matrix
    }

    /// Converts a `network` on the selected inputs to an equivalent network on all inputs.
    pub fn expand_network(&self, network: FuzzyNetwork) -> FuzzyNetwork {
        let expand_antecedents = |reduced_array: &Array2<f32>, fill_value: f32| {
            let mut full_array =
                Array2::from_elem((network.rule_count(), self.full_input_count), fill_value);
            for (&input_index, column) in self.selected_indices.iter().zip(reduced_array.columns())
            {
                full_array.column_mut(input_index).assign(&column);
            }
            full_array
        };
        let expand_consequents = |reduced_array: &Array3<f32>| {
            let (matrix_count, rule_count, term_count) = reduced_array.dim();
            let mut full_array =
                Array3::zeros((matrix_count, rule_count, self.expand_term_count(term_count)));
            for (term_index, coefficients) in self
                .iter_term_indices()
                .zip(reduced_array.axis_iter(Axis(2)))
            {
                full_array
                    .index_axis_mut(Axis(2), term_index)
                    .assign(&coefficients);
            }
            full_array
        };
        FuzzyNetwork {
            centres: expand_antecedents(&network.centres, 0.0),
            widths: expand_antecedents(&network.widths, UNBOUNDED_WIDTH),
            consequents: expand_consequents(&network.consequents),
            offsets: expand_consequents(&network.offsets),
            ..network
        }
    }

    /// Converts the offset `variances` of one target to all inputs, with 0 for unselected inputs.
    /// `variances` has one entry per rule term, one per global term, and one for the gain.
    pub fn expand_variances(&self, variances: &[f32]) -> Vec<f32> {
        let term_count = variances.len() / 2;
        let full_term_count = self.expand_term_count(term_count);
        let mut full_variances = vec![0.0; 2 * full_term_count + 1];
        for (reduced_index, full_index) in self.iter_term_indices().take(term_count).enumerate() {
            full_variances[full_index] = variances[reduced_index];
            full_variances[full_term_count + full_index] = variances[term_count + reduced_index];
        }
        full_variances[2 * full_term_count] = variances[2 * term_count];
        full_variances
    }
}

/// The centred values of one input, and the quantile bin of each value.
struct BinnedInput {
    values: Vec<f32>,
    bin_indices: Vec<u8>,
}

/// The row count and the sums of the input `x` and the centred residual `y` in one quantile bin.
#[derive(Clone, Copy, Default)]
struct QuantileBinSums {
    row_count: f32,
    x_sum: f32,
    y_sum: f32,
}

impl BinnedInput {
    fn new(mut values: Vec<f32>) -> Self {
        let mean = compute_mean(values.iter().map(|&value| value.into())) as f32;
        values.iter_mut().for_each(|value| *value -= mean);
        let mut sorted_sample: Vec<_> = values
            .iter()
            .step_by(values.len() / 256 + 1)
            .copied()
            .collect();
        sorted_sample.sort_unstable_by(f32::total_cmp);
        let bin_edges: Vec<_> = (1..QUANTILE_BIN_COUNT)
            .filter_map(|bin_index| {
                sorted_sample
                    .get(bin_index * sorted_sample.len() / QUANTILE_BIN_COUNT)
                    .copied()
            })
            .collect();
        let bin_indices = values
            .iter()
            .map(|value| bin_edges.iter().filter(|&edge| value > edge).count() as u8)
            .collect();
        Self {
            values,
            bin_indices,
        }
    }

    /// Tests the linear effect and the bin means of this input on `residuals`, with a correction
    /// for `exp(log_test_count)` tests. If either is significant, subtracts both and returns true.
    fn remove_significant_effect(&self, residuals: &mut [f32], log_test_count: f32) -> bool {
        let row_count = residuals.len() as f32;
        let mean = residuals.iter().sum::<f32>() / row_count;
        let (mut yy_sum, mut xy_sum, mut xx_sum) = (1e-20, 0.0, 1e-20);
        let mut bins = [QuantileBinSums::default(); QUANTILE_BIN_COUNT];
        for ((residual, &x), &bin_index) in
            residuals.iter().zip(&self.values).zip(&self.bin_indices)
        {
            let y = residual - mean;
            yy_sum += y * y;
            xy_sum += x * y;
            xx_sum += x * x;
            let bin = &mut bins[usize::from(bin_index)];
            bin.row_count += 1.0;
            bin.x_sum += x;
            bin.y_sum += y;
        }
        let variance = yy_sum / row_count;
        let slope = xy_sum / xx_sum;
        let between_bin_sum_of_squares: f32 = bins
            .iter()
            .map(|bin| bin.y_sum * bin.y_sum / bin.row_count.max(1.0))
            .sum();
        // The thresholds approximate the quantiles of χ² with 1 and 7 degrees of freedom at which
        // about 0.2 false positives are expected over all tests.
        let is_significant = slope * xy_sum > (2.0 * log_test_count + 1.0) * variance
            || between_bin_sum_of_squares > (2.6 * log_test_count + 11.0) * variance;
        if is_significant {
            let bin_effects =
                bins.map(|bin| (bin.y_sum - slope * bin.x_sum) / bin.row_count.max(1.0));
            for ((residual, x), &bin_index) in residuals
                .iter_mut()
                .zip(&self.values)
                .zip(&self.bin_indices)
            {
                *residual -= mean + slope * x + bin_effects[usize::from(bin_index)];
            }
        }
        is_significant
    }
}
