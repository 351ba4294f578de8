"""`audit`: its numbers against a linear model's known worst case, its words, and its page."""

import re

import pytest
import torch
from torch import nn

from reit_audit import Result, audit
from reit_audit.auditing import run
from reit_audit.auditing.sentences import Contest
from reit_audit.defences import AAA, PixelNoise
from reit_core.runtime.deadline import OutOfTime, out_of_time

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
    return audit(PixelNoise(PLAIN, 0.03), IMAGES, LABELS, baseline=PLAIN, **options)


def test_the_table_holds_the_known_worst_case_and_noise_does_not_beat_itself(report):
    table, truth = report.table, worst_case_of(PLAIN, IMAGES, LABELS)
    assert list(table.index) == ["clean", "square", "query_adaptive", "adaptive"]
    assert table.loc["adaptive", "baseline"] == pytest.approx(truth)
    assert table.loc["adaptive", "defended"] == pytest.approx(truth, abs=3)
    assert table.loc["square", "gain_low"] > 10
    assert list(table["gain"]) == pytest.approx(list(table["defended"] - table["baseline"]))
    assert report.noise == pytest.approx(0.03, rel=0.03)
    assert table["gain over noise"].abs().max() < 2
    assert report.answer.startswith("The defence helps against a standard query attack")
    assert "not clearly better or worse against any of the three" in report.answer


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
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"]
    assert f"<td>{report.table.loc['adaptive', 'defended']:.1f}<small>" in page
    assert re.search(r"Square takes one lucky miss.*Found for: defended, pixel noise", page)
    assert "Read the warnings" not in report.answer


def test_a_defence_that_only_turns_the_gradient_round_gains_nothing():
    options = TINY | {"queries": 1, "steps": 5}
    found = audit(AAA(PLAIN), IMAGES, LABELS, baseline=PLAIN, **options)
    truth = worst_case_of(PLAIN, IMAGES, LABELS)
    assert 100 * found.results["defended"]["eot_apgd"].accuracy > truth + 10
    assert found.table.loc["adaptive", "defended"] == pytest.approx(truth)


def test_a_baseline_without_gradients_is_audited_too():
    found = audit(PLAIN, IMAGES[:4], LABELS[:4], baseline=lambda x: PLAIN(x).detach(), **TINY)
    assert "transfer" not in found.results["defended"]
    assert found.results["baseline"]["adaptive"].gradient == "absent"


def test_a_fixed_defence_is_matched_by_the_accuracy_that_it_loses():
    half_blind, others = linear(WEIGHTS * (WEIGHTS > 0)), 0.2 + 0.6 * torch.rand(200, 1, 4, 4)
    validation = others, PLAIN(others).argmax(1)
    options = TINY | {"queries": 1, "draws": 10, "validation": validation}
    found = audit(half_blind, IMAGES, LABELS, baseline=PLAIN, **options)
    clean = found.table.loc["clean"]
    assert clean["defended"] < 85
    assert clean["pixel noise"] == pytest.approx(clean["defended"], abs=7)
    assert "The defence has a cost on clean images" in found.answer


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
    assert not out_of_time()
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("chunk-*")}
    assert audited(queries=1, out=tmp_path).results == audited(queries=1).results
    assert len(list(tmp_path.rglob("chunk-*"))) > len(saved) > 0
    assert all(path.stat().st_mtime_ns == time for path, time in saved.items())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"time_limit": 60}, "give a folder"),
        ({"queries": 0}, "queries=0"),
        ({"eps": 8}, "8/255"),
        ({"baseline": "plain.pt"}, "baseline must be"),
        ({"baseline": nn.Flatten()}, "2 classes, and the baseline 16"),
        ({"validation": (IMAGES[:, :, :2], LABELS)}, "others' shape"),
    ],
)
def test_mistakes_are_refused_before_any_attack(given, message, monkeypatch):
    monkeypatch.setattr(run, "announce", lambda *_: pytest.fail("the long work has begun"))
    with pytest.raises(ValueError, match=message):
        audit(PLAIN, IMAGES, LABELS, **TINY | {"progress": True} | given)


def contest(*gains):
    """Under each attack, the defence is right on this many more of 100 images than the 40."""
    attacks = ("clean", "square", "query_adaptive", "adaptive")
    ours, baseline = (
        {
            attack: [Result(attack, EPS, {}, 1, [1] * (40 + gain) + [0] * (60 - gain))]
            for attack, gain in zip(attacks, side, strict=True)
        }
        for side in (gains, (0, 0, 0, 0))
    )
    return Contest("It", ours, baseline)


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        ((20, 20, 20), r"It helps against all three attackers\.$"),
        ((0, 1, -1), r"It makes no clear difference against any of the three attackers\.$"),
        ((-20, -20, -20), r"It lowers accuracy against all three attackers\.$"),
        ((20, 20, 1), r"It helps against .*Square\) and an adaptive query attack, but makes no"),
        ((20, 0, -20), r"It helps against .*Square\), makes no [\w ]+, but lowers accuracy"),
        ((40, 10, 0), r"It helps against .*Square\), helps much less against an adaptive"),
    ],
)
def test_the_headline_follows_the_intervals(gains, words):
    assert re.match(words, contest(0, *gains).headline())


def test_a_gain_that_shrinks_is_given_as_a_share_and_a_null_result_has_its_limit():
    assert "+2.0 points [+0.0, +5.0], which is 10% of the gain" in contest(0, 20, 2, 0).gains()
    assert "of the gain" not in contest(0, 2, 1, 0).gains()  # there was no clear gain to begin with
    brief = contest(0, 20, 2, 0).gains_in_brief()
    assert re.findall(r"(\S+) points|(\d+%)", brief) == [
        ("+20.0", ""),
        ("+2.0", ""),
        ("", "10%"),
        ("+0.0", ""),
    ]
    assert contest(0, 20, -5, 0).share_left("query_adaptive") == 0
    # That no image of 100 differs rules out only a share above 1 − 0.025^(1/100) = 3.6%.
    assert re.search(r"up to [45] points", contest(0, 0, 0, 0).limits())
