"""The `mtl explain` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Option

from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import ModelInputGroup
from mtl.cli.option_groups import PredictOptionGroup
from mtl.cli.option_types import OutputTableOption
from mtl.errors import MtlError

if TYPE_CHECKING:
    import polars as pl

    from mtl.tabular.frames import Table

_ROW_HELP = "Explain the row with this index, counting from 0. Can be repeated."
_BY_HELP = "Decompose by rule, or by feature, which is the default with --row."
_LEADING_HELP = "By rule: the number of rules to list for each row. Default: 5."
_BACKGROUND_HELP = "By feature: compare with the rows of this table instead of the training rows."
_MAX_BAR_LENGTH = 24
_MIN_RULE_STRENGTH = 1e-6
# In an explanation by feature, the columns row, target, prediction and base precede the features.
_FIRST_FEATURE_INDEX = 4


class _FeatureLine(NamedTuple):
    label: str
    contribution: float
    annotation: str = ""


class _RuleLine(NamedTuple):
    label: str
    strength: float | None
    contribution: float
    annotation: str = ""


@expand_option_groups
def run_explain(
    inputs: ModelInputGroup,
    predict_options: PredictOptionGroup,
    row_indices: Annotated[
        list[int] | None, Option("--row", min=0, max=2**32 - 2, metavar="N", help=_ROW_HELP)
    ] = None,
    by: Annotated[Literal["rule", "feature"] | None, Option(help=_BY_HELP)] = None,
    leading: Annotated[int | None, Option(metavar="N", help=_LEADING_HELP)] = None,
    background: Annotated[Path | None, Option(metavar="DATA", help=_BACKGROUND_HELP)] = None,
    out: OutputTableOption = None,
) -> None:
    """Decompose each prediction by feature or by rule. Write to --out, or print CSV."""
    from mtl.tabular.inspection import build_explanation_query
    from mtl.tabular.io import check_output, expand_paths, write_result

    input_paths = inputs.list_input_paths() + (expand_paths([background]) if background else [])
    check_output(out, inputs=input_paths)
    model, table = inputs.load_model_and_table()
    predictor = model.get_predictor(**predict_options.to_keyword_arguments()).with_log()
    by = by or ("feature" if row_indices and out is None and leading is None else "rule")
    background_table = background and model.schema.roles.open_files(
        background, inputs.read_options.to_read_options()
    )
    query = build_explanation_query(
        predictor, table, by, leading, background_table, row_indices or None
    )
    if row_indices:
        explanations = table.collect(query)
        if invalid_indices := set(row_indices) - set(explanations["row"]):
            raise MtlError(
                f"--row must be a row index, counting from 0, but {table.name} ends before row "
                f"{min(invalid_indices)}"
            )
        if out is None:
            _print_explanations(table, predictor.resolve_input_columns(table), explanations, by)
            if by == "rule":
                terminal.print_notice(
                    "These are the exact rules of mtl rules --json, not those of the summary."
                )
            predictor.emit_warnings()
            return
        query = explanations.lazy()
    write_result(query, out)
    predictor.emit_warnings()
    if out is not None:
        terminal.print_notice(f"Wrote {out}.")


def _print_explanations(
    table: Table, input_columns: list[str], explanations: pl.DataFrame, by: str
) -> None:
    """Print the inputs of each explained row, followed by a table for each target."""
    from mtl.tabular.frames import select_column

    for (row_index,), row_explanations in explanations.group_by("row", maintain_order=True):
        input_query = table.to_verbatim().frame.select(map(select_column, input_columns))
        input_row = table.collect(input_query.slice(row_index, 1))
        input_text = ", ".join(
            f"{column.name} {column.cast(str).item()}" for column in input_row.get_columns()
        )
        terminal.print_line(f"Row {row_index}: {input_text}")
        for explanation in row_explanations.rows(named=True):
            target = explanation["target"]
            if explanation["prediction"] is None:
                terminal.print_line(f"No {target}: an input is missing, out of range or unknown.")
            elif by == "feature":
                terminal.print_table(("", target, ""), _build_feature_lines(explanation))
            else:
                terminal.print_table(("", "strength", target, ""), _build_rule_lines(explanation))
        terminal.print_line()


def _build_feature_lines(explanation: dict[str, Any]) -> list[_FeatureLine]:
    """Return a bar chart of the Shapley values, in descending order of magnitude."""
    features = sorted(
        list(explanation)[_FIRST_FEATURE_INDEX:], key=lambda name: -abs(explanation[name])
    )
    max_magnitude = abs(explanation[features[0]])
    bar_lengths = [
        round(_MAX_BAR_LENGTH * explanation[name] / max_magnitude) if max_magnitude else 0
        for name in features
    ]
    left_width = max(0, -min(bar_lengths))
    return [
        _FeatureLine("base", explanation["base"], "(the unit's mean prediction)"),
        *(
            _FeatureLine(name, explanation[name], f"{'█' * -length:>{left_width}}│{'█' * length}")
            for name, length in zip(features, bar_lengths, strict=True)
        ),
        _FeatureLine("prediction", explanation["prediction"]),
    ]


def _build_rule_lines(explanation: dict[str, Any]) -> list[_RuleLine]:
    """Return a line for each leading rule and for each remaining term of the prediction."""
    ranks = [name.removeprefix("rule_") for name in explanation if name.startswith("rule_")]
    lines = [
        _RuleLine(f"rule {rule_index}", strength, explanation[f"contribution_{rank}"])
        for rank in ranks
        if (rule_index := explanation[f"rule_{rank}"]) is not None
        and (strength := explanation[f"strength_{rank}"]) > _MIN_RULE_STRENGTH
    ]
    remaining_strength = 1 - sum(line.strength for line in lines if line.strength is not None)
    if remaining_strength > 10 * _MIN_RULE_STRENGTH:
        lines.append(_RuleLine("other rules", remaining_strength, explanation["others"]))
    if explanation["clipping"]:
        lines.append(_RuleLine("clipping", None, explanation["clipping"]))
    if "neighbours" in explanation:
        lines.append(_RuleLine("neighbours", None, explanation["neighbours"]))
    novelty = f"(novelty {explanation['novelty']:.1f}; about 1 is typical)"
    return [*lines, _RuleLine("prediction", 1.0, explanation["prediction"], novelty)]
