"""Support for `retain_graph=True` with `torch.compile` and selective activation checkpointing.

Both assume a single backward pass, and neither has a public option to change that, so this module
patches private methods. If a PyTorch version lacks those methods, nothing is patched, and PyTorch
raises its own error.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.utils import checkpoint


@contextmanager
def preserve_saved_tensors(nodes: Iterable[Any], *, enabled: bool) -> Iterator[None]:
    """Prevent a backward pass through `nodes` from consuming tensors that a later pass needs."""
    with ExitStack() as cleanup:

        def patch_method(owner: object, name: str, decorator: Callable[[Any], Any]) -> None:
            if (method := getattr(owner, "__dict__", {}).get(name)) is not None:
                setattr(owner, name, decorator(method))
                cleanup.callback(setattr, owner, name, method)

        if enabled:
            for node_type in set(map(type, nodes)):
                function_type = getattr(node_type, "_forward_cls", None)
                patch_method(function_type, "_backward_impl", _wrap_compiled_backward)
            mode_type = getattr(checkpoint, "_CachedTorchDispatchMode", None)
            patch_method(mode_type, "__enter__", lambda enter: _wrap_cache_enter(enter, cleanup))
        yield


def _wrap_compiled_backward(compiled_backward: Callable[[Any, list[Any]], Any]) -> Any:
    """Make a compiled backward pass, which overwrites its saved activations, run on copies.

    Disabling `donated_buffer` does not affect code that is already compiled. The graph's list of
    donated buffers is also unreliable, because Inductor's disk cache can return a kernel that was
    compiled for a single backward pass.
    """

    def run_on_copies(context: Any, arguments: list[Any]) -> Any:
        from torch._functorch import config

        deepcopy_memo: dict[int, Any] = {}
        copied_arguments = [
            copy.deepcopy(argument.detach(), deepcopy_memo)
            if isinstance(argument, Tensor) and not (argument.is_leaf and argument.requires_grad)
            else argument
            for argument in arguments
        ]
        del deepcopy_memo
        with config.patch(donated_buffer=False):
            return compiled_backward(context, copied_arguments)

    return staticmethod(run_on_copies)


def _wrap_cache_enter(enter: Callable[[Any], Any], cleanup: ExitStack) -> Callable[[Any], Any]:
    """Make selective checkpointing, which evicts each cache entry that it reads, use a copy."""

    def enter_with_copied_cache(mode: Any) -> Any:
        cache = mode.storage
        cleanup.callback(setattr, mode, "storage", cache)
        mode.storage = {operation: copy.copy(outputs) for operation, outputs in cache.items()}
        return enter(mode)

    return enter_with_copied_cache
