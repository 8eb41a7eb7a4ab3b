"""Feature extraction from backbones that are not sequential, such as vision transformers."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtl.pickle_migration import add_aliases

_MAX_OUTPUT_BLOCK_COUNT = 4

add_aliases(__name__)


class TokenFeatures(NamedTuple):
    """The result of one forward pass of a `Transformer`."""

    feature_maps: list[Tensor]
    attention: Tensor | None
    """The attention of the class token to each patch in the last block, if there is that token."""


class Transformer(nn.Module):
    """Outputs the patch tokens of selected blocks as feature maps, followed by any class token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _PointwiseLinear
        block_count = len(model.feature_info)
        self.block_indices = [*range(block_count)]
        if block_count > _MAX_OUTPUT_BLOCK_COUNT:
            self.block_indices = [block_count // 4 - 1, 2 * block_count // 3 - 1, block_count - 1]
        self.has_class_token = (
            "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters
            and getattr(model, "cls_token", None) is not None
        )
        if self.has_class_token:
            # Fused attention does not expose the attention weights.
            model.blocks[-1].attn.fused_attn = False

    def forward(self, images: Tensor, *, weight_by_attention: bool = False) -> list[Tensor]:
        """Return the feature maps, optionally with the last patch tokens weighted by attention."""
        feature_maps, attention = self.extract_features(images)
        if weight_by_attention and attention is not None:
            feature_maps[-2] = feature_maps[-2] * attention
        return feature_maps

    def extract_features(self, images: Tensor) -> TokenFeatures:
        options = {"indices": self.block_indices, "norm": True, "intermediates_only": True}
        if not self.has_class_token:
            return TokenFeatures(list(self.model.forward_intermediates(images, **options)), None)
        with _capture_inputs(self.model.blocks[-1].attn.attn_drop) as attention_matrices:
            outputs = self.model.forward_intermediates(images, return_prefix_tokens=True, **options)
        patch_maps, prefix_tokens = zip(*outputs, strict=True)
        attention = attention_matrices[0][:, :, 0, self.model.num_prefix_tokens :].float().mean(1)
        # Rescale to a mean of 1, because the register tokens receive a varying part of the total.
        attention = functional.normalize(attention, p=1) * attention.shape[1]
        class_token = prefix_tokens[-1][:, 0, :, None, None]
        return TokenFeatures([*patch_maps, class_token], attention.view_as(patch_maps[-1][:, :1]))


@contextmanager
def _capture_inputs(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects the inputs that the current thread passes to `module`."""
    captured_inputs: list[Tensor] = []
    thread_id = threading.get_ident()

    def record_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread_id:
            captured_inputs.append(inputs[0])

    with module.register_forward_pre_hook(record_input):
        yield captured_inputs


class _PointwiseLinear(nn.Linear):
    """A linear layer that runs as a 1 × 1 convolution on CPUs with AVX-512.

    Torch dispatches convolutions to oneDNN and matrix products to MKL, which does not use AVX-512
    on AMD CPUs. With AVX2, MKL is faster.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512"):
            return super().forward(x)
        image = x.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        # Dilation has no effect on a 1 × 1 kernel, but selects oneDNN even with a single thread.
        output = functional.conv2d(image, self.weight[..., None, None], self.bias, dilation=2)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)
