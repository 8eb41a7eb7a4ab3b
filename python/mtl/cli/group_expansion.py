"""Support for option groups: dataclasses whose fields are options that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` in a function with one parameter per field of its dataclass parameters.

    Typer reads the flat signature of the wrapper, and `command` receives dataclass instances.
    Groups can be nested.
    """

    @functools.wraps(command)
    def run_command(**option_values: Any) -> None:
        _call_with_groups(command, option_values)

    parameters = _flatten_parameters(command)
    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _is_option_group(parameter: inspect.Parameter) -> bool:
    return dataclasses.is_dataclass(parameter.annotation) and callable(parameter.annotation)


def _flatten_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if _is_option_group(parameter):
            parameters += _flatten_parameters(parameter.annotation)
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    return parameters


def _call_with_groups(function: Callable[..., Any], option_values: dict[str, Any]) -> Any:
    """Call `function`, constructing each of its option groups from `option_values`."""
    arguments = {
        name: _call_with_groups(parameter.annotation, option_values)
        if _is_option_group(parameter)
        else option_values[name]
        for name, parameter in inspect.signature(function).parameters.items()
    }
    return function(**arguments)
