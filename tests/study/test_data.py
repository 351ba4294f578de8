import io
import json
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from reit_core.training.batches import Batches
from reit_core.training.settings import TrainSettings
from reit_study import load_data
from reit_study.data import sources
from reit_support.backbones import weights as pretrained

CLASSES = ["ant", "bée two", "train"]
GREY = np.random.default_rng(0).integers(0, 256, (3, 14, 8, 8), dtype=np.uint8)


def images():
    for label, name in enumerate(CLASSES):
        for number, pixels in enumerate(GREY[label]):
            yield "train" if number < 10 else "test", label, name, number, Image.fromarray(pixels)


def write_folder(root, save=lambda image, path: image.convert("RGB").save(f"{path}.png")):
    for split, _, name, number, image in images():
        (root / split / name).mkdir(parents=True, exist_ok=True)
        save(image, root / split / name / f"imáge {number}")
    return root


def write_parquet(root, column="label"):
    features = {"info": {"features": {column: {"names": CLASSES}}}}
    root.mkdir(parents=True)
    for wanted in ("train", "test"):
        rows = []
        for split, label, _, _, image in reversed(list(images())):
            image.save(content := io.BytesIO(), "png")
            row = {"img": {"bytes": content.getvalue(), "path": None}, "coarse_label": 0}
            rows += [row | {column: label}] * (split == wanted)
        table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, root / f"{wanted}-00000-of-00001.parquet")
    return root


def content(source, size=8):
    data = load_data(source, image_size=size)
    return data.classes, data.train.digest, data.validation.digest, data.test.digest


@pytest.fixture
def clean(tmp_path):
    return write_folder(tmp_path / "clean")


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(f"{path}.png", exif=exif)


WAYS_TO_SAVE = {
    "upper case": lambda image, path: image.convert("RGB").save(f"{path}.PNG"),
    "grey": lambda image, path: image.save(f"{path}.bmp"),
    "palette": lambda image, path: image.convert("P").save(f"{path}.gif"),
    "RGBA": lambda image, path: image.convert("RGBA").save(f"{path}.png"),
    "CMYK": lambda image, path: image.convert("CMYK").save(f"{path}.tif"),
    "16 bit": lambda im, path: Image.fromarray(np.asarray(im) * np.uint16(257)).save(f"{path}.png"),
    "EXIF rotation": rotated,
}


def test_pixels_and_labels_arrive_unchanged(clean):
    data = load_data(clean, image_size=8)
    assert (data.classes, len(data.train), len(data.validation)) == (CLASSES, 27, 3)
    found = {
        (label, (255 * image[1]).round().byte().numpy().tobytes()) for image, label in data.test
    }
    assert found == {(label, GREY[label, n].tobytes()) for label in range(3) for n in range(10, 14)}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_ordinary_files_give_what_clean_ones_do(way, clean, tmp_path):
    assert content(write_folder(tmp_path / "other", WAYS_TO_SAVE[way])) == content(clean)


def test_litter_other_split_names_and_decomposed_accents(clean):
    expected = content(clean)
    for folder in (clean, clean / "train", clean / "train" / "ant"):
        for name in (".DS_Store", "._imáge 0.png", "Thumbs.db", "notes.txt"):
            (folder / name).write_bytes(b"litter")
        (folder / ".ipynb_checkpoints").mkdir()
        Image.new("RGB", (8, 8)).save(folder / ".ipynb_checkpoints" / "copy.png")
    accented = clean / "test" / CLASSES[1]
    accented.rename(accented.with_name(unicodedata.normalize("NFD", accented.name)))
    (clean / "test").rename(clean / "Val")
    assert content(clean) == expected


@pytest.mark.parametrize("column", ["label", "fine_label"])
def test_parquet_in_any_order_is_the_same_data(column, clean, tmp_path):
    assert content(write_parquet(tmp_path / "hub" / "plain_text", column).parent) == content(clean)


def test_cifar_by_name_and_the_advice_without_a_network(clean, tmp_path, monkeypatch):
    write_parquet(tmp_path / "uoft-cs" / "cifar10" / "plain_text")

    def download(repository, filename, repo_type):
        assert repo_type == "dataset"
        return (tmp_path / repository / filename).resolve(strict=True)

    monkeypatch.setattr(pretrained, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(pretrained, "hf_hub_download", download)
    assert content("cifar10") == content(clean)
    with pytest.raises(OSError, match=r"uoft-cs/cifar100.*--data DIR"):
        load_data("cifar100")


def test_torchvisions_folder_is_read_only_if_its_checksums_hold(clean, tmp_path, monkeypatch):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    (folder / "data_batch_1").write_bytes(b"not the real file")
    with pytest.raises(ValueError, match="checksums"):
        load_data(tmp_path)

    class Downloaded:
        classes = CLASSES

        def __init__(self, root, train):
            assert root == tmp_path
            rows = [row for row in images() if (row[0] == "train") == train]
            self.data = np.stack([row[-1].convert("RGB") for row in rows])
            self.targets = [row[1] for row in rows]

    monkeypatch.setitem(sources.TORCHVISION_FOLDERS, folder.name, Downloaded)
    assert content(folder) == content(clean)
    with pytest.warns(UserWarning, match="no split: clean/test/, clean/train/"):
        assert content(tmp_path) == content(clean)


def test_one_folder_of_classes_is_split_by_content(clean, tmp_path):
    data = load_data(clean / "train", image_size=8)
    assert data.test.labels.bincount().tolist() == [2, 2, 2]
    assert not set(data.test.hashes) & set(data.train.hashes + data.validation.hashes)
    expected = content(clean / "train")
    for number, file in enumerate(sorted(clean.rglob("*.png"), reverse=True)):
        file.rename(file.with_name(f"{number}.png"))
    assert content(clean / "train") == expected


def test_splits_under_other_names_are_not_taken_for_classes(clean):
    (clean / "train").rename(clean / "monday")
    (clean / "test").rename(clean / "tuesday")
    with pytest.raises(ValueError, match="look like splits"):
        load_data(clean)


def test_a_parquet_test_split_without_labels_gives_way_to_validation(clean, tmp_path):
    folder = write_parquet(tmp_path / "hub")
    test = folder / "test-00000-of-00001.parquet"
    table = pq.read_table(shutil.copy(test, folder / "validation-0.parquet"))
    pq.write_table(table.drop(["label"]).append_column("label", pa.array([-1] * 12)), test)
    with pytest.warns(UserWarning, match="no label"):
        assert content(folder) == content(clean)


def test_mixed_sizes_and_a_class_missing_from_the_test_split(clean):
    shutil.rmtree(clean / "test" / "ant")
    Image.new("RGB", (31, 200), "red").save(clean / "test" / "train" / "tall.JPEG")
    data = load_data(clean, image_size=8)
    assert data.test.labels.bincount().tolist() == [0, 4, 5]


def huge_png(path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))


@pytest.mark.parametrize("size", [8, 96])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ant: (ant / "bad.jpg").write_bytes(b"junk"), r"bad\.jpg is corrupt"),
        (
            lambda ant: (ant / "cut.png").write_bytes((ant / "imáge 0.png").read_bytes()[:90]),
            "cut.png",
        ),
        (lambda ant: huge_png(ant / "huge.png"), r"huge\.png .*64,000,000 pixels"),
        (lambda ant: (ant.parent / "empty").mkdir(), "empty has no images"),
        (lambda ant: shutil.rmtree(ant), "ant has no training images"),
    ],
)
def test_what_is_wrong_is_named(spoil, message, size, clean):
    load_data(clean, image_size=size)
    spoil(clean / "train" / "ant")
    with pytest.raises(ValueError, match=message):
        load_data(clean, image_size=size)


@pytest.mark.slow
def test_large_images_stream_and_workers_change_nothing(clean):
    data = load_data(clean, image_size=96)
    assert not isinstance(data.train.images, torch.Tensor)
    alone, spawned = (
        list(Batches(data.train, settings, 0, torch.device("cpu")).starting_at(1))
        for settings in (TrainSettings(epochs=2, batch_size=9, workers=n) for n in (0, 1))
    )
    assert [x.shape for x, _ in alone] == [(9, 3, 96, 96)] * 5
    assert all(torch.equal(a[0], b[0]) for a, b in zip(alone, spawned, strict=True))
