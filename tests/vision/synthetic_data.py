"""Tiny untrained backbones, and synthetic images of coloured discs."""

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer

IMAGE_SIZE = 32
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 190, 30),
    "blue": (30, 30, 220),
    "yellow": (230, 220, 30),
}


# timm registers an architecture under the name of its function, which the stored models refer to.
@timm.models.register_model
def mtl_tiny(pretrained=False, **_):
    return create_resnet(pretrained, channels=(6, 8, 8, 12), stem_width=4)


@timm.models.register_model
def mtl_tiny_resnet_d(pretrained=False, **_):
    """Create a ResNet without narrow strided 1 × 1 convolutions, which 0.2 could not pickle."""
    return create_resnet(pretrained, channels=(4, 4, 4, 6), stem_width=2, avg_down=True)


@timm.models.register_model
def mtl_tiny_vit(pretrained=False, **_):
    assert not pretrained, "this architecture has no pretrained weights to download"
    model = VisionTransformer(IMAGE_SIZE, 4, num_classes=0, embed_dim=8, depth=2, num_heads=2)
    input_size = (3, IMAGE_SIZE, IMAGE_SIZE)
    model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3, "input_size": input_size}
    return model


def create_resnet(pretrained, **options):
    assert not pretrained, "this architecture has no pretrained weights to download"
    model = ResNet(BasicBlock, (1, 1, 1, 1), stem_type="deep", zero_init_last=False, **options)
    model.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
    return model


def write_weights(path, architecture="mtl_tiny"):
    """Write random weights, with batch-norm statistics estimated from synthetic images."""
    torch.manual_seed(0)
    rng, model = np.random.default_rng(0), timm.create_model(architecture)
    pixels = np.stack([draw_disc(rng.integers(0, 256, 3), rng) for _ in range(32)])
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    torch.optim.swa_utils.update_bn([images], model)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, path)
    return path


def draw_disc(colour, rng):
    """Return an image of a disc of approximately `colour`, at a random position on grey noise."""
    image = Image.fromarray(rng.integers(100, 156, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8))
    left, top = rng.integers(0, 9, 2)
    fill = tuple(int(value) for value in np.add(colour, rng.integers(-25, 25, 3)))
    ImageDraw.Draw(image).ellipse((left, top, left + 23, top + 23), fill)
    return image


def write_task(directory, image_counts, seed=0, colours=COLOURS):
    """Write a subdirectory for each class in `image_counts`, with discs of the class's colour."""
    rng = np.random.default_rng(seed)
    for class_name, image_count in image_counts.items():
        (directory / class_name).mkdir(parents=True)
        for index in range(image_count):
            draw_disc(colours[class_name], rng).save(directory / class_name / f"{index}.png")
    return directory
