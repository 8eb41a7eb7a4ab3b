"""The `mtl fit` command."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mtl.atomic_write import check_writable
from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import TrainingInputGroup
from mtl.cli.option_groups import UncertaintyOptionGroup
from mtl.cli.option_types import JsonOption, RuleCountOption, SeedOption
from mtl.errors import MtlError
from mtl.formatting import format_count

if TYPE_CHECKING:
    from mtl.tabular.model_selection import Assessment
    from mtl.tabular.schema import TrainerConfig

_METHOD_HELP = "auto, jgda, jgda-fixed, single, pcgrad, gradvac or gradnorm."
# The value of `ExcludedRows.cause` in model files and JSON output.
_OUT_OF_RANGE_CAUSE = "absurd"


@expand_option_groups
def run_fit(
    inputs: TrainingInputGroup,
    uncertainty: UncertaintyOptionGroup,
    method: Annotated[str, Option(metavar="NAME", help=_METHOD_HELP)] = "auto",
    rules: RuleCountOption = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="For the other methods: passes over the rows.")
    ] = None,
    seed: SeedOption = 0,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Refit on all rows, and save the model here.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Fit a model, and score it on the last 20% of each unit's rows."""
    from mtl.tabular.model_selection import assess_split, suggest_time_features
    from mtl.tabular.prediction import check_interval, check_quantiles
    from mtl.tabular.schema import merge_exclusions

    if out is not None:
        check_writable(out, inputs=inputs.list_input_paths())
    interval = check_interval(uncertainty.interval, "--interval")
    quantiles = check_quantiles(uncertainty.parse_quantiles())
    # Validate the method and its options before any data is read.
    _build_trainer_config(method, rules, epochs, {})
    with terminal.deduplicate_warnings():
        training_input = inputs.load_training_input()
        training_set, preset = training_input.training_set, training_input.preset
        config = _build_trainer_config(
            method, rules, epochs, dict(preset.descent) if preset else {}
        )
        split = training_input.create_split()
        training_input.print_summary()
        training_input.print_hints()
        with terminal.show_progress("Fitting") as progress:
            assessment = assess_split(split, config, seed, progress, interval, quantiles)
        model, scores = assessment.model, assessment.scores
        _print_assessment_notices(assessment)
        if not json:
            terminal.print_table(scores.columns, scores.rows())
        for option_name, gain in suggest_time_features(model, training_set).items():
            terminal.print_notice(
                f"--{option_name} would help: it explains at least {gain:.0%} of the error."
            )
        if out is not None:
            with terminal.show_progress("Refitting on all rows") as progress:
                model = assessment.refit(progress)
            model.save(out)

    if json:
        # A model that was not refitted has no counts for the held-out rows.
        exclusions = [*model.training.dropped, *(assessment.unscored if out is None else ())]
        out_of_range = [
            exclusion for exclusion in exclusions if exclusion.cause == _OUT_OF_RANGE_CAUSE
        ]
        excluded_rows = merge_exclusions([*training_set.dropped, *out_of_range])
        selection = model.training.choice
        terminal.print_json(
            {
                "method": method,
                "features": model.features,
                "left_out": training_set.excluded_columns,
                "rows": training_set.total_row_count,
                "dropped": list(map(asdict, excluded_rows)),
                "incomplete": list(map(asdict, training_set.incomplete)),
                "picked": selection and asdict(selection),
                "tasks": scores.to_dicts(),
                "out": out,
            }
        )
    if out is None:
        terminal.print_notice(
            "Nothing was saved. Add --out MODEL.mtl to refit on all rows and save the model."
        )
    else:
        terminal.print_notice(f"Saved {out}, refitted on all rows.")


def _build_trainer_config(
    method: str, rule_count: int | None, epoch_count: int | None, descent_defaults: dict[str, Any]
) -> TrainerConfig:
    from mtl.tabular.schema import Auto, resolve_method

    if method != "auto":
        if rule_count is not None:
            raise MtlError(f"--rules requires --method auto, got --method {method}. Omit --rules")
        overrides = {} if epoch_count is None else {"epochs": epoch_count}
        return resolve_method(method, **descent_defaults | overrides)
    if epoch_count is not None:
        raise MtlError(
            f"--epochs requires a --method other than auto, got --epochs {epoch_count} with auto. "
            "Omit --epochs"
        )
    return Auto(rule_count)


def _print_assessment_notices(assessment: Assessment) -> None:
    """Print the selected hyperparameters, and the counts of scored and unscored rows."""
    from mtl.tabular.schema import format_exclusions

    if (selection := assessment.model.training.choice) is not None:
        terminal.print_notice(
            f"Auto picked {format_count(selection.rules, 'rule')} and penalty strength "
            f"{selection.strength:.3g}."
        )
    terminal.print_notice(f"Scores on {format_count(assessment.held_out, 'held-out row')}.")
    if assessment.unscored:
        terminal.print_notice(
            f"Some held-out rows could not be scored:{format_exclusions(assessment.unscored)}"
        )
    if 0 in assessment.scores["rows"]:
        terminal.print_notice(
            "A task has no score if it has too few rows for both a training and a test set."
        )
