//! The hyperparameters of the default trainer, each declared once with its default and meaning.

use crate::error::{Error, Result};

/// Defines [`Hyperparameters`], its defaults and its setter from `name = default` entries.
macro_rules! define_hyperparameters {
    ($($(#[$documentation:meta])+ $name:ident = $default:expr,)+) => {
        /// The hyperparameters of in-memory fits, streamed fits, adaptation and updates.
        ///
        /// Standard deviations are in units of the standardised inputs and targets.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct Hyperparameters {
            $($(#[$documentation])+ pub $name: f32,)+
        }

        impl Default for Hyperparameters {
            fn default() -> Self {
                Self { $($name: $default as f32,)+ }
            }
        }

        impl Hyperparameters {
            /// Returns a copy in which the field `name` is set to `value`, for use by benchmarks.
            ///
            /// # Errors
            ///
            /// Returns [`Error::Invalid`] if no field has that name.
            pub fn with_value(mut self, name: &str, value: f32) -> Result<Self> {
                match name {
                    $(stringify!($name) => self.$name = value,)+
                    _ => {
                        let valid_names = [$(stringify!($name)),+].join(", ");
                        return Err(Error::Invalid(format!(
                            "unknown hyperparameter {name:?}, expected one of {valid_names}"
                        )));
                    }
                }
                Ok(self)
            }
        }
    };
}

define_hyperparameters! {
    // Optimisation.

    /// The number of rules per network at the start of the search.
    initial_rule_count = 16,
    /// The number of training steps for a table of up to 2,000 rows.
    base_step_count = 400,
    /// For larger tables, the step count is proportional to the row count to this power.
    step_count_exponent = 0.2,
    /// The step count multiplier for a binary target, which carries less information per row.
    binary_step_multiplier = 3,
    /// The number of steps of the pilot fit, which determines target scales, bounds and outliers.
    pilot_step_count = 200,
    /// The minimum gain in Gaussian log-likelihood per row for a feature to be a candidate for the
    /// log transform. A log-normal feature reaches the default at a standard deviation of 0.8.
    log_transform_min_likelihood_gain = 0.5,
    /// The minimum fraction of a short trial's error that a log transform must remove. A smaller
    /// reduction is often noise, and an unnecessary log transform extrapolates badly.
    log_transform_min_error_reduction = 0.1,
    /// The number of rows per step.
    batch_size = 256,
    /// The number of tasks per step, if they have enough rows to fill a batch.
    tasks_per_step = 8,
    /// The peak learning rate of Adam.
    learning_rate = 0.08,
    /// Above `base_step_count`, the learning rate is inversely proportional to the step count to
    /// this power.
    learning_rate_exponent = 0.3,
    /// The learning rate of the offsets, as a fraction of that of the shared parameters.
    offset_learning_rate_ratio = 0.6,
    /// The fraction of the steps over which the prior and the weight noise ramp up from 0.
    regularisation_warmup_fraction = 0.35,
    /// The standard deviation of the weight noise, in posterior standard deviations.
    weight_noise = 1.3,
    /// The weight noise of the antecedents and the offsets, as a fraction of `weight_noise`.
    secondary_noise_ratio = 0.85,
    /// The number of exact solves for the tasks' intercept and slope offsets in one training run.
    offset_solve_count = 4,

    // Noise model and outliers.

    /// The number of rows per observation if the residuals are independent.
    base_rows_per_observation = 0.75,
    /// The rows per observation are proportional to the design effect to this power. An exponent
    /// of 1 would be correct for a mean, but the inputs decorrelate faster than the residuals.
    design_effect_exponent = 0.55,
    /// The threshold of the Huber loss under the normal objective, as a multiple of the RMSE.
    huber_delta = 2.5,
    /// A target value is out of range if its distance from all other values exceeds this multiple
    /// of their range.
    out_of_range_gap = 100,
    /// A row is a spike if its absolute residual exceeds this multiple of the median one.
    spike_threshold = 12,
    /// A row is downtime if its value is at the task's floor, and below the prediction by more than
    /// this multiple of the median absolute residual.
    downtime_threshold = 5,
    /// The weight of a task's rows is inversely proportional to its relative residual variance to
    /// this power.
    task_variance_exponent = 0.4,
    /// The number of observations at which a task's noise estimate and the fleet's have equal
    /// weight.
    noise_prior_observations = 30,
    /// The minimum row count for per-rule offsets. A smaller task has only an intercept offset,
    /// slope offsets and a gain.
    min_rows_for_rule_offsets = 8,

    // Online updates.

    /// The half-life of a row's weight in the update of a task's intercept and gain, in days.
    half_life_days = 21,
    /// The lower bound of that half-life, in rows.
    min_half_life_rows = 200,
    /// The half-life for the per-rule consequent coefficients, as a multiple of the half-life for
    /// the intercept and gain.
    detail_half_life_multiplier = 2,
    /// The weight of the prior on the per-rule consequent coefficients, as a number of rows.
    update_prior_rows = 300,
    /// The maximum change in an interval's log width, as a multiple of its excess miscoverage rate.
    coverage_tracking_rate = 3,
    /// The number of rows of a unit over which half of that change is applied.
    coverage_half_life_rows = 30,

    // Initialisation and priors. A rule's sharpness is the negative logarithm of its width.

    /// The factor by which the k-means centroids are shrunk toward the mean to initialise centres.
    initial_centre_scale = 0.3,
    /// The initial sharpness of a rule.
    initial_sharpness = 0.3,
    /// The prior standard deviation of a rule's centre.
    centre_prior_std = 0.7,
    /// The prior standard deviation of a rule's sharpness.
    sharpness_prior_std = 0.8,
    /// The prior standard deviation of the per-input sharpness that all rules share.
    shared_sharpness_prior_std = 0.4,
    /// The prior standard deviation of a rule's intercept.
    intercept_prior_std = 1,
    /// The prior standard deviation of a rule's slopes.
    slope_prior_std = 0.25,
    /// The prior standard deviation of the coefficients of the linear term that all rules share.
    global_linear_prior_std = 0.1,
    /// The initial prior standard deviation of a task's per-rule offsets and intercept offset.
    offset_prior_std = 0.1,
    /// The initial prior standard deviation of a task's global slope offsets and gain.
    gain_prior_std = 0.045,

    // Model selection.

    /// The number of contiguous time blocks per task, which are assigned to the folds round-robin.
    time_block_count = 8,
    /// A table has a high signal-to-noise ratio if its observations per input, divided by the mean
    /// squared error of the pilot fit, exceed this value.
    high_signal_threshold = 13_000,
    /// The number of observations per input above which a high-signal table gets twice the steps.
    observations_to_double_steps = 400,
    /// The number of observations per input above which a high-signal table gets twice the rules.
    observations_to_double_rules = 2500,
    /// The ratio of held-out error to training error at which stronger priors are tried.
    overfit_error_ratio = 1.4,
    /// The R² below which stronger priors are tried, up to twice.
    weak_signal_r_squared = 0.1,
    /// The factor by which each such trial multiplies the prior strength.
    prior_strength_multiplier = 3,
    /// Larger networks are tried if the training error of the first trial is below this fraction of
    /// the error of the pilot fit.
    underfit_error_ratio = 0.65,
    /// Larger networks are also tried if the training error is too low for noise to be the limit:
    /// below this value times the ratio of held-out error to training error.
    low_noise_threshold = 0.04,
    /// The minimum relative error reduction of a growth round for another round to follow.
    growth_min_error_reduction = 0.1,
    /// The factor by which each growth round multiplies the prior strength.
    growth_prior_multiplier = 0.5,
    /// The maximum number of growth rounds. Each round triples the step count.
    max_growth_rounds = 2,
    /// The number of ensemble members that are trained on all rows, in addition to one per fold.
    full_data_member_count = 2,
    /// The ensemble weight of a member trained on all rows, relative to that of a fold's member.
    full_data_member_weight = 1.33,
    /// The maximum number of override rules.
    max_override_rules = 16,
    /// The minimum fraction of the total squared error that an override rule must explain.
    override_min_gain = 0.005,
    /// The minimum row count of an override rule for a binary target, where two rare outcomes are
    /// often adjacent by coincidence.
    binary_override_min_rows = 20,
    /// The minimum fraction of the held-out error that all override rules together must remove.
    override_min_error_reduction = 0.01,
    /// The minimum fraction of the squared error within its region that an override rule must
    /// explain.
    override_min_purity = 0.4,

    // Distillation.

    /// The step count of the student network, as a multiple of that of its teachers.
    student_step_multiplier = 1.2,
    /// A synthetic sample is a training row, displaced by this fraction of the difference between
    /// two other rows.
    synthetic_jitter = 0.15,
    /// The fraction of synthetic samples that use `wide_jitter`, to cover gaps between the rows.
    wide_jitter_fraction = 0.25,
    /// The value that replaces `synthetic_jitter` for those samples.
    wide_jitter = 0.9,
    /// The fraction of synthetic samples that lie outside the range of the training rows.
    extrapolation_fraction = 0.2,
    /// The weight of a synthetic sample outside that range, relative to one inside it.
    extrapolation_weight = 0.5,
    /// The maximum distance of such a sample from an input's range, as a fraction of the range.
    extrapolation_distance = 0.7,
    /// The number of synthetic samples per independent observation.
    synthetic_rows_per_observation = 10,
    /// The maximum fraction by which a smaller rule base may increase the held-out squared error.
    distillation_tolerance = 0.012,
    /// The initial prior variance of the corrections to a student's offsets, as a fraction of the
    /// variance of the offsets.
    student_offset_variance_ratio = 0.3,
}
