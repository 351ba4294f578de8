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
    "n_fgsm": "muon",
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


class OneOf(torch.nn.ModuleList):
    """Each image is answered by a member that is drawn at random."""

    def forward(self, x):
        answers = torch.stack([member(x) for member in self])
        return answers[torch.randint(len(self), (len(x),)), torch.arange(len(x))]


def rounded(model):
    for weight in model.parameters():
        weight.data.round_(decimals=2)  # a long search would show the last bit of float32's randn
    return model


def attacked(name, settings, defend=reit_core.entangle, **options):
    plain, x = tiny(depth=1), pictures(10)
    if name not in ATTACKS:
        rounded(plain)
    if name == "query_adaptive":  # whose budget is meant for all its parts
        settings = {name: settings[name]}
    labels = plain(x).argmax(1)
    result = reit_audit.evaluate(
        defend(plain),
        x,
        labels,
        attacks=[name],
        settings=settings,
        sanity=False,
        draws=3,
        keep_images=True,
        progress=False,
        **options,
    )[name]
    return summary(result.adversarial - x, torch.tensor(result.correct))


def with_others(name):
    """An attack that needs a second model: as a member of an ensemble, or as a surrogate."""
    other, short = rounded(tiny(depth=1)), {"steps": 5, "n_queries": 10}
    settings = SHORT | {"by_member": short, "transfer": {"steps": 5, "draws": 2}}
    settings["eot_apgd"] = settings["transfer"]
    return attacked(name, settings, lambda plain: OneOf([plain, other]), surrogates=[other])


CASES = {"layer: calibrated": calibrated}
for label, (architecture, token_settings) in LAYERS.items():
    for token_mode, batch in (("single", 3), ("paired", 3), ("paired", 12), ("mean", 3)):
        case = partial(layer, architecture, token_settings, token_mode, batch)
        CASES[f"layer: {label}, {token_mode}, {batch} images"] = case
CASES |= {f"trainer: {name}": partial(trained, name, TRAINERS[name]) for name in TRAINERS}
CASES |= {f"attack: {name}": partial(attacked, name, {name: ATTACKS[name]}) for name in ATTACKS}
SHORT = WORST_CASES | {"averaged_square": {"n_queries": 60}}
CASES |= {f"worst case: {name}": partial(attacked, name, SHORT) for name in WORST_CASES}
CASES |= {
    f"worst case: {name}, ensemble": partial(with_others, name)
    for name in ("by_member", "transfer", "adaptive")
}
SHORT_STOCK = ATTACKS | {"autoattack": {"steps": 3, "n_queries": 10}, "cw": {"steps": 10}}
DETERMINISTIC, IN_L2 = {"defend": lambda plain: plain}, {"norm": "L2", "eps": 0.5}
for name in ("autoattack", "cw"):
    CASES[f"attack: {name}"] = partial(attacked, name, SHORT_STOCK)
for label, options in {
    "deterministic": DETERMINISTIC,
    "L2": IN_L2,
    "deterministic, L2": DETERMINISTIC | IN_L2,
}.items():
    for name in ("eot_pgd", "square", "autoattack"):
        CASES[f"attack: {name}, {label}"] = partial(attacked, name, SHORT_STOCK, **options)
    for name in ("label_adaptive", "query_adaptive", "adaptive"):
        CASES[f"worst case: {name}, {label}"] = partial(attacked, name, SHORT, **options)
for name in ("shrinking_ball", "fab"):
    CASES[f"worst case: {name}, L2"] = partial(attacked, name, {name: {"steps": 10}}, **IN_L2)


def output_of(case):
    torch.manual_seed(0)
    return CASES[case]()
