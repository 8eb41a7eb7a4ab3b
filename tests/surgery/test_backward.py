"""`Surgery.backward`, compared with plain autograd and with `Combiner`."""

import copy

import pytest

import mtl
from mtl.surgery import METHODS, Combiner

torch = pytest.importorskip("torch")

from surgery.models import (  # noqa: E402
    MultiHeadModel,
    compute_gradient,
    compute_jacobian,
    flatten_gradients,
    flatten_tensors,
    parametrize_modes,
)
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from mtl.torch import Surgery  # noqa: E402

# The excluded methods also weight the heads' gradients. test_reference_formulas.py covers them.
TRUNK_ONLY_METHODS = [name for name in METHODS if name not in ("db-mtl", "famo", "uncertainty")]


def run_backward(method, model, losses, use_features=False, **options):
    surgery = Surgery(method, shared=model.trunk.parameters(), **options)
    return surgery.backward(losses, features=model.features if use_features else None)


def combine_with_numpy(method, jacobian, losses, **options):
    update = Combiner(method, **options)(jacobian, [loss.item() for loss in losses])
    return torch.from_numpy(update)


@pytest.mark.parametrize("method", TRUNK_ONLY_METHODS)
def test_trunk_receives_combined_gradient_and_heads_receive_plain_gradients(method):
    model, task_weights = MultiHeadModel(), [0.5, 0.2, 0.3]
    losses = model.compute_losses()
    jacobian = compute_jacobian(losses, model.trunk.parameters())
    expected_trunk = combine_with_numpy(method, jacobian, losses, task_weights=task_weights)
    expected_heads = compute_gradient(sum(losses), model.heads.parameters())

    step = run_backward(method, model, losses, task_weights=task_weights)

    assert_close(flatten_gradients(model.trunk), expected_trunk)
    assert_close(flatten_gradients(model.heads), expected_heads)
    assert_close(torch.from_numpy(step.gram), jacobian @ jacobian.T)
    assert_close(torch.tensor(step.weights, dtype=torch.float64) @ jacobian, expected_trunk)
    assert step.losses == [loss.item() for loss in losses]
    assert not step.overflowed
    assert step.gram.min() < 0


@pytest.mark.parametrize("method", TRUNK_ONLY_METHODS)
def test_features_mode_backpropagates_one_combined_gradient_through_trunk(method):
    model, hook_calls = MultiHeadModel(), []
    losses = model.compute_losses()
    update = combine_with_numpy(method, compute_jacobian(losses, [model.features]), losses)
    expected_trunk = compute_gradient(model.features.flatten() @ update, model.trunk.parameters())
    expected_heads = compute_gradient(sum(losses), model.heads.parameters())
    model.trunk[0].weight.register_hook(hook_calls.append)

    Surgery(method).backward(losses, features=model.features)

    assert_close(flatten_gradients(model.trunk), expected_trunk)
    assert_close(flatten_gradients(model.heads), expected_heads)
    assert len(hook_calls) == 1


@parametrize_modes
def test_sum_matches_autograd_with_accumulation_penalties_and_input_gradients(use_features):
    def accumulate_gradients(backward):
        model, x = MultiHeadModel(), torch.ones(2, 4, dtype=torch.float64, requires_grad=True)
        for target in (0.0, 1.0):
            losses = model(x, torch.full((2, 3), target).double())
            losses[0] = losses[0] + model.trunk[0].weight.square().sum()
            losses[1] = losses[1] + model.heads[0].weight.square().sum()
            backward(model, losses)
        return flatten_gradients(model), x.grad

    assert_close(
        accumulate_gradients(
            lambda model, losses: run_backward("sum", model, losses, use_features)
        ),
        accumulate_gradients(lambda _, losses: sum(losses).backward()),
    )


def test_features_can_be_several_dependent_tensors():
    def compute_weight_gradient(backward):
        weight = torch.tensor([1.0, 2.0], requires_grad=True)
        upstream = weight.sin()
        downstream = upstream * weight
        backward([upstream.sum(), -downstream.square().sum()], [upstream, downstream])
        return weight.grad

    surgery = Surgery("sum", task_weights=[2, 3])
    assert_close(
        compute_weight_gradient(lambda losses, tensors: surgery.backward(losses, features=tensors)),
        compute_weight_gradient(lambda losses, _: (2 * losses[0] + 3 * losses[1]).backward()),
    )


def test_gradients_do_not_alias_so_clipping_is_correct():
    # Autograd returns the same tensor, an expanded scalar, for both operands of an addition.
    parameters = [torch.zeros(2, requires_grad=True) for _ in range(4)]
    loss = sum(parameters[1:], start=parameters[0]).sum()
    Surgery("sum", shared=parameters[:2]).backward([loss])
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    gradients = flatten_tensors(parameter.grad for parameter in parameters)
    assert_close(gradients, torch.full((8,), 8**-0.5))


@parametrize_modes
def test_frozen_and_unused_parameters_receive_no_gradient(use_features):
    model = MultiHeadModel()
    model.trunk.unused = torch.nn.Parameter(torch.ones(3))
    frozen_weight = model.trunk[0].weight.requires_grad_(False)
    surgery = Surgery("upgrad", shared=model.trunk)

    surgery.backward(model.compute_losses(), features=model.features if use_features else None)
    assert frozen_weight.grad is None
    assert model.trunk.unused.grad is None
    assert model.trunk[0].bias.grad.abs().sum() > 0

    frozen_weight.requires_grad_(True)
    surgery.backward(model.compute_losses(), features=model.features if use_features else None)
    assert frozen_weight.grad.abs().sum() > 0


@parametrize_modes
def test_heads_receive_gradients_when_trunk_is_frozen(use_features):
    model = MultiHeadModel()
    model.trunk.requires_grad_(False)
    losses = model.compute_losses()
    expected = compute_gradient(sum(losses), model.heads.parameters())
    run_backward("mgda", model, losses, use_features)
    assert_close(flatten_gradients(model.heads), expected)


def test_shared_parameter_can_be_duplicated_or_unused_by_one_task():
    weight, bias = torch.zeros(2, requires_grad=True), torch.zeros(1, requires_grad=True)
    Surgery("pcgrad", shared=[weight, bias, weight]).backward([weight[0], bias[0] - weight[0]])
    assert_close(flatten_tensors([weight.grad, bias.grad]), torch.tensor([0.5, 0.0, 1.5]))


@parametrize_modes
@pytest.mark.parametrize("method", METHODS)
def test_task_without_labels_does_not_affect_other_tasks(method, use_features):
    reference_model = MultiHeadModel()
    run_backward(method, reference_model, reference_model.compute_losses()[1:], use_features)
    for create_placeholder_loss in (
        lambda _: None,
        lambda _: 0.0,
        lambda _: torch.tensor(0.0),
        lambda features: 0 * features.sum(),
        lambda features: features[:0].mean(),
    ):
        model = MultiHeadModel()
        losses = model.compute_losses()
        losses[0] = create_placeholder_loss(model.features)
        run_backward(method, model, losses, use_features)
        assert_close(flatten_gradients(model.trunk), flatten_gradients(reference_model.trunk))


def test_batch_without_labels_changes_neither_gradients_nor_state():
    weight = torch.zeros(2, requires_grad=True)
    surgery = Surgery("gradnorm", shared=[weight])
    initial_state = surgery.state_dict()
    surgery.backward([None, torch.tensor(0.0)])
    assert weight.grad is None
    assert surgery.state_dict() == initial_state


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "second_gradient",
    [[1, 2], [-1, -2], [-1e-20, 0], [-1e-44, 0]],
    ids=["identical", "opposite", "tiny", "subnormal"],
)
def test_extreme_float32_gradient_pairs_match_combiner(method, second_gradient):
    weight = torch.zeros(2, requires_grad=True)
    jacobian = torch.tensor([[1.0, 2.0], second_gradient])
    losses = jacobian @ weight + 1
    Surgery(method, shared=weight).backward(losses)
    # The moving average of DB-MTL starts at zero, so its first update is scaled by 1 − β.
    factor = 0.1 if method == "db-mtl" else 1
    assert_close(weight.grad, factor * combine_with_numpy(method, jacobian, losses))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_half_precision_and_complex_parameters_are_supported(dtype):
    weight = torch.zeros(2, dtype=dtype, requires_grad=True)
    Surgery("pcgrad", shared=[weight]).backward([weight[0].real, (weight[1] - weight[0]).real])
    assert_close(weight.grad, torch.tensor([0.5, 1.5], dtype=dtype))


def test_sparse_embedding_receives_sparse_gradient():
    embedding = torch.nn.Embedding(3, 1, sparse=True)
    first_row, last_row = embedding(torch.tensor([0, 2]))
    Surgery("pcgrad", shared=embedding).backward([first_row, last_row - first_row])
    assert embedding.weight.grad.is_sparse
    assert_close(embedding.weight.grad.to_dense(), torch.tensor([[0.5], [0.0], [1.5]]))


def test_gradient_has_memory_layout_of_its_parameter():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    losses = [conv(torch.randn(2, 3, 5, 5)).square().mean(), -conv.weight.flatten().cumsum(0).std()]
    expected = combine_with_numpy("config", compute_jacobian(losses, [conv.weight]), losses)
    Surgery("config", shared=[conv.weight]).backward(losses)
    assert conv.weight.grad.stride() == conv.weight.stride()
    assert_close(conv.weight.grad.flatten(), expected)


@parametrize_modes
def test_post_accumulate_hooks_run_once_and_graph_is_freed(use_features):
    model, hook_gradients = MultiHeadModel(), []
    weight = model.trunk[0].weight
    weight.register_post_accumulate_grad_hook(lambda leaf: hook_gradients.append(leaf.grad.clone()))
    losses = model.compute_losses()
    run_backward("jgda", model, losses, use_features)
    assert_close(hook_gradients, [weight.grad])
    for loss in losses:
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()


@pytest.mark.parametrize("has_common_term", [False, True])
def test_activations_are_freed_when_each_task_has_its_own_forward_pass(has_common_term):
    model, losses, activation_refs = MultiHeadModel(), [], []
    common_term = model.trunk[0].weight.exp().sum() if has_common_term else 0
    for task_index in range(3):
        losses.append(model.compute_losses(seed=task_index)[task_index] + common_term)
        activation_refs.append(StorageWeakRef(model.features.untyped_storage()))
    del model.features
    assert not any(reference.expired() for reference in activation_refs)
    run_backward("upgrad", model, losses)
    assert all(reference.expired() for reference in activation_refs)


def test_features_with_retain_grad_receive_combined_gradient_once():
    model = MultiHeadModel()
    losses = model.compute_losses()
    expected = combine_with_numpy("pcgrad", compute_jacobian(losses, [model.features]), losses)
    model.features.retain_grad()
    run_backward("pcgrad", model, losses, use_features=True)
    assert_close(model.features.grad.flatten(), expected)


@parametrize_modes
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("parameter_name", ["trunk.0.bias", "heads.1.bias"])
def test_overflow_in_any_parameter_leaves_state_unchanged(method, use_features, parameter_name):
    model = MultiHeadModel()
    surgery = Surgery(method, model.trunk)
    surgery.backward(model.compute_losses(), features=model.features if use_features else None)
    expected_state = copy.deepcopy(surgery.state_dict())
    surgery.register_step_hook(lambda _: pytest.fail("the step hook ran after an overflow"))
    parameter = model.get_parameter(parameter_name)
    parameter.register_hook(lambda gradient: gradient / 0)

    losses = model.compute_losses(seed=1)
    step = surgery.backward(losses, features=model.features if use_features else None)

    assert step.overflowed
    assert not parameter.grad.isfinite().any()
    actual_state = surgery.state_dict()
    assert actual_state.pop("method") == expected_state.pop("method")
    assert_close(actual_state, expected_state, atol=0, rtol=0)


@parametrize_modes
def test_retain_graph_leaves_graph_unchanged(use_features):
    model = MultiHeadModel()
    losses = model.compute_losses()
    expected = compute_jacobian(losses, model.trunk.parameters())
    features = model.features if use_features else None
    Surgery("mgda", model.trunk).backward(losses, features=features, retain_graph=True)
    assert_close(compute_jacobian(losses, model.trunk.parameters()), expected)


@pytest.mark.parametrize(
    "method", ["pcgrad", "gradvac", "gradnorm", "db-mtl", "famo", "uncertainty"]
)
def test_resuming_from_checkpoint_reproduces_run(method, tmp_path):
    def train_model(model, surgery, seeds):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for seed in seeds:
            optimizer.zero_grad()
            surgery.backward(model.compute_losses(seed))
            optimizer.step()
        return flatten_tensors(model.parameters())

    model = MultiHeadModel(task_count=5)
    surgery = Surgery(method, model.trunk, seed=3)
    train_model(model, surgery, range(5))
    torch.save(surgery.state_dict(), tmp_path / "surgery.pt")
    model_state = copy.deepcopy(model.state_dict())
    expected = train_model(model, surgery, range(5, 10))

    resumed_model = MultiHeadModel(task_count=5)
    resumed_model.load_state_dict(model_state)
    reset_surgery = Surgery(method, resumed_model.trunk, seed=3)
    assert not train_model(resumed_model, reset_surgery, range(5, 10)).equal(expected)

    resumed_model.load_state_dict(model_state)
    resumed_surgery = Surgery(method, resumed_model.trunk)
    resumed_surgery.load_state_dict(torch.load(tmp_path / "surgery.pt", weights_only=True))
    assert train_model(resumed_model, resumed_surgery, range(5, 10)).equal(expected)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("0.0", r"\['0.0'\] has shape \(3,\), expected \(2,\)"),
        ("1.0", r"\['1.0'\] matches none of the 1 shared parameters"),
    ],
)
def test_averages_of_other_parameters_are_rejected(key, message):
    surgery = Surgery("db-mtl", shared=torch.zeros(2, requires_grad=True))
    with pytest.raises(mtl.MtlError, match=message):
        surgery.load_state_dict(surgery.state_dict() | {"averages": {key: torch.zeros(3)}})


@pytest.mark.parametrize(
    ("get_shared", "message"),
    [
        (lambda _: iter([]), "shared is empty.*iterated only once"),
        (lambda model: model.named_parameters(), "shared must contain only tensors, got a tuple"),
        (lambda model: model.features, r"non-leaf tensor of shape \(16, 5\).*features="),
    ],
)
def test_invalid_shared_parameters_are_rejected(get_shared, message):
    model = MultiHeadModel()
    model.compute_losses()
    with pytest.raises(mtl.MtlError, match=message):
        Surgery("sum", get_shared(model))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _, losses: Surgery("sum").backward(losses), "'sum' requires shared or features"),
        (
            lambda model, losses: run_backward("sum", model, sum(losses)),
            "one loss per task.*got a single Tensor",
        ),
        (lambda model, _: run_backward("sum", model, []), "losses is empty"),
        (
            lambda model, _: run_backward("sum", model, ["loss"]),
            r"losses\[0\] must be a tensor or None, got a str",
        ),
        (
            lambda model, _: run_backward("sum", model, [model.features]),
            r"losses\[0\] must have one element, got shape \(16, 5\)",
        ),
        (
            lambda model, losses: run_backward("sum", model, [loss.detach() for loss in losses]),
            "none of the 3 losses requires a gradient.*no_grad",
        ),
        (
            lambda model, losses: run_backward("sum", model, [loss.item() for loss in losses]),
            "none of the 3 losses requires a gradient.*item",
        ),
        (
            lambda model, losses: run_backward("sum", model, losses, task_weights=[1, 2]),
            "task_weights has length 2, expected 3",
        ),
        (
            lambda model, losses: run_backward("gradnorm", model, [losses[0], -losses[1]]),
            r"losses\[1\] must be finite and non-negative",
        ),
        (
            lambda model, losses: Surgery("sum").backward(losses, features=model.features + 0),
            "no loss depends on features. Pass the same tensor",
        ),
        (
            lambda model, losses: Surgery("sum", model.trunk).backward(
                losses, features=model.features.data
            ),
            "no loss depends on features.*detached",
        ),
    ],
)
def test_invalid_backward_call_raises_and_sets_no_gradient(call, message):
    model = MultiHeadModel()
    with pytest.raises(mtl.MtlError, match=message):
        call(model, model.compute_losses())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_shared_parameters_of_another_model_warn_at_call_site():
    surgery = Surgery("pcgrad", MultiHeadModel().trunk)
    message = "no loss depends on any of the 4 trainable parameters in shared"
    with pytest.warns(mtl.MtlWarning, match=message) as records:
        surgery.backward(MultiHeadModel().compute_losses())
    assert [record.filename for record in records] == [__file__]
