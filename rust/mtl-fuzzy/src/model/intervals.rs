//! Prediction intervals, calibrated by conformal prediction on held-out residuals.

use ndarray::{Array1, Array2, Array4, ArrayView1, Axis, s};

use super::network::FuzzyNetwork;
use super::validation::{check_magnitudes, check_non_negative, check_shape};
use crate::error::Result;
use crate::kernel::PackedMatrices;

/// The number of quantiles of the conformal scores that a model stores per target.
pub(crate) const SCORE_QUANTILE_COUNT: usize = 1024;

/// The half-width of the central 90% interval of a standard normal distribution. The tail models
/// are fitted at that coverage.
pub(crate) const NORMAL_90_HALF_WIDTH: f64 = 1.645;

/// The index of the Pareto tail that is assumed beyond the maximum score. It is slightly above 2,
/// the threshold for a finite variance.
const PARETO_TAIL_INDEX: f64 = 2.5;

/// The parameters of the prediction intervals.
///
/// In standardised units, each half-width is `score · noise_factor · exp(log_width)`, where
/// `log_width` is the output of the model for the lower or the upper tail.
#[derive(Clone, Debug, PartialEq)]
pub struct ConformalIntervals {
    /// The per-rule linear coefficients of the lower and the upper log width, with shape
    /// (2, targets, rules, inputs + 1). The log width is their activation-weighted mean. A fit
    /// gives all rules the same slopes, which makes prediction faster.
    pub tail_coefficients: Array4<f32>,
    /// The training range to which the log widths are clamped, with shape (targets, 2).
    pub log_width_ranges: Array2<f32>,
    /// The ratio of each task's noise scale to the fleet's, with shape (tasks + targets,).
    pub noise_factors: Array1<f32>,
    /// Evenly spaced quantiles of the absolute scores, with shape (targets, quantiles). A score is
    /// a held-out residual divided by the half-width of its tail.
    pub absolute_scores: Array2<f32>,
    /// Evenly spaced quantiles of the signed scores, with shape (targets, quantiles). They are used
    /// for quantile predictions.
    pub signed_scores: Array2<f32>,
    /// The number of held-out residuals, with shape (targets,).
    pub score_counts: Array1<f64>,
    /// The bounds to which intervals are clipped, with shape (targets, 2). A bound is specified by
    /// the user, or is an extreme of the training values with a point mass, such as 0 kW.
    pub target_limits: Array2<f64>,
    /// The training range of each input, with shape (inputs, 2).
    pub input_ranges: Array2<f32>,
    /// The slope magnitude of the regression function along each input, with shape
    /// (targets, inputs). Outside `input_ranges` the function may continue or level off, so an
    /// interval widens by this slope times the distance from the range.
    pub extrapolation_slopes: Array2<f32>,
}

impl ConformalIntervals {
    /// Returns the packed coefficients of the lower and the upper tail.
    pub(crate) fn pack_tails(&self, network: &FuzzyNetwork) -> [PackedMatrices; 2] {
        [0, 1].map(|tail_index| {
            network.pack_shared_coefficients(self.tail_coefficients.index_axis(Axis(0), tail_index))
        })
    }

    /// Returns the threshold that a new row's absolute score is below with probability `coverage`.
    pub(crate) fn compute_threshold(&self, target_index: usize, coverage: f64) -> f64 {
        compute_conformal_quantile(
            self.absolute_scores.row(target_index),
            self.score_counts[target_index],
            coverage,
            1.0,
        )
    }

    /// Returns the signed scores of the lower and the upper bound of the interval, if `coverage` is
    /// given, followed by the signed score at each of `quantile_levels`.
    pub(crate) fn compute_score_quantiles(
        &self,
        target_index: usize,
        coverage: Option<f64>,
        quantile_levels: &[f64],
    ) -> Vec<f64> {
        let threshold = coverage.map(|coverage| self.compute_threshold(target_index, coverage));
        let bound_scores = threshold
            .into_iter()
            .flat_map(|threshold| [-threshold, threshold]);
        let quantile_scores = quantile_levels.iter().map(|&probability| {
            compute_signed_quantile(
                self.signed_scores.row(target_index),
                self.score_counts[target_index],
                probability,
            )
        });
        bound_scores.chain(quantile_scores).collect()
    }

    /// Returns an error if an array does not match `network` or has an invalid value.
    pub(crate) fn validate(&self, network: &FuzzyNetwork) -> Result<()> {
        let (target_count, input_count) = (network.target_count(), network.input_count());
        let score_shape = [target_count, SCORE_QUANTILE_COUNT];
        check_shape(
            "intervals.sides",
            self.tail_coefficients.shape(),
            &[2, target_count, network.rule_count(), input_count + 1],
        )?;
        check_shape(
            "intervals.extents",
            self.log_width_ranges.shape(),
            &[target_count, 2],
        )?;
        check_shape(
            "intervals.factors",
            self.noise_factors.shape(),
            &[network.task_count() + target_count],
        )?;
        check_shape(
            "intervals.scores",
            self.absolute_scores.shape(),
            &score_shape,
        )?;
        check_shape("intervals.signed", self.signed_scores.shape(), &score_shape)?;
        check_shape("intervals.rows", self.score_counts.shape(), &[target_count])?;
        check_shape(
            "intervals.limits",
            self.target_limits.shape(),
            &[target_count, 2],
        )?;
        check_shape(
            "intervals.edges",
            self.input_ranges.shape(),
            &[input_count, 2],
        )?;
        check_shape(
            "intervals.slopes",
            self.extrapolation_slopes.shape(),
            &[target_count, input_count],
        )?;
        check_magnitudes("intervals.sides", &self.tail_coefficients)?;
        check_magnitudes("intervals.extents", &self.log_width_ranges)?;
        check_magnitudes("intervals.edges", &self.input_ranges)?;
        check_magnitudes("intervals.slopes", &self.extrapolation_slopes)?;
        check_non_negative("intervals.factors", &self.noise_factors)?;
        check_non_negative("intervals.scores", &self.absolute_scores)?;
        check_non_negative("intervals.rows", &self.score_counts)
    }
}

/// Returns the conformal quantile at `probability` of the ascending signed `scores`, which
/// summarise `score_count` residuals.
pub(crate) fn compute_signed_quantile(
    scores: ArrayView1<f32>,
    score_count: f64,
    probability: f64,
) -> f64 {
    if probability < 0.5 {
        -compute_conformal_quantile(
            scores.slice(s![..;-1]),
            score_count,
            1.0 - probability,
            -1.0,
        )
    } else {
        compute_conformal_quantile(scores, score_count, probability, 1.0)
    }
}

/// Returns the upper conformal quantile at `probability` of `sign · scores`, which must be
/// ascending and summarise `score_count` residuals.
fn compute_conformal_quantile(
    scores: ArrayView1<f32>,
    score_count: f64,
    probability: f64,
    sign: f64,
) -> f64 {
    if score_count == 0.0 {
        return f64::INFINITY;
    }
    let rank = ((score_count + 1.0) * probability).ceil();
    let last_index = scores.len() - 1;
    let fractional_index =
        (rank.min(score_count) - 1.0) / (score_count - 1.0).max(1.0) * last_index as f64;
    let score = sign * f64::from(scores[(fractional_index.round() as usize).min(last_index)]);
    // If `rank` exceeds `score_count`, extrapolate from the maximum score with a Pareto tail.
    let tail_factor = ((1.0 - probability) * (score_count + 1.0)).powf(-1.0 / PARETO_TAIL_INDEX);
    score + score.abs() * (tail_factor - 1.0).max(0.0)
}
