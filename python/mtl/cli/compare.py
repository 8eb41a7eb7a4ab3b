"""The `mtl compare` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mtl.argument_validation import check_integer
from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import TrainingInputGroup
from mtl.cli.option_parsing import split_comma_lists
from mtl.cli.option_types import JsonOption
from mtl.formatting import format_count

if TYPE_CHECKING:
    from mtl.presets import Preset
    from mtl.tabular.model_selection import Comparison

_METHODS_HELP = (
    "Default: auto, jgda, jgda-fixed, single, pcgrad, gradvac and gradnorm. "
    "Other gradient surgery methods: sum, mgda, upgrad, cagrad, config, imtl-g, aligned, "
    "dualproj, nash, db-mtl, famo, uncertainty. Or all."
)
_PLOTS_HELP = "Plot predictions, errors, losses, learning rates and gradient conflicts here."


def _create_descent_option(description: str) -> Any:
    return Option(
        metavar="N",
        help=f"{description}, for every method except auto. A preset defaults to the paper's.",
    )


@expand_option_groups
def run_compare(
    inputs: TrainingInputGroup,
    methods: Annotated[list[str] | None, Option(metavar="NAMES", help=_METHODS_HELP)] = None,
    seeds: Annotated[int, Option(metavar="N", help="The number of fits of each method.")] = 5,
    specific_rules: Annotated[
        int | None, _create_descent_option("The number of task-specific rules")
    ] = None,
    shared_rules: Annotated[
        int | None, _create_descent_option("The number of shared rules")
    ] = None,
    epochs: Annotated[int | None, _create_descent_option("The number of epochs")] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help=_PLOTS_HELP)] = None,
    json: JsonOption = False,
) -> None:
    """Fit several methods over several seeds, and test each against single-task networks."""
    from mtl.tabular.model_selection import compare_split, resolve_methods
    from mtl.tabular.schema import ALL_METHODS, METHODS

    method_names = METHODS if methods is None else split_comma_lists(methods)
    method_names = ALL_METHODS if "all" in method_names else method_names
    check_integer("--seeds", seeds, 1, 1000)
    options = {"specific_rules": specific_rules, "shared_rules": shared_rules, "epochs": epochs}
    overrides = {name: value for name, value in options.items() if value is not None}
    # Validate the methods and their options before any data is read.
    resolve_methods(method_names, overrides)
    with terminal.deduplicate_warnings():
        training_input = inputs.load_training_input()
        preset, split = training_input.preset, training_input.create_split()
        configs = resolve_methods(method_names, {**(preset.descent if preset else {}), **overrides})
        if plots is not None:
            from mtl.report.comparison import draw_comparison, prepare_output_directory

            prepare_output_directory(plots, inputs.list_input_paths())
        training_input.print_summary()
        training_input.print_hints()
        with terminal.show_progress("Comparing") as progress:
            comparison = compare_split(split, configs, seeds, progress)
    terminal.print_notice(
        f"Means ± standard deviations over {format_count(seeds, 'seed')}, "
        f"with {format_count(comparison.held_out.height, 'held-out row')}."
    )

    if json:
        published_scores = preset.published if preset else {}
        terminal.print_json(comparison.to_dict() | {"published": published_scores})
    else:
        _print_scores(comparison, preset)
        _print_paired_tests(comparison)
    if plots is not None:
        file_names = ", ".join(path.name for path in draw_comparison(comparison, plots))
        terminal.print_notice(f"Wrote {file_names} in {plots}.")


def _print_scores(comparison: Comparison, preset: Preset | None) -> None:
    from mtl.tabular.model_selection import METRICS

    published_scores = preset.published if preset else {}
    tasks = comparison.schema.to_task_frame().rows()
    task_indices = {task: index for index, task in enumerate(tasks)}
    rows = sorted(
        comparison.summary().to_dicts(), key=lambda row: task_indices[row["unit"], row["target"]]
    )
    terminal.print_table(
        ["unit", "target", "method", *METRICS, *(["published"] if published_scores else [])],
        (
            [
                *(row[column] for column in ("unit", "target", "method")),
                *(terminal.format_mean_and_sd(row[name], row[f"{name}_sd"]) for name in METRICS),
                published_scores.get(row["method"], {}).get(row["unit"]),
            ]
            for row in rows
        ),
    )
    if published_scores:
        terminal.print_notice("published: the paper's test RMSE, measured on different test rows.")


def _print_paired_tests(comparison: Comparison) -> None:
    from mtl.tabular.model_selection import BASELINE_METHOD

    if len(comparison.methods) == 1:
        return
    if BASELINE_METHOD not in comparison.methods:
        terminal.print_notice(f"Add {BASELINE_METHOD} to --methods to test the others against it.")
        return
    tasks = comparison.schema.to_task_frame()
    tests = tasks.join(comparison.tests(), on=tasks.columns, maintain_order="left_right")
    terminal.print_line()
    terminal.print_line(
        f"Absolute test errors against {BASELINE_METHOD}; a gain above 0 is better."
    )
    terminal.print_table(
        [*tests.columns, "verdict"],
        ([*row.values(), _classify_gain(row["low"], row["high"])] for row in tests.to_dicts()),
    )
    terminal.print_notice(
        "The paired t-test assumes independent rows, but consecutive rows are correlated. The "
        "verdict uses low and high, a 95% interval from resampling blocks of rows and seeds."
    )


def _classify_gain(low: float | None, high: float | None) -> str:
    """Classify a gain by whether its confidence interval `[low, high]` contains 0."""
    if low is None or high is None or low <= 0 <= high:
        return "unclear"
    return "better" if low > 0 else "worse"
