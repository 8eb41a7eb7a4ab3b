"""`Model.rules`: the exact parameters as a table."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mtl.tabular.inspection.rule_base import RuleBase
from mtl.tabular.schema import Feature, Float64Array, IndexArray

_MAX_LISTED_UNITS = 3


class _RuleDescription(NamedTuple):
    """The leading columns of one row of the table."""

    rule: int
    target: str
    unit: str | None
    """The unit of a specific rule."""
    coverage: float
    text: str
    """The premise, and the consequent of the median unit."""
    departures: str | None
    """The units whose consequents differ most from the median unit's, with the differences."""


def build_rule_table(rule_base: RuleBase, unit: Any) -> pl.DataFrame:
    """Return the table of `Model.rules`, in descending order of coverage."""
    unit_index = None if unit is None else rule_base.get_unit_index(unit)
    target_indices = range(len(rule_base.schema.targets))
    sort_keys = sorted(
        (-rule_base.coverage[rule_index], rule_index, target_index)
        for target_index in target_indices
        for rule_index in rule_base.get_active_rules(target_index, unit_index).tolist()
    )
    descriptions = pl.DataFrame(
        [
            description
            for _, rule_index, target_index in sort_keys
            if (description := _describe_rule(rule_base, rule_index, target_index, unit_index))
        ],
        schema={
            "rule": pl.Int64,
            "target": pl.String,
            "unit": pl.String,
            "coverage": pl.Float64,
            "text": pl.String,
            "departures": pl.String,
        },
        orient="row",
    )
    premises = _build_premise_table(rule_base)
    consequents = pl.concat(
        _build_consequent_table(rule_base, target_index, unit_index)
        for target_index in target_indices
    )
    return descriptions.join(premises, on="rule", maintain_order="left").join(
        consequents, on=["rule", "target"], maintain_order="left"
    )


def _get_rule_units(rule_base: RuleBase, rule_index: int, unit_index: int | None) -> IndexArray:
    """Return the owner of a specific rule, or for a shared rule `unit_index` or all units."""
    if (task_index := rule_base.owner_tasks[rule_index]) >= 0:
        return np.array([task_index // len(rule_base.schema.targets)])
    return np.arange(len(rule_base.schema.units)) if unit_index is None else np.array([unit_index])


def _describe_rule(
    rule_base: RuleBase, rule_index: int, target_index: int, unit_index: int | None
) -> _RuleDescription | None:
    """Return a rule's description, or None if none of its units has predictions of the target."""
    schema, unit_indices = rule_base.schema, _get_rule_units(rule_base, rule_index, unit_index)
    unit_indices = unit_indices[rule_base.can_predict(unit_indices, target_index)]
    if not len(unit_indices):
        return None
    rule_indices = np.full(len(unit_indices), rule_index)
    consequents = rule_base.compute_consequents(rule_indices, unit_indices, target_index)
    # The consequents are compared at the mean of the rule's rows, where none is extrapolated.
    outputs = consequents.intercept + consequents.slopes @ rule_base.input_moments.mean[rule_index]
    median_index = np.argsort(outputs)[len(unit_indices) // 2]

    input_names = [
        f"symlog({name}/{knee:g})" if knee else name
        for feature, knee in zip(schema.features, rule_base.encoding.knee, strict=True)
        for name in feature.input_names
    ]
    centres, widths = (matrix[rule_index] for matrix in rule_base.premises)
    premise_text = " AND ".join(
        f"{name} is near {centre:g} (± {width:.3g})"
        for name, centre, width in zip(input_names, centres, widths, strict=True)
        if width < np.inf
    )
    consequent_text = f"{consequents.intercept[median_index]:g}" + "".join(
        f" {slope:+g}·{name}"
        for slope, name in zip(consequents.slopes[median_index], input_names, strict=True)
        if slope
    )
    differences = outputs - outputs[median_index]
    differences_text = "; ".join(
        f"{schema.units[unit_indices[index]]}: {differences[index]:+.3g}"
        for index in np.argsort(-abs(differences), kind="stable")[:_MAX_LISTED_UNITS]
        if differences[index]
    )
    target = schema.targets[target_index]
    is_unit_specific = rule_base.owner_tasks[rule_index] >= 0 and schema.by is not None
    return _RuleDescription(
        rule=rule_index,
        target=target,
        unit=schema.units[unit_indices[0]] if is_unit_specific else None,
        coverage=rule_base.coverage[rule_index],
        text=f"IF {premise_text or 'always'} THEN {target} = {consequent_text}",
        departures=differences_text or None,
    )


def _describe_inputs(feature: Feature, knee: float) -> list[dict[str, Any]]:
    """Return the `premise` fields that define each input of `feature`."""
    if feature.effects:
        return [{"input": "effect"}] * feature.effects
    if feature.levels is not None:
        return [{"input": "level", "level": level} for level in feature.levels]
    if feature.period is not None:
        return [{"input": function, "period": feature.period} for function in ("sin", "cos")]
    return [{"input": "symlog", "knee": knee} if knee else {"input": "value"}]


def _build_premise_table(rule_base: RuleBase) -> pl.DataFrame:
    """Return the columns `rule`, `premise` and `log_weight`."""
    centres, widths = rule_base.premises
    features, knees = rule_base.schema.features, rule_base.encoding.knee
    inputs = pl.DataFrame(
        [
            {"feature": feature.name, **input_fields}
            for feature, knee in zip(features, knees, strict=True)
            for input_fields in _describe_inputs(feature, knee)
        ],
        schema={
            "feature": pl.String,
            "input": pl.String,
            "period": pl.Float64,
            "level": pl.String,
            "knee": pl.Float64,
        },
    )
    rule_indices, input_indices = np.divmod(np.arange(centres.size), inputs.height)
    entries = inputs[input_indices].with_columns(centre=centres.ravel(), width=widths.ravel())
    return (
        pl.DataFrame({"rule": rule_indices, "premise": entries.to_struct()})
        .group_by("rule", maintain_order=True)
        .agg("premise")
        .with_columns(log_weight=rule_base.log_weights)
    )


def _build_consequent_table(
    rule_base: RuleBase, target_index: int, unit_index: int | None
) -> pl.DataFrame:
    """Return the columns `rule`, `consequents` and `target` for one target."""
    schema, active_rules = rule_base.schema, rule_base.get_active_rules(target_index, unit_index)
    # Each rule also gets a consequent for the fleet. If the model has none, it is NaN and dropped.
    fleet_index = len(schema.units)
    units_by_rule = [
        np.append(_get_rule_units(rule_base, rule_index, unit_index), fleet_index)
        for rule_index in active_rules
    ]
    rule_indices = np.repeat(active_rules, [len(rule_units) for rule_units in units_by_rule])
    unit_indices = np.concatenate(units_by_rule)
    consequents = rule_base.compute_consequents(rule_indices, unit_indices, target_index)
    columns: dict[str, Float64Array] = consequents._asdict()
    unit_labels = pl.Series([*schema.units, None]).gather(unit_indices)
    entries = pl.DataFrame({"unit": unit_labels, **columns})
    entries = entries.with_columns(pl.col("slopes").arr.to_list())
    return (
        pl.DataFrame({"rule": rule_indices, "consequents": entries.to_struct()})
        .filter(~np.isnan(consequents.intercept))
        .group_by("rule", maintain_order=True)
        .agg("consequents")
        .with_columns(target=pl.lit(schema.targets[target_index]))
    )
