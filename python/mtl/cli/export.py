"""The `mtl export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from mtl.atomic_write import check_writable
from mtl.cli import terminal
from mtl.cli.option_types import BaselineOption, ModelFileArgument
from mtl.errors import MtlError


def run_export(
    model_file: ModelFileArgument,
    path: Annotated[
        Path | None, Argument(metavar="OUT", help="A file name that ends in .onnx or .sql.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The same as OUT.")] = None,
    table: Annotated[
        str | None, Option(metavar="NAME", help="The table that the SQL query reads.")
    ] = None,
    schema: Annotated[str | None, Option(metavar="NAME", help="The schema of that table.")] = None,
    dialect: Annotated[
        Literal["duckdb", "postgres", "sqlite"] | None,
        Option(help="Write SQL for this database only. By default, it runs on all three."),
    ] = None,
    unknown: Annotated[
        Literal["null", "fleet"],
        Option(
            help="For an unknown unit or category: leave the prediction empty, or predict a "
            "typical one."
        ),
    ] = "null",
    baseline: BaselineOption = "unit",
) -> None:
    """Write a model as an ONNX graph or an SQL query that predicts from raw columns."""
    from mtl.tabular.model import load

    output_path = out or path
    if (path and out) or not output_path:
        received = f"{path} and {out}" if output_path else "none"
        raise MtlError(
            f"expected one file to write, as OUT or --out, got {received}. "
            f"Example: mtl export {model_file} model.onnx"
        )
    check_writable(output_path, inputs=[model_file])
    load(model_file).export(
        output_path, table=table, schema=schema, dialect=dialect, unknown=unknown, baseline=baseline
    )
    terminal.print_notice(f"Wrote {output_path}.")
