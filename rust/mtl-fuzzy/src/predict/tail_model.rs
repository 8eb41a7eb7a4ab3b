//! The log half-width of one tail of the prediction interval, packed for the kernels.

use ndarray::{Array2, ArrayView3, Axis, s};

use crate::kernel::PackedMatrices;
use crate::model::FuzzyNetwork;

/// The log half-width is the activation-weighted mean of the rules' linear functions, plus
/// `shared_slopes · x`.
pub(super) struct TailModel {
    pub rule_coefficients: PackedMatrices,
    /// Shape (targets, inputs).
    pub shared_slopes: Array2<f32>,
}

impl TailModel {
    /// Packs `coefficients`, which has shape (targets, rules, terms).
    ///
    /// If all rules have the same slopes, these are factored out, and only intercepts are averaged.
    pub fn new(network: &FuzzyNetwork, coefficients: ArrayView3<f32>) -> Self {
        let slopes = coefficients.slice(s![.., .., 1..]);
        let first_rule_slopes = slopes.index_axis(Axis(1), 0);
        let has_shared_slopes = slopes
            .axis_iter(Axis(1))
            .all(|rule_slopes| rule_slopes == first_rule_slopes);
        if has_shared_slopes {
            let intercepts = coefficients.slice(s![.., .., ..1]);
            Self {
                rule_coefficients: network.pack_shared_coefficients(intercepts),
                shared_slopes: first_rule_slopes.to_owned(),
            }
        } else {
            Self {
                rule_coefficients: network.pack_shared_coefficients(coefficients),
                shared_slopes: Array2::zeros(first_rule_slopes.dim()),
            }
        }
    }
}
