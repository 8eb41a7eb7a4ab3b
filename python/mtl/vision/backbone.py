"""Loading of timm architectures, split into the stages whose feature maps the methods use."""

import difflib
import inspect
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import timm
import torch
from torch import Tensor, nn

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.pickle_migration import add_aliases
from mtl.vision.hub import limit_hub_timeouts
from mtl.vision.transformer import Transformer

MIN_IMAGE_SIZE = 32
MAX_IMAGE_SIZE = 512
DEFAULT_TRANSFORMER = "vit_base_patch14_reg4_dinov2.lvd142m"
DEFAULT_CONVNET = "resnet18"
# The ADMTL paper uses 112 pixels. DINOv2 is accurate far below its native 518 pixels, although its
# small variant needs more than 112.
_DEFAULT_IMAGE_SIZE = 112
_SMALL_DINOV2_IMAGE_SIZE = 168
_MAX_SIMD_LANE_COUNT = 16

add_aliases(__name__)


# The field names are header keys of model files.
@dataclass(frozen=True)
class Backbone:
    """The description of a pretrained network at one image size, without its weights."""

    name: str
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    shapes: Sequence[Sequence[int]]
    """The channel count, height and width of each stage's output."""
    chained: bool = True
    """True for a sequence of convolutional stages, and False for a single `Transformer` module."""
    class_token: bool = False
    """Whether the last entry of `shapes` is the shape of a class token."""

    @property
    def channel_counts(self) -> list[int]:
        return [shape[0] for shape in self.shapes]

    def create_random_stages(self) -> nn.ModuleList:
        """Create the stages with random weights, without reading a file or downloading."""
        if self.chained:
            return _split_into_stages(timm.create_model(self.name, pretrained=False))
        return nn.ModuleList([Transformer(_create_headless_model(self.name, self.size))])

    def normalize_images(self, images: Tensor) -> Tensor:
        """Standardise pixel values in [0, 255] with the `mean` and `std` of pretraining."""
        mean, std = torch.tensor([self.mean, self.std], device=images.device)[..., None, None] * 255
        return images.sub(mean).div(std)


class LoadedBackbone(NamedTuple):
    """A backbone's description and its modules."""

    backbone: Backbone
    stages: nn.ModuleList


class FrozenBackbone(nn.Module):
    """The auxiliary network, whose weights and batch-norm statistics are fixed."""

    def __init__(self, stages: nn.ModuleList) -> None:
        super().__init__()
        self.stages = stages.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, x: Tensor, *, weight_by_attention: bool = False) -> list[Tensor]:
        """Return each stage's feature maps. `weight_by_attention` affects only a `Transformer`."""
        if isinstance(transformer := self.stages[0], Transformer):
            return list(transformer(x, weight_by_attention=weight_by_attention))
        return [x := stage(x) for stage in self.stages]

    def compute_attention(self, images: Tensor) -> Tensor | None:
        """Return the (images, 1, height, width) weights of `weight_by_attention`, if any."""
        if isinstance(transformer := self.stages[0], Transformer):
            return transformer.extract_features(images).attention
        return None


def check_backbone_name(name: object) -> None:
    """Raise MtlError unless `name` is in timm's registry, with an optional `.tag` for weights."""
    # For a name with a colon, timm would fetch the model's definition from that source.
    if isinstance(name, str) and ":" not in name and timm.is_model(name):
        return
    close_matches = difflib.get_close_matches(str(name)[:100], timm.list_models(), n=1)
    suggestion = close_matches[0] if close_matches else DEFAULT_CONVNET
    raise MtlError(
        f'backbone must be a timm architecture, such as "{suggestion}", got "{name}". '
        "For a local file, pass its architecture as backbone and its path as weights"
    )


def load_backbone(
    name: str,
    size: int | None,
    weights_path: PathLike | None,
    *,
    pretrained: bool,
    require_sequential: bool = False,
) -> LoadedBackbone:
    """Load backbone `name` with the weights in `weights_path`, else the Hub's if `pretrained`."""
    meta_model = _create_meta_model(name)
    config: Any = meta_model.pretrained_cfg
    create_backbone = partial(
        Backbone, name.partition(".")[0], mean=config["mean"], std=config["std"]
    )
    image_size = size or _DEFAULT_IMAGE_SIZE
    if shapes := _infer_stage_shapes(meta_model, image_size):
        with _guard_download(name):
            model = timm.create_model(name, pretrained=pretrained and weights_path is None).eval()
        stages = _split_into_stages(model)
        if _is_sequential(model, stages, image_size):
            if weights_path is not None:
                with _open_weights(name, weights_path) as state_dict:
                    _load_stage_weights(model, stages, state_dict)
            return LoadedBackbone(create_backbone(image_size, shapes=shapes), stages)
    if require_sequential:
        raise MtlError(
            "backbone must be a sequence of convolutional stages that accepts the image size, got "
            f'backbone="{name}" and size={image_size}. Choose a larger size, or a backbone such '
            "as resnet18, resnet50, vgg16 or convnext_tiny. Only auto and probe support "
            "transformers"
        )
    image_size = _resolve_transformer_size(name, meta_model, size)
    shapes = _infer_transformer_shapes(name, image_size)
    if weights_path is None:
        with _guard_download(name):
            transformer = Transformer(_create_headless_model(name, image_size, pretrained=True))
    else:
        with _open_weights(name, weights_path) as state_dict:
            model = _create_headless_model(name, image_size)
            _load_all_weights(model, state_dict)
            transformer = Transformer(model)
    backbone = create_backbone(
        image_size, shapes=shapes, chained=False, class_token=transformer.has_class_token
    )
    return LoadedBackbone(backbone, nn.ModuleList([transformer]))


def _create_meta_model(name: str) -> nn.Module:
    """Create the model on the meta device, as `load` does. Some architectures do not support it."""
    try:
        with torch.device("meta"):
            return timm.create_model(name, pretrained=False).eval()
    except Exception as error:
        raise MtlError(
            f'cannot build backbone "{name}": {str(error)[:200]}\n'
            f"Choose another backbone, such as {DEFAULT_TRANSFORMER} or {DEFAULT_CONVNET}"
        ) from error


@contextmanager
def _guard_download(name: str) -> Iterator[None]:
    """Limit the Hub timeouts inside the block, and convert any exception to MtlError."""
    try:
        with limit_hub_timeouts():
            yield
    # The exceptions of the Hub client have no common base class.
    except Exception as error:
        raise MtlError(
            f'cannot download backbone "{name}": {error}\n'
            "Check the name and the connection, or pass a local file as weights"
        ) from error


@contextmanager
def _open_weights(name: str, path: PathLike) -> Iterator[dict[str, Any]]:
    """Yield the state dict in `path`, and convert any exception in the block to MtlError."""
    if not os.path.isfile(path):
        raise MtlError(f"cannot open weights {path}: no such file")
    try:
        yield timm.models.load_state_dict(os.fspath(path), weights_only=True)
    except Exception as error:
        reason = f"missing key {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise MtlError(
            f'{path} does not contain weights for backbone "{name}": {reason}\n'
            "Pass a safetensors file or a PyTorch state dict, and its architecture as backbone"
        ) from error


def _load_stage_weights(model: nn.Module, stages: nn.Module, state_dict: dict[str, Any]) -> None:
    """Load only the tensors of `stages`, so the classifier in `state_dict` may have any size."""
    stage_tensor_ids = {id(tensor) for tensor in stages.state_dict(keep_vars=True).values()}
    keys = [
        key
        for key, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in stage_tensor_ids and tensor.is_floating_point()
    ]
    model.load_state_dict({key: state_dict[key] for key in keys}, strict=False)


def _load_all_weights(model: nn.Module, state_dict: dict[str, Any]) -> None:
    """Load every tensor of `model`. timm's loader ignores missing keys for a headless model."""
    # The filter of each model family resizes the position embedding and converts upstream keys.
    if filter_checkpoint := getattr(inspect.getmodule(model), "checkpoint_filter_fn", None):
        state_dict = filter_checkpoint(state_dict, model)
    model.load_state_dict({key: state_dict[key] for key in model.state_dict()})


def _create_headless_model(name: str, size: int, *, pretrained: bool = False) -> nn.Module:
    """Create the model without its classifier, for images of `size` pixels."""
    config = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {"img_size": size} if config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained, num_classes=0, **options)


def _resolve_transformer_size(name: str, model: Any, size: int | None) -> int:
    """Round `size`, or the default size, to whole patches, because a partial patch is discarded."""
    default_size: int = model.pretrained_cfg["input_size"][-1]
    if "dinov2" in name:
        default_size = _SMALL_DINOV2_IMAGE_SIZE if "small" in name else _DEFAULT_IMAGE_SIZE
    patch_size = int(np.max(getattr(getattr(model, "patch_embed", None), "patch_size", 1)))
    patch_count = min(round((size or default_size) / patch_size), MAX_IMAGE_SIZE // patch_size)
    return patch_size * max(patch_count, math.ceil(MIN_IMAGE_SIZE / patch_size))


@torch.no_grad()
def _infer_transformer_shapes(name: str, size: int) -> list[list[int]]:
    try:
        with torch.device("meta"):
            transformer = Transformer(_create_headless_model(name, size)).eval()
            stage_outputs = transformer(torch.zeros(1, 3, size, size), weight_by_attention=True)
        shapes = (output.shape for output in stage_outputs)
        return [[channel_count, height, width] for _, channel_count, height, width in shapes]
    except Exception as error:
        raise MtlError(
            f'backbone "{name}" returns no feature maps for size {size}. Choose another size, or a '
            f"backbone such as {DEFAULT_TRANSFORMER} or {DEFAULT_CONVNET}"
        ) from error


def _split_into_stages(model: nn.Module) -> nn.ModuleList:
    """Group the layers of `model` into stages that end at the modules in its `feature_info`."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            _replace_stride_with_slicing(module)
    output_paths = [feature["module"] for feature in getattr(model, "feature_info", [])]
    stages, layers = nn.ModuleList(), []
    for path, layer in _iterate_layers(model, output_paths):
        layers.append(layer)
        if path in output_paths:
            stage = nn.Sequential(*layers)
            # The last stage of VGG is a single pooling layer, which has no parameters to train.
            if list(stage.parameters()):
                stages.append(stage)
            layers = []
    return stages


def _replace_stride_with_slicing(conv: nn.Conv2d) -> None:
    """Make a narrow, strided 1 × 1 convolution subsample its input instead, with equal output.

    On CPUs with AVX2 only, torch 2.16 corrupts the heap in the backward pass of such a layer if the
    input is channels-last and has fewer channels than a SIMD vector has lanes.
    """
    is_pointwise = conv.kernel_size == (1, 1) and conv.padding in ((0, 0), "valid")
    if is_pointwise and conv.stride != (1, 1) and conv.in_channels < _MAX_SIMD_LANE_COUNT:
        row_step, column_step = conv.stride
        conv.register_forward_pre_hook(lambda _, inputs: inputs[0][..., ::row_step, ::column_step])
        conv.stride = (1, 1)


def _iterate_layers(
    module: nn.Module, output_paths: Sequence[str], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yield `(path, child)` pairs, descending into children that contain one of `output_paths`."""
    for name, child in module.named_children():
        path = prefix + name
        if any(output_path.startswith(f"{path}.") for output_path in output_paths):
            yield from _iterate_layers(child, output_paths, f"{path}.")
        else:
            yield path, child


@torch.no_grad()
def _infer_stage_shapes(meta_model: nn.Module, size: int) -> list[list[int]] | None:
    """Return the output shapes, or None unless the stages run in sequence and give square maps."""
    x = torch.zeros(1, 3, size, size, device="meta")
    try:
        shapes = [list((x := stage(x)).shape[1:]) for stage in _split_into_stages(meta_model)]
    except Exception:
        return None
    return shapes if all(len(shape) == 3 and shape[1] == shape[2] for shape in shapes) else None


@torch.no_grad()
def _is_sequential(model: nn.Module, stages: nn.ModuleList, size: int) -> bool:
    """Return whether running `stages` in sequence reproduces the forward pass of `model`."""
    image = torch.linspace(-1, 1, 3 * size * size).view(1, 3, size, size)
    outputs: list[Tensor] = []
    *_, last_layer = stages[-1].children()
    try:
        with last_layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
            model(image)
        return torch.allclose(nn.Sequential(*stages)(image), outputs[-1], atol=1e-4)
    except Exception:
        return False
