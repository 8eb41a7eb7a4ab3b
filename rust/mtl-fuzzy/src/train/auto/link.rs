//! Link functions, whose inverses map network outputs to predictions during training.
//!
//! The ensemble fits a binary target with a logistic link, which accounts for the dependence of the
//! Bernoulli variance on the probability. The distilled network then regresses on the predicted
//! probabilities with an identity link.

/// The log odds per unit of network output. It sets the scale of the priors on the log odds.
const LOG_ODDS_SCALE: f32 = 4.0;
/// The lower bound on the derivative of the inverse link, as a fraction of its value at 0. It
/// bounds the Newton steps for rows where the logistic function is saturated.
const MIN_RELATIVE_DERIVATIVE: f32 = 0.3;

/// The link function of one task, in standardised target units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkFunction {
    lower: f32,
    upper: f32,
    /// The log odds at an output of 0 for a logistic link, or `None` for an identity link.
    base_log_odds: Option<f32>,
}

impl LinkFunction {
    /// Returns an identity link whose predictions are clipped to `[lower, upper]`.
    pub fn new_identity([lower, upper]: [f32; 2]) -> Self {
        Self {
            lower,
            upper,
            base_log_odds: None,
        }
    }

    /// Returns a logistic link with asymptotes `lower` and `upper` that maps 0 to 0, or an identity
    /// link unless `lower < 0 < upper`.
    pub fn new_logistic([lower, upper]: [f32; 2]) -> Self {
        Self {
            lower,
            upper,
            base_log_odds: (lower < 0.0 && upper > 0.0).then(|| (-lower / upper).ln()),
        }
    }

    /// Returns whether `value` is at or beyond the lower or upper limit.
    pub fn is_at_limit(self, value: f32) -> bool {
        value <= self.lower || value >= self.upper
    }

    /// Returns the prediction for a network `output`.
    #[inline(always)]
    pub fn apply_inverse(self, output: f32) -> f32 {
        let Self { lower, upper, .. } = self;
        match self.base_log_odds {
            None => output.max(lower).min(upper),
            Some(base_log_odds) => {
                lower + (upper - lower) / (1.0 + (-base_log_odds - LOG_ODDS_SCALE * output).exp())
            }
        }
    }

    /// Returns the fixed dispersion of a logistic link, or `None` for an identity link.
    ///
    /// The gradient of the log loss is `error / dispersion`, as that of a Gaussian likelihood is
    /// `error / variance`. A logistic link therefore has no noise variance to estimate.
    #[inline(always)]
    pub fn dispersion(self) -> Option<f32> {
        self.base_log_odds
            .map(|_| (self.upper - self.lower) / LOG_ODDS_SCALE)
    }

    /// Returns the derivative of the prediction with respect to the output, at `prediction`.
    pub fn compute_inverse_derivative(self, prediction: f32) -> f32 {
        self.dispersion().map_or(1.0, |dispersion| {
            let compute_derivative =
                |value: f32| (value - self.lower) * (self.upper - value) / dispersion;
            compute_derivative(prediction).max(MIN_RELATIVE_DERIVATIVE * compute_derivative(0.0))
        })
    }
}

/// Returns whether any of `links` is logistic.
pub(super) fn has_logistic_link(links: &[LinkFunction]) -> bool {
    links.iter().any(|link| link.base_log_odds.is_some())
}
