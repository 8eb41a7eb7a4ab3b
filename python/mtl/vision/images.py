"""Decoding of image files into square 8-bit RGB tensors."""

import os
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.vision.progress import ProgressReporter, ignore_progress

BIT_DEPTHS = (8, 10, 12, 14, 16)
"""The bit depths of image sensors. Files store 16 bits per value and rarely record the depth."""

_MAX_PIXEL_COUNT = 120_000_000
# Pillow supports more formats, but runs external programs for some of them, such as EPS.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_MAX_LISTED_ERROR_COUNT = 10


class ImageSet(NamedTuple):
    """Images whose 16-bit members were all scaled with the same `bit_depth`."""

    pixels: Tensor
    bit_depth: int


class _DecodedImage(NamedTuple):
    image: Image.Image
    bit_depth: int
    """The bit depth with which a 16-bit image was scaled, or 0 for any other image."""


class _DecodedBatch(NamedTuple):
    pixels: Tensor
    bit_depths: Tensor
    """The `_DecodedImage.bit_depth` of each image."""


def read_images(
    paths: Sequence[PathLike],
    size: int,
    progress: ProgressReporter = ignore_progress,
    *,
    min_bit_depth: int = 8,
) -> Tensor:
    """Return a uint8 tensor of shape (images, 3, size, size).

    A 16-bit image is scaled with the smallest of `BIT_DEPTHS` that is at least `min_bit_depth` and
    holds its values. A single MtlError lists the files that cannot be read.
    """
    return _decode_batch(paths, size, min_bit_depth, progress).pixels


def read_image_sets(
    path_sets: Sequence[Sequence[PathLike]], size: int, progress: ProgressReporter
) -> list[ImageSet]:
    """Read each set of paths with one bit depth, which preserves relative brightness within it."""
    batch = _decode_batch([path for paths in path_sets for path in paths], size, 8, progress)
    set_sizes = [*map(len, path_sets)]
    image_sets = []
    for paths, pixels, bit_depths in zip(
        path_sets,
        torch.split(batch.pixels, set_sizes),
        torch.split(batch.bit_depths, set_sizes),
        strict=True,
    ):
        bit_depth = max(int(bit_depths.max()), 8)
        reread_indices = ((bit_depths > 0) & (bit_depths < bit_depth)).nonzero()[:, 0]
        reread_paths = [paths[index] for index in reread_indices]
        pixels[reread_indices] = read_images(reread_paths, size, min_bit_depth=bit_depth)
        image_sets.append(ImageSet(pixels, bit_depth))
    return image_sets


def _decode_batch(
    paths: Sequence[PathLike], size: int, min_bit_depth: int, progress: ProgressReporter
) -> _DecodedBatch:
    pixels = np.empty((len(paths), size, size, 3), np.uint8)
    bit_depths = np.zeros(len(paths), np.int64)

    def decode_into_batch(index: int) -> str | None:
        """Store image `index`, and return an error message if it cannot be decoded."""
        try:
            image, bit_depths[index] = _decode_image(paths[index], size, min_bit_depth)
            pixels[index] = np.asarray(image)
        # Decoders raise many exception types for corrupt data, including SyntaxError.
        except Exception as error:
            return f"{os.fspath(paths[index])}: {_describe_error(error)}"
        return None

    error_messages = []
    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        results = pool.map(decode_into_batch, range(len(paths)))
        for completed_count, error_message in enumerate(results, 1):
            progress("reading images", completed_count, len(paths))
            if error_message:
                error_messages.append(error_message)
    if error_messages:
        lines = error_messages[:_MAX_LISTED_ERROR_COUNT]
        if omitted_count := len(error_messages) - len(lines):
            lines.append(f"and {omitted_count} more")
        raise MtlError("\n  ".join(["cannot read these images. Replace or remove them:", *lines]))
    # The permuted view is channels-last in memory, which is the faster format for convolutions.
    return _DecodedBatch(torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(bit_depths))


def _decode_image(path: PathLike, size: int, min_bit_depth: int) -> _DecodedImage:
    if not os.path.isfile(path):
        raise ValueError("is a directory" if os.path.isdir(path) else "no such file")
    Image.init()
    with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as file:
        if file.width * file.height > _MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        # JPEG can be decoded directly at a reduced scale, which is several times faster.
        file.draft(None, (4 * size, 4 * size))
        low_bytes = _read_low_bytes(file, path)
        image, bit_depth = _apply_exif_orientation(file), 0
        if low_bytes is not None or image.mode.startswith(("I", "F")):
            image, bit_depth = _convert_to_8_bits(image, low_bytes, min_bit_depth)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        resized = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
        return _DecodedImage(resized, bit_depth)


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    image.load()
    # Corrupt EXIF data does not affect the pixels, and image viewers display them unrotated.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _read_low_bytes(file: ImageFile.ImageFile, path: PathLike) -> NDArray[np.uint8] | None:
    """Return the low bytes of a 16-bit colour image, or None for any other image.

    Pillow keeps only the high bytes, so the file is decoded again with the opposite byte order.
    """
    decoder_arguments: list[Any] = [tile.args for tile in file.tile]
    raw_mode = decoder_arguments[0] if decoder_arguments else None
    if isinstance(raw_mode, tuple) and raw_mode:
        raw_mode = raw_mode[0]
    if not isinstance(raw_mode, str) or not raw_mode.startswith(("RGB;16", "RGBA;16")):
        return None
    is_big_endian = raw_mode[-1] == "B" or (raw_mode[-1] == "N" and sys.byteorder == "big")
    swapped_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    with Image.open(path, formats=[str(file.format)]) as swapped_file:
        swapped_file.tile = [
            tile._replace(
                args=(swapped_mode, *args[1:]) if isinstance(args, tuple) else swapped_mode
            )
            for tile, args in zip(swapped_file.tile, decoder_arguments, strict=True)
        ]
        return np.asarray(_apply_exif_orientation(swapped_file))[..., :3]


def _convert_to_8_bits(
    image: Image.Image, low_bytes: NDArray[np.uint8] | None, min_bit_depth: int
) -> _DecodedImage:
    """Rescale a 16-bit or floating-point image. Pillow's conversion clips at 255 instead."""
    values = np.asarray(image, np.float32)
    if low_bytes is not None:
        values = 256 * values[..., :3] + low_bytes
    min_value, max_value = values.min(), values.max()
    value_limit = 1 if image.mode == "F" else 65535
    if not 0 <= min_value <= max_value <= value_limit:
        raise ValueError(
            f"pixel values must be between 0 and {value_limit}, got {min_value:g} to "
            f"{max_value:g}; save the image with 8 or 16 bits"
        )
    bit_depth = next(
        depth for depth in BIT_DEPTHS if depth >= min_bit_depth and max_value < 2**depth
    )
    values = values / min(2**bit_depth - 1, value_limit)
    # Pillow applies the WhiteIsZero setting of a TIFF only up to 8 bits.
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        values = 1 - values
    converted = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    return _DecodedImage(converted, 0 if image.mode == "F" else bit_depth)


def _describe_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"image exceeds the limit of {_MAX_PIXEL_COUNT:,} pixels; downscale it"
    if isinstance(error, UnidentifiedImageError):
        return f"corrupt file or unsupported format, expected one of {', '.join(_FORMATS)}"
    return getattr(error, "strerror", None) or str(error) or "corrupt file"
