"""Writing the plots of a method comparison to a directory."""

from collections.abc import Iterable
from pathlib import Path

from mtl.atomic_write import PathLike, check_writable
from mtl.errors import MtlError
from mtl.figures import save_figure, use_style
from mtl.report import comparison_plots as plots
from mtl.tabular.model_selection import Comparison

_COMMON_PLOTS = {"predictions.png": plots.plot_predictions, "errors.png": plots.plot_errors}
_DESCENT_PLOTS = {"losses.png": plots.plot_training_losses, "rates.png": plots.plot_learning_rates}
_SHARED_RULE_PLOTS = {"conflicts.png": plots.plot_gradient_conflicts}


def prepare_output_directory(output_directory: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Create `output_directory`, and check that no plot is unwritable or one of `inputs`."""
    try:
        Path(output_directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise MtlError(
            f"cannot write plots to {output_directory}: {cause}. Expected a writable directory"
        ) from error
    inputs = list(inputs)
    for file_name in _COMMON_PLOTS | _DESCENT_PLOTS | _SHARED_RULE_PLOTS:
        check_writable(Path(output_directory, file_name), inputs=inputs)


def draw_comparison(comparison: Comparison, output_directory: PathLike) -> list[Path]:
    """Write the plots of a comparison as PNG files.

    `predictions.png` and `errors.png` are always written. A method that trains by gradient descent
    adds `losses.png` and `rates.png`, and one that also has shared rules adds `conflicts.png`.

    Args:
        comparison: The result of `mtl.compare`.
        output_directory: The directory for the files, which is created if necessary.

    Returns:
        The paths of the files that were written.

    Raises:
        MtlError: If the directory cannot be created, or a file cannot be written.

    Example:
        >>> import mtl
        >>> from mtl.report.comparison import draw_comparison
        >>> wind = mtl.presets.load("wind")
        >>> methods = {"small": mtl.Auto(rules=2)}
        >>> comparison = mtl.compare(wind.train[::50], **wind.fit, methods=methods, seeds=1)
        >>> [path.name for path in draw_comparison(comparison, "plots")]
        ['predictions.png', 'errors.png']
    """
    prepare_output_directory(output_directory)
    plot_functions = (
        _COMMON_PLOTS
        | (_DESCENT_PLOTS if plots.list_descent_methods(comparison) else {})
        | (_SHARED_RULE_PLOTS if plots.list_descent_methods(comparison, shared_only=True) else {})
    )
    with use_style():
        for file_name, plot_function in plot_functions.items():
            save_figure(plot_function(comparison), Path(output_directory, file_name))
    return [Path(output_directory, file_name) for file_name in plot_functions]
