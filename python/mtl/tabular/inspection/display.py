"""The text and HTML representations of a model."""

from mtl.formatting import escape_control_characters, format_count, format_list
from mtl.tabular.inspection.html import format_html_table
from mtl.tabular.inspection.rule_base import RuleBase
from mtl.tabular.inspection.surrogate import Summary
from mtl.tabular.schema import Feature, TrainingMetadata

_MAX_LISTED_NAMES = 8


def describe_model(
    rule_base: RuleBase, training: TrainingMetadata, period: tuple[object, object] | None
) -> dict[str, str]:
    """Return an overview of the model, as one line of text per heading."""
    schema = rule_base.schema
    shared_rule_count = int((rule_base.owner_tasks < 0).sum())
    specific_rule_count = int((rule_base.owner_tasks >= 0).sum())
    target_count = len(schema.targets)
    row_count = max(sum(training.rows[index::target_count]) for index in range(target_count))
    feature_descriptions = [_describe_feature(feature) for feature in schema.features]
    unit_list = format_list(schema.units, _MAX_LISTED_NAMES)
    specific_suffix = f" and {specific_rule_count:,} specific" if specific_rule_count else ""
    rows_text = format_count(row_count, "row")
    overview = {
        "targets": format_list(schema.targets, _MAX_LISTED_NAMES),
        "features": format_list(feature_descriptions, _MAX_LISTED_NAMES),
        "units": f"{len(schema.units):,} by {schema.by}: {unit_list}",
        "rules": f"{shared_rule_count:,} shared{specific_suffix}",
        "fitted": f"{training.method.title} on {rows_text}, seed {training.seed}",
    }
    if period is not None:
        overview["period"] = f"{period[0]} to {period[1]}"
    if schema.by is None:
        del overview["units"]
    return overview


def format_model_text(
    rule_base: RuleBase, training: TrainingMetadata, period: tuple[object, object] | None
) -> str:
    """Return the overview as plain text, for `repr`."""
    lines = (
        f"  {heading:<9}{escape_control_characters(text)}"
        for heading, text in describe_model(rule_base, training, period).items()
    )
    return "\n".join(["mtl.Model", *lines])


def format_model_html(
    rule_base: RuleBase,
    training: TrainingMetadata,
    period: tuple[object, object] | None,
    summary: Summary,
) -> str:
    """Return the overview and `summary` as HTML, for notebooks."""
    overview_table = format_html_table(describe_model(rule_base, training, period).items())
    return f"<div><strong>mtl.Model</strong>{overview_table}{summary._repr_html_()}</div>"


def _describe_feature(feature: Feature) -> str:
    if feature.levels is not None:
        return f"{feature.name} ({format_count(len(feature.levels), 'level')})"
    return feature.name + ("" if feature.period is None else f" (period {feature.period:g})")
