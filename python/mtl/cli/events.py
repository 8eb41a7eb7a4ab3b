"""The `mtl events` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import ModelInputGroup
from mtl.cli.option_groups import PredictOptionGroup
from mtl.cli.option_types import JsonOption, OutputTableOption, RatePeriodOption
from mtl.formatting import format_count

if TYPE_CHECKING:
    import polars as pl

_SINCE_HELP = "List only events that end after this time, such as 2024-06-01 or 2024-06-01T08:00."
_CHECK_HELP = "Exit with status 1 if there are any events."


@expand_option_groups
def run_events(
    inputs: ModelInputGroup,
    predict_options: PredictOptionGroup,
    per: RatePeriodOption = None,
    since: Annotated[str | None, Option(metavar="TIME", help=_SINCE_HELP)] = None,
    check: Annotated[bool, Option("--check", help=_CHECK_HELP)] = False,
    out: OutputTableOption = None,
    json: JsonOption = False,
) -> None:
    """List each unit's stops, low and high intervals, persistent shifts and data gaps."""
    from mtl.tabular.io import check_output, write_result
    from mtl.tabular.metrics import format_periods

    check_output(out, inputs=inputs.list_input_paths())
    model, table = inputs.load_model_and_table()
    events = model.events(table, per, since=since, **predict_options.to_keyword_arguments())
    if out is not None:
        write_result(events.lazy(), out)
        terminal.print_notice(f"Wrote {out}.")
    if json:
        terminal.print_json({"events": events.to_dicts()})
    elif out is None and events.height:
        formatted_events = events.with_columns(
            format_periods(events["start"]), format_periods(events["end"])
        )
        terminal.print_table(formatted_events.columns, formatted_events.rows())
    _print_totals(events)
    if not events.height:
        terminal.print_notice("No events.")
    elif check:
        raise Exit(1)


def _print_totals(events: pl.DataFrame) -> None:
    """Print the event count and the total shortfall for each target and kind."""
    from mtl.tabular.events import aggregate_events

    # Group by sign too, so that an excess of one unit does not cancel a shortfall of another.
    is_excess = (events["shortfall"] < 0) & (events["kind"] != "no data")
    totals = aggregate_events(
        events.with_columns(is_excess=is_excess), "target", "kind", "is_excess"
    )
    for target, kind, _, event_count, shortfall in totals.rows():
        line = f"{kind}: {format_count(event_count, 'event')}"
        if shortfall is not None:
            magnitude = terminal.format_cell(abs(shortfall))
            line += f", {target} {'over' if shortfall < 0 else 'short'} by {magnitude}"
        terminal.print_notice(line)
