//! Conversion between the network's standardised output and the original units of a target.

use crate::data::TargetBounds;

/// The output transform of one task: a prediction is `centre + std_dev · ŷ`, clipped to
/// `lower..=upper`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TargetScale {
    /// The centre, which is added in `f64` to preserve the differences of values near 1e9.
    pub centre: f64,
    /// The scale. It is 0 for a constant target, and negative for a task that cannot be predicted.
    pub std_dev: f64,
    /// The minimum prediction.
    pub lower: f64,
    /// The maximum prediction.
    pub upper: f64,
}

impl TargetScale {
    /// The scale of a task that has no training rows and cannot fall back to the fleet's scale.
    pub(crate) const UNKNOWN: Self = Self {
        centre: 0.0,
        std_dev: -1.0,
        lower: 0.0,
        upper: 0.0,
    };

    /// Returns a scale without bounds.
    pub(crate) fn new(centre: f64, std_dev: f64) -> Self {
        Self {
            centre,
            std_dev,
            lower: f64::MIN,
            upper: f64::MAX,
        }
    }

    /// Returns `[lower, upper]` in standardised units.
    pub(crate) fn standardised_limits(&self) -> [f32; 2] {
        [self.lower, self.upper].map(|limit| self.standardise(limit))
    }

    /// Returns the target value `y` in standardised units, or 0 if `std_dev` is not positive.
    ///
    /// `y` is clipped to the bounds first. No prediction can reach a value outside them, so its
    /// gradient would never vanish.
    pub(crate) fn standardise(&self, y: f64) -> f32 {
        if self.std_dev > 0.0 {
            ((self.clip_to_bounds(y) - self.centre) / self.std_dev).clamp(-1e6, 1e6) as f32
        } else {
            0.0
        }
    }

    /// Returns the network's `output` in the original units of the target, without clipping.
    #[inline(always)]
    pub(crate) fn unstandardise(&self, output: f32) -> f64 {
        self.centre + self.std_dev_or_nan() * f64::from(output)
    }

    /// Returns `std_dev`, or NaN for a task that cannot be predicted.
    #[inline(always)]
    pub fn std_dev_or_nan(&self) -> f64 {
        if self.std_dev < 0.0 {
            f64::NAN
        } else {
            self.std_dev
        }
    }

    /// Returns `y` clipped to `lower..=upper`. NaN is propagated.
    #[inline(always)]
    pub(crate) fn clip_to_bounds(&self, y: f64) -> f64 {
        let y = if y < self.lower { self.lower } else { y };
        if y > self.upper { self.upper } else { y }
    }

    /// Returns this scale with the user-specified `bounds` in place of the inferred ones. An
    /// inferred bound that conflicts with a specified one is moved to it.
    pub(crate) fn with_bounds(self, bounds: TargetBounds) -> Self {
        let upper = bounds
            .upper
            .unwrap_or(self.upper.max(bounds.lower.unwrap_or(f64::MIN)));
        let lower = bounds.lower.unwrap_or(self.lower.min(upper));
        Self {
            lower: lower.max(f64::MIN),
            upper: upper.min(f64::MAX),
            ..self
        }
    }

    /// Returns whether `other` has the same `centre` and `std_dev`, regardless of its bounds.
    pub(crate) fn has_same_transform(&self, other: &Self) -> bool {
        (self.centre, self.std_dev) == (other.centre, other.std_dev)
    }
}
