"""The `mtl evaluate` command."""

from typing import Annotated

from typer import Option

from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import ModelInputGroup
from mtl.cli.option_groups import PredictOptionGroup, UncertaintyOptionGroup
from mtl.cli.option_types import JsonOption, OutputTableOption, RatePeriodOption

_EVERY_HELP = "Score each period, such as 1mo, 1w or 6h, and add actual and predicted sums."


@expand_option_groups
def run_evaluate(
    inputs: ModelInputGroup,
    predict_options: PredictOptionGroup,
    uncertainty: UncertaintyOptionGroup,
    every: Annotated[str | None, Option(metavar="PERIOD", help=_EVERY_HELP)] = None,
    per: RatePeriodOption = None,
    out: OutputTableOption = None,
    json: JsonOption = False,
) -> None:
    """Score a model on a table that contains its target columns."""
    from mtl.tabular.io import check_output, write_result
    from mtl.tabular.metrics import format_periods

    check_output(out, inputs=inputs.list_input_paths())
    model, table = inputs.load_model_and_table()
    scores = model.evaluate(
        table,
        every,
        per=per,
        **uncertainty.to_keyword_arguments(),
        **predict_options.to_keyword_arguments(),
    )
    if out is not None:
        write_result(scores.lazy(), out)
        terminal.print_notice(f"Wrote {out}.")
    if json:
        terminal.print_json({"tasks": scores.to_dicts()})
    elif out is None:
        if every is not None:
            scores = scores.with_columns(format_periods(scores["period"]))
        terminal.print_table(scores.columns, scores.rows())
