"""The `mtl` command.

Each command imports the library inside its function, so that `--help` loads neither Polars nor
NumPy.
"""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, NamedTuple, NoReturn

import typer

from mtl.cli import (
    adapt,
    backtest,
    compare,
    evaluate,
    events,
    explain,
    export,
    fit,
    predict,
    relate,
    report,
    rules,
    stdio,
    terminal,
    update,
    uplift,
    vision,
)
from mtl.cli.optional_value import OptionalValueCommand
from mtl.errors import MtlError, MtlWarning

_USER_ERROR_EXIT_CODE = 2
# By shell convention, a process that is ended by signal N exits with 128 + N.
_SIGNAL_EXIT_CODE_BASE = 128


class _CommandSpec(NamedTuple):
    name: str
    callback: Callable[..., None]
    summary: str
    """The description in `mtl --help`, which must fit on one line."""


# `mtl --help` lists the commands in this order, which follows a typical workflow.
_COMMANDS = (
    _CommandSpec("fit", fit.run_fit, "Fit a model, and score it on held-out rows."),
    _CommandSpec("rules", rules.run_rules, "Print a few IF-THEN rules that approximate a model."),
    _CommandSpec("summary", rules.run_summary, "Like rules, but --json gives the summary tables."),
    _CommandSpec("predict", predict.run_predict, "Add predictions to a table."),
    _CommandSpec("evaluate", evaluate.run_evaluate, "Score a model, overall or for each period."),
    _CommandSpec("explain", explain.run_explain, "Decompose predictions by feature or by rule."),
    _CommandSpec("events", events.run_events, "List stops, anomalies, shifts and data gaps."),
    _CommandSpec("report", report.run_report, "Write an HTML report on the events and the model."),
    _CommandSpec("uplift", uplift.run_uplift, "Estimate the effect of a change to one unit."),
    _CommandSpec("update", update.run_update, "Update a model with later rows."),
    _CommandSpec(
        "forecast", predict.run_forecast, "Predict later rows, corrected by the latest errors."
    ),
    _CommandSpec("backtest", backtest.run_backtest, "Score rolling forecasts on historical rows."),
    _CommandSpec("adapt", adapt.run_adapt, "Add units to a model from a few of their rows."),
    _CommandSpec("export", export.run_export, "Write a model as ONNX or SQL."),
    _CommandSpec("relate", relate.run_relate, "Grade how closely each feature follows the target."),
    _CommandSpec("compare", compare.run_compare, "Compare methods over several seeds."),
)

app = typer.Typer(
    name="mtl",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in _COMMANDS:
    app.command(_command.name, cls=OptionalValueCommand, short_help=_command.summary)(
        _command.callback
    )
app.add_typer(vision.app, name="vision")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from mtl import _native

        terminal.print_line(f"mtl {_native.__version__} ({_native.get_instruction_set()})")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Print the version and the vector instruction set in use.",
        ),
    ] = False,
) -> None:
    """Learn many related tasks jointly, so that each benefits from the data of the others."""
    # PyTorch needs its BLAS threads and a normal interpreter shutdown.
    if context.invoked_subcommand != "vision":
        _reduce_process_overhead()


def _reduce_process_overhead() -> None:
    """Tune BLAS and the garbage collector, which saves a sixth of the run time on a small table."""
    # NumPy only gets small matrices, and its idle threads would busy-wait beside the Rust threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Cycle collection during imports and at exit traverses library objects and frees nothing.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def main() -> None:
    """Run the command in `sys.argv`, and map errors, signals and closed pipes to exit codes."""
    _install_signal_handlers()
    stdio.configure_streams()
    warnings.simplefilter("default", MtlWarning)
    warnings.showwarning = _show_warning
    try:
        try:
            arguments = list(map(_expand_home_directory, sys.argv[1:]))
            # On Windows, Typer would expand every argument, including "P [kW]" and %Y%m%d.
            app(arguments, prog_name="mtl", windows_expand_args=False)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(_SIGNAL_EXIT_CODE_BASE + signal.SIGINT)
    except BrokenPipeError:
        _flush_or_discard_stdout()
    except SystemExit as exit_request:
        # Typer exits with an error on a closed pipe, but a reader such as `head` may stop early.
        if not isinstance(exit_request.__context__, BrokenPipeError):
            raise
    except (MtlError, OSError) as error:
        _flush_or_discard_stdout()
        terminal.print_notice(f"error: {error}")
        sys.exit(_USER_ERROR_EXIT_CODE)


def _install_signal_handlers() -> None:
    for signal_name in ("SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, signal_name, None)
        # A signal that the parent process ignores, as nohup does, must stay ignored.
        if signal_number and signal.getsignal(signal_number) is signal.SIG_DFL:
            signal.signal(signal_number, _exit_on_signal)


def _exit_on_signal(signal_number: int, frame: object) -> NoReturn:
    """Raise SystemExit, so that context managers remove their temporary files."""
    sys.exit(_SIGNAL_EXIT_CODE_BASE + signal_number)


def _expand_home_directory(argument: str) -> str:
    """Expand the leading tilde of a path on Windows, where the shell does not."""
    needs_expansion = sys.platform == "win32" and argument.startswith(("~/", "~\\"))
    return os.path.expanduser(argument) if needs_expansion else argument


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: str | None = None,
) -> None:
    prefix = "note" if issubclass(category, MtlWarning) else "warning"
    terminal.print_notice(f"{prefix}: {message}")


def _flush_or_discard_stdout() -> None:
    """Flush stdout, or redirect it to the null device if that fails.

    Python flushes stdout again at exit, and would otherwise report the same error twice.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
