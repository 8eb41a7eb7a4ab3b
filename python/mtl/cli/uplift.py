"""The `mtl uplift` command."""

from copy import replace
from typing import Annotated

from typer import Option

from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import TrainingInputGroup
from mtl.cli.option_types import JsonOption, RuleCountOption, SeedOption


@expand_option_groups
def run_uplift(
    inputs: TrainingInputGroup,
    unit: Annotated[str, Option(metavar="LABEL", help="The unit that was changed.")],
    change_time: Annotated[
        str, Option("--at", metavar="TIME", help="The time of the change, such as 2024-06-01.")
    ],
    rules: RuleCountOption = None,
    seed: SeedOption = 0,
    json: JsonOption = False,
) -> None:
    """Estimate the effect of a change to one unit, relative to the other units."""
    from mtl.tabular.impact import estimate_uplift
    from mtl.tabular.schema import Auto

    with terminal.deduplicate_warnings():
        inputs = replace(inputs, objective=inputs.objective or "normal")
        training_input = inputs.load_training_input()
        training_input.print_summary()
        training_input.print_hints()
        with terminal.show_progress("Fitting the earlier rows") as progress:
            uplift = estimate_uplift(
                training_input.table,
                training_input.training_set,
                unit,
                change_time,
                Auto(rules),
                seed,
                progress,
            )
    if json:
        terminal.print_json(uplift.row(0, named=True))
        return
    terminal.print_table(uplift.columns, uplift.rows())
    change, lower, upper = uplift.row(0)
    conclusion = "a clear rise" if lower > 0 else "a clear fall" if upper < 0 else "no clear change"
    terminal.print_notice(
        f"{unit} changed by {change:+.1%} ({lower:+.1%} to {upper:+.1%}): {conclusion}."
    )
