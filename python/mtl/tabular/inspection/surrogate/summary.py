"""The public `Summary`, which prints and evaluates the surrogate rules of all targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from mtl.argument_validation import check_integer
from mtl.errors import MtlError
from mtl.formatting import escape_control_characters
from mtl.tabular.frames import as_table, select_column, to_labels, to_numbers
from mtl.tabular.inspection.html import format_html_table
from mtl.tabular.inspection.rule_base import RuleBase
from mtl.tabular.inspection.surrogate.fitting import SYNTHETIC_ROW_COUNT, fit_rule_set
from mtl.tabular.inspection.surrogate.rule_set import SurrogateRuleSet
from mtl.tabular.inspection.synthetic_rows import sample_synthetic_rows
from mtl.tabular.prediction import Predictor
from mtl.tabular.preprocessing import materialize_time_features
from mtl.tabular.schema import FittedModel, Float64Array, index_label_variants

_MAX_RULES = 32
_BATCH_SIZE = 16_384


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """A surrogate of a model with a few rules per target, from `Model.summary`.

    Its printed form has everything that is needed to compute a prediction by hand.

    Attributes:
        model: The model that the rules approximate.
        rule_sets: The rules and unit corrections of each target.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
        >>> str(model.summary(rules=4)).startswith(" 1. IF wind_speed is below")
        True
    """

    model: FittedModel
    rule_sets: tuple[SurrogateRuleSet, ...]

    @property
    def fidelity(self) -> float:
        """The R² of the summary with respect to the model, measured on synthetic rows.

        Returns:
            The fraction of the within-unit variance of the model's predictions that the summary
            reproduces, which is at most 1. With several targets, it is the minimum.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> 0.9 < model.summary().fidelity <= 1
            True
        """
        return min(rule_set.fidelity for rule_set in self.rule_sets)

    @property
    def rules(self) -> pl.DataFrame:
        """The printed rules as a table.

        Returns:
            One row per `target` and `rule`, numbered from 1. `coverage` is the fraction of rows
            that satisfy the `condition`, and `conclusion` is the rule's equation.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.summary().rules.columns
            ['target', 'rule', 'coverage', 'condition', 'conclusion']
        """
        rows = [
            (rule_set.target, rule_number, *rule)
            for rule_set in self.rule_sets
            for rule_number, rule in enumerate(rule_set.format_rules(), 1)
        ]
        column_names = ["target", "rule", "coverage", "condition", "conclusion"]
        return pl.DataFrame(rows, column_names, orient="row")

    @property
    def units(self) -> pl.DataFrame:
        """The unit corrections as a table.

        Returns:
            One row per `unit` and `target`. The output of the rules is multiplied by `gain`, and
            `offset` is added. `extras` has one more offset per rule, which is weighted by the
            rule's membership. The result is clipped to `low` and `high`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.summary().units.columns
            ['unit', 'target', 'gain', 'offset', 'extras', 'low', 'high']
        """
        return pl.concat(map(_build_correction_table, self.rule_sets))

    def predict(self, frame: Any, *, unknown: Literal["error", "null"] = "error") -> pl.DataFrame:
        """Evaluate the printed rules for each row of a table.

        Args:
            frame: A table with the features and the unit, as for `Model.predict`.
            unknown: For a unit or category level that is not in the model, whether to raise an
                `"error"` or return `"null"`.

        Returns:
            A Float64 column `<target>_pred` for each target. It is null where the model's
            prediction is null, and for the other units if the summary was fitted to one unit.

        Raises:
            MtlError: If `unknown` is invalid, and in the same cases as `Model.predict`.

        Example:
            >>> import mtl
            >>> wind = mtl.presets.load("wind")
            >>> model = mtl.fit(wind.train, **wind.fit, method=mtl.Auto(rules=4))
            >>> model.summary().predict(wind.test.head(3)).shape
            (3, 1)
        """
        if unknown not in ("error", "null"):
            raise MtlError(f"unknown must be one of error, null, got {unknown!r}")
        model, table = materialize_time_features(self.model, as_table(frame))
        schema, predictor = model.schema, Predictor.from_options(model, None, {"unknown": unknown})
        query = table.frame.select(map(select_column, predictor.resolve_input_columns(table)))
        input_columns = table.collect(query).get_columns()
        # The model's predictions determine which rows are valid.
        model_outputs = predictor.predict_columns(input_columns)
        feature_values = [
            _to_raw_values(input_columns[index], feature.levels)
            for index, feature in enumerate(schema.features)
        ]
        points = np.column_stack(feature_values)
        outputs = []
        for rule_set in self.rule_sets:
            model_output = model_outputs[schema.targets.index(rule_set.target)]
            if schema.by:
                unit_indices = _to_raw_values(input_columns[-1], rule_set.units)
            else:
                unit_indices = np.zeros(len(model_output))
            is_valid = model_output.is_not_null().to_numpy() & ~np.isnan(unit_indices)
            valid_indices = np.flatnonzero(is_valid)
            predictions = np.full(len(model_output), np.nan)
            for start in range(0, len(valid_indices), _BATCH_SIZE):
                batch_indices = valid_indices[start : start + _BATCH_SIZE]
                predictions[batch_indices] = rule_set.predict(
                    points[batch_indices], unit_indices[batch_indices].astype(np.intp)
                )
            outputs.append(pl.Series(model_output.name, predictions, nan_to_null=True))
        return pl.DataFrame(outputs)

    def __repr__(self) -> str:
        return "\n\n".join(
            "\n".join(map(escape_control_characters, _format_text_lines(rule_set)))
            for rule_set in self.rule_sets
        )

    def _repr_html_(self) -> str:
        return f"<div>{''.join(map(_format_html, self.rule_sets))}</div>"


def summarise_model(model: FittedModel, rule_base: RuleBase, rules: Any, unit: Any) -> Summary:
    """Validate the arguments `rules` and `unit` of `Model.summary`, and fit the surrogate."""
    max_rules, schema = check_integer("rules", rules, 1, _MAX_RULES), rule_base.schema
    if unit is None:
        unit_indices = np.arange(len(schema.units))
    else:
        unit_indices = np.array([rule_base.get_unit_index(unit)])
    points = sample_synthetic_rows(schema, model.core, SYNTHETIC_ROW_COUNT)
    rule_sets = tuple(
        fit_rule_set(rule_base, points, unit_indices, target_index, max_rules)
        for target_index in range(len(schema.targets))
        if rule_base.can_predict(unit_indices, target_index).any()
    )
    return Summary(model, rule_sets)


def _to_raw_values(column: pl.Series, levels: Sequence[str] | None) -> Float64Array:
    """Return `column` as numbers, or as indices into `levels`. An invalid value becomes NaN."""
    if levels is None:
        expression = to_numbers(column.name, column.dtype)
    else:
        expression = to_labels(column.name, column.dtype).replace_strict(
            index_label_variants(levels), default=None, return_dtype=pl.Float64
        )
    return column.to_frame().select(expression).to_series().to_numpy()


def _build_correction_table(rule_set: SurrogateRuleSet) -> pl.DataFrame:
    columns = {"unit": rule_set.units, "target": rule_set.target, **rule_set.corrections._asdict()}
    return pl.DataFrame(columns).with_columns(pl.col("extras").arr.to_list()).drop_nans("gain")


def _format_text_lines(rule_set: SurrogateRuleSet) -> Iterator[str]:
    for rule_number, rule in enumerate(rule_set.format_rules(), 1):
        yield f"{rule_number:>2}. IF {rule.condition}  ({rule.coverage:.1%} of rows)"
        yield f"    THEN {rule.conclusion}"
    if corrections := rule_set.format_corrections():
        yield from ("", "For each unit, take that value")
        label_width = max(len(unit) for unit, _ in corrections)
        yield from (f"    {unit:<{label_width}}  {correction}" for unit, correction in corrections)
    yield from ("", *rule_set.format_notes(), *rule_set.format_fidelity())


def _format_html(rule_set: SurrogateRuleSet) -> str:
    rule_rows = [
        (str(rule_number), f"{coverage:.1%}", f"IF {condition}", f"THEN {conclusion}")
        for rule_number, (coverage, condition, conclusion) in enumerate(rule_set.format_rules(), 1)
    ]
    note_rows = [(note,) for note in (*rule_set.format_notes(), *rule_set.format_fidelity())]
    return (
        format_html_table(rule_rows)
        + format_html_table(rule_set.format_corrections())
        + format_html_table(note_rows)
    )
