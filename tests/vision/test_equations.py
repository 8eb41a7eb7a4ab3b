"""Each formula on small tensors, compared with values computed by hand."""

import math

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from mtl.vision.backbone import Backbone
from mtl.vision.methods import METHODS, lssa, mtal, ridge, sgsu
from mtl.vision.methods.admtl import compute_expected_mask, compute_keep_probability, sparsify_mask
from mtl.vision.methods.class_matching import NO_MATCH, ClassMatcher
from mtl.vision.methods.cross_stitch import CrossStitchUnit, NddrUnit, create_mixing_matrix
from mtl.vision.methods.feature_masks import TaskTransform, compute_cell_means
from mtl.vision.methods.network import LabelledInputs, NetworkSpec, Task, TrainingSchedule
from mtl.vision.training import compute_learning_rate, sample_batch_indices

MASK = tensor([[0.2, 0.4], [0.6, 1.0]])
IMAGE_OF_ONES = torch.ones(1, 1, 2, 2)


def test_eq_1_min_max_scales_each_mask_separately():
    probabilities = compute_keep_probability(torch.stack([MASK, 3 - 5 * MASK]))
    assert_close(probabilities, tensor([[[0, 0.25], [0.5, 1]], [[1, 0.75], [0.5, 0]]]))


def test_constant_mask_keeps_every_entry_and_has_a_gradient():
    mask = torch.full((2, 2), 0.3, requires_grad=True)
    compute_expected_mask(mask).sum().backward()
    assert_close(compute_keep_probability(mask), torch.ones(2, 2))
    assert_close(mask.grad, torch.ones(2, 2))


def test_eq_2_keeps_an_entry_when_its_draw_is_below_the_keep_probability():
    draws = tensor([[0.0, 0.2], [0.7, 0.99]])
    assert_close(sparsify_mask(MASK, draws), tensor([[0, 0.4], [0, 1.0]]))


def test_prediction_uses_the_expectation_of_eq_2():
    draws = (torch.arange(1000) + 0.5).view(-1, 1, 1) / 1000
    assert_close(compute_expected_mask(MASK), tensor([[0, 0.1], [0.3, 1.0]]))
    assert_close(sparsify_mask(MASK, draws).mean(0), compute_expected_mask(MASK))


def test_eq_5_mixes_each_task_with_its_row_of_weights():
    unit = CrossStitchUnit(2)
    unit.weights.data = tensor([[0.9, 0.1], [0.3, 0.5]])
    assert_close(unit([tensor([10.0]), tensor([20.0])]), [tensor([11.0]), tensor([13.0])])


def test_initial_mixing_matrix_is_near_the_identity():
    assert_close(create_mixing_matrix(3)[1], tensor([0.05, 0.9, 0.05]))
    assert_close(create_mixing_matrix(1), tensor([[1.0]]))


def test_initial_nddr_layer_is_a_cross_stitch_of_matching_channels():
    task_maps = [tensor(values).view(1, 2, 1, 1) for values in ([10.0, -1.0], [20.0, 19.0])]
    mixed_maps = torch.cat(NddrUnit(2, channel_count=2).eval()(task_maps)).flatten()
    assert_close(mixed_maps, tensor([11.0, 1.0, 19.0, 17.0]), atol=1e-3, rtol=0)


def create_scaling_stages(factor, stage_count):
    """Create single-channel stages that multiply their input by `factor`."""
    stages = nn.ModuleList(nn.Conv2d(1, 1, 1, bias=False) for _ in range(stage_count))
    for stage in stages:
        nn.init.constant_(stage.weight, factor)
    return stages


def create_scalar_network(method, stage_count=1):
    """Create a network with auxiliary factor 2, branch factors 3 and 5, and the mean as logit 0."""
    branch_factors = iter([3, 5])
    network = METHODS[method](
        NetworkSpec(
            Backbone("scalar", 2, [0] * 3, [1] * 3, [[1, 2, 2]] * stage_count),
            [Task("a", ["x", "y"], [1, 2]), Task("b", ["x", "y"], [1, 1])],
            create_random_stages=lambda: create_scaling_stages(next(branch_factors), stage_count),
            create_pretrained_stages=lambda: create_scaling_stages(2, stage_count),
        )
    )
    network.preprocess_images = lambda images: images
    for head in network.heads:
        head.weight.data, head.bias.data = tensor([[1.0], [0.0]]), torch.zeros(2)
    for soft_masks in getattr(network, "soft_masks", []):
        soft_masks.data = tensor([[[0, 0], [0, 1.0]], [[0, 0], [0.5, 0.5]]])
    return network


@pytest.mark.parametrize(
    ("method", "stage_count", "expected_logit"),
    [
        # 0.9·3 + 0.1·5
        ("cross-stitch", 1, 3.2),
        # 0.9·(2·3) + 0.1·(2·5)
        ("admtl-unmasked", 1, 6.4),
        # The gated bottom rows are (0, 6) and (5, 5), which mix to (0.5, 5.9) for the first task.
        ("admtl", 1, (0.5 + 5.9) / 4),
        # The second branch receives (4.5, 5.1), and the auxiliary maps of the second stage are 4.
        # The gated rows are then (0, 4·3·5.9) and (0.5·4·5·4.5, 0.5·4·5·5.1).
        ("admtl", 2, (0.9 * 70.8 + 0.1 * (45 + 51)) / 4),
    ],
)
def test_eq_3_to_6_gate_and_then_mix_at_each_stage(method, stage_count, expected_logit):
    network = create_scalar_network(method, stage_count).eval()
    assert_close(network(IMAGE_OF_ONES, 0), tensor([[expected_logit, 0]]))


@pytest.mark.usefixtures("float32_training")
def test_eq_7_is_the_cross_entropy_with_a_separate_image_per_branch():
    losses = create_scalar_network("admtl").compute_step_losses(
        [LabelledInputs(IMAGE_OF_ONES, tensor([0])), LabelledInputs(2 * IMAGE_OF_ONES, tensor([1]))]
    )
    # The means of the gated maps are 6/4 and, as the doubled image enters both factors, 4·10/4.
    first_logit, second_logit = 0.9 * 1.5 + 0.1 * 10, 0.1 * 1.5 + 0.9 * 10
    expected = [math.log(1 + math.exp(-first_logit)), math.log(1 + math.exp(second_logit))]
    assert_close(torch.stack(losses), tensor(expected))


def test_eq_8_adds_the_mask_norm_divided_by_the_image_count():
    penalty = create_scalar_network("admtl").compute_penalty()
    assert_close(penalty, tensor(math.sqrt(1 + 0.25 + 0.25) / 5))


def test_mtal_interpolates_the_most_similar_kernel_only_above_the_threshold():
    kernels = tensor([[1.0, 0.0], [0.0, 1.0]])[..., None, None]
    other_kernels = tensor([[5.0, -5.0], [3.0, 1.0]])[..., None, None]
    # The highest cosine similarities are 0.95 and 0.32, both with the second of `other_kernels`.
    result = mtal.interpolate_kernels(kernels, other_kernels, tensor(0.25))
    assert_close(result.flatten(1), tensor([[1.5, 0.25], [0.0, 1.0]]))


def test_lssa_prunes_the_smallest_remaining_weights_of_all_layers():
    weights = [tensor([0.1, -5.0, 0.3]), tensor([-0.2, 4.0])]
    keep_masks = [tensor([False, True, True]), tensor([True, True])]
    lssa.prune_weights(weights, keep_masks, 0.5)
    assert torch.cat(keep_masks).tolist() == [False, True, False, False, True]


def test_lssa_subnetworks_have_half_of_the_weights_and_mostly_overlap(get_model):
    first_mask, second_mask = (
        torch.cat([keep_mask.flatten() for keep_mask in subnetwork.buffers()])
        for subnetwork in get_model("lssa")._network.subnetworks
    )
    densities = [first_mask.float().mean(), second_mask.float().mean()]
    assert densities == pytest.approx([0.8**3] * 2, abs=1e-3)
    assert first_mask.sum() / 2 < (first_mask & second_mask).sum() < first_mask.sum()


@pytest.fixture
def large_lookahead_step(monkeypatch):
    """Set the lookahead step size to 2, so that its effect exceeds the comparison tolerance."""
    monkeypatch.setattr(sgsu, "LOOKAHEAD_STEP_SIZE", 2.0)


@pytest.mark.usefixtures("float32_training", "large_lookahead_step")
def test_sgsu_uses_the_lookahead_gradient_for_the_trunk_only():
    network = create_scalar_network("sgsu")
    [loss] = network.compute_step_losses([LabelledInputs(IMAGE_OF_ONES, tensor([1]))])
    loss.backward()
    # The first logit is the trunk's weight w = 3, so L = log(1 + exp(w)) and ∂L/∂w = sigmoid(w).
    gradient = tensor(3.0).sigmoid()
    assert_close(loss, tensor(math.log(1 + math.exp(3))))
    assert_close(network.trunk[0].weight.grad.sum(), (3 - 2 * gradient).sigmoid())
    assert_close(network.heads[0].weight.grad[0, 0], 3 * gradient)


def test_default_learning_rate_halves_every_30_epochs():
    learning_rates = [
        compute_learning_rate(TrainingSchedule(), step_index, steps_per_epoch=10)
        for step_index in (0, 299, 300, 600)
    ]
    assert learning_rates == [1e-3, 1e-3, 5e-4, 2.5e-4]


@pytest.mark.parametrize("row_count", [3, 17, 160])
def test_epoch_uses_every_image_for_any_task_size(row_count):
    batch_indices = sample_batch_indices(row_count, batch_size=16, step_count=10)
    assert set(batch_indices.flatten().tolist()) == set(range(row_count))
    assert [len(set(batch)) for batch in batch_indices.tolist()] == [min(row_count, 16)] * 10


def test_cell_means_average_each_cell():
    cell_means = compute_cell_means([torch.arange(64.0).view(1, 1, 8, 8)])
    assert_close(cell_means[0, [0, 1, 4, 15], 0], tensor([4.5, 6.5, 20.5, 58.5]))


def test_pooling_weights_each_stage_by_its_mask():
    transform = TaskTransform([2, 1], tensor([[0.75, 0.25], [0.0, 1.0]]), *[None] * 4)
    cell_means = tensor([[[4.0, 0.0, 9.0], [0.0, 16.0, -2.0]]])
    assert_close(transform.pool_cells(cell_means), tensor([[0.6, 0.8, -1.0]]))


def test_leave_one_out_equals_refitting_without_the_row():
    kernel = tensor([[1.0, 0.5], [0.5, 1.0]])
    # A fit on the other row alone predicts 0.5 / (1 + 0.25) times that row's target.
    predictions = ridge.predict_leave_one_out(kernel, tensor([[1.0], [3.0]]), tensor(0.25))
    assert_close(predictions, tensor([[1.2], [0.4]]))


def test_blockwise_solve_with_all_rows_as_anchors_equals_kernel_ridge():
    kernel, targets = tensor([[1.0, 0.5], [0.5, 1.0]]), tensor([[1.0], [0.0]])
    blocks = map(ridge.KernelBlock, kernel.split(1), targets.split(1))
    weights = ridge.solve_weights(kernel, blocks, tensor(0.5))
    # The inverse of [[1.5, 0.5], [0.5, 1.5]] has the first column (0.75, -0.25).
    assert_close(weights, tensor([[0.75], [-0.25]]), atol=1e-3, rtol=0)


def test_classes_match_by_normalised_name_unless_it_is_ambiguous():
    matcher = ClassMatcher(
        [
            Task("target", ["backpack", "a", "A", "12"], [1, 2, 4, 8]),
            Task("related", ["A", "1-2", "Back_Pack"], [16, 32, 64]),
            Task("unrelated", ["cat", "dog"], [128, 256]),
        ]
    )
    assert matcher.build_label_maps(0) == {1: [2, NO_MATCH, 0]}
    assert matcher.count_images(0) == 15 + 16 + 64
