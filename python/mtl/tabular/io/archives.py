"""Resolution of paths, globs, directories and archives to uncompressed files on disk."""

import errno
import glob
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from copy import replace
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.tabular.frames import describe_error

TABLE_EXTENSIONS = {
    *(".csv", ".tsv", ".tab", ".txt", ".dat", ".parquet", ".pq", ".arrow", ".arrows", ".ipc"),
    *(".feather", ".xlsx", ".xlsm", ".xls", ".ods", ".gz", ".zip", ".zst", ".bz2", ".xz"),
}

_HIDDEN_PREFIXES = (".", "__MACOSX", "~$", "_temporary")
_DOCUMENTATION_STEMS = ("readme", "license", "licence")
_MAX_NESTING_DEPTH = 4

# These are the signatures of gzip, bzip2, xz and Zstandard.
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\x00", b"\x28\xb5\x2f\xfd")
_ZIP_SIGNATURE, _EMPTY_ZIP_SIGNATURE = b"PK\x03\x04", b"PK\x05\x06"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"


class ScratchDirectory:
    """A temporary directory that is created on first use, and removed on finalization or exit."""

    def __init__(self) -> None:
        self.path: Path | None = None

    def create_file(self) -> Path:
        """Create an empty file, and return its path."""
        if self.path is None:
            self.path = Path(tempfile.mkdtemp(prefix="mtl-"))
            weakref.finalize(self, _remove_directory, self.path, os.getpid())
        descriptor, file_name = tempfile.mkstemp(dir=self.path)
        os.close(descriptor)
        return Path(file_name)

    def copy_stream(self, stream: IO[bytes]) -> Path:
        """Copy `stream` to a new file, close `stream`, and return the file's path."""
        path = self.create_file()
        with stream, path.open("wb") as destination:
            shutil.copyfileobj(stream, destination, 1 << 20)
        return path


def _remove_directory(directory: Path, owner_pid: int) -> None:
    # A forked child process runs the finalizers of its parent when it exits.
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)


@dataclass(frozen=True)
class SourceFile:
    """An input file, or an unpacked or converted copy of one."""

    name: str
    """The name in messages: the original path, followed by the member name for a zip archive."""
    path: Path
    """The location of the content."""
    container: str | None = None
    """The directory or zip archive that contains the file, unless the file was named directly."""
    is_sheet: bool = False
    """Whether the content is the output of `convert_sheet_to_csv`."""

    def has_signature(self, *signatures: bytes) -> bool:
        """Return whether the content starts with one of `signatures`.

        Formats are detected from the content, because extensions are often wrong.
        """
        with self.path.open("rb") as stream:
            return stream.read(8).startswith(signatures)

    def is_workbook(self) -> bool:
        """Return whether the file is a spreadsheet. All formats but .xls are zip archives."""
        if not self.has_signature(_ZIP_SIGNATURE):
            return self.has_signature(_XLS_SIGNATURE)
        with zipfile.ZipFile(self.path) as archive:
            return not {"[Content_Types].xml", "content.xml"}.isdisjoint(archive.namelist())


def expand_paths(paths: Iterable[PathLike]) -> list[Path]:
    """Return the distinct files that `paths` refer to. A path that does not exist is a glob."""
    return [file.path for file in _find_files(paths)]


def unpack_files(paths: Iterable[PathLike], scratch: ScratchDirectory) -> list[SourceFile]:
    """Return the files that `paths` refer to, with archives and pipes copied into `scratch`."""
    return [
        unpacked_file
        for file in _find_files(paths)
        for unpacked_file in _unpack_file(file, scratch, depth=0)
    ]


def _find_files(paths: Iterable[PathLike]) -> list[SourceFile]:
    files_by_real_path: dict[Path, SourceFile] = {}
    for requested_path in paths:
        path, container = Path(os.path.expanduser(requested_path)), None
        if path.is_dir():
            container = str(path)
            matches = [entry for entry in path.rglob("*") if _is_table(entry.relative_to(path))]
        elif path.exists():
            matches = [path]
        else:
            matches = list(map(Path, glob.glob(str(path), recursive=True)))
        file_paths = [match for match in matches if not match.is_dir()]
        if not file_paths:
            raise MtlError(
                f"cannot read {os.fspath(requested_path)}: {_describe_empty_match(path)}"
            )
        for file_path in sorted(file_paths, key=lambda file_path: file_path.parts):
            file = SourceFile(str(file_path), file_path, container)
            files_by_real_path.setdefault(file_path.resolve(), file)
    if not files_by_real_path:
        raise MtlError("paths is empty, expected at least one file, directory or glob")
    return list(files_by_real_path.values())


def _describe_empty_match(path: Path) -> str:
    """Return why `path` yields no file. `is_dir`, `exists` and `glob` suppress every OSError."""
    try:
        os.scandir(path).close()
    except (OSError, ValueError) as error:
        # Windows reports a wildcard in a path as EINVAL.
        not_found_errnos = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL)
        if isinstance(error, OSError) and error.errno not in not_found_errnos:
            return describe_error(error)
        return "it matches no file. Check the path"
    return "the directory contains no table files. Check the path"


def _unpack_file(file: SourceFile, scratch: ScratchDirectory, depth: int) -> Iterator[SourceFile]:
    """Yield the contents of `file` recursively, or `file` itself if it is not an archive."""
    if depth > _MAX_NESTING_DEPTH:
        raise MtlError(
            f"cannot read {file.name}: its archives are nested {depth} levels deep, expected at "
            f"most {_MAX_NESTING_DEPTH}. Unpack it first"
        )
    try:
        # A pipe can be read only once, so it is copied before any signature is checked.
        if not file.path.is_file() or file.has_signature(*_COMPRESSION_SIGNATURES):
            members = [replace(file, path=_copy_decompressed(file.path, scratch))]
        elif file.has_signature(_ZIP_SIGNATURE, _EMPTY_ZIP_SIGNATURE) and not file.is_workbook():
            members = _extract_zip_members(file, scratch)
        else:
            members = []
    except MtlError:
        raise
    except Exception as error:  # The decompressors share no narrower exception class.
        raise MtlError(f"cannot read {file.name}: {describe_error(error)}") from error
    if not members:
        yield file
    for member in members:
        yield from _unpack_file(member, scratch, depth + 1)


def _copy_decompressed(path: Path, scratch: ScratchDirectory) -> Path:
    """Copy the content of `path` into `scratch`, and decompress it if it is compressed."""
    # xopen imports `compression.zstd`, which is optional in CPython. Plain files must not need it.
    from xopen import xopen

    # xopen prefers the extension to the content, and a stream opened by descriptor has none.
    with path.open("rb") as stream, open(stream.fileno(), "rb", closefd=False) as unnamed_stream:
        return scratch.copy_stream(xopen(unnamed_stream, "rb", threads=0))


def _extract_zip_members(file: SourceFile, scratch: ScratchDirectory) -> list[SourceFile]:
    with zipfile.ZipFile(file.path) as archive:
        member_names = sorted(name for name in archive.namelist() if _is_table(PurePath(name)))
        if not member_names:
            raise MtlError(
                f"{file.name} contains no table files, expected at least one, such as .csv, "
                ".parquet or .xlsx"
            )
        container = file.container or file.name
        return [
            SourceFile(f"{file.name}/{name}", scratch.copy_stream(archive.open(name)), container)
            for name in member_names
        ]


def _is_table(path: PurePath) -> bool:
    """Return whether the relative `path` in a directory or archive has the name of a table file."""
    is_hidden = any(part.startswith(_HIDDEN_PREFIXES) for part in path.parts)
    is_documentation = path.stem.lower() in _DOCUMENTATION_STEMS
    return path.suffix.lower() in TABLE_EXTENSIONS and not is_hidden and not is_documentation
