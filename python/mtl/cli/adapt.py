"""The `mtl adapt` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mtl.atomic_write import check_writable
from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import ModelInputGroup
from mtl.cli.option_types import JsonOption, WeightOverrideOption


@expand_option_groups
def run_adapt(
    inputs: ModelInputGroup,
    out: Annotated[Path, Option(metavar="FILE", help="Save the new model here.")],
    replace: Annotated[bool, Option("--replace", help="Also refit existing units.")] = False,
    weight: WeightOverrideOption = None,
    json: JsonOption = False,
) -> None:
    """Add units to a model from a few of their rows. No other unit's predictions change."""
    import polars as pl

    from mtl.tabular.preprocessing import list_units

    check_writable(out, inputs=inputs.list_input_paths())
    model, table = inputs.load_model_and_table()
    adapted_model = model.adapt(table, replace=replace, weight=weight)
    adapted_model.save(out)
    row_counts = pl.Series(adapted_model.training.rows)
    tasks = adapted_model.schema.to_task_frame().with_columns(rows=row_counts)
    fitted_units = [unit for unit in adapted_model.units if unit not in model.units]
    if replace:
        fitted_units += list_units(table, model.schema.roles)
    fitted_tasks = tasks.filter(pl.col("unit").is_in(fitted_units))
    if json:
        terminal.print_json(
            {"tasks": fitted_tasks.to_dicts(), "units": adapted_model.units, "out": out}
        )
    elif fitted_tasks.height:
        terminal.print_table(fitted_tasks.columns, fitted_tasks.rows())
    terminal.print_notice(f"Saved {out}{'' if fitted_units else ', with no new units'}.")
