"""Table S1's passes on a few of DeiT-T's blocks, and what their times come to for the whole."""

import copy
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from reit_audit.attacks.attack import UNBROKEN
from reit_audit.attacks.catalog import resolve_settings
from reit_audit.attacks.table import ATTACKS
from reit_audit.duration import Pace, settled_seconds
from reit_core.method.entangle import entangle, token_mode
from reit_core.training.loop import take_step
from reit_core.training.state import build_optimizers
from reit_core.training.step import Objective, uses_bf16
from reit_study.resources import reported
from reit_study.settings.profiles import profile_settings
from reit_support.backbones.classifier import build_classifier
from reit_support.devices import repeatable
from reit_support.seeds import seeded

BLOCKS, CLASSES, TRAIN_IMAGES, TEST_IMAGES = 12, 10, 50_000, 10_000  # DeiT-T on CIFAR-10
TABLE_S1 = ("clean", "eot_pgd", "eot_pgd20", "onepixel", "square")


class Rehearsal:
    """The blocks are all alike, and compiling takes time in proportion to their number.

    A CPU takes fewer blocks and images. It runs bf16 all the same, however slowly.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.settings = device, profile_settings("paper")
        on_gpu = device.type == "cuda"
        blocks, images = (3, self.settings.batch_size) if on_gpu else (1, 2)
        self.size = f"{blocks} of its {BLOCKS} blocks and {images} images"
        self.depth_factor = BLOCKS / blocks
        plain = build_classifier(self.settings.backbone, CLASSES, depth=blocks)
        self.model = entangle(plain, seed=0).to(device).train()
        self.bf16 = uses_bf16("auto" if on_gpu else "bf16", self.model, device)
        self.precision = "bf16" if self.bf16 else "float32"
        self.start = copy.deepcopy(self.model.state_dict())
        self.x = torch.rand(images, 3, 32, 32).to(device)
        self.y = torch.randint(CLASSES, (images,)).to(device)
        self.objective = Objective(self.model, self.settings, self.bf16, compile=True)
        self.pace = Pace(self.model, self.x, compile=True)

    def attention_kernel(self) -> str | None:
        """The fused kernel that training's attention gets, if it gets one."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)
        with repeatable(self.x[:2], self.model), autocast:
            nodes = {self.model(self.x).grad_fn}
        while nodes:  # back through the gradient's graph, which names each kernel
            for node in nodes:
                if node.name().startswith("ScaledDot"):
                    return node.name().partition("Backward")[0]
            nodes = {earlier for node in nodes for earlier, _ in node.next_functions if earlier}
        return None

    def step_from_start(self) -> Tensor:
        """How one seeded step changes the starting weights."""
        self.model.load_state_dict(self.start)
        before = nn.utils.parameters_to_vector(self.model.parameters()).detach()
        with seeded("step", model=self.model), repeatable(self.x[:2], self.model):
            self._step(build_optimizers(self.model, self.settings))
        return nn.utils.parameters_to_vector(self.model.parameters()).detach() - before

    def batch_seconds(self) -> dict[str, float]:
        """The time of a full batch through all the blocks."""
        per_image = {
            "a training step": self._step_seconds,
            "a gradient of EoT PGD": self.pace.gradient,
            "a query of Square or OnePixel": self.pace.query,
            "a scoring draw": self.pace.score,
        }
        factor = self.depth_factor * self.settings.batch_size
        return {name: factor * taken for name, taken in per_image.items()}

    def table_s1_seconds(self) -> dict[str, float]:
        """For vanilla and ReiT together. A vanilla pass is priced as ReiT's, which is dearer."""
        s = self.settings
        epoch = (TRAIN_IMAGES - s.validation_images) * self._step_seconds
        epoch += s.validation_images * self.pace.validation
        stages = {"training": 2 * s.epochs * epoch}
        given = resolve_settings(TABLE_S1, s.attack_settings())
        of_reit = self.pace.of_attacks(TABLE_S1, given, TEST_IMAGES, s.draws)
        without_noise = copy.copy(self.pace)  # with the times that have just been taken
        without_noise.random = False
        for name, vanilla in without_noise.of_attacks(TABLE_S1, given, TEST_IMAGES, 1).items():
            reit = of_reit[name]
            if name == "square":  # the paper says how many images last through all its queries
                left = reported("table_s1")["accuracy"]["square"]
                vanilla *= left["vanilla"] / 100 / UNBROKEN
                reit *= left["reit"] / 100 / UNBROKEN
            stages[ATTACKS[name].label] = vanilla + reit
        return {name: self.depth_factor * taken for name, taken in stages.items()}

    @cached_property
    def _step_seconds(self) -> float:
        """For each image."""
        job = partial(self._step, build_optimizers(self.model, self.settings))
        with repeatable(self.x[:2], self.model):
            return settled_seconds(self.device, job) / len(self.x)

    def _step(self, optimizers: list[torch.optim.Optimizer]) -> None:
        s, pieces = self.settings, [(self.x, self.y)]
        with token_mode(self.model, "single"):
            take_step(self.objective, optimizers, pieces, s.eps, 1 / len(self.x), s.clip_norm)
