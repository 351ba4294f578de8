"""Table S1's passes on a few of DeiT-T's blocks, and what their times come to for the whole."""

import copy

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from reit_audit.duration import Pace
from reit_audit.evaluation import read_task
from reit_core.method.entangle import entangle, token_mode
from reit_core.training.loop import take_step
from reit_core.training.state import build_optimizers
from reit_core.training.step import Objective, uses_bf16
from reit_study.experiments.estimates import of_attacks, of_training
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
        self.plain = copy.deepcopy(plain).to(device)
        self.model = entangle(plain, seed=0).to(device).train()
        self.bf16 = uses_bf16("auto" if on_gpu else "bf16", self.model, device)
        self.precision = "bf16" if self.bf16 else "float32"
        self.start = copy.deepcopy(self.model.state_dict())
        self.x = torch.rand(images, 3, 32, 32).to(device)
        self.y = torch.randint(CLASSES, (images,)).to(device)
        self.objective = Objective(self.model, self.settings, self.bf16, compile=True)
        self.pace = Pace.of(self.model, self.x, compile=True)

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

    def table_s1_seconds(self) -> dict[str, float]:
        """As `--dry-run` estimates them, for vanilla and ReiT together, with all the blocks."""
        changes = {"batch_size": len(self.x), "eval_batch_size": len(self.x)}
        s = self.settings.model_copy(update=changes | {"precision": self.precision})
        sample, models = TensorDataset(self.x.cpu(), self.y.cpu()), [self.plain, self.model]
        sizes = TRAIN_IMAGES - s.validation_images, s.validation_images
        stages = {"training": sum(of_training(m, sample, s, *sizes, self.device) for m in models)}
        for name in TABLE_S1:
            task = read_task(name, s.attack_settings(), s.eps, "Linf")
            seconds = (of_attacks([m], sample, task, s, TEST_IMAGES, self.device) for m in models)
            stages[task.catalog[name].label] = sum(seconds)
        return {name: self.depth_factor * taken for name, taken in stages.items()}

    def _step(self, optimizers: list[torch.optim.Optimizer]) -> None:
        s, pieces = self.settings, [(self.x, self.y)]
        with token_mode(self.model, "single"):
            take_step(self.objective, optimizers, pieces, s.eps, 1 / len(self.x), s.clip_norm)
