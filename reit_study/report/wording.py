"""Settings and results in words, for a reader who has not seen the code."""

from collections.abc import Iterable

from reit_audit.auditing.sentences import listed as listed
from reit_audit.results import points as points
from reit_study.data.parts import counted as counted
from reit_study.settings.fields import Settings
from reit_support.backbones.classifier import PAPER_BACKBONES, SMALL_BACKBONES

_PRETRAINED = {"dinov2_s": "DINOv2-small", "dinov2_s4": "the first 4 blocks of DINOv2-small"}
_FAMILIES = {"vit": "ViT", "deit": "DeiT", "swin": "Swin"}
_TRAINERS = {
    "natural": "clean images",
    "fgsm": "one gradient step (FGSM)",
    "fgsm_rs": "one gradient step from a random start (FGSM)",
    "n_fgsm": "one gradient step from strong noise (N-FGSM)",
    "pgd": "{steps} gradient steps (PGD-{steps})",
    "trades": "{steps} gradient steps, with TRADES' loss",
}
_OPTIMIZERS = {"sgd": "SGD", "adamw": "AdamW", "muon": "Muon"}


def short_name(name: str) -> str:
    """The paper's name for a backbone. Any other keeps the name that the settings give it."""
    family, _, size = name.partition("_")
    return f"{_FAMILIES[family]}-{size.upper()}" if name in PAPER_BACKBONES else name


def backbone(name: str) -> str:
    if name in SMALL_BACKBONES:
        shape = SMALL_BACKBONES[name][2]
        layers = shape.get("depth") or sum(shape["depths"])
        kind = "vision transformer" if name.startswith("vit") else "Swin transformer"
        return f"a small {kind} ({layers} layers of width {shape['embed_dim']})"
    return _PRETRAINED.get(name, short_name(name))


def radius(eps: float) -> str:
    if (16 * eps).is_integer():  # the digits have 17 grey levels
        return f"ε = {16 * eps:g}/16"
    return f"ε = {255 * eps:.3g}/255"


def span(counts: Iterable[int]) -> str:
    """As in "200 to 1,000", or one number if they are all equal."""
    ordered = sorted(set(counts))
    return f"{ordered[0]:,}" + (f" to {ordered[-1]:,}" if len(ordered) > 1 else "")


def setting(settings: Settings, data_name: str) -> str:
    """The model, the data and the threat, in a sentence or two."""
    origin = "fine-tuned from pretrained weights" if settings.weights else "trained from scratch"
    data = "scikit-learn's 8 × 8 digits" if data_name == "digits" else data_name
    model = backbone(settings.backbone)
    return (
        f"{model[0].upper()}{model[1:]}, {origin} on {data} for {_length(settings)}. An attacker "
        f"may move each pixel by {radius(settings.eps)}."
    )


def _length(settings: Settings) -> str:
    epochs = counted(settings.epochs, "epoch")
    if settings.max_steps:
        return f"{epochs}, or {counted(settings.max_steps, 'step')} if that is fewer"
    return epochs


def recipe(settings: Settings) -> dict[str, str]:
    optimizer = f"{_OPTIMIZERS[settings.optimizer]} at a rate of {settings.lr:g}"
    ramp = ", rising from 0 early in the run" if any(settings.eps_ramp) else ""
    augmentations = ["crops"] * (settings.crop_padding > 0) + ["flips"] * settings.flip
    tokens = f"σ = {settings.std}, with {counted(settings.search_steps, 'step')} of search"
    return {
        "model": backbone(settings.backbone),
        "starting weights": "pretrained" if settings.weights else "random",
        "trained against": _TRAINERS[settings.trainer].format(steps=settings.attack_steps),
        "size of the attack": radius(settings.eps) + ramp,
        "length": f"{_length(settings)}, in batches of {settings.batch_size}",
        "optimiser": f"{optimizer}, {_schedule(settings)}",
        "augmentation": listed(augmentations) or "none",
        "ReiT's token": tokens,
    }


def _schedule(settings: Settings) -> str:
    if settings.schedule == "step":
        return f"÷ 10 at epochs {listed(map(str, settings.milestones))}"
    cycles = 1 + sum(epoch < settings.epochs for epoch in set(settings.restarts))
    return "with linear warm-up and decay" + (f" in each of {cycles} cycles" if cycles > 1 else "")
