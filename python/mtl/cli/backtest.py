"""The `mtl backtest` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mtl.atomic_write import check_writable
from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import TrainingInputGroup
from mtl.cli.option_groups import UncertaintyOptionGroup
from mtl.cli.option_parsing import parse_missing_policy
from mtl.cli.option_types import JsonOption, MissingOption, RuleCountOption, SeedOption


@expand_option_groups
def run_backtest(
    inputs: TrainingInputGroup,
    uncertainty: UncertaintyOptionGroup,
    start: Annotated[
        str, Option(metavar="TIME", help="Fit on the rows before this time, such as 2024-01-31.")
    ],
    every: Annotated[str, Option(metavar="PERIOD", help="Forecast and update this often.")] = "1d",
    missing: MissingOption = "null",
    rules: RuleCountOption = None,
    seed: SeedOption = 0,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the rows with their forecasts here.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the scores in a .png, .svg or .pdf file.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Run rolling updates and forecasts over a table, and score them by horizon."""
    from mtl.tabular.io import check_output, write_result
    from mtl.tabular.model_selection import run_backtest as compute_backtest
    from mtl.tabular.schema import Auto

    check_output(out, inputs=inputs.list_input_paths())
    if plot is not None:
        from mtl.figures import get_image_format

        # Reject an unsupported file extension before the backtest runs.
        get_image_format(plot)
        check_writable(plot, inputs=inputs.list_input_paths())
    interval, quantiles = uncertainty.interval, uncertainty.parse_quantiles()
    with terminal.deduplicate_warnings():
        training_input = inputs.load_training_input()
        training_input.print_summary()
        with terminal.show_progress("Backtesting") as progress:
            backtest = compute_backtest(
                training_input.table,
                training_input.training_set,
                start,
                every,
                Auto(rules),
                seed,
                interval,
                {"quantiles": quantiles, "missing": parse_missing_policy(missing)},
                progress,
            )
    scores = backtest.compute_scores()
    if out is not None:
        write_result(backtest.rows.lazy(), out)
        terminal.print_notice(f"Wrote {out}.")
    if plot is not None:
        from mtl.report.backtest_plots import draw_backtest

        draw_backtest(scores, interval, plot)
        terminal.print_notice(f"Wrote {plot}.")
    if json:
        terminal.print_json({"scores": scores.to_dicts(), "out": out})
    else:
        rows = ((target, horizon or "all", *metrics) for target, horizon, *metrics in scores.rows())
        terminal.print_table(scores.columns, rows)
