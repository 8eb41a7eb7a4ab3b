"""The `mtl relate` command."""

from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import TrainingInputGroup
from mtl.cli.option_types import JsonOption


@expand_option_groups
def run_relate(inputs: TrainingInputGroup, json: JsonOption = False) -> None:
    """Grade how closely each feature follows each task's target, and compute task weights."""
    from mtl import grey

    training_input = inputs.load_training_input()
    grades = grey.compute_grades(training_input.training_set)
    weights = grey.compute_task_weights(grades)
    training_input.print_summary()
    if json:
        terminal.print_json({"grades": grades.to_dicts(), "weights": weights.to_dicts()})
        return
    terminal.print_table(grades.columns, grades.rows())
    terminal.print_line()
    terminal.print_table(weights.columns, weights.rows())
    terminal.print_notice(
        "A feature that falls as the target rises gets a low grade, even if it is predictive."
    )
