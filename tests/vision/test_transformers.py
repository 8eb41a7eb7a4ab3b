"""`auto` and `probe` with transformer backbones."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from vision.synthetic_data import write_weights

import mtl
from mtl.vision import find_images
from mtl.vision.backbone import load_backbone
from mtl.vision.images import read_images


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("vit") / "vit.safetensors", "test_vit")


@pytest.fixture
def fit_vit(weights_path):
    """`mtl.vision.fit` with a small vision transformer as the default backbone."""
    return partial(mtl.vision.fit, backbone="test_vit", weights=weights_path, size=64, device="cpu")


@pytest.mark.parametrize("method", ["auto", "probe"])
def test_transformer_model_generalises_and_loads(fit_vit, tasks, held_out_tasks, method, tmp_path):
    model, paths = fit_vit(tasks, method, epochs=20), find_images(held_out_tasks["big"])
    assert all(score.accuracy > 0.9 for score in model.evaluate(held_out_tasks).values())
    model.save(tmp_path / "model.mtl")
    loaded = mtl.vision.load(tmp_path / "model.mtl", device="cpu")
    probabilities = loaded.probabilities(paths, "big", batch_size=1)
    np.testing.assert_allclose(probabilities, model.probabilities(paths, "big"), atol=1e-4)


@pytest.mark.parametrize("instruction_set", ["AVX2", "AVX512"])
def test_feature_maps_match_timm_tokens_and_attention(weights_path, instruction_set, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instruction_set)
    backbone, [transformer] = load_backbone("test_vit", None, weights_path, pretrained=True)
    reference, images = timm.create_model("test_vit").eval(), torch.randn(2, 3, 160, 160)
    reference.load_state_dict(load_file(weights_path))
    layer, layer_inputs = reference.blocks[-1].attn, []
    layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.extend(inputs))
    expected_tokens = reference.forward_features(images)
    *_, patch_maps, class_token = transformer.eval()(images)
    assert backbone.size == 160
    tokens = torch.cat([class_token.flatten(2), patch_maps.flatten(2)], 2).mT
    assert_close(tokens, expected_tokens, atol=1e-4, rtol=0)

    queries, keys, _ = layer.qkv(layer_inputs[0]).view(2, 101, 3, layer.num_heads, -1).unbind(2)
    logits = torch.einsum("bhd,bnhd->bhn", queries[:, 0], keys) * layer.scale
    attention = logits.softmax(2).mean(1)[:, 1:].view(2, 1, 10, 10)
    expected_maps = patch_maps * attention / attention.mean((2, 3), keepdim=True)
    assert_close(transformer(images, weight_by_attention=True)[-2], expected_maps)


def test_size_is_rounded_to_a_multiple_of_the_patch_size(fit_vit, tasks):
    assert fit_vit(tasks, size=45, epochs=1).size == 48


def test_each_task_learns_separate_masks_over_the_patches(fit_vit, tasks):
    model = fit_vit(tasks)
    assert [mask.shape for mask in model.masks("big")] == [(4, 4)] * 3
    assert not np.array_equal(model.masks("big")[-1], model.masks("small")[-1])


def test_last_mask_of_an_image_equals_the_pooling_weight_of_each_patch(fit_vit, tasks):
    model, path = fit_vit(tasks, size=96, epochs=5), tasks["small"] / "blue/0.png"
    network, pixels = model._network, read_images([path], 96)
    *_, patch_maps, _ = network.auxiliary(network.backbone.normalize_images(pixels))
    weighted_sum = (patch_maps * torch.from_numpy(model.masks("small", path)[-1])).sum((2, 3))
    features = network.selection.compute_transform(1).pool_cells(network.encode_images(pixels))
    expected = features.split(network.backbone.channel_counts, 1)[-2]
    assert_close(weighted_sum / weighted_sum.norm(), expected)


def test_default_backbone_depends_on_the_method(tasks, held_out_tasks):
    small_task = {"small": tasks["small"]}
    model = mtl.vision.fit(small_task, epochs=3)
    assert (model.backbone, model.size) == ("vit_base_patch14_reg4_dinov2", 112)
    assert model.predict(held_out_tasks["small"] / "yellow/0.png")[0].label == "yellow"
    assert mtl.vision.fit(small_task, "single", size=32, epochs=1).backbone == "resnet18"
