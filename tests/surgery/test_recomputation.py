"""Compiled and checkpointed graphs, for which PyTorch assumes a single backward pass."""

from functools import partial

import pytest

import mtl

torch = pytest.importorskip("torch")

from surgery.models import MultiHeadModel, flatten_gradients, parametrize_modes  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402

from mtl.torch import Surgery  # noqa: E402


def compute_gradients(model, trunk, row_count, use_features=False, method="upgrad"):
    """Return the gradients of `model`, run with `trunk`. `method=None` uses plain autograd."""
    features = trunk(torch.linspace(-2, 2, 4 * row_count).double().view(row_count, 4).sin())
    losses = [(head(features) - target).square().mean() for target, head in enumerate(model.heads)]
    model.zero_grad()
    if method is None:
        sum(losses).backward()
    else:
        Surgery(method, model.trunk).backward(losses, features=features if use_features else None)
    return flatten_gradients(model)


def compile_with_buffer_donation(graph, example_inputs):
    """Compile a backward pass that overwrites its donated activations.

    Inductor has the same effect, but takes much longer to compile.
    """
    from torch._dynamo.backends.common import aot_autograd

    donated_index_lists = []

    def compile_forward(forward_graph, _):
        donated_index_lists.append(torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs)
        return torch._functorch.aot_autograd.make_boxed_func(forward_graph)

    def compile_backward(backward_graph, _):
        # Using the list from the forward compilation, and not the current one, simulates a kernel
        # that was cached by a run without surgery.
        donated_indices = donated_index_lists[-1]
        assert donated_indices

        def run_backward(arguments):
            results = backward_graph(*arguments)
            for index in donated_indices:
                arguments[index].data.fill_(torch.nan)
            return results

        run_backward._boxed_call = True
        return run_backward

    backend = aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward)
    return backend(graph, example_inputs)


@pytest.mark.parametrize("is_precompiled", [False, True])
def test_compiled_trunk_matches_eager_gradients_for_varying_batch_sizes(is_precompiled):
    torch.compiler.reset()
    model = MultiHeadModel()
    compiled_trunk = torch.compile(model.trunk, backend=compile_with_buffer_donation)
    if is_precompiled:
        compute_gradients(model, compiled_trunk, 32, method=None)
    for row_count in (32, 32, 20, 7):
        for options in ({}, {"use_features": True}, {"method": "famo"}):
            actual = compute_gradients(model, compiled_trunk, row_count, **options)
            assert_close(actual, compute_gradients(model, model.trunk, row_count, **options))


@parametrize_modes
@pytest.mark.parametrize("is_selective", [False, True])
def test_activation_checkpointing_does_not_change_gradients(use_features, is_selective):
    create_contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    options = {"context_fn": create_contexts} if is_selective else {}
    run_checkpointed = partial(checkpoint, use_reentrant=False, **options)
    model = MultiHeadModel()
    expected = compute_gradients(model, model.trunk, 8, use_features)
    for head in model.heads:
        head.forward = partial(run_checkpointed, head.forward)
    actual = compute_gradients(model, partial(run_checkpointed, model.trunk), 8, use_features)
    assert_close(actual, expected)


def test_reentrant_checkpoint_in_trunk_is_supported_only_with_features():
    model = MultiHeadModel()

    def run_trunk(x):
        return checkpoint(model.trunk, x.requires_grad_(), use_reentrant=True)

    with pytest.raises(mtl.MtlError, match="Pass use_reentrant=False"):
        compute_gradients(model, run_trunk, 8)
    actual = compute_gradients(model, run_trunk, 8, use_features=True)
    assert_close(actual, compute_gradients(model, model.trunk, 8, use_features=True))
