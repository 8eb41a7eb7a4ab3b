"""Estimates of the effect of an intervention on a unit."""

from mtl.tabular.impact.uplift_estimation import estimate_uplift, uplift
