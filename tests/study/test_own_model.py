"""A user's own model gets the files' pixels, and labels that are beyond doubt, or a refusal."""

import io
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from reit_study.command.arguments import parser
from reit_study.command.own_model import data_for_own_model, own_model
from reit_study.data.images import Encoded, decode, stored_shape


class Reader(torch.nn.Module):
    """Reads the class from the first pixel, and takes images of one `shape` if it is given."""

    def __init__(self, outputs, shape=None):
        super().__init__()
        self.outputs, self.shape = outputs, shape

    def forward(self, x):
        assert self.shape in (None, x.shape[1:]), "wrong shape"
        return -(255 * x[:, 0, 0, :1] - torch.arange(self.outputs)).abs()


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(names, shape=(4, 4), each=2):
    """Class n of `names` has n in its first pixel. None has no folder. Returns all the pixels."""
    pixels = np.random.default_rng(0).integers(256, size=(len(names), each, *shape), dtype="uint8")
    for label, name in enumerate(names):
        pixels[label, :, 0, 0] = label
        for number, image in enumerate(pixels[label] if name else []):
            Path("data", name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"data/{name}/{shape[0]}_{number}.png")
    return pixels.reshape(-1, *shape)


def read(model, flags="", data="data"):
    args = parser().parse_args(["audit", "mine.py:model", "--data", data, *flags.split()])
    images, labels = zip(*data_for_own_model(args, [model]).test, strict=True)
    return torch.stack(images), torch.tensor(labels)


def is_always_right(model, *arguments):
    images, labels = read(model, *arguments)
    return model(images).argmax(1).equal(labels)


@pytest.mark.parametrize("shape", [(4, 9), (9, 4, 3), (70, 66), (66, 70, 3)])
def test_images_keep_their_pixels_shape_and_channels(shape):
    stored = write("ab", shape)
    images = (255 * read(Reader(2))[0]).round().byte().permute(0, 2, 3, 1).squeeze(3)
    assert images.shape == stored.shape
    assert {x.tobytes() for x in images.numpy()} == {x.tobytes() for x in stored}


@pytest.mark.parametrize("side", [4, 70])
def test_grey_files_get_three_channels_only_if_the_model_needs_them(side):
    write("ab", (side, side))
    assert is_always_right(Reader(2, (3, side, side)))


def test_images_are_resized_or_stretched_only_on_request():
    write("ab")
    write("ab", (6, 6))
    with pytest.raises(ValueError, match=r"differ in size \(4x4, 6x6\)"):
        read(Reader(2))
    assert read(Reader(2), "--image-size 5")[0].shape[2:] == (5, 5)
    write("ab", (3, 6))
    with pytest.raises(ValueError, match="would stretch them"):
        read(Reader(2), "--image-size 5")
    assert read(Reader(2), "--image-size 5x7")[0].shape[2:] == (5, 7)


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["ant", None, "cat"], "2 classes .* 3 outputs"),
        (["0", "1", None, "3"], "3 classes .* 4 outputs"),
        (sorted(map(str, range(1, 11))), "torchvision's order 1, 10, 2"),
        (["c9", "c10"], "could be c9, c10"),
        (["zero", "one", "two"], "right on 0% of a sample, and in another order on 100%"),
    ],
)
def test_classes_in_doubt_must_be_named(names, doubt):
    write(names, each=12)
    with pytest.raises(ValueError, match=f"{doubt}.*--classes"):
        read(Reader(len(names)))
    listed = " ".join(name or "absent" for name in names)
    assert is_always_right(Reader(len(names)), f"--classes {listed}")
    with pytest.raises(ValueError, match="--classes has"):
        read(Reader(len(names) + 1), f"--classes {listed}")


@pytest.mark.parametrize("names", [["Bee", "ant"], ["1", "2", "3"], [f"{n:02}" for n in range(12)]])
def test_classes_beyond_doubt_need_no_flag(names):
    write(names)
    assert is_always_right(Reader(len(names)))


def test_a_stored_number_is_its_output_although_others_are_missing():
    np.savez("a.npz", x=write([None] * 12, each=1)[[0, 2, 11]], y=[0, 2, 11])
    assert is_always_right(Reader(12), "", "a.npz")


def test_a_script_sees_none_of_our_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["reit", "audit"])
    script = (
        "import argparse, torch\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--width', default=3)\nparser.parse_args()\n"
        "def model(): return torch.nn.Linear(parser.parse_args().width, 2)\n"
    )
    Path("mine.py").write_text(script)
    assert own_model("mine.py:model", {}).in_features == 3
    Path("mine.py").write_text(script.replace("default=3", "required=True"))
    with pytest.raises(ValueError, match="run with no arguments"):
        own_model("mine.py:model", {})
    assert sys.argv == ["reit", "audit"]


def photo(kind, exif):
    file, pixels = (
        io.BytesIO(),
        np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype="uint8"),
    )
    Image.fromarray(pixels).save(file, kind, exif=exif)
    return Encoded("photo", file.getvalue())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_photo_is_turned_as_pillow_turns_it(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        source = photo(kind, exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(source.content))))
        assert np.array_equal(decode(source), upright)
        assert stored_shape(source) == (3, *upright.shape[:2])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_broken_exif_block_does_not_harm_sound_pixels(kind):
    entries = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 8, 0x011B, 2, 2, b"x")  # a resolution as text
    turned = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    for block, size in ((b"Exif\0\0no header", (8, 6)), (turned[:16], (8, 6)), (turned, (6, 8))):
        assert decode(photo(kind, block)).size == size
