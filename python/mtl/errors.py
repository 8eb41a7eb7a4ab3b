"""The package's exception and warning types."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import currentframe
from traceback import walk_stack


class MtlError(ValueError):
    """An invalid argument, table or file. The message names the cause and the remedy."""


class MtlWarning(UserWarning):
    """A call succeeded, but excluded, imputed or assumed something that the caller should check."""


class MissingExtraError(MtlError, ImportError):
    """A call requires an optional dependency that is not installed."""


def emit_warning(message: str) -> None:
    """Issue an MtlWarning that is attributed to the caller's line outside this package."""
    module_names = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe())]
    package_levels = [
        level for level, name in enumerate(module_names, 1) if name.startswith("mtl.")
    ]
    warnings.warn(message, MtlWarning, stacklevel=package_levels[-1] + 1)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block to a MissingExtraError that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this call requires the package {error.name}, which is not installed. "
            f'In the fuzzy-mtl source directory, run: pip install ".[{extra}]"'
        ) from error
