"""The `mtl report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mtl.atomic_write import check_writable
from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import ModelInputGroup
from mtl.cli.option_groups import PredictOptionGroup
from mtl.cli.option_types import RatePeriodOption


@expand_option_groups
def run_report(
    inputs: ModelInputGroup,
    predict_options: PredictOptionGroup,
    per: RatePeriodOption = None,
    measure: Annotated[
        str | None, Option(metavar="TEXT", help="The unit of measure of the losses, such as kWh.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")] = Path("report.html"),
) -> None:
    """Write a self-contained HTML report of the losses by unit and by period."""
    from mtl.report import write

    check_writable(out, inputs=inputs.list_input_paths())
    model, table = inputs.load_model_and_table()
    write(model, table, out, per=per, measure=measure, **predict_options.to_keyword_arguments())
    terminal.print_notice(f"Wrote {out}.")
