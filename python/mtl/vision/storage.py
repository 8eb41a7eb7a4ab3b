"""Conversion between a trained network and the header and arrays of a model file.

The input is untrusted, so it is validated before the network is allocated.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from msgspec import Meta, Struct, convert, structs
from torch import Tensor, nn

from mtl import model_file
from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.vision.backbone import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, Backbone, check_backbone_name
from mtl.vision.images import BIT_DEPTHS
from mtl.vision.methods import METHODS
from mtl.vision.methods.network import Network, NetworkSpec, Task
from mtl.vision.settings import check_method

FORMAT_VERSION = 2
"""Version 1 has no `depth`, `chained` or `class_token`. Their defaults give its behaviour."""

type LossHistory = list[list[float]]
"""The mean training loss, indexed by epoch and then by task."""

_FiniteFloat = Annotated[float, Meta(ge=-1e300, le=1e300)]
_RgbValues = Annotated[list[_FiniteFloat], Meta(min_length=3, max_length=3)]
_Shape = Annotated[list[Annotated[int, Meta(ge=1, le=2**16)]], Meta(min_length=3, max_length=3)]


class ModelContents(NamedTuple):
    """The contents of a model."""

    method: str
    network: Network
    loss_history: LossHistory


class _BackboneHeader(Struct):
    name: Any
    size: Annotated[int, Meta(ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)]
    mean: _RgbValues
    std: _RgbValues
    shapes: Annotated[list[_Shape], Meta(min_length=1, max_length=64)]
    chained: bool = True
    class_token: bool = False


class _NetworkHeader(Struct):
    method: str
    backbone: _BackboneHeader
    tasks: Annotated[list[Task], Meta(min_length=1)]
    losses: list[list[_FiniteFloat]]


def to_arrays(tensors: Mapping[str, Tensor]) -> model_file.Arrays:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def serialize_network(contents: ModelContents) -> tuple[dict[str, Any], model_file.Arrays]:
    """Return the header and arrays that represent `contents` in format `FORMAT_VERSION`."""
    header = {
        "method": contents.method,
        "backbone": asdict(contents.network.backbone),
        "tasks": [asdict(task) for task in contents.network.tasks],
        "losses": contents.loss_history,
    }
    return header, to_arrays(_get_tensors(contents.network))


def deserialize_network(
    raw_header: Mapping[str, Any], arrays: model_file.Arrays, source_name: PathLike
) -> ModelContents:
    """Rebuild a network on the CPU. `source_name` identifies the input in error messages."""
    try:
        header = convert(raw_header, _NetworkHeader)
        _check_header(header, len(arrays))
        backbone = Backbone(**structs.asdict(header.backbone))
        network = _create_meta_network(METHODS[header.method], backbone, header.tasks, len(arrays))
        _load_arrays(network, arrays)
        _check_forward_pass(network)
    # Each timm architecture raises different exception types for unsuitable input.
    except Exception as error:
        reason = f"missing key {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise MtlError(
            f"{source_name} is corrupt or not a vision model ({reason}). "
            "Copy it again, or refit the model"
        ) from error
    return ModelContents(header.method, network, header.losses)


def _get_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return all parameters and buffers, including those that `state_dict` omits."""
    return dict(network.named_parameters()) | dict(network.named_buffers())


def _check_header(header: _NetworkHeader, array_count: int) -> None:
    check_method(header.method)
    check_backbone_name(header.backbone.name)
    task_count = len(header.tasks)
    if (name_count := len({task.name for task in header.tasks})) != task_count:
        raise ValueError(f"tasks has {name_count} distinct names, expected {task_count}")
    if task_count > array_count:
        raise ValueError(
            f"tasks has {task_count} entries, expected at most one per array ({array_count})"
        )
    for epoch_losses in header.losses:
        if len(epoch_losses) != task_count:
            raise ValueError(f"an epoch has {len(epoch_losses)} losses, expected {task_count}")
    for task in header.tasks:
        _check_task(task)


def _check_task(task: Task) -> None:
    distinct_count = len(set(task.classes))
    if not distinct_count == len(task.classes) == len(task.counts) > 0:
        raise ValueError(
            f"task {task.name!r} has {len(task.classes)} classes, {distinct_count} distinct class "
            f"names and {len(task.counts)} counts, expected equal positive numbers"
        )
    for image_count in task.counts:
        if not 0 < image_count < 2**32:
            raise ValueError(f"counts must be between 1 and {2**32 - 1}, got {image_count}")
    if task.depth not in BIT_DEPTHS:
        raise ValueError(f"depth must be one of {BIT_DEPTHS}, got {task.depth}")


def _create_meta_network(
    network_class: type[Network], backbone: Backbone, tasks: list[Task], array_count: int
) -> Network:
    """Create the network on the meta device, which allocates no memory for tensors."""
    tensor_count = 0

    def create_stages() -> nn.ModuleList:
        nonlocal tensor_count
        stages = backbone.create_random_stages()
        tensor_count += len(_get_tensors(stages))
        if tensor_count > array_count:
            raise ValueError(f"there are {array_count} arrays, expected at least {tensor_count}")
        expected_count = len(backbone.shapes) if backbone.chained else 1
        if len(stages) != expected_count:
            raise ValueError(f"backbone has {len(stages)} stages, expected {expected_count}")
        return stages

    with torch.device("meta"):
        return network_class(NetworkSpec(backbone, tasks, create_stages, create_stages))


@torch.no_grad()
def _load_arrays(network: Network, arrays: model_file.Arrays) -> None:
    """Validate `arrays` against the meta `network`, allocate it on the CPU and copy them in."""
    expected_tensors = _get_tensors(network)
    if unexpected_names := arrays.keys() - expected_tensors.keys():
        raise ValueError(
            f"unexpected array {min(unexpected_names)!r}, expected only the "
            f"{len(expected_tensors)} arrays of the network that the header specifies"
        )
    for name, tensor in expected_tensors.items():
        array = arrays[name]
        if array.shape != tensor.shape or f"torch.{array.dtype}" != str(tensor.dtype):
            raise ValueError(
                f"array {name} has shape {array.shape} and dtype {array.dtype}, expected "
                f"{tuple(tensor.shape)} and {tensor.dtype}"
            )
        if not np.isfinite(array).all():
            raise ValueError(f"array {name} contains NaN or infinity, expected finite values")
    for name, tensor in _get_tensors(network.to_empty(device="cpu")).items():
        tensor.copy_(torch.from_numpy(arrays[name]))


@torch.no_grad()
def _check_forward_pass(network: Network) -> None:
    """Run one image, which is the only check that the header's image size matches the arrays."""
    black_image = torch.zeros(1, 3, network.backbone.size, network.backbone.size)
    logits = network.eval()(network.encode_images(black_image), 0)
    if not logits.isfinite().all():
        raise ValueError("the logits of a black image are NaN or infinite, expected finite values")
