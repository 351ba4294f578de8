"""Seeded outputs of the layer, each trainer and each attack, through the public names alone.

They are in float64, so that another processor's rounding flips no sign.
"""

from functools import partial

import torch
from helpers import SWIN, VIT, pictures, tiny
from torch.utils.data import TensorDataset

import reit_audit
import reit_core

LAYERS = {
    "as published": (VIT, {}),
    "swin": (SWIN, {}),
    "adam, unscaled": (VIT, {"optimizer": "adam", "renormalize": False}),
    "the token itself": (VIT, {"inference": "token"}),
    "by layer, no biases": (VIT, {"std": [0.05, 0.2], "step_size": [0.005, 0.02], "bias": False}),
}
TRAINERS = {
    "natural": "sgd",
    "fgsm": "adamw",
    "fgsm_rs": "muon",
    "pgd": "sgd",
    "trades": "sgd",
}
ATTACKS = {
    "clean": {},
    "fgsm": {},
    "mifgsm": {"steps": 2},
    "pgd": {"steps": 2},
    "pgd20": {"steps": 3},
    "eot_pgd": {"steps": 2},
    "eot_pgd20": {"steps": 3},
    "onepixel": {"steps": 2},
    "square": {"n_queries": 20},
    "deepfool": {"steps": 2},
    "averaged_square": {"n_queries": 60},
    "single_square": {"n_queries": 20},
    "wide_probes": {"n_queries": 200},
}
WORST_CASES = {
    "eot_apgd": {"steps": 30, "draws": 2},
    "mean_field": {"steps": 30, "targets": 2, "n_queries": 20},
    "estimated_gradient": {"n_queries": 200},
    "boundary_probes": {"n_queries": 600},
    "label_adaptive": {"n_queries": 600},
    "query_adaptive": {"n_queries": 100},
    "adaptive": {},
}


def summary(*tensors):
    """Three projections of all the values, which any one of them would move."""
    values = torch.cat([tensor.detach().double().flatten() for tensor in tensors])
    places = torch.arange(1, len(values) + 1, dtype=torch.float64)
    return [(values @ (speed * places).sin()).item() for speed in (1, 2.3, 4.1)]


def layer(name, settings, mode, rows):
    model, x = reit_core.entangle(tiny(name), seed=0, **settings), pictures(rows).requires_grad_()
    with reit_core.token_mode(model, mode):
        first, second = model(x), model(x)
    return summary(first, second, *torch.autograd.grad(second.square().sum(), x))


def calibrated():
    model = reit_core.entangle(tiny(), seed=0)
    return summary(torch.tensor([found[1:] for found in reit_core.calibrate(model, pictures(4))]))


def trained(trainer, optimizer):
    model, data = reit_core.entangle(tiny()), TensorDataset(pictures(24), torch.arange(24) % 5)
    recipe = {"trainer": trainer, "optimizer": optimizer, "lr": 0.01, "attack_steps": 2}
    reit_core.train(model, data, epochs=2, batch_size=12, device="cpu", progress=False, **recipe)
    return summary(*model.state_dict().values())


def attacked(name, settings):
    plain, x = tiny(depth=1), pictures(10)
    for weight in plain.parameters() if name in WORST_CASES else ():
        weight.data.round_(decimals=2)  # a long search would show the last bit of float32's randn
    labels = plain(x).argmax(1)
    result = reit_audit.evaluate(
        reit_core.entangle(plain),
        x,
        labels,
        attacks=[name],
        settings=settings,
        sanity=False,
        draws=3,
        keep_images=True,
        progress=False,
    )[name]
    return summary(result.adversarial - x, torch.tensor(result.correct))


CASES = {"layer: calibrated": calibrated}
for label, (architecture, token_settings) in LAYERS.items():
    for token_mode, batch in (("single", 3), ("paired", 3), ("paired", 12), ("mean", 3)):
        case = partial(layer, architecture, token_settings, token_mode, batch)
        CASES[f"layer: {label}, {token_mode}, {batch} images"] = case
CASES |= {f"trainer: {name}": partial(trained, name, TRAINERS[name]) for name in TRAINERS}
CASES |= {f"attack: {name}": partial(attacked, name, {name: ATTACKS[name]}) for name in ATTACKS}
SHORT = WORST_CASES | {"averaged_square": {"n_queries": 60}}
CASES |= {f"worst case: {name}": partial(attacked, name, SHORT) for name in WORST_CASES}


def output_of(case):
    torch.manual_seed(0)
    return CASES[case]()
