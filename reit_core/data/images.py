"""Decoding: any ordinary image file to the RGB pixels that a viewer would show."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

MAX_PIXELS = 64_000_000  # 8,000 × 8,000; ImageNet's largest image has about 61 million


class Encoded(NamedTuple):
    """An image inside a Parquet file."""

    name: str
    content: bytes


Source = Path | Encoded


def decode(source: Source) -> Image.Image:
    """Upright, 8-bit RGB, with transparency laid over white."""
    name, file = (source, source) if isinstance(source, Path) else _in_memory(source)
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
    try:
        with Image.open(file) as opened:
            if opened.width * opened.height > MAX_PIXELS:  # read from the header alone
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{name} is corrupt or is not an image. Replace or remove it.") from error
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    elif image.mode == "F":
        raise ValueError(f"{name} has floating-point pixels of no known range. Save it as PNG.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_memory(source: Encoded) -> tuple[str, io.BytesIO]:
    return source.name, io.BytesIO(source.content)


def to_pixels(image: Image.Image, size: int) -> Tensor:
    """uint8 of shape (3, size, size). The paper's recipe resizes test images without a crop."""
    resized = image.resize((size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.asarray(resized).transpose(2, 0, 1).copy())
