"""The model file container: safetensors arrays and a JSON header with a kind and a version."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from mtl.atomic_write import PathLike, replace_atomically
from mtl.errors import MtlError

type ModelKind = Literal["tabular", "vision"]
type Arrays = dict[str, NDArray[Any]]

DAMAGED_FILE_HINT = "Copy it again, or refit the model"

_METADATA_KEY = "mtl"
_FIRST_VERSION_WITH_CHECKSUM = 2
_LOADERS = {"tabular": "mtl.load", "vision": "mtl.vision.load (mtl vision predict)"}


def write_model_file(
    path: PathLike, kind: ModelKind, version: int, header: Mapping[str, Any], arrays: Arrays
) -> None:
    """Write a model file atomically.

    `header` must be JSON-serializable, and must not have the keys `kind`, `version` or `checksum`.
    """
    fields = json.loads(json.dumps({"kind": kind, "version": version, **header}, allow_nan=False))
    if version >= _FIRST_VERSION_WITH_CHECKSUM:
        fields["checksum"] = _compute_checksum(fields, arrays)
    metadata = {_METADATA_KEY: json.dumps(fields)}
    # safetensors writes the raw buffer of an array, so it must be C-contiguous.
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(contiguous_arrays, metadata=metadata))


def read_model_file(
    path: PathLike, kind: ModelKind, max_version: int
) -> tuple[dict[str, Any], Arrays]:
    """Return the header and arrays of a model file. The caller must validate their content."""
    file_name = os.fspath(path)
    if not os.path.isfile(file_name):
        cause = "it is a directory" if os.path.isdir(file_name) else "there is no such file"
        raise MtlError(f"cannot open model {file_name}: {cause}")
    try:
        with safetensors.safe_open(file_name, framework="numpy") as file:
            header = _parse_header(file_name, file.metadata() or {}, kind, max_version)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        has_checksum = "checksum" in header or header["version"] >= _FIRST_VERSION_WITH_CHECKSUM
        if has_checksum and header.pop("checksum", None) != _compute_checksum(header, arrays):
            raise MtlError(
                f"{file_name} is damaged: its content does not match its checksum. "
                f"{DAMAGED_FILE_HINT}"
            )
        return header, arrays
    except MtlError:
        raise
    except OSError as error:
        raise MtlError(f"cannot open model {file_name}: {error}") from error
    # safetensors raises TypeError or AttributeError for a dtype that NumPy lacks.
    except (SafetensorError, ValueError, RecursionError, TypeError, AttributeError) as error:
        raise MtlError(
            f"{file_name} is truncated, damaged or not an mtl model file ({error}). "
            f"{DAMAGED_FILE_HINT}"
        ) from error


def _compute_checksum(header: Mapping[str, Any], arrays: Arrays) -> str:
    """Return the SHA-256 of the header, the arrays' names, dtypes and shapes, and their bytes."""
    names = sorted(arrays)
    array_specs = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    digest = hashlib.sha256(json.dumps([header, array_specs], sort_keys=True).encode())
    for name in names:
        digest.update(np.ravel(arrays[name]).view(np.uint8).data)
    return digest.hexdigest()


def _parse_header(
    file_name: str, metadata: Mapping[str, str], kind: ModelKind, max_version: int
) -> dict[str, Any]:
    header = json.loads(metadata.get(_METADATA_KEY, "null"))
    if not isinstance(header, dict) or header.get("kind") not in _LOADERS:
        raise MtlError(f"{file_name} is a safetensors file, but not an mtl model")
    if header["kind"] != kind:
        raise MtlError(
            f"{file_name} contains a {header['kind']} model, expected a {kind} model. "
            f"Open it with {_LOADERS[header['kind']]}"
        )
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise MtlError(
            f"{file_name} is damaged: its format version is {version!r}, expected a positive "
            "integer"
        )
    if version > max_version:
        raise MtlError(
            f"{file_name} has format version {version}, newer than version {max_version}, the "
            "latest that this release supports. Upgrade fuzzy-mtl"
        )
    return header
