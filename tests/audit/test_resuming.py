"""`evaluate(out=)` gives what a run without it gives, and says why it computes something again."""

from functools import partial, partialmethod
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import reit_audit
from reit_audit.target import Target
from reit_support import identity
from reit_support.files import write_tensors


class Guarded(nn.Module):
    """A linear model behind noise and a detector, both set from outside its own attributes."""

    def __init__(self, config):
        super().__init__()
        self.config, self.linear = config, nn.Linear(48, 4)
        self.linear.bias.data = -0.5 * self.linear.weight.data.sum(1)

    def forward(self, x):
        x = x.flatten(1)
        alarm = (x - self.config.trigger).abs().amax(1, keepdim=True) < 1e-6
        logits = self.linear(x + self.config.noise * torch.randn_like(x))
        return torch.where(alarm, -logits, logits)


@pytest.fixture
def case(monkeypatch, tmp_path):
    config, search = SimpleNamespace(noise=0.0, trigger=9.0), SimpleNamespace(step=0.5, steps=1)
    model, x = Guarded(config), 0.2 + 0.6 * torch.rand(24, 3, 4, 4)
    y, scored, score = model(x).argmax(1), [], Target.score

    setting, interrupt = vars(search).get, SimpleNamespace(after=None)

    def mine(model, images, labels, eps, share=1.0):
        for _ in range(setting("steps")):
            loss = F.cross_entropy(model(images.requires_grad_()), labels)
            step = share * setting("step") * eps * torch.autograd.grad(loss, images)[0].sign()
            images = (images + step).detach()
        return images

    def counted(self, *arguments):
        if len(scored) == interrupt.after:
            raise KeyboardInterrupt
        scored.append(1)
        return score(self, *arguments)

    # Through a mock, because a function of the test's own would count as an edit of the package.
    monkeypatch.setattr(Target, "score", partialmethod(Mock(side_effect=counted)))
    options = {"attacks": [mine], "eps": 0.04, "batch_size": 8, "draws": 3, "progress": False}
    fresh = partial(reit_audit.evaluate, model, x, y, **options)
    return SimpleNamespace(**locals(), stored=partial(fresh, out=tmp_path))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda c: setattr(c.search, "step", 1.0), "of mine"),
        (lambda c: setattr(c.search, "steps", 2), "of mine"),
        (lambda c: setattr(c.mine, "__defaults__", (2.0,)), "of mine"),
        (lambda c: setattr(c.config, "noise", 0.1), "model's logits"),
        (lambda c: setattr(c.config, "trigger", c.attacked[9].flatten()), "attributes"),
        (lambda c: c.model.linear.bias.data.add_(1e-6), "model's weights"),
        (lambda c: c.monkeypatch.setitem(identity.REVISIONS, "attack", 0), "revision"),
    ],
)
def test_an_edit_is_seen_however_it_was_made(case, edit, reason, capsys):
    case.attacked = case.fresh(keep_images=True)["mine"].adversarial
    case.stored()
    assert not capsys.readouterr().err
    edit(case)
    assert case.stored() == case.fresh()
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line


def test_nothing_is_computed_twice_when_versions_share_a_folder(case):
    first = {}
    for noise in (0.0, 0.1):
        case.config.noise = noise
        first[noise] = case.stored(attacks=[case.mine, "pgd"])
    case.interrupt.after = len(case.scored)
    for noise, results in first.items():
        case.config.noise = noise
        assert case.stored(attacks=["pgd", case.mine], settings={"cw": {"steps": 1}}) == results


def test_an_interrupted_worst_case_resumes_past_damaged_files(case, capsys):
    case.config.noise = 0.1
    options = {"attacks": ["query_adaptive"], "settings": {"query_adaptive": {"n_queries": 9}}}
    unbroken, whole = case.fresh(**options), len(case.scored)
    case.interrupt.after = whole * 15 // 8
    with pytest.raises(KeyboardInterrupt):
        case.stored(**options)
    for pattern in ("*.safetensors", "*.json"):
        file = min(case.tmp_path.rglob(pattern))
        file.write_bytes(file.read_bytes()[:-9])
    case.interrupt.after = None
    case.scored.clear()
    assert case.stored(**options) == unbroken
    assert 0 < len(case.scored) < 0.6 * whole
    assert capsys.readouterr().err.count(str(case.tmp_path)) == 2


def test_images_that_were_not_kept_are_made_again(case, capsys):
    case.stored()
    kept = [run(keep_images=True)["mine"].adversarial for run in (case.stored, case.fresh)]
    assert torch.equal(*kept)
    assert "not kept" in capsys.readouterr().err


def test_an_attack_that_needs_all_the_images_is_stored_under_its_values(case):
    def whole(model, images, labels, eps):
        return case.x + case.search.step * eps

    for case.search.step in (0.0, 1.0):
        result = case.stored(attacks=whole, batch_size=24)["whole"]
        assert result.distance == pytest.approx(case.search.step * 0.04 * 48**0.5, abs=1e-5)


def test_state_without_an_identity_is_left_alone(case, capsys):
    old = case.tmp_path / "0123456789abcdef" / "chunk-0123456789abcdef.safetensors"
    write_tensors(old, "attack state", {"correct": torch.zeros(8)}, {})
    content = old.read_bytes()
    assert case.stored() == case.fresh()
    assert "do not say which code" in capsys.readouterr().err
    assert old.read_bytes() == content
