"""The surrogate of one target. Its predictions and its text use the same rounded parameters."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mtl.formatting import format_count
from mtl.tabular.inspection.rounding import format_exact, format_number
from mtl.tabular.inspection.surrogate.feature_bins import BasisFunction, FeatureBins
from mtl.tabular.inspection.surrogate.partition import Box
from mtl.tabular.schema import Float64Array, IndexArray

# The fidelity from which a surrogate is reported as close to the model. The second threshold
# applies if its RMSE against the model is at most the model's noise scale.
_MIN_FIDELITY = 0.99
_MIN_FIDELITY_WITHIN_NOISE = 0.95
_MAX_LISTED_UNITS = 100


class ConsequentTerm(NamedTuple):
    """The product of a coefficient and a basis function."""

    coefficient: float
    basis: BasisFunction


class SparseConsequent(NamedTuple):
    """The sum of an intercept and a few terms."""

    intercept: float
    terms: tuple[ConsequentTerm, ...] = ()


class SurrogateRule(NamedTuple):
    """A rule that predicts `consequent` for the rows in `box`."""

    box: Box
    consequent: SparseConsequent
    coverage: float
    """The fraction of the synthetic rows that are in `box`."""


class FormattedRule(NamedTuple):
    """A rule's coverage, with the text after its IF and after its THEN."""

    coverage: float
    condition: str
    conclusion: str


@dataclass(frozen=True)
class PiecewiseLinearModel:
    """Rules whose memberships sum to 1 at every point."""

    feature_bins: Sequence[FeatureBins]
    rules: Sequence[SurrogateRule]
    half_widths: dict[int, float]
    """By feature index, the half-width of the linear transition between adjacent boxes."""

    def compute_memberships(self, points: Float64Array) -> Float64Array:
        """Return the (rules, points) memberships of (points, features) raw values."""
        memberships = np.ones((len(self.rules), len(points)))
        for membership, rule in zip(memberships, self.rules, strict=True):
            for feature_index, bin_range in rule.box:
                membership *= self.feature_bins[feature_index].compute_membership(
                    points[:, feature_index], bin_range, self.half_widths.get(feature_index, 0.0)
                )
        return memberships

    def evaluate_consequents(self, points: Float64Array) -> Float64Array:
        """Return the (rules, points) outputs of the consequents."""
        outputs = np.empty((len(self.rules), len(points)))
        for output, rule in zip(outputs, self.rules, strict=True):
            output[:] = rule.consequent.intercept
            for coefficient, (feature_index, parameter) in rule.consequent.terms:
                bins = self.feature_bins[feature_index]
                output += coefficient * bins.evaluate_basis(points[:, feature_index], parameter)
        return outputs

    def format_premise(self, box: Box) -> str:
        """Return the conditions of `box`, starting with the feature that most rules constrain."""
        usage_counts = Counter(
            condition.feature_index for rule in self.rules for condition in rule.box
        )
        conditions = sorted(box, key=lambda condition: -usage_counts[condition.feature_index])
        clauses = (
            self.feature_bins[feature_index].format_condition(bin_range)
            for feature_index, bin_range in conditions
        )
        return " AND ".join(clauses) or "always"

    def format_consequent(self, consequent: SparseConsequent) -> str:
        """Return `consequent` as the right-hand side of an equation."""
        text = format_exact(consequent.intercept)
        for coefficient, (feature_index, parameter) in consequent.terms:
            basis_text = self.feature_bins[feature_index].format_basis(parameter)
            text += f" {_format_addend(coefficient)}·{basis_text}"
        return text


class UnitCorrections(NamedTuple):
    """Each unit's correction of the rules' output. The fields are columns of `Summary.units`."""

    gain: Float64Array
    """NaN for a unit without predictions."""
    offset: Float64Array
    extras: Float64Array
    """The (units, rules) offsets that are weighted by the rules' memberships."""
    low: Float64Array
    high: Float64Array

    def __call__(
        self, memberships: Float64Array, rule_outputs: Float64Array, unit_indices: IndexArray
    ) -> Float64Array:
        """Return the corrected predictions for (rules, points) `memberships` and `rule_outputs`.

        `unit_indices` is broadcast against the points.
        """
        uncorrected = (memberships * rule_outputs).sum(axis=0)
        predictions = self.gain[unit_indices] * uncorrected + self.offset[unit_indices]
        predictions += (self.extras[unit_indices] * memberships.T).sum(axis=-1)
        return np.asarray(predictions.clip(self.low[unit_indices], self.high[unit_indices]))


@dataclass(frozen=True)
class SurrogateRuleSet:
    """The rules of one target, with the unit corrections and the error against the model."""

    target: str
    shared_model: PiecewiseLinearModel
    units: Sequence[str]
    corrections: UnitCorrections
    fidelity: float
    """The fraction of the within-unit variance of the model's predictions that is reproduced."""
    rmse: float
    """The RMSE against the model's predictions, averaged over units."""
    noise_scale: float
    """The model's typical error: the half-width of its 68.3% prediction interval."""

    @property
    def is_close(self) -> bool:
        """Whether the fidelity is high enough to use the surrogate in place of the model."""
        is_within_noise = self.rmse <= self.noise_scale
        return self.fidelity >= (_MIN_FIDELITY_WITHIN_NOISE if is_within_noise else _MIN_FIDELITY)

    def predict(self, points: Float64Array, unit_indices: IndexArray) -> Float64Array:
        """Return the predictions for (points, features) raw values and indices into `units`."""
        memberships = self.shared_model.compute_memberships(points)
        rule_outputs = self.shared_model.evaluate_consequents(points)
        return self.corrections(memberships, rule_outputs, unit_indices)

    def format_rules(self) -> list[FormattedRule]:
        """Return each rule's coverage, condition and conclusion."""
        model = self.shared_model
        return [
            FormattedRule(
                rule.coverage,
                model.format_premise(rule.box),
                f"{self.target} = {model.format_consequent(rule.consequent)}",
            )
            for rule in model.rules
        ]

    def format_fidelity(self) -> list[str]:
        """Return the sentences that report `fidelity`, `rmse` and `noise_scale`."""
        percentage = f"{np.floor(max(self.fidelity, 0) * 1000) / 10:g}%"
        rmse, noise = (format_number(error, error / 10) for error in (self.rmse, self.noise_scale))
        rating = "follows the model closely" if self.is_close else "is NOT close to the model"
        return [
            f"This {rating}: it accounts for {percentage} of the variation in its predictions.",
            f"It is typically {rmse} from them, and they are typically {noise} from the truth.",
        ]

    def format_notes(self) -> list[str]:
        """Return the sentences that define the notation, the transitions and the shared bounds."""
        feature_bins = self.shared_model.feature_bins
        legends = (
            feature_bins[term.basis.feature_index].format_legend()
            for rule in self.shared_model.rules
            for term in rule.consequent.terms
        )
        notes = list(dict.fromkeys(filter(None, legends)))
        transitions = [
            f"{feature_bins[index].name} ± {feature_bins[index].format_value(half_width)}"
            for index, half_width in self.shared_model.half_widths.items()
            if half_width
        ]
        if transitions:
            notes.append(f"Rules blend in proportion across each border: {', '.join(transitions)}.")
        if self._has_shared_bounds and (bounds := self._format_bounds(self._trained_indices[0])):
            notes.append(f"In the end, {self.target} is {bounds}.")
        return notes

    def format_corrections(self) -> list[tuple[str, str]]:
        """Return each unit's label and correction. The list is empty if there is only one unit."""
        unit_indices = self._trained_indices if len(self.units) > 1 else []
        rows = [
            (self.units[unit_index], self._format_correction(unit_index))
            for unit_index in unit_indices[:_MAX_LISTED_UNITS]
        ]
        if omitted_count := len(unit_indices[_MAX_LISTED_UNITS:]):
            rows.append(("…", f"and {format_count(omitted_count, 'more unit')}"))
        return rows

    @cached_property
    def _trained_indices(self) -> list[int]:
        """The indices of the `units` that have predictions of the target."""
        return list(np.flatnonzero(~np.isnan(self.corrections.gain)))

    @cached_property
    def _has_shared_bounds(self) -> bool:
        bounds = np.column_stack([self.corrections.low, self.corrections.high])
        trained_bounds = bounds[self._trained_indices]
        return bool((trained_bounds == trained_bounds[0]).all())

    def _format_correction(self, unit_index: int) -> str:
        gain, offset = self.corrections.gain[unit_index], self.corrections.offset[unit_index]
        # An offset directly after a numeric unit label would read as arithmetic on that label, so
        # it is always preceded by the gain.
        gain_text = f"× {format_exact(gain)}" if gain != 1 or offset else ""
        clauses = [f"{gain_text} {_format_addend(offset)}" if offset else gain_text]
        clauses += [
            f"{_format_addend(rule_offset)} under rule {rule_number}"
            for rule_number, rule_offset in enumerate(self.corrections.extras[unit_index], 1)
            if rule_offset
        ]
        if not self._has_shared_bounds:
            clauses.append(self._format_bounds(unit_index))
        return ", ".join(filter(None, clauses)) or "as the rules say"

    def _format_bounds(self, unit_index: int) -> str:
        bounds = {
            "at least": self.corrections.low[unit_index],
            "at most": self.corrections.high[unit_index],
        }
        return " and ".join(
            f"{qualifier} {format_exact(bound)}"
            for qualifier, bound in bounds.items()
            if np.isfinite(bound)
        )


def _format_addend(value: float) -> str:
    return f"{'−' if value < 0 else '+'} {format_exact(abs(value))}"
