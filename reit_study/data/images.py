"""Decode any ordinary image file to the RGB pixels that a viewer would show."""

import io
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from reit_study.data.limits import MAX_PIXELS


class Encoded(NamedTuple):
    """An image inside a Parquet file."""

    name: str
    content: bytes


Source = Path | Encoded | np.ndarray  # an array is uint8, (H, W) or (H, W, 3 or 4)


def decode(source: Source) -> Image.Image:
    """Upright, 8-bit RGB, with transparency laid over white."""
    if isinstance(source, np.ndarray):
        image = Image.fromarray(source)
    elif isinstance(source, Encoded):
        image = _open(source.name, io.BytesIO(source.content))
    else:
        image = _open(str(source), source)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _open(name: str, file: Path | io.BytesIO) -> Image.Image:
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:  # read from the header alone
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)  # this also reads the pixels
    except Image.DecompressionBombError:
        raise ValueError(
            f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise ValueError(f"{name} cannot be opened: {error.strerror}.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{name} is corrupt or is not an image. Replace or remove it.") from error
    # 32-bit files do not say which value is white. Only the range of 16 bits is taken for granted.
    is_32_bit = image.mode == "I" and image.format == "TIFF"
    if image.mode == "F" or (is_32_bit and not 255 < np.asarray(image).max() <= 65535):
        raise ValueError(f"{name} has 32-bit pixels of no known range. Save it as PNG.")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        return Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    return image


def has_more_pages(path: Path) -> bool:
    """Whether this is a TIFF stack or an animation, of which `decode` gives the first image."""
    if path.suffix.lower() in (".tif", ".tiff", ".gif", ".webp"):
        with suppress(Exception), Image.open(path) as image:  # `decode` names a corrupt file
            return getattr(image, "is_animated", False)
    return False


def resized(image: Image.Image, size: int) -> np.ndarray:
    """uint8 of shape (3, size, size). The paper's recipe resizes test images without a crop."""
    if image.size != (size, size):
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(size, size, -1).transpose(2, 0, 1)


def to_pixels(image: Image.Image, size: int) -> Tensor:
    return torch.from_numpy(resized(image, size).copy())
