"""One set of images in many layouts: each gives the same splits, or says what is wrong."""

import io
import json
import os
import shutil
import sys
import unicodedata
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from reit_study import load_data
from reit_study.data import arrays as array_reader
from reit_study.data import limits
from reit_study.data.classes import given_classes
from reit_study.data.parts import DataWarning

pytestmark = pytest.mark.filterwarnings("error::reit_study.data.parts.DataWarning")

RANDOM = np.random.default_rng(0)
PIXELS = {
    split: RANDOM.integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)
    for split, count in {"train": 30, "test": 12, "other": 6}.items()
}
LABELS = {split: np.arange(len(pixels)) % 3 for split, pixels in PIXELS.items()}
PETS = ["ant", "bee", "cat"]


def folders(root, split, names="012"):
    for number, (pixels, label) in enumerate(zip(PIXELS[split], LABELS[split], strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / names[label] / f"{number}.png")


def flat(root, split):
    folders(root.parent, split, [root.name] * 3)


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "png")
    return content.getvalue()


def parquet(path, split, rows=slice(None), labels=None, names=None, kind=None):
    images = [{"bytes": png(pixels), "path": None} for pixels in PIXELS[split][rows]]
    if kind:
        images = pa.array([image["bytes"] for image in images], kind)
    table = pa.table({"image": images, "label": LABELS[split][rows] if labels is None else labels})
    if names:
        features = {"info": {"features": {"label": {"names": names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pq.write_table(table, file)


def rows_of(*splits):
    return sorted(
        (label, (255 * image).round().byte().permute(1, 2, 0).numpy().tobytes())
        for split in splits
        for image, label in split
    )


def rows_in(*splits):
    return sorted(
        (label, pixels.tobytes())
        for split in splits
        for pixels, label in zip(PIXELS[split], LABELS[split].tolist(), strict=True)
    )


def assert_whole(data):
    assert rows_of(data.train, data.validation) == rows_in("train")
    assert rows_of(data.test) == rows_in("test")


def load(source, **options):
    return load_data(source, image_size=8, **options)


def two_folders(train, test):
    def write(root):
        folders(root / train, "train")
        folders(root / test, "test")

    return write


def two_tables(train, test, **options):
    def write(root):
        parquet(root / train, "train", **options)
        parquet(root / test, "test", **options)

    return write


def zipped_on_a_mac(root):
    two_folders("pets/pets/train", "pets/pets/test")(root)
    flat(root / "__MACOSX" / "pets", "other")
    (root / "pets" / "README.md").write_text("Pets")
    (root / "pets.zip").write_bytes(b"")


def splits_inside_classes(root):
    for split in ("train", "test"):
        folders(root, split, [f"{label}/{split}" for label in range(3)])


def hub_cache(root):
    names = [f"train-0000{n}-of-00003-0a1b2c{n}.parquet" for n in range(3)] + ["test-00000.parquet"]
    snapshot = root / "snapshots" / "0b27" / "data"
    snapshot.mkdir(parents=True)
    for n, name in enumerate(names):
        rows = slice(n, None, 3) if n < 3 else slice(None)
        parquet(root / "blobs" / f"{n}abc", "train" if n < 3 else "test", rows)
        (snapshot / name).symlink_to(f"../../../blobs/{n}abc")


def links_into_a_pool(root):
    two_folders("pool/a", "pool/b")(root)
    for split, pool in (("train", "a"), ("test", "b")):
        for file in (root / "pool" / pool).glob("*/*"):
            (root / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            (root / split / file.parent.name / file.name).symlink_to(file)


def links_that_loop(root):
    two_folders("train", "test")(root)
    (root / "test" / "0" / "0").symlink_to(root / "test" / "0")
    (root / "train" / "up").symlink_to(root.parent)


def arrays(pixels=lambda x: x, labels=lambda y: y, names=("x_{}", "y_{}"), archive=True):
    def write(root):
        content = {}
        for split in ("train", "test"):
            content[names[0].format(split)] = pixels(PIXELS[split])
            content[names[1].format(split)] = labels(LABELS[split])
        if archive:
            np.savez_compressed(root / "set.npz", **content)
        else:
            for name, values in content.items():
                np.save(root / name, values)

    return write


def unnamed_arrays(root):
    for split in ("train", "test"):
        np.savez(root / split, PIXELS[split], LABELS[split])


def npy(root, **content):
    for name, values in content.items():
        np.save(root / name, values)


def array_shards(root, numbers=(0, 1, 2), archive=False):
    """Every shard has the same length, and its own order of labels."""
    npy(root, x_test=PIXELS["test"], y_test=LABELS["test"])
    for first, number in zip((0, 10, 20), numbers, strict=True):
        x, y = PIXELS["train"][first : first + 10], LABELS["train"][first : first + 10]
        if archive:
            np.savez(root / f"train-{number}", images=x, labels=y)
        else:
            npy(root, **{f"x_train_{number}": x, f"y_train_{number}": y})


def with_predictions(root):
    arrays(archive=False)(root)
    npy(root, y_test_pred=2 - LABELS["test"], train_ids=np.arange(30))


def marked_table(name, column, **marks):
    def write(root):
        images = [png(pixels) for split in marks for pixels in PIXELS[split]]
        labels = np.concatenate([LABELS[split] for split in marks])
        values = [mark for split, mark in marks.items() for _ in LABELS[split]]
        table = pa.table({"image": images, "label": labels, column: values})
        pq.write_table(table[:20], root / f"{name}-0.parquet")  # a shard with one mark alone
        pq.write_table(table[20:], root / f"{name}-1.parquet")

    return write


def names_in_one_shard(root):
    parquet(root / "train-0.parquet", "train", slice(10))
    parquet(root / "train-1.parquet", "train", slice(10, None), names=["c", "b", "a"])
    parquet(root / "test.parquet", "test")


def one_name_in_two_encodings(root):
    two_folders("train", "test")(root)
    for split in ("train", "test"):
        (root / split / "2").rename(root / split / "é")
    decomposed = root / "train" / unicodedata.normalize("NFD", "é")
    decomposed.mkdir(exist_ok=True)  # on macOS the two are one folder
    (root / "train" / "é" / "2.png").rename(decomposed / "2.png")


def split_folders_in_two_cases(root):
    splits_inside_classes(root)
    (root / "1" / "test").rename(root / "1" / "Test")


LAYOUTS = {
    "shards of .npy": array_shards,
    "shards of .npz": lambda root: array_shards(root, (1, 2, 3), archive=True),
    "a split column": marked_table("all", "Split", train="train", test="test"),
    "a split column in the hub's train": marked_table("train", "set", train="train", test="val"),
    "a flag for test rows": marked_table("all", "is_test", train=False, test=True),
    "class names in one shard": names_in_one_shard,
    "binary views": two_tables("train.parquet", "test.parquet", kind=pa.binary_view()),
    "one name in two encodings": one_name_in_two_encodings,
    "split folders in two cases": split_folders_in_two_cases,
    "testing": two_folders("training", "testing"),
    "suffixes": two_folders("train_set", "test_set"),
    "camel case": two_folders("TrainSet", "ValSet"),
    "joined": two_folders("trainset", "testset"),
    "eval": two_folders("train", "eval"),
    "dev": two_folders("train", "dev"),
    "a folder in each archive": two_folders("seg_train/seg_train", "seg_test/seg_test"),
    "a wrapper named test": two_folders("my test/train", "my test/val"),
    "splits inside classes": splits_inside_classes,
    "zipped on a Mac": zipped_on_a_mac,
    "links into a pool": links_into_a_pool,
    "links that loop": links_that_loop,
    "tables in a folder named test": two_tables("test/train.parquet", "test/test.parquet"),
    "tables in split folders": two_tables("default/train/0000.parquet", "default/test/0.parquet"),
    "tables with a prefix": two_tables("pets10_train.parquet", "pets10_test.PARQUET"),
    "hub cache": hub_cache,
    "Keras": arrays(),
    "joined array names": arrays(names=("X{}", "y{}")),
    "MedMNIST": arrays(labels=lambda y: y[:, None], names=("{}_images", "{}_labels")),
    "RobustBench": arrays(lambda x: np.float32(x / 255).transpose(0, 3, 1, 2), archive=False),
    "half floats": arrays(lambda x: np.float16(x / 255), np.float32),
    "floats to 255, one-hot": arrays(np.float64, lambda y: np.eye(3)[y]),
    "a telling name": arrays(labels=lambda y: np.eye(3)[y], names=("x_{}", "y_{}_onehot")),
    "text labels": arrays(np.int64, lambda y: y.astype("S1")),
    "unnamed arrays": unnamed_arrays,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_every_image_its_split_and_class(layout, tmp_path):
    LAYOUTS[layout](tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert_whole(load(tmp_path))
    assert sorted(tmp_path.rglob("*")) == before


def also(root_layout, change):
    def write(root):
        root_layout(root)
        change(root)

    return write


PLAIN, TABLES = two_folders("train", "test"), two_tables("train.parquet", "test.parquet")
LEFT_OUT = {
    "a pointer beside tables": (also(TABLES, lambda r: (r / "meta.parquet").touch()), "meta"),
    "predictions beside labels": (with_predictions, "y_test_pred"),
    "a mean image": (also(PLAIN, lambda r: npy(r, mean=np.zeros((64, 64, 3)))), r"mean\.npy"),
    "a git-lfs pointer": (also(PLAIN, lambda r: (r / "meta.parquet").write_text("oid")), "git-lfs"),
    "a hidden class": (also(PLAIN, lambda r: flat(r / "train" / ".22", "other")), r"\.22"),
    "rows of another split": (
        marked_table("all", "split", train="train", test="test", other="spare"),
        "parquet/spare",
    ),
    "a shard without labels": (
        also(array_shards, lambda r: npy(r, x_train_3=255 - PIXELS["train"][:10])),
        "10 of the 40",
    ),
    "another folder": (also(PLAIN, lambda r: folders(r / "extra", "other")), r"6 files.*extra/"),
    "a second test set": (also(PLAIN, lambda r: folders(r / "test_hard", "other")), "test_hard/"),
    "a loose image": (also(PLAIN, lambda r: flat(r / "train", "other")), "6 of the 36.*no label"),
    "an unknown format": (also(PLAIN, lambda r: (r / "test/0/a.dcm").touch()), r"a\.dcm"),
    "an archive": (also(PLAIN, lambda r: (r / "val.zip").touch()), r"val\.zip"),
    "a broken link": (also(PLAIN, lambda r: (r / "val").symlink_to("nowhere")), "no split: val"),
    "a link to a class": (
        also(PLAIN, lambda r: (r / "train" / "00").symlink_to("0")),
        "10 files already read",
    ),
    "a link across splits": (
        also(PLAIN, lambda r: (r / "test/0/more").symlink_to(r / "train/0")),
        "10 files already read",
    ),
    "val as a link to test": (
        also(PLAIN, lambda r: (r / "val").symlink_to("test")),
        "12 files already read",
    ),
    "Kaggle's secret test set": (
        also(two_folders("train", "valid"), lambda r: flat(r / "test" / "unknown", "other")),
        "6 of the 6 images in test: no label",
    ),
    "rows with no label": (
        also(
            TABLES, lambda r: parquet(r / "train-1.parquet", "other", labels=[None, -1, np.nan] * 2)
        ),
        "6 of the 36",
    ),
    "figures beside arrays": (also(arrays(), lambda r: folders(r / "figs", "other")), "figs/0/"),
    "an unfinished download": (also(TABLES, lambda r: (r / "val.parquet.part").touch()), "val"),
    "a gap in the shards": (two_tables("train/0000.parquet", "test/0002.parquet"), "gaps"),
    "another array": (
        also(arrays(archive=False), lambda r: np.save(r / "unlabelled", PIXELS["other"])),
        r"unlabelled\.npy",
    ),
}


@pytest.mark.parametrize("case", LEFT_OUT)
def test_what_is_left_out_is_named(case, tmp_path):
    write, message = LEFT_OUT[case]
    write(tmp_path)
    with warnings.catch_warnings(action="ignore"), pytest.warns(DataWarning, match=message):
        data = load(tmp_path)
    assert_whole(data)


def class_named_train(root):
    folders(root, "train", ["car", "train/steam", "train/diesel"])


def one_shard(root):
    parquet(root / "train-00001-of-00005.parquet", "train")
    parquet(root / "test-00000-of-00001.parquet", "test")


def table_of_paths(root):
    pq.write_table(pa.table({"image": ["a.png"], "label": [0]}), root / "train.parquet")


def labels_that_are_splits(root):
    parquet(root / "train.parquet", "train", labels=[1] * 30, names=["test", "train"])
    parquet(root / "test.parquet", "test", labels=[0] * 12, names=["test", "train"])


def one_array_of_labels(root):
    npy(root, x_train=PIXELS["train"], labels=LABELS["train"], x_test=PIXELS["train"][::-1])


REFUSED = {
    "splits as numbers": (marked_table("all", "data_split", test=1, train=0), "which split"),
    "a cut table": (also(TABLES, lambda r: (r / "test.parquet").write_text("")), "truncated"),
    "only predictions": (arrays(names=("x_{}", "y_{}_pred")), "could be y_train_pred.*splits="),
    "labels for either split": (one_array_of_labels, "could be labels"),
    "sizes that are no shards": (lambda r: array_shards(r, (4, 8, 16)), "could each be train"),
    "labels that are splits": (labels_that_are_splits, "name splits and not classes"),
    "rows of an unknown split": (
        marked_table("all", "split", train="train", test="holdout"),
        "holdout does not say which split",
    ),
    "test rows and a test file": (
        also(
            marked_table("train", "split", train="train", other="test"),
            lambda root: parquet(root / "test.parquet", "test"),
        ),
        "could each be test",
    ),
    "an unknown name": (two_folders("train", "holdout"), "holdout does not say which split"),
    "two of a kind": (two_folders("train_1", "train_2"), "train_1, train_2 could each be train"),
    "two data sets": (lambda r: (PLAIN(r / "a"), PLAIN(r / "b")), "a, b share the subfolders"),
    "a class named train": (class_named_train, "car does not say which split"),
    "two configurations": (two_tables("a/train.parquet", "b/train.parquet"), "could each be"),
    "unnamed tables": (two_tables("learn.parquet", "exam.parquet"), "does not say which split"),
    "one shard of five": (one_shard, "Only 1 of the 5 shards"),
    "two exports": (
        two_tables("train-00000-of-00001.parquet", "train-00000-of-00002.parquet"),
        "several exports",
    ),
    "paths for images": (table_of_paths, "not its path"),
    "labels in a CSV": (lambda r: (flat(r / "train", "train"), flat(r / "test1", "test")), "table"),
    "one class": (lambda r: flat(r / "cats", "train"), "two or more classes"),
    "still packed": (lambda r: (r / "pets.tar.gz").touch(), "Unpack"),
    "normalised": (arrays(lambda x: x / 64 - 2), "undo any normalisation"),
    "volumes": (arrays(lambda x: np.repeat(x, 2, axis=3)), r"shape \(30, 8, 8, 6\)"),
    "several labels": (arrays(labels=lambda y: np.ones((len(y), 3))), "not one class"),
    "pickles": (arrays(labels=lambda y: y.astype(object)), "pickled"),
    "a cut file": (lambda r: (r / "set.npz").write_bytes(b"PK\x03\x04"), "truncated"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_ambiguous_or_partial_is_refused(case, tmp_path):
    write, message = REFUSED[case]
    write(tmp_path)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("write", "splits"),
    [
        (two_folders("set a", "b [1]"), {"train": "set a", "test": "b [1]"}),
        (two_folders("set a", "b"), "train=set a, test=b"),
        (two_folders("a", "b"), '{"train": "a", "test": "b"}'),
        (two_folders(".", "held/out"), "train=.,test=held/out"),
        (two_folders("test", "train"), "train=test test=train"),
        (two_tables("a/train.parquet", "b/train.parquet"), {"train": "a", "test": ["b/*.parquet"]}),
        (arrays(), {"train": "set.npz/x_train", "test": "set.npz/x_test"}),
        (
            arrays(names=("x_{}", "digit_{}"), archive=False),
            "train=x_train.npy,train=digit_train.npy,test=x_test.npy,test=digit_test.npy",
        ),
        (
            marked_table("all", "split", train="train", test="holdout"),
            {"train": "*.parquet/train", "test": "all-1.parquet/holdout"},
        ),
    ],
)
def test_the_user_names_the_splits(write, splits, tmp_path):
    write(tmp_path)
    assert_whole(load(tmp_path, splits=splits))


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"trian": "train"}, "Did you mean 'train'"),
        ({"train": "trian"}, "no trian in .*but test, train"),
        ("train", "Cannot use splits"),
        ({"train": "train", "test": "train"}, "no labelled images of its own"),
    ],
)
def test_wrong_names_of_splits(splits, message, tmp_path):
    PLAIN(tmp_path)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=message):
        load(tmp_path, splits=splits)


def test_a_class_named_train_when_the_user_says_so(tmp_path):
    class_named_train(tmp_path)
    with pytest.warns(DataWarning, match="subfolders of train"):
        data = load(tmp_path, splits={"train": "."})
    assert data.classes == ["car", "train"]
    assert len(data.train) + len(data.validation) + len(data.test) == 30


def test_classes_with_a_splits_word_in_their_names(tmp_path):
    names = ["bullet_train", "cat", "test tube"]
    folders(tmp_path, "train", names)
    data = load(tmp_path)
    assert data.classes == names
    assert rows_of(data.train, data.validation, data.test) == rows_in("train")


def test_three_splits_are_all_used_and_one_line_says_so(tmp_path, capsys):
    root = tmp_path / "pets"
    for split, name in {"train": "train", "test": "test", "other": "val"}.items():
        folders(root / name, split, PETS)
    data = load(root)
    assert [rows_of(data.train), rows_of(data.validation)] == [rows_in("train"), rows_in("other")]
    assert capsys.readouterr() == (
        "",
        "pets: images at 8 px, 30 training, 6 validation, 12 test; 3 classes (ant, bee, cat); "
        "models normalise by mean 0.485 0.456 0.406 and deviation 0.229 0.224 0.225 by default.\n",
    )
    assert "4 validation (of 6)" in load(root, validation_images=4).summary


def test_copies_across_splits_and_classes_are_counted(tmp_path):
    PLAIN(tmp_path)
    folders(tmp_path / "val", "other")
    shutil.copy(tmp_path / "train/0/0.png", tmp_path / "test/1/copy.png")
    with pytest.warns(DataWarning) as caught:
        load(tmp_path)
    first, second = (str(warning.message) for warning in caught)
    assert first.endswith("will be too high.")
    assert "training and test splits share 1 image," in first
    assert "more than one class" in second


def test_test_images_alone(tmp_path):
    folders(tmp_path / "a" / "test", "test")
    parquet(tmp_path / "b" / "validation.parquet", "test")
    np.savez(tmp_path / "c.npz", x_test=PIXELS["test"], y_test=LABELS["test"])
    for name in ("a", "b", "b/validation.parquet", "c.npz"):
        data = load(tmp_path / name)
        assert rows_of(data.test) == rows_in("test")
        with pytest.raises(ValueError, match="nothing to train on"):
            data.require_training()


def test_corruptions_that_share_one_file_of_labels(tmp_path):
    np.save(tmp_path / "fog", PIXELS["test"])
    np.save(tmp_path / "snow", 255 - PIXELS["test"])
    np.save(tmp_path / "labels", LABELS["test"])
    with pytest.raises(ValueError, match=r"fog\.npy, snow\.npy"):
        load(tmp_path)
    assert rows_of(load(tmp_path / "fog.npy", splits="test=.").test) == rows_in("test")


def test_one_array_of_a_file_and_its_labels_by_name(tmp_path):
    np.savez(tmp_path / "a.npz", x_adv=PIXELS["test"], guess=2 - LABELS["test"], gt=LABELS["test"])
    for splits in ({"test": ["x_adv", "gt"]}, {"test": ["a.npz/x_adv", "a.npz/gt"]}):
        assert rows_of(load(tmp_path / "a.npz", splits=splits).test) == rows_in("test")


@pytest.mark.parametrize("named", ["by their count", "by a pattern", "one by one"])
def test_the_work_grows_in_step_with_the_number_of_shards(named, tmp_path, monkeypatch):
    calls = []

    def counted(function):
        return lambda *arguments: calls.append(function) or function(*arguments)

    monkeypatch.setattr(array_reader, "_headers", counted(array_reader._headers))
    monkeypatch.setattr(
        array_reader.Array, "is_labels_of", counted(array_reader.Array.is_labels_of)
    )

    def work(shards):
        for n in range(shards):
            npy(tmp_path, **{f"x_{n}": PIXELS["other"] + n, f"y_{n}": LABELS["other"]})
        names = {"by a pattern": "x_*.npy", "one by one": [f"x_{n}.npy" for n in range(shards)]}
        calls.clear()
        data = load(tmp_path, splits={"train": names[named]} if named in names else None)
        assert len(data.train) + len(data.validation) + len(data.test) == 6 * shards
        return len(calls)

    few = work(4)
    assert 0 < work(12) <= 3 * few


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_latin_1_names_load_and_can_be_printed(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    two_tables(f"{name} train.parquet", "test.parquet")(tmp_path / name)
    assert_whole(data := load(tmp_path / name))
    assert data.name == r"caf\xe9"
    folders(tmp_path / "drinks", "train", [name, "milk", "tea"])
    assert r"(caf\xe9, milk, tea)" in load(tmp_path / "drinks").summary


def test_no_image_turns_black_in_silence(tmp_path):
    arrays(lambda x: np.uint8(x > 127))(tmp_path)
    assert load(tmp_path).test.images.unique().tolist() == [0, 255]
    arrays(lambda x: x // 16)(tmp_path)
    with pytest.warns(DataWarning, match="nearly black"):
        load(tmp_path)
    PLAIN(root := tmp_path / "files")
    Image.fromarray(np.int32(PIXELS["other"][0, ..., 0])).save(root / "train" / "0" / "deep.tif")
    with pytest.raises(ValueError, match=r"deep\.tif has 32-bit pixels"):
        load(root)


@pytest.mark.parametrize("suffix", [".tif", ".gif"])
def test_further_pages_are_counted(suffix, tmp_path):
    PLAIN(tmp_path)
    first, *others = map(Image.fromarray, PIXELS["other"])
    first.save(tmp_path / "train" / "0" / f"stack{suffix}", save_all=True, append_images=others)
    with pytest.warns(DataWarning, match="first page or frame of 1 file"):
        load(tmp_path)


def test_validation_can_hold_every_class(tmp_path):
    np.savez(tmp_path / "small.npz", x=PIXELS["train"][:18], y=LABELS["train"][:18])
    usual, full = load(tmp_path), load(tmp_path, validate_every_class=True)
    assert len(usual.validation) == 1
    assert sorted(full.validation.labels.tolist()) == [0, 1, 2]
    assert rows_of(full.train, full.validation) == rows_of(usual.train, usual.validation)


def test_grey_arrays_are_grey_files_and_large_ones_stream(tmp_path):
    grey = PIXELS["train"][..., 0]
    np.savez(tmp_path / "grey.npz", images=grey, labels=LABELS["train"])
    for number, (pixels, label) in enumerate(zip(grey, LABELS["train"], strict=True)):
        (tmp_path / "files" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "files" / str(label) / f"{number}.png")
    for size in (8, 72):
        a, b = (load_data(tmp_path / name, image_size=size) for name in ("grey.npz", "files"))
        assert a.test.digest == b.test.digest
        assert a.train[0][0].equal(b.train[0][0])


def test_floats_between_the_8_bit_levels_are_not_rounded_in_silence(tmp_path):
    arrays(lambda x: (x.clip(0, 254) + 0.4) / 255)(tmp_path)
    with pytest.warns(DataWarning, match="rounded to 8 bits"):
        load(tmp_path)


def test_numbers_sort_as_numbers_in_every_format(tmp_path):
    names = ["1", "2", "10"]
    folders(tmp_path / "files", "train", names)
    parquet(tmp_path / "table" / "train.parquet", "train", labels=[1, 2, 10] * 10)
    with pytest.warns(DataWarning, match=r"torchvision.*1, 10, 2"):
        files = load(tmp_path / "files")
    assert files.classes == names
    assert files.test.digest == load(tmp_path / "table").test.digest
    assert rows_of(files.train, files.validation, files.test) == rows_in("train")


@pytest.mark.parametrize(
    "classes",
    [
        ["cat", "ant", "dog", "bee"],
        "Cat, ant,dog,BEE",
        "cat ant dog bee",
        "(cat, ant, dog, bee)",
        {"ant": 1, "bee": 3, "cat": 0, "dog": 2},
        {3: "bee", 2: "dog", 1: "ant", 0: "cat"},
    ],
)
def test_classes_in_any_order(classes, tmp_path):
    folders(tmp_path / "test", "test", PETS)
    expected = sorted(([1, 3, 0][label], pixels) for label, pixels in rows_in("test"))
    assert rows_of(load(tmp_path, classes=classes).test) == expected
    with pytest.raises(ValueError, match="the data has bee"):
        load(tmp_path, classes=["cat", "ant"])


def test_brackets_inside_class_names_stay():
    assert given_classes("cat (young),cat (old)") == ["cat (young)", "cat (old)"]


def test_two_spellings_of_a_class_are_pointed_out(tmp_path):
    parquet(tmp_path / "train.parquet", "train", labels=["cat", "Cat ", "dog"] * 10)
    with pytest.warns(DataWarning, match="'Cat ', 'cat' are separate classes"):
        load(tmp_path)


def test_numbers_with_gaps_can_keep_their_values(tmp_path):
    np.savez(tmp_path / "test.npz", x=PIXELS["test"], y=4 * LABELS["test"])
    with pytest.warns(DataWarning, match="get the labels 0 to 2"):
        load(tmp_path)
    for classes in (range(10), list("abcdefghij")):
        assert set(load(tmp_path, classes=classes).test.labels.tolist()) == {0, 4, 8}


def test_the_hubs_misspelt_and_repeated_names(tmp_path):
    names = ["apple", "cra", "crane", "crane", *(f"thing {n}" for n in range(96))]
    parquet(tmp_path / "train.parquet", "train", labels=[1, 2, 3] * 10, names=names)
    data = load(tmp_path)
    assert data.classes[:4] == ["apple", "crab", "crane (2)", "crane (3)"]
    assert set(data.test.labels.tolist()) == {1, 2, 3}
    older = load(tmp_path, classes=["crane (3)", "crane (2)", "cra"])
    assert older.test.labels.equal(3 - data.test.labels)


@pytest.mark.parametrize("size", [0, -1, 100_000, 32.5])
def test_the_image_size_is_checked_before_anything_is_read(size):
    with pytest.raises(ValueError, match="Cannot use image_size="):
        load_data("nowhere", image_size=size)


@pytest.mark.parametrize("write", [PLAIN, TABLES, arrays()])
@pytest.mark.parametrize(("limit", "value"), [("MAX_IMAGES", 20), ("MAX_BYTES", 1000)])
def test_limits_hold_in_every_format(write, limit, value, tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(ValueError, match="limit"):
        load(tmp_path)
