"""Platform-independent behaviour for standard streams that are redirected to a file or a pipe."""

import errno
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast, override


def configure_streams() -> None:
    """Make redirected streams UTF-8, and make a write to a closed pipe raise BrokenPipeError.

    By default, Windows encodes redirected output in its code page.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    if isinstance(stdout := sys.stdout, io.TextIOWrapper) and not stdout.isatty():
        sys.stdout = io.TextIOWrapper(
            _PipeWriter(stdout), "utf-8", "backslashreplace", newline="\n", write_through=True
        )


class _PipeWriter(io.BufferedIOBase):
    """The buffer of stdout, with EINVAL translated to BrokenPipeError.

    Windows reports a write to a closed pipe as EINVAL. Other calls use that error number for other
    failures, so it is translated only here.
    """

    name = "<stdout>"

    def __init__(self, stream: io.TextIOWrapper) -> None:
        # A TextIOWrapper closes its buffer when it is garbage-collected, so keep a reference.
        self._stream = stream
        self._buffer = cast(BinaryIO, stream.buffer)

    @override
    def writable(self) -> bool:
        return True

    @override
    def fileno(self) -> int:
        return self._buffer.fileno()

    @override
    def write(self, data: Any) -> int:
        with _translate_closed_pipe_error():
            return self._buffer.write(data)

    @override
    def flush(self) -> None:
        if not self._buffer.closed:
            with _translate_closed_pipe_error():
                self._buffer.flush()


@contextmanager
def _translate_closed_pipe_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise BrokenPipeError(errno.EPIPE, "Broken pipe") from error
