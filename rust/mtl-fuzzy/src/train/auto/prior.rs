//! Gaussian priors on the parameters. The variances of the offsets are estimated by empirical
//! Bayes.

use super::weights::{ParameterLayout, TrainableParameters};
use crate::data::iter_target_tasks;
use crate::kernel::{RULE_GROUP_SIZE, RuleGroup};
use crate::optim::{Adam, Hyperparameters, flatten_groups};

/// The maximum prior standard deviation of a gain. Without this bound, dissimilar tasks could be
/// fitted as very large multiples of a shared function that tends to 0.
const MAX_GAIN_STD: f32 = 0.3;

/// The prior precision of each parameter, in the layout of [`TrainableParameters`].
#[derive(Clone)]
pub(crate) struct ParameterPrior {
    pub antecedent_precisions: Vec<RuleGroup>,
    pub consequent_precisions: Vec<RuleGroup>,
    /// One block per target.
    pub offset_precisions: Vec<Vec<RuleGroup>>,
    /// The variance components of each target: one per term of the rule offsets `B`, one per term
    /// of the global offsets `G`, and one for the gain `γ`.
    pub offset_variances: Vec<Vec<f32>>,
    initial_variances: Vec<f32>,
}

/// The sums over a set of offsets from which MacKay's update estimates their variance.
#[derive(Clone, Copy, Default)]
pub(crate) struct VarianceStatistics {
    /// The sum of the squared differences between the offsets and their prior means.
    pub sum_of_squares: f32,
    /// The effective number of parameters: the sum of the data precision of each offset as a
    /// fraction of its posterior precision.
    pub effective_count: f32,
}

impl std::ops::AddAssign for VarianceStatistics {
    fn add_assign(&mut self, other: Self) {
        self.sum_of_squares += other.sum_of_squares;
        self.effective_count += other.effective_count;
    }
}

fn compute_precision(std_dev: f32) -> f32 {
    std_dev.powi(-2)
}

/// Returns an offset block in which each offset is `get_value` of its variance component's index.
fn build_component_block(
    layout: ParameterLayout,
    get_value: impl Fn(usize) -> f32,
) -> Vec<RuleGroup> {
    layout.build_consequent_block(
        &get_value,
        |term_index| get_value(layout.term_count + term_index),
        get_value(2 * layout.term_count),
    )
}

/// Returns the [`VarianceStatistics`] of each parameter of `block`. `fisher_scale` converts a mean
/// squared gradient to a data precision.
fn iter_variance_statistics(
    block: &Adam,
    prior_precisions: &[f32],
    fisher_scale: f32,
) -> impl Iterator<Item = VarianceStatistics> {
    let squared_deviations = flatten_groups(&block.values)
        .iter()
        .zip(flatten_groups(&block.prior_means))
        .map(|(value, prior_mean)| (value - prior_mean).powi(2));
    let data_fractions = block
        .iter_data_precisions(fisher_scale)
        .zip(prior_precisions)
        .map(|(data_precision, prior_precision)| {
            data_precision / (data_precision + prior_precision)
        });
    squared_deviations
        .zip(data_fractions)
        .map(|(sum_of_squares, effective_count)| VarianceStatistics {
            sum_of_squares,
            effective_count,
        })
}

impl ParameterPrior {
    pub fn new(parameters: &TrainableParameters, hyperparameters: &Hyperparameters) -> Self {
        let layout = parameters.layout;
        let target_count = parameters.consequents.len();
        // The rule offsets and the global intercept come first, then the global slopes and gain.
        let mut std_devs = vec![hyperparameters.offset_prior_std; layout.term_count + 1];
        std_devs.extend(vec![hyperparameters.gain_prior_std; layout.term_count]);
        let initial_variances: Vec<_> = std_devs.iter().map(|std_dev| std_dev * std_dev).collect();
        let intercept_precision = compute_precision(hyperparameters.intercept_prior_std);
        let slope_precision = compute_precision(hyperparameters.slope_prior_std);
        let offset_precisions =
            build_component_block(layout, |index| 1.0 / initial_variances[index]);
        Self {
            antecedent_precisions: layout.build_antecedent_block(
                |_, _| compute_precision(hyperparameters.centre_prior_std),
                compute_precision(hyperparameters.sharpness_prior_std),
                compute_precision(hyperparameters.shared_sharpness_prior_std),
            ),
            consequent_precisions: layout.build_consequent_block(
                |term_index| {
                    if term_index == 0 {
                        intercept_precision
                    } else {
                        slope_precision
                    }
                },
                |_| compute_precision(hyperparameters.global_linear_prior_std),
                1.0,
            ),
            offset_precisions: vec![offset_precisions; target_count],
            offset_variances: vec![initial_variances.clone(); target_count],
            initial_variances,
        }
    }

    /// Multiplies the current and initial offset variances by `factor`. The precisions are not
    /// recomputed until [`Self::update_variances`] is called.
    pub fn scale_variances(&mut self, factor: f32) {
        let current_variances = self.offset_variances.iter_mut().flatten();
        for variance in current_variances.chain(&mut self.initial_variances) {
            *variance *= factor;
        }
    }

    /// Returns statistics for each variance component of a target, which contain only the initial
    /// variance as one pseudo-observation.
    pub fn initialise_statistics(&self) -> Vec<VarianceStatistics> {
        self.initial_variances
            .iter()
            .map(|&variance| VarianceStatistics {
                sum_of_squares: variance,
                effective_count: 1.0,
            })
            .collect()
    }

    /// Applies MacKay's update, `variance = sum_of_squares / effective_count`, to the components of
    /// target `target_index`. A component that has only its pseudo-observation is unchanged.
    pub fn update_variances(
        &mut self,
        layout: ParameterLayout,
        target_index: usize,
        statistics: &[VarianceStatistics],
    ) {
        let variances = &mut self.offset_variances[target_index];
        for (variance, component) in variances.iter_mut().zip(statistics) {
            if component.effective_count != 1.0 {
                *variance = component.sum_of_squares / component.effective_count;
            }
        }
        let gain_variance = &mut variances[2 * layout.term_count];
        *gain_variance = gain_variance.min(MAX_GAIN_STD.powi(2));
        self.offset_precisions[target_index] =
            build_component_block(layout, |index| 1.0 / variances[index]);
    }

    /// Updates the variances of the per-rule slope offsets, which the mixed model does not solve
    /// for. `fisher_scales` converts the mean squared gradients of each task to data precisions.
    pub fn update_slope_variances(
        &mut self,
        parameters: &TrainableParameters,
        fisher_scales: &[f32],
    ) {
        let layout = parameters.layout;
        let target_count = self.offset_variances.len();
        let component_indices = build_component_block(layout, |index| index as f32);
        for target_index in 0..target_count {
            let precisions = flatten_groups(&self.offset_precisions[target_index]);
            let mut offset_totals = vec![VarianceStatistics::default(); layout.gain_index() + 1];
            for (block, &fisher_scale) in
                iter_target_tasks(&parameters.offsets, target_index, target_count)
                    .zip(iter_target_tasks(fisher_scales, target_index, target_count))
            {
                let start_index = (component_indices.len() - block.values.len()) * RULE_GROUP_SIZE;
                let task_statistics =
                    iter_variance_statistics(block, &precisions[start_index..], fisher_scale);
                for (total, statistics) in
                    offset_totals[start_index..].iter_mut().zip(task_statistics)
                {
                    *total += statistics;
                }
            }
            let mut component_totals = self.initialise_statistics();
            for (&total, &index) in offset_totals.iter().zip(flatten_groups(&component_indices)) {
                let component_index = index as usize;
                if (1..layout.term_count).contains(&component_index) {
                    component_totals[component_index] += total;
                }
            }
            self.update_variances(layout, target_index, &component_totals);
        }
    }
}
