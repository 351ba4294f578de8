"""Decode any ordinary image file to the RGB pixels that a viewer would show."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from reit_study.data.limits import MAX_PIXELS


class Encoded(NamedTuple):
    """An image inside a Parquet file."""

    name: str
    content: bytes


Source = Path | Encoded | np.ndarray  # an array is uint8, (H, W) or (H, W, 3 or 4)
Size = tuple[int, int]  # height and width
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(source: Source) -> Image.Image:
    """Upright, 8-bit RGB, with transparency laid over white."""
    image = Image.fromarray(source) if isinstance(source, np.ndarray) else _read(source)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def stored_shape(source: Source) -> tuple[int, int, int]:
    """The channels (1 or 3), height and width of the upright image, from its header."""
    if isinstance(source, np.ndarray):
        return 1 if source.ndim == 2 else 3, source.shape[0], source.shape[1]
    with _opened(source) as image:
        width, height = image.size
        if image.format != "TIFF" and _orientation(image) > 4:  # Pillow turns a TIFF by itself
            width, height = height, width
        return 1 if Image.getmodebase(image.mode) == "L" else 3, height, width


@contextmanager
def _opened(source: Path | Encoded) -> Iterator[Image.Image]:
    name = _name(source)
    file = source if isinstance(source, Path) else io.BytesIO(source.content)
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:  # read from the header alone
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(
            f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise ValueError(f"{name} cannot be opened: {error.strerror}.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{name} is corrupt or is not an image. Replace or remove it.") from error


def _name(source: Path | Encoded) -> str:
    return str(source) if isinstance(source, Path) else source.name


def _orientation(image: Image.Image) -> int:
    """EXIF's number for how the image is turned. A broken EXIF block does not harm the pixels."""
    with suppress(Exception):  # Pillow's failures on a broken block have no common base
        if (number := image.getexif().get(ExifTags.Base.Orientation)) in _TO_UPRIGHT:
            return number
    return 1


def _read(source: Path | Encoded) -> Image.Image:
    with _opened(source) as image:
        image.load()
        turn = _TO_UPRIGHT.get(_orientation(image))
    # 32-bit files do not say which value is white. Only the range of 16 bits is taken for granted.
    is_32_bit = image.mode == "I" and image.format == "TIFF"
    if image.mode == "F" or (is_32_bit and not 255 < np.asarray(image).max() <= 65535):
        raise ValueError(f"{_name(source)} has 32-bit pixels of no known range. Save it as PNG.")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    return image if turn is None else image.transpose(turn)


def has_more_pages(path: Path) -> bool:
    """Whether this is a TIFF stack or an animation, of which `decode` gives the first image."""
    if path.suffix.lower() in (".tif", ".tiff", ".gif", ".webp"):
        with suppress(Exception), Image.open(path) as image:  # `decode` names a corrupt file
            return getattr(image, "is_animated", False)
    return False


def resized(image: Image.Image, size: Size) -> np.ndarray:
    """uint8 of shape (3, *size). The paper's recipe resizes test images without a crop."""
    if image.size != size[::-1]:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(*size, -1).transpose(2, 0, 1)


def to_pixels(image: Image.Image, size: Size) -> Tensor:
    return torch.from_numpy(resized(image, size).copy())
