import csv
import html
import io
import shutil
import subprocess
import time

import pytest
from PIL import Image

from reit_core.evaluation.results import Estimate
from reit_core.runtime.files import read_json
from reit_study import resources
from reit_study.experiments.study import Study
from reit_study.report.tables import Table
from reit_study.settings.parameters import open_study
from reit_study.settings.profiles import profile_settings

pytestmark = pytest.mark.filterwarnings("ignore:Validation accuracy stays")
HOSTILE = ["<script>alert(1)</script>", "=1+1", r"a_b & 50% \input{x} #1 $ ~ ^ [é] 猫", "a|b\n*c*"]


def statuses(out, fresh_since=None, seed=0, images=10, **changes):
    settings = profile_settings("quick", **{"max_steps": 2} | changes)
    study = Study("test", settings, out, fresh_since)
    study.attack(study.train("reit", seed), "fgsm", images)
    return [status for _, _, status in study.served.values()]


def photos(folder):
    for number in range(20):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / str(number % 2) / f"{number}.png")
    return str(folder)


def test_the_store_reuses_only_what_nothing_has_changed(tmp_path):
    both = ["computed"] * 2
    assert statuses(tmp_path) == both
    assert statuses(tmp_path, micro_batch=7, seeds=[5]) == ["reused"] * 2
    assert statuses(tmp_path, images=11) == statuses(tmp_path, draws=3) == ["reused", "computed"]
    assert statuses(tmp_path, std=0.2) == statuses(tmp_path, lr=0.02) == both
    assert statuses(tmp_path, seed=1) == both
    started = time.time()
    assert statuses(tmp_path, started) == both
    assert statuses(tmp_path, started) == ["reused"] * 2


def test_data_counts_by_content_and_not_by_path(tmp_path):
    statuses(tmp_path, data=photos(tmp_path / "first"))
    assert statuses(tmp_path, data=photos(tmp_path / "second")) == ["reused"] * 2
    for file in (tmp_path / "second" / "0").iterdir():
        Image.new("RGB", (8, 8), (0, int(file.stem), 9)).save(file)
    assert statuses(tmp_path, data=str(tmp_path / "second")) == ["computed"] * 2


def test_a_damaged_checkpoint_is_trained_again(tmp_path):
    statuses(tmp_path)
    next(tmp_path.glob("store/train-*/model.safetensors")).write_bytes(b"cut")
    assert statuses(tmp_path) == ["computed", "reused"]


def test_a_record_says_where_it_came_from_and_names_no_path(tmp_path):
    statuses(tmp_path, data=photos(tmp_path / "photos"))
    for path in tmp_path.glob("store/*/record.json"):
        record = read_json(path, "record")
        assert {"commit", "versions", "hardware", "seconds"} <= record.keys()
        assert record["request"]["seed"] == 0
        assert str(tmp_path) not in path.read_text("utf-8")


def test_own_data_has_no_reported_numbers(tmp_path):
    settings = profile_settings("quick", data=photos(tmp_path / "CIFAR-10"))
    assert (settings.eps, settings.image_size) == (8 / 255, 32)
    assert not Study("test", settings, tmp_path).has_reported


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("eps", "8/255", 8 / 255),
        ("lr", "1e-3", 0.001),
        ("flip", "false", False),
        ("seeds", "[1,2]", (1, 2)),
        ("seeds", 3, (3,)),
        ("queries", "1e3", 1000),
        ("backbones", "['vit_t', 'swin_t']", ("vit_t", "swin_t")),
        ("images", "none", None),
        ("data", 2024, "2024"),
    ],
)
def test_parameters_mean_what_they_say(key, typed, meant):
    study = open_study("table_s1", {"profile": "quick", "fresh": "false", key: typed})
    assert getattr(study.settings, key) == meant
    assert study.fresh_since is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epohcs": 3}, "Did you mean 'epochs'"),
        ({"EPS": 0.1}, "Did you mean 'eps'"),
        ({"eps": 8}, "8/255"),
        ({"epochs": 0}, "epochs=0.*greater than or equal to 1"),
        ({"lr": "nan"}, "lr"),
        ({"seeds": "1,1"}, "repeated"),
        ({"profile": "qick"}, "Did you mean 'quick'"),
        ({"backbones": "[vit_mni]"}, "Did you mean 'vit_mini'"),
        ({"trainer": "trade"}, "'trades'"),
    ],
)
def test_a_wrong_parameter_stops_the_run(given, message):
    with pytest.raises(ValueError, match=message):
        open_study("table_s1", {"profile": "quick"} | given)


def test_the_paper_profile_is_the_papers_recipe():
    cifar, imagenet = profile_settings("paper"), profile_settings("paper", dataset="imagenet")
    assert (cifar.epochs, cifar.milestones, cifar.lr, cifar.eps) == (40, (20, 30), 0.1, 8 / 255)
    assert (imagenet.epochs, imagenet.milestones, imagenet.lr) == (10, (5, 8), 0.01)
    assert (imagenet.eps, imagenet.image_size, imagenet.weights) == (4 / 255, 224, "timm")


@pytest.fixture
def table():
    return Table([{"name": n, "gain": Estimate(-1.0, -2.0, 3.0)} for n in HOSTILE], HOSTILE[2], {})


def test_text_stays_text(table):
    assert "<script>" not in table.html() + table.markdown()
    assert all(html.escape(name) in table.html() for name in HOSTILE)
    assert all(
        line.count("|") - line.count(r"\|") == 3 for line in table.markdown().split("\n")[:6]
    )
    assert r"\input" not in table.latex()
    assert table.latex().isascii()
    rows = list(csv.DictReader(io.StringIO(table.csv({"data": "@cmd"}))))
    assert [row["name"] for row in rows] == [HOSTILE[0], "'=1+1", *HOSTILE[2:]]
    assert (rows[0]["gain_low"], rows[0]["data"]) == ("-2", "'@cmd")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile(table, tmp_path):
    shipped = [path.read_text("utf-8") for path in resources.SHIPPED_RESULTS.glob("tables/*.tex")]
    body = "\\clearpage\n".join([table.latex(), *shipped])
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1000:]
