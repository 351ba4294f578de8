"""Every setting of a study: its type, its default and its meaning.

`python tools/reference.py` copies these into the tables of docs/reference.md.
"""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from reit_core.method.settings import Inference, Optimizer, TokenSettings
from reit_core.training.settings import Trainer, TrainSettings
from reit_study.settings.types import (
    Classes,
    Device,
    Filled,
    NoDecimalComma,
    Splits,
    Std,
    Text,
)
from reit_support.settings import (
    Count,
    Distinct,
    ImageSize,
    Listed,
    Natural,
    Number,
    Positive,
    Steps,
    unbracketed,
    unknown,
)

_BACKBONES = ("vit_t", "vit_s", "deit_t", "deit_s", "swin_t", "swin_s")
_TRAINERS: tuple[Trainer, ...] = ("natural", "fgsm", "pgd", "trades")
_STOCK_ATTACKS = ("fgsm", "mifgsm", "pgd", "deepfool", "cw", "short_autoattack")
METHOD_LABELS = {"vanilla": "vanilla", "reit": "ReiT", "reit_calibrated": "ReiT calibrated"}
# For each of the token's settings, its argument of `entangle`. Those of the search have a prefix.
TOKEN_ARGUMENTS = {
    f"search_{name}" if name in ("steps", "step_size", "optimizer") else name: name
    for name in asdict(TokenSettings())
}
# For a number of images: the setting that None stands for, and the one that it may not exceed.
_SAME_AS = {
    "clean_images": "images",
    "onepixel_images": "query_images",
    "query_audit_images": "audit_images",
    "in_ball_images": "audit_images",
}
_AT_MOST = {
    "onepixel_images": "images",
    "released_code_images": "images",
    "query_sweep_images": "sweep_images",
}
# A built-in method, or FILE.py:FUNCTION with any spaces in its path, or a mistake.
_ONE_METHOD = r"(?i)(?:vanilla|reit calibrated|reit_calibrated|reit|\S.*?:\w+|\S+)(?=\s|$)"


def method_name(typed: str) -> str:
    """Read a built-in method by its name or its label, or a user's as FILE.py:FUNCTION."""
    if ":" in typed:
        function = typed.rpartition(":")[2]
        if function in METHOD_LABELS:
            raise ValueError(f"{function!r} is a built-in method. Give yours another name.")
        return typed
    name = re.sub(r"[ -]", "_", typed.lower())
    if name not in METHOD_LABELS:
        raise ValueError(f"{unknown('method', typed, METHOD_LABELS)} Your own is FILE.py:FUNCTION.")
    return name


def is_weights_path(weights: str) -> bool:
    from reit_support.backbones.weights import is_hub_name  # `reit --help` must not load torch

    return weights != "timm" and not is_hub_name(weights)


def _methods(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pieces = [piece.strip() for piece in re.split(r"[,;'\"]", unbracketed(value))]
    return [method for piece in pieces for method in re.findall(_ONE_METHOD, piece)]


MethodName = Annotated[str, AfterValidator(method_name)]
Methods = Annotated[tuple[MethodName, ...], Listed, BeforeValidator(_methods)]


class Settings(TrainSettings):
    """The defaults are the `paper` profile on CIFAR-10."""

    profile: str = "paper"
    """The profile whose values the other settings start from."""
    device: Device = "cuda"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    dataset: Literal["digits", "cifar10", "cifar100", "imagenette", "imagenet"] = "cifar10"
    """`cifar10`, `cifar100`, `digits`, `imagenette` or `imagenet`. The last three bring their own
    image size, and the digits and ImageNet their own ε."""
    data: Text | None = None
    """A folder or file of your own data, or a local copy of the data set."""
    splits: Splits | None = None
    """Which parts of `data` are the splits, as in `train=day1,test=day2`."""
    classes: Classes | None = None
    """The classes' names, in the order of their labels."""
    image_size: ImageSize = 32
    """Images are resized to this many pixels a side."""
    train_images: Count | None = None
    """How many of the training images to use. None uses all."""
    validation_images: Count = 1000
    """The most images that are held out, to choose the best epoch."""
    backbone: str = "deit_t"
    """The paper's `vit_t`, `vit_s`, `deit_t`, `deit_s`, `swin_t` and `swin_s`; the small
    `vit_mini`, `swin_mini`, `vit_micro` and `swin_micro`; `dinov2_s`, `dinov2_s4`; or a timm
    name."""
    weights: Text | None = "timm"
    """`timm`, a name on the hub, a file or a folder. None trains from scratch."""
    statistics: Literal["data", "weights", "auto"] = "data"
    """Whose mean and deviation normalise the input: `data` (as in the paper) or `weights`. `auto`
    takes the weights' if they record any, and otherwise ImageNet's. It is the default if you give
    weights to a profile that has none."""
    enlarge_to: ImageSize | None = None
    """The model enlarges each image to this size inside itself, so ε applies to the real pixels."""
    seeds: Annotated[tuple[Natural, ...], Listed, Distinct, Filled] = (0, 1, 2)
    """Training seeds. `table_s1` and `pretrained` use all, `audit` and `controls` the first
    `audit_seeds`, and the other notebooks the first."""
    methods: Annotated[Methods, Distinct, Filled] = ("vanilla", "reit")
    """Table S1's rows: `vanilla`, `reit`, `reit_calibrated`, or your own as `FILE.py:FUNCTION`."""

    std: Std = TokenSettings.std
    """σ, the token's standard deviation. A list has one for each layer."""
    bias: bool = TokenSettings.bias
    """Whether the layer's biases enter the token's k and v."""
    search_steps: Steps = TokenSettings.steps
    """Steps of the search for r₂."""
    search_step_size: Number = TokenSettings.step_size
    """The size of each step of that search."""
    search_optimizer: Optimizer = TokenSettings.optimizer
    """Whether the search takes `sign` steps or uses `adam`."""
    inference: Inference = TokenSettings.inference
    """`entangled` adds R. `token` adds the token itself, as the authors' code does."""
    renormalize: bool = TokenSettings.renormalize
    """Whether r₂ is centred and rescaled to σ after each step."""
    calibration_ratio: Positive = 0.05
    """In `reit_calibrated`, the size of R as a share of its layer's output."""
    calibration_images: Count = 256
    """The number of training images on which that size is measured."""

    images: Count | None = None
    """Images for Table S1's clean accuracy and gradient attacks. None is all."""
    clean_images: Count | None = None
    """Images for the clean accuracy alone, which is cheap. None means as many as `images`."""
    query_images: Count | None = None
    """Images for Table S1's Square. None is all."""
    onepixel_images: Count | None = None
    """Images for Table S1's OnePixel, up to `images`. None means as many as `query_images`."""
    released_code_images: Count | None = 10_000
    """Images for Table S1's further rows, up to `images`: Square at 100 queries, and the released
    code's `inference=token`. None leaves out those rows and the curve over Square's budget."""
    square_budgets: Annotated[tuple[Count, ...], Listed, Distinct] = (10, 100, 1000)
    """The numbers of queries on Square's curve. The curve ends at `queries`."""
    audit_in_ball: bool = True
    """Whether `audit` also runs the black-box attack with every query within ε."""
    in_ball_images: Count | None = None
    """Images for the black-box attack within ε. None means as many as `audit_images`."""
    audit_seeds: Count | None = None
    """How many of `seeds` the audit attacks. None is all."""
    audit_images: Count = 1000
    """Images for the adaptive white-box attack, the curves in `controls`, and `defences`."""
    query_audit_images: Count | None = None
    """Images for `query_adaptive` in `audit` and `pretrained`. None means as many as
    `audit_images`."""
    sweep_images: Count = 1000
    """Images for the pixel noise controls, the ablations and the backbones."""
    query_sweep_images: Count | None = 1000
    """Images for `query_adaptive` on the controls and the ablations, up to `sweep_images`. None
    leaves that out."""
    queries: Count = 5000
    """The queries for one image of Square and of each part of an adaptive attack."""
    audit_steps: Count = 100
    """The steps of APGD in the adaptive white-box attack and in `transfer`."""
    audit_draws: Count = 20
    """The draws whose gradients each step of APGD averages."""
    draws: Count = 20
    """Fresh draws that score each attacked image."""
    eval_batch_size: Count = 256
    """Images in each pass of an attack."""

    defence_queries: Count = 1000
    """Takes the place of `queries` in the `defences` notebook, which attacks seven models."""
    defence_steps: Count = 40
    """Takes the place of `audit_steps` there."""
    defence_draws: Count = 5
    """Takes the place of `audit_draws` there."""
    retrained_stds: Annotated[tuple[Positive, ...], Listed, NoDecimalComma, Distinct] = (0.03, 0.3)
    """The other values of σ that `ablations` trains with."""
    backbones: Annotated[tuple[str, ...], Listed, Distinct, Filled] = _BACKBONES
    """The models that the `backbones` notebook trains."""
    trainers: Annotated[tuple[Trainer, ...], Listed, Distinct, Filled] = _TRAINERS
    """It trains each of those models with each of these trainers."""
    backbone_attacks: Annotated[tuple[str, ...], Listed, Distinct] = _STOCK_ATTACKS
    """The attacks in `backbones`."""
    backbone_steps: Count | None = None
    """Shortens the trainings in `backbones` to this many steps. It then gives no verdict."""
    slow_attack_images: Count = 1000
    """Images for DeepFool, CW and AutoAttack in `backbones`."""
    timed_backbones: Annotated[tuple[str, str], Listed] = ("deit_t", "swin_t")
    """The ViT and the Swin that `cost` times."""
    timing_rounds: Count = 15
    """Scales the number of rounds that `cost` times."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if len({name.rpartition(":")[2] for name in self.methods}) < len(self.methods):
            raise ValueError("Two of the methods have the same name.")
        if self.dataset == "digits" and self.image_size != 8:
            raise ValueError("The digits are 8 px, so image_size cannot change.")
        if self.statistics == "weights" and self.weights is None:
            raise ValueError("statistics=weights needs pretrained weights, and weights is none.")
        if self.enlarge_to is not None and self.enlarge_to < self.image_size:
            raise ValueError(f"enlarge_to cannot be less than image_size, {self.image_size}.")
        return self

    def portable(self) -> dict[str, Any]:
        """The settings without this machine's paths, for a record."""
        weights = "file" if self.weights and is_weights_path(self.weights) else self.weights
        methods = [Path(method).name for method in self.methods]
        paths = {"data": None, "splits": None, "weights": weights, "methods": methods}
        return self.model_dump(mode="json") | paths

    def count(self, name: str) -> Any:
        """The number of images that a setting such as "onepixel_images" comes to."""
        value = getattr(self, name)
        if value is None:
            return getattr(self, _SAME_AS[name]) if name in _SAME_AS else None
        return min(value, getattr(self, _AT_MOST.get(name, name)) or value)

    def tokens(self) -> dict[str, Any]:
        """The arguments of `entangle`."""
        values = self.model_dump(mode="json", include=set(TOKEN_ARGUMENTS))
        return {argument: values[setting] for setting, argument in TOKEN_ARGUMENTS.items()}

    def attack_settings(self) -> dict[str, dict[str, Any]]:
        """The budgets of the attacks whose cost a profile sets."""
        queries = {"n_queries": self.queries}
        apgd = {"steps": self.audit_steps, "draws": self.audit_draws}
        return {
            "square": queries,
            "eot_apgd": apgd,
            "transfer": apgd,
            "mean_field": queries | {"steps": self.audit_steps},
            "averaged_square": queries,
            "single_square": queries,
            "wide_probes": queries,
        }
