"""The `mtl update` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mtl.atomic_write import check_writable
from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import ModelInputGroup
from mtl.cli.option_types import JsonOption, WeightOverrideOption
from mtl.formatting import format_count


@expand_option_groups
def run_update(
    inputs: ModelInputGroup,
    out: Annotated[
        Path, Option(metavar="FILE", help="Save the new model here. This can be MODEL itself.")
    ],
    weight: WeightOverrideOption = None,
    json: JsonOption = False,
) -> None:
    """Update a model with later rows. The earlier rows are not needed."""
    check_writable(out, inputs=inputs.list_data_paths())
    model, table = inputs.load_model_and_table()
    updated_model = model.update(table, weight=weight)
    updated_model.save(out)
    new_value_count = sum(updated_model.training.rows) - sum(model.training.rows)
    period = updated_model.period or (None, None)
    if json:
        new_units = updated_model.units[len(model.units) :]
        terminal.print_json(
            {"values": new_value_count, "new_units": new_units, "period": period, "out": out}
        )
    period_text = " to ".join(str(timestamp).removesuffix(" 00:00:00") for timestamp in period)
    terminal.print_notice(
        f"Saved {out}, with {format_count(new_value_count, 'new value')}. "
        f"Its training period is {period_text}."
    )
