"""`reit evaluate` scores the right images under the right labels."""

import copy
import json
import runpy
import shutil
from pathlib import Path

import jupytext
import numpy as np
import pytest
from PIL import Image
from test_layouts import PETS, folders

from reit_core import build_classifier, save_checkpoint
from reit_study import load_data
from reit_study.command.cli import main
from reit_study.data.parts import DataWarning

# A released model of these classes, trained on folders, has them in this order.
NAMES = ["1", "10", "2", "3", "4", "5", "6", "7", "8", "9"]


@pytest.fixture
def evaluated(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main(["evaluate", "model", "--attack", "clean", "--json", *map(str, arguments)])
        out, error = capsys.readouterr()
        return json.loads(out)["results"]["clean"] if status == 0 else error

    return run


@pytest.fixture
def model(trained):
    model = copy.deepcopy(trained["vanilla"]).cpu()
    model.classes = NAMES
    return model


def write_digits(root, split):
    for number, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
        (root / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(root / NAMES[label] / f"{number}.png")
    return root


def right(model, split):
    return int((model.eval()(split.images / 255).argmax(1) == split.labels).sum())


def test_classes_are_matched_by_name_and_test_images_are_enough(evaluated, model, digits, tmp_path):
    save_checkpoint(model, "model")
    some = digits.test.take([row for row in range(100) if digits.test.labels[row] != 3])
    write_digits(tmp_path / "new" / "test", some)
    assert right(model, some) > len(some) / 2
    for folder in ("new", "new/test"):
        correct = evaluated("--data", folder)["correct"]
        assert (len(correct), sum(correct)) == (len(some), right(model, some))

    (tmp_path / "new/test/10").rename(tmp_path / "new/test/ten")
    assert "the data has ten" in evaluated("--data", "new")
    renamed = ["ten" if name == "10" else name for name in NAMES]
    assert sum(evaluated("--data", "new", "--classes", *renamed)["correct"]) == right(model, some)
    assert "has 2 names" in evaluated("--data", "new", "--classes", "a", "b")
    assert "inside the data folder" in evaluated("--data", ".")
    assert not list(Path("runs").glob("evaluate-*"))


def test_numbered_arrays_count_along_a_models_named_classes(evaluated, model, digits):
    model.classes = list("jihgfedcba")
    save_checkpoint(model, "model")
    np.savez("a.npz", x_test=(digits.test.images / 255).numpy(), y_test=digits.test.labels.numpy())
    assert sum(evaluated("--data", "a.npz")["correct"]) == right(model, digits.test)
    write_digits(Path("folders"), digits.test.head(30))  # a folder's name may mean anything
    assert "--classes" in evaluated("--data", "folders")


def test_a_checkpoint_without_class_names_is_not_matched_to_folders_by_guess(evaluated, digits):
    save_checkpoint(build_classifier("vit_micro", 11, image_size=8, statistics=([0], [1])), "model")
    write_digits(Path("test"), digits.test.head(30))
    assert "torchvision's order" in evaluated("--data", "test")
    assert len(evaluated("--data", "test", "--classes", *range(11))["correct"]) == 30


def test_oblong_images_are_stretched_unasked_only_for_a_model_that_learnt_so(evaluated, model):
    for name in NAMES:
        Path("test", name).mkdir(parents=True)
        Image.new("L", (16, 8), 100 + int(name)).save(f"test/{name}/a.png")
    save_checkpoint(model, "model", settings={"data_name": "digits"})
    assert "would stretch them" in evaluated("--data", "test")
    stretched = evaluated("--data", "test", "--image-size", "8x8")
    save_checkpoint(model, "model", settings={"data_name": "photos"})
    assert evaluated("--data", "test")["data_digest"] == stretched["data_digest"]


def test_unsplit_images_are_all_used_unless_they_were_trained_on(
    evaluated, model, digits, tmp_path
):
    seen = write_digits(tmp_path / "seen", digits.train.head(100))
    write_digits(tmp_path / "new", digits.test.head(50))
    data = load_data(seen, image_size=8, classes=NAMES)
    save_checkpoint(model, "model", settings={"training_marks": data.marks})
    shutil.move(seen, "renamed")
    assert len(evaluated("--data", "renamed")["correct"]) == len(data.test)
    assert len(evaluated("--data", "new")["correct"]) == 50
    with pytest.warns(DataWarning, match="was trained on some of these"):
        assert len(evaluated("--data", "renamed", "--splits", "test=.")["correct"]) == 100

    save_checkpoint(model, "model")  # it does not say what it has seen
    assert len(evaluated("--data", "renamed")["correct"]) == len(data.test)


def test_l2_takes_its_own_radius(evaluated, trained, capsys):
    save_checkpoint(trained["vanilla"], "model", settings={"data_name": "digits", "eps": 0.125})
    assert "Give --eps" in evaluated("--norm", "L2")
    command = "evaluate model --attack pgd --norm l2 --eps 1.5 --images 20"
    assert main([*command.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)["results"]["pgd"]
    assert (result["norm"], result["eps"]) == ("L2", 1.5)
    assert 1 < result["distance"] <= 1.5 + 1e-5
    assert main(command.split()) == 0
    assert "20 test images, eps 1.5 in L2" in capsys.readouterr().out


@pytest.mark.parametrize("names", [["ant", "bee", "bee"], PETS])
def test_tutorial_4_only_reads_the_users_folder(names, tmp_path, monkeypatch):
    photos = tmp_path / "photos"
    folders(photos, "train", names)
    folders(photos, "other", [f"{name}s" for name in names] if names == PETS else names)
    before = {path: path.stat().st_mtime_ns for path in photos.rglob("*")}

    tutorial = Path(__file__).parents[2] / "notebooks/tutorials/4_your_own_model_and_data.py"
    code = "\n".join(c.source for c in jupytext.read(tutorial).cells if c.cell_type == "code")
    script = tmp_path / "tutorial.py"
    code = code.replace("folder = None", f"folder = {str(photos)!r}")
    script.write_text(code.replace("epochs=12", "epochs=1"), encoding="utf-8")
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    found = runpy.run_path(str(script))

    logits = found["restored"](found["data"].test[0][0][None])
    assert logits.shape == (1, len(list(photos.iterdir())))
    assert {path: path.stat().st_mtime_ns for path in photos.rglob("*")} == before
