"""The `mtl rules` and `mtl summary` commands."""

from typing import Annotated

from typer import Option

from mtl.cli import terminal
from mtl.cli.option_types import JsonOption, ModelFileArgument

_MaxRuleCountOption = Annotated[
    int, Option("--rules", metavar="N", help="The maximum number of summary rules per target.")
]
_UnitOption = Annotated[str | None, Option(metavar="LABEL", help="Describe only this unit.")]


def run_rules(
    model_file: ModelFileArgument,
    max_rule_count: _MaxRuleCountOption = 6,
    unit: _UnitOption = None,
    json: Annotated[
        bool, Option("--json", help="Print the model's exact parameters instead, as one object.")
    ] = False,
) -> None:
    """Print a few IF-THEN rules that approximate a model, and how closely they match it."""
    from mtl.tabular.model import load

    if json:
        terminal.print_json({"rules": load(model_file).rules(unit).to_dicts()})
    else:
        run_summary(model_file, max_rule_count, unit)


def run_summary(
    model_file: ModelFileArgument,
    max_rule_count: _MaxRuleCountOption = 6,
    unit: _UnitOption = None,
    json: JsonOption = False,
) -> None:
    """Like rules, but --json gives the rules, units and fidelity of the summary."""
    from mtl.tabular.model import load

    summary = load(model_file).summary(max_rule_count, unit=unit)
    if json:
        tables = {"rules": summary.rules.to_dicts(), "units": summary.units.to_dicts()}
        terminal.print_json(tables | {"fidelity": summary.fidelity})
    else:
        for line in str(summary).split("\n"):
            terminal.print_line(line)
