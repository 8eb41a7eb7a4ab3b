"""Selection of the device, floating-point precision and memory format."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from mtl.errors import MtlError


def list_devices() -> list[str]:
    """Return the names of the available devices in order of preference: CUDA, MPS, CPU."""
    cuda_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    names = ["cuda", *cuda_names] if torch.cuda.is_available() else []
    return names + (["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"])


def resolve_device(name: str) -> torch.device:
    """Return the device called `name`, or the preferred available device for "auto"."""
    available_names = list_devices()
    if str(name) not in ("auto", *available_names):
        raise MtlError(f'device must be one of auto, {", ".join(available_names)}, got "{name}"')
    return torch.device(available_names[0] if name == "auto" else name)


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit dtype that is faster than float32 on `device`, if there is one."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # CPUs without AVX-512 BF16 emulate bfloat16, which is slower than float32. Older versions of
    # torch cannot detect the extension.
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    has_native_bfloat16 = (
        capabilities.get("avx512_bf16") and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )
    return torch.bfloat16 if device.type == "cpu" and has_native_bfloat16 else None


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Return an autocast context for the 16-bit dtype of `device`, disabled if it has none."""
    dtype = get_half_dtype(device)
    return torch.autocast(device.type if dtype else "cpu", dtype, enabled=dtype is not None)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Run CUDA convolutions in float32 inside the block, instead of the default 19-bit TF32.

    With TF32, results would vary with the algorithm that cuDNN selects for each batch size.
    """
    # Torch raises on reading the legacy `allow_tf32` flag after `fp32_precision` has been set.
    conv_backend = getattr(torch.backends.cudnn, "conv", None)
    backend, flag_name, tf32_value, float32_value = (
        (conv_backend, "fp32_precision", "tf32", "ieee")
        if conv_backend
        else (torch.backends.cudnn, "allow_tf32", True, False)
    )
    with ExitStack() as cleanup:
        if device.type == "cuda" and getattr(backend, flag_name) == tf32_value:
            setattr(backend, flag_name, float32_value)
            cleanup.callback(setattr, backend, flag_name, tf32_value)
        yield


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return the fastest memory format for convolutions that is correct on `device`."""
    # On MPS, batch norm computes incorrect channels-last gradients (PyTorch issue 175189).
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def move_to_device(network: nn.Module, device: torch.device) -> None:
    """Move `network` to `device`, in the memory format of that device."""
    network.to(device, memory_format=get_memory_format(device))  # type: ignore[call-overload]
