"""Atomic file replacement, so that a failed write leaves the existing file intact."""

import os
import re
import secrets
import shutil
import socket
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from mtl.errors import MtlError

PathLike = str | os.PathLike[str]

_FILE_LOCKED_HINT = "Close any program that has it open"


def check_writable(path: PathLike, *, inputs: Iterable[PathLike] = ()) -> None:
    """Raise MtlError if `path` is not writable or is one of `inputs`. Call it before long work."""
    _check_destination(path := Path(path), inputs)
    try:
        # On Windows, Excel locks the files that it has open.
        path.open("rb+").close()
    except PermissionError as error:
        raise MtlError(f"cannot write {path}: {error.strerror}. {_FILE_LOCKED_HINT}") from error
    except OSError:
        pass


def _check_destination(path: Path, inputs: Iterable[PathLike] = ()) -> None:
    try:
        # `Path.exists` would hide every OSError, such as a name that is too long.
        with suppress(FileNotFoundError):
            _check_existing_file(path, path.stat().st_mode, inputs)
        # On Windows, `tempfile` would retry with new names in a directory that is not writable.
        probe_path = _make_temporary_path(path.resolve())
        probe_path.touch(exist_ok=False)
        probe_path.unlink()
    except OSError as error:
        raise _build_write_error(path, error) from error


def _check_existing_file(path: Path, mode: int, inputs: Iterable[PathLike]) -> None:
    if stat.S_ISDIR(mode):
        raise MtlError(f"cannot write {path}: it is a directory, expected a file name")
    if any(os.path.exists(input_path) and path.samefile(input_path) for input_path in inputs):
        raise MtlError(f"cannot write {path}: it is an input. Choose another name")
    if not stat.S_ISREG(mode):
        raise MtlError(f"cannot write {path}: it is not a regular file")
    if not os.access(path, os.W_OK):
        raise MtlError(f"cannot write {path}: it is read-only")


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    _check_destination(Path(path))
    destination = Path(path).resolve()
    _remove_orphaned_files(destination.parent)
    temporary_path = _make_temporary_path(destination)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if destination.exists():
            shutil.copymode(destination, temporary_path)
        try:
            temporary_path.replace(destination)
        except PermissionError as error:
            fallback_path = _find_unused_path(destination)
            temporary_path.rename(fallback_path)
            raise MtlError(
                f"cannot replace {os.fspath(path)}: {error.strerror}. The result is in "
                f"{fallback_path.name} in the same directory. {_FILE_LOCKED_HINT}, and rename "
                "the result"
            ) from error
    except OSError as error:
        raise _build_write_error(path, error) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _make_temporary_path(destination: Path) -> Path:
    name = f".mtl-{_get_host_id()}-{os.getpid()}-{secrets.token_hex(4)}.partial"
    return destination.with_name(name)


def _get_host_id() -> str:
    """Identify the PID namespace, because hosts and containers may share a directory."""
    host_name = socket.gethostname()
    with suppress(OSError):
        host_name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(host_name)):08x}"


def _remove_orphaned_files(directory: Path) -> None:
    """Remove the temporary files of this host's processes that no longer exist."""
    import psutil

    for path in directory.glob(f".mtl-{_get_host_id()}-*.partial"):
        pid_match = re.search(r"-(\d{1,9})-\w+\.partial$", path.name)
        if pid_match and not psutil.pid_exists(int(pid_match[1])):
            with suppress(OSError):
                path.unlink()


def _find_unused_path(destination: Path) -> Path:
    stem, dot, extensions = destination.name.partition(".")
    paths = (destination.with_name(f"{stem} ({number}){dot}{extensions}") for number in count(2))
    return next(path for path in paths if not path.exists())


def _build_write_error(path: PathLike, error: OSError) -> MtlError:
    is_missing = isinstance(error, FileNotFoundError)
    cause = "its directory does not exist" if is_missing else error.strerror
    return MtlError(f"cannot write {os.fspath(path)}: {cause or error}")
