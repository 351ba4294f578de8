"""AutoAttack is the library's, and CW finds the nearest boundary."""

import pyautoattack
import pytest
import torch
from helpers import target_of
from torch import nn

from reit_audit import ATTACKS, evaluate
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.stock import drawn_seed


@pytest.mark.parametrize(("version", "noise"), [("standard", 0), ("rand", 0.01)])
def test_autoattack_gives_the_images_of_the_version_that_suits_the_model(version, noise):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 10)).requires_grad_(False)
    x = torch.rand(4, 3, 4, 4)
    y = model(x).argmax(1)
    model.register_forward_hook(lambda _, __, logits: logits + noise * torch.randn_like(logits))
    target, attack = target_of(model, 4, x), ATTACKS["autoattack"]
    torch.manual_seed(1)
    ours = attack.run(target, x, y, Ball(0.3), attack.defaults)
    torch.manual_seed(1)
    library = pyautoattack.AutoAttack(model, eps=0.3, version=version, seed=drawn_seed())
    assert torch.allclose(ours, library.run_standard_evaluation(x, y)[0], atol=1e-6)
    assert (model(ours).argmax(1) != y).all()


@pytest.mark.parametrize("scale", [0.1, 10])
def test_cw_reaches_the_boundary_whatever_the_size_and_sign_of_the_logits(scale):
    """Black images, of which every pixel must rise by 0.2."""

    def model(images):
        lead = scale * (0.2 - images.mean((1, 2, 3)))
        return torch.stack([lead, -lead], 1) - 50

    x, y = torch.zeros(2, 1, 4, 4), torch.zeros(2).long()
    result = evaluate(model, x, y, attacks="cw", settings={"cw": {"lr": 0.05, "steps": 200}})["cw"]
    assert result.accuracy == 0
    assert result.distance == pytest.approx(0.2 * 4, rel=0.05)
