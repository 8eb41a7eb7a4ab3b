//! The prior covariance matrix of a task's random effects, for closed-form estimation.

use faer::{Mat, MatRef};
use ndarray::{Array2, ArrayView2};

use crate::model::{FuzzyNetwork, VarianceComponents};

/// A kind of random effect.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OffsetKind {
    /// A shift or a rescaling of the whole regression function.
    InterceptOrGain,
    /// A slope, or a term of one rule's consequent.
    Detail,
}

impl VarianceComponents {
    /// Returns the prior covariance of a task's random effects.
    ///
    /// The order is that of [`centre_consequents`]. Each variance component is replaced by
    /// `adjust_variance(kind, variance)`.
    pub(super) fn compute_prior_covariance(
        &self,
        network: &FuzzyNetwork,
        target: usize,
        adjust_variance: impl Fn(OffsetKind, f64) -> f64,
    ) -> Mat<f64> {
        let (rules, terms) = (network.rule_count(), network.term_count());
        // The columns of `offset_variances` are a rule's terms, the shared terms, and the gain.
        let variance = |kind: usize| {
            let direction = if kind == terms || kind == 2 * terms {
                OffsetKind::InterceptOrGain
            } else {
                OffsetKind::Detail
            };
            adjust_variance(direction, self.offset_variances[[target, kind]].into())
        };
        let fleet = centre_consequents(
            network,
            network.consequents.index_axis(ndarray::Axis(0), target),
        );
        // The directions that all rules share: each term of a linear function, and the gain.
        let together = Mat::from_fn(rules * terms, terms + 1, |at, direction| {
            let (term, rule) = (at / rules, at % rules);
            let value = match direction {
                gain if gain == terms => fleet[(at, 0)],
                0 => f64::from(term == 0),
                slope if term == 0 => network.centres[[rule, slope - 1]].into(),
                slope => f64::from(term == slope),
            };
            value * variance(terms + direction).sqrt()
        });
        let mut covariance = &together * together.transpose();
        (0..rules * terms).for_each(|at| covariance[(at, at)] += variance(at / rules));
        covariance
    }
}

/// Returns (rules, terms) `consequents` as one column, which is indexed by `[term][rule]`.
///
/// Each intercept becomes the consequent's value at the centre of its rule.
pub(super) fn centre_consequents(network: &FuzzyNetwork, consequents: ArrayView2<f32>) -> Mat<f64> {
    let (rules, terms) = consequents.dim();
    Mat::from_fn(rules * terms, 1, |at, _| {
        let (term, rule) = (at / rules, at % rules);
        let shift =
            (1..terms).map(|slope| consequents[[rule, slope]] * network.centres[[rule, slope - 1]]);
        f64::from(consequents[[rule, term]] + if term == 0 { shift.sum() } else { 0.0 })
    })
}

/// Returns the (rules, terms) consequents of `column`, as the inverse of [`centre_consequents`].
pub(super) fn uncentre_consequents(network: &FuzzyNetwork, column: MatRef<f64>) -> Array2<f32> {
    let (rules, terms) = (network.rule_count(), network.term_count());
    Array2::from_shape_fn((rules, terms), |(rule, term)| {
        let shift = (1..terms).map(|slope| {
            column[(slope * rules + rule, 0)] * f64::from(network.centres[[rule, slope - 1]])
        });
        (column[(term * rules + rule, 0)] - if term == 0 { shift.sum() } else { 0.0 }) as f32
    })
}
