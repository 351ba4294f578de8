"""`audit`: its numbers against a linear model's known worst case, its words, and its page."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchattacks
from safetensors.torch import load_file
from torch import nn

from reit_audit import audit
from reit_audit.auditing import run
from reit_audit.defences import AAA, PixelNoise
from reit_support.stopping import OutOfTime

EPS = 0.03
TINY = {"eps": EPS, "queries": 3, "steps": 1, "gradient_draws": 1, "draws": 2, "progress": False}


def linear(weights):
    """Two classes, split where the weighted pixels are ½ on average."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(len(weights), 2))
    model[1].weight.data = torch.stack([torch.zeros_like(weights), weights])
    model[1].bias.data = torch.tensor([0, -weights.sum() / 2])
    return model


def worst_case_of(model, images, labels):
    margins = model(images)[:, 1] * (2 * labels - 1)
    return 100 * (margins > EPS * model[1].weight.abs().sum()).float().mean().item()


WEIGHTS = torch.linspace(-1.5, 1.5, 16)
IMAGES = 0.2 + 0.6 * torch.rand(200, 1, 4, 4, generator=torch.Generator().manual_seed(0))
PLAIN = linear(WEIGHTS)
LABELS = PLAIN(IMAGES).argmax(1)


@pytest.fixture(scope="module")
def report():
    """A defence that is pixel noise itself, so that the control must come out the same."""
    options = TINY | {"queries": 200, "steps": 5, "draws": 10, "title": "<b>mine</b> & $x$"}
    options |= {"keep_images": True, "names": {"defended": "=<b>my_$1", "data": "grey 100%"}}
    return audit(PixelNoise(PLAIN, 0.03), IMAGES, LABELS, baseline=PLAIN, **options)


def test_the_table_holds_the_known_worst_case_and_noise_does_not_beat_itself(report):
    table, truth = report.table, worst_case_of(PLAIN, IMAGES, LABELS)
    assert list(table.index) == ["clean", "square", "query_adaptive", "adaptive"]
    assert table.loc["adaptive", "baseline"] == pytest.approx(truth)
    assert table.loc["adaptive", "defended"] == pytest.approx(truth, abs=3)
    assert table.loc["square", "gain_low"] > 5
    assert list(table["gain"]) == pytest.approx(list(table["defended"] - table["baseline"]))
    assert report.noise == pytest.approx(0.03, rel=0.03)
    assert table["gain over noise"].abs().max() < 2
    assert report.answer.startswith("The defence helps against stock Square")
    assert not re.search("does (better|worse)", report.answer)
    assert re.findall(r"^- ([\w -]+)", report.answer, flags=re.MULTILINE) == [
        "No attack",
        "Stock Square",
        "The adaptive black-box attack ",
        "The adaptive white-box attack ",
    ]


def test_no_point_of_the_curve_is_below_the_attacker_with_the_weights(report):
    assert list(report.curve["queries"].unique()) == [20, 60, 200]
    for model, points in report.curve.groupby("model"):
        assert len(points) == 6
        assert points["accuracy"].min() >= report.table.loc["adaptive", model] - 1e-9
        assert report.results[model]["square"].settings["n_queries"] == 200


def test_the_page_is_one_file_and_keeps_a_users_text_as_text(report, tmp_path):
    page = report.save(tmp_path / "new" / "audit.html").read_text("utf-8")
    assert report._repr_html_() in page
    assert "<b>" not in page
    assert "&lt;b&gt;mine&lt;/b&gt; &amp; $x$" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert "(<code>adaptive</code>)" in page
    assert f"<td>{report.table.loc['adaptive', 'defended']:.1f}<small>" in page
    assert re.search(r"Square stops at the first wrong.*Found for: =&lt;b&gt;my_\$1, pixel n", page)
    assert "Read the warnings" not in report.answer


def test_the_tables_and_the_figure_name_the_models_the_data_and_the_bound(report, tmp_path):
    table = pd.read_csv(report.save(tmp_path / "a.csv"), index_col="attack")
    assert np.allclose(table[report.table.columns], report.table)
    about = table.loc["square", ["defended_model", "baseline_model", "data", "eps", "norm"]]
    assert list(about) == ["'=<b>my_$1", "Sequential", "grey 100%", EPS, "Linf"]
    latex = report.save(tmp_path / "a.tex").read_text("ascii")
    assert r"my\_\$1. Baseline: Sequential. Data: grey 100\%, 200 images" in latex
    assert "= 0.03 in L" in latex
    assert r"\label{tab:a}" in latex
    assert f"white-box & {report.table.loc['adaptive', 'baseline']:.1f} " in latex
    assert re.search(r"attack & baseline & =\S*my\\_\\\$1 & pixel noise", latex)
    assert "Warning: Square stops at the first wrong" in latex
    assert "Square stops at the first wrong" in table.loc["square", "warnings"]
    (legend,) = report.figure().legends
    assert [text.get_text() for text in legend.texts] == ["baseline", r"=<b>my_\$1", "pixel noise"]
    with pytest.raises(ValueError, match="savefig"):
        report.save(tmp_path / "a.png")
    pdf = report.save(tmp_path / "a.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert pdf == report.content("b.pdf")


def test_the_saved_images_are_those_that_were_scored(report, tmp_path):
    saved = {k: torch.from_numpy(v) for k, v in np.load(report.save(tmp_path / "a.npz")).items()}
    assert saved.pop("clean").equal(IMAGES)
    assert saved.pop("labels").equal(LABELS)
    assert len(saved) == 9
    assert all((x - IMAGES).abs().max() <= EPS + 1e-6 for x in saved.values())
    for attack in ("square", "query_adaptive", "adaptive"):
        right = PLAIN(saved[f"baseline_{attack}"]).argmax(1) == LABELS
        assert right.tolist() == report.results["baseline"][attack].correct


def test_a_second_audit_keeps_the_first_ones_page(report, tmp_path):
    first = report.save(tmp_path / "a.html").read_bytes()
    replace(report, title="Another").save(tmp_path / "a.html")
    assert [path.read_bytes() for path in tmp_path.glob("earlier/*/a.html")] == [first]


@pytest.mark.parametrize("plain", [PLAIN, PixelNoise(PLAIN, 0.03)])
def test_a_model_that_gives_the_baselines_outputs_gets_no_verdict(plain):
    found = audit(
        lambda x: plain(x), IMAGES[:8], LABELS[:8], baseline=plain, **TINY | {"queries": 1}
    )
    assert found.answer.startswith("No defence is active")
    assert not re.search("helps|significant|does better", found.answer)


def test_a_defence_that_acts_on_attacked_images_alone_is_active():
    images = (IMAGES[:8] * 8).round() / 8

    def rounding(x):
        return PLAIN((x * 8).round() / 8)

    found = audit(
        rounding, images, PLAIN(images).argmax(1), baseline=PLAIN, **TINY | {"queries": 1}
    )
    assert found.answer.startswith("The defence")
    assert len([text for text in found.warnings if "flat under small changes" in text]) == 1


def test_a_defence_that_only_turns_the_gradient_round_gains_nothing():
    options = TINY | {"queries": 1, "steps": 5}
    with torch.inference_mode():  # the caller's mode must not matter
        found = audit(AAA(PLAIN), IMAGES, LABELS, baseline=PLAIN, **options)
    truth = worst_case_of(PLAIN, IMAGES, LABELS)
    assert 100 * np.mean(found.results["defended"]["adaptive"].turns[0]["left"]) > truth + 10
    assert found.table.loc["adaptive", "defended"] == pytest.approx(truth)


def test_the_label_only_attacker_gets_a_row_and_a_line_on_request():
    x, y = IMAGES[:40], LABELS[:40]
    found = audit(PLAIN, x, y, label_only=True, keep_images=True, **TINY | {"queries": 100})
    accuracies = found.table["defended"]
    assert worst_case_of(PLAIN, x, y) - 1e-3 <= accuracies["label_adaptive"] < accuracies["clean"]
    assert found.results["defended"]["label_adaptive"].settings["n_queries"] == 100
    assert "(`label_adaptive`)" in found.answer
    assert "Adaptive label-only" in found.content("a.tex")


def test_a_baseline_without_gradients_is_audited_too():
    found = audit(PLAIN, IMAGES[:4], LABELS[:4], baseline=lambda x: PLAIN(x).detach(), **TINY)
    assert "transfer" not in found.results["defended"]["adaptive"].settings
    assert found.results["baseline"]["adaptive"].gradient == "absent"


def test_a_fixed_defence_is_matched_by_the_accuracy_that_it_loses():
    half_blind, others = linear(WEIGHTS * (WEIGHTS > 0)), 0.2 + 0.6 * torch.rand(200, 1, 4, 4)
    validation = others, PLAIN(others).argmax(1)
    options = TINY | {"queries": 1, "draws": 10, "validation": validation}
    found = audit(half_blind, IMAGES, LABELS, baseline=PLAIN, **options)
    clean = found.table.loc["clean"]
    assert clean["defended"] < 85
    assert clean["pixel noise"] == pytest.approx(clean["defended"], abs=7)
    assert re.search("No attack.*significant loss", found.answer)


def test_without_a_baseline_it_says_what_is_missing_and_warns_of_wrong_labels():
    data = torch.utils.data.TensorDataset(IMAGES[:8], 1 - LABELS[:8])
    found = audit(PLAIN, data, **TINY | {"queries": 1})
    assert list(found.results) == ["defended"]
    assert list(found.table) == ["defended", "defended_low", "defended_high"]
    assert "Read the warnings" in found.answer
    assert found.answer.endswith("as the baseline.")
    assert "order of the classes" in found.warnings[0]


def test_it_stops_at_the_time_limit_and_resumes_to_the_same_results(tmp_path, capsys):
    def audited(**options):
        return audit(PixelNoise(PLAIN, 0.1), IMAGES[:8], LABELS[:8], **TINY | options)

    with pytest.raises(OutOfTime):
        audited(queries=1, out=tmp_path, time_limit=0, progress=True)
    assert "Auditing 8 images should take" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("chunk-*"))) == 1
    assert audited(queries=1, out=tmp_path).results == audited(queries=1).results
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("chunk-*")}
    assert not any("images" in key for path in saved for key in load_file(path))
    assert audited(queries=1, out=tmp_path, time_limit=0).results == audited(queries=1).results
    assert all(path.stat().st_mtime_ns == time for path, time in saved.items())


def test_further_attacks_get_rows_meet_each_model_and_join_the_worst_case():
    def exact(model, images, labels, eps):
        return images - eps * (2 * labels - 1).view(-1, 1, 1, 1) * WEIGHTS.sign().view(1, 4, 4)

    def hidden(x):  # as strong as the baseline, and with nothing for an attack to follow
        return F.one_hot(PLAIN(x).argmax(1), 2)

    opposed = linear(-WEIGHTS)
    attacks = [exact, torchattacks.FGSM(opposed, EPS), {"same": torchattacks.FGSM(PLAIN, EPS)}]
    found = audit(hidden, IMAGES, LABELS, attacks=attacks[:2], **TINY | {"queries": 1})
    truth = worst_case_of(PLAIN, IMAGES, LABELS)
    assert list(found.table.index[3:]) == ["exact", "FGSM", "adaptive"]
    assert list(found.table["defended"][2:]) == pytest.approx([100, truth, 100, truth], abs=7)
    assert found.table.loc["adaptive", "defended"] == pytest.approx(truth)
    found = audit(hidden, IMAGES, LABELS, surrogates=[PLAIN], **TINY | {"queries": 1, "steps": 5})
    assert found.table.loc["adaptive", "defended"] == pytest.approx(truth)
    found = audit(opposed, IMAGES, LABELS, baseline=PLAIN, attacks=attacks[2:], **TINY)
    assert list(found.table.loc["same", ["baseline", "defended"]]) == pytest.approx([truth, 0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"time_limit": 60}, "give a folder"),
        ({"queries": 0}, "queries=0"),
        ({"names": {"model": "mine"}}, "key of `names`"),
        ({"eps": 8}, "8/255"),
        ({"baseline": "plain.pt"}, "baseline must be"),
        ({"baseline": nn.Flatten()}, "2 classes, and its baseline or surrogate 16"),
        ({"validation": (IMAGES[:, :, :2], LABELS)}, "others' shape"),
    ],
)
def test_mistakes_are_refused_before_any_attack(given, message, monkeypatch):
    monkeypatch.setattr(run, "_announce", lambda *_, **__: pytest.fail("the long work has begun"))
    with pytest.raises(ValueError, match=message):
        audit(PLAIN, IMAGES, LABELS, **TINY | {"progress": True} | given)
