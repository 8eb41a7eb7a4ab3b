"""Scoped Polars settings, and the translation of Polars errors to MtlError."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from mtl.errors import MtlError


@contextmanager
def set_environment_default(name: str, value: str) -> Iterator[None]:
    """Set the environment variable `name` within the block, unless it is already set.

    Polars reads some of its settings only from the environment.
    """
    was_unset = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if was_unset:
            os.environ.pop(name, None)


@contextmanager
def limit_prefetch() -> Iterator[None]:
    """Limit Polars' read-ahead, which doubles the peak memory if the consumer is slower."""
    row_group_count = min(max(pl.thread_pool_size() // 2, 1), 8)
    with (
        set_environment_default("POLARS_ROW_GROUP_PREFETCH_SIZE", str(row_group_count)),
        pl.Config(streaming_chunk_size=32_768),
    ):
        yield


@contextmanager
def translate_polars_errors(message_prefix: str) -> Iterator[None]:
    """Re-raise a Polars error in the block as an MtlError that starts with `message_prefix`."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise MtlError(f"{message_prefix}: {describe_error(error)}") from error
    except MtlError as error:
        # Polars appends the query plan to an error that a callback raises.
        error.args = (str(error).partition("\n\nThis error occurred")[0],)
        raise


@contextmanager
def translate_read_errors(source_name: str) -> Iterator[None]:
    """Re-raise a Polars or OS error in the block as a failure to read `source_name`.

    Every query needs this, because a lazy scan fails only when it is executed.
    """
    try:
        with translate_polars_errors(f"cannot read {source_name}"):
            yield
    except OSError as error:
        raise MtlError(f"cannot read {source_name}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """Return the first line of a library's error message. Later lines hold hints about its API."""
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
