import socket
import subprocess
import sys

import timm
import torch

from reit_audit.examination import look
from reit_audit.target import Target
from reit_core import build_classifier, entangle
from reit_support.seeds import seeded

VIT, SWIN = "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"
DIGITS_RECIPE = {
    "trainer": "fgsm_rs",
    "optimizer": "muon",
    "lr": 0.01,
    "schedule": "linear",
    "eps": 0.125,
    "eps_ramp": (0.1, 0.4),
    "batch_size": 128,
    "crop_padding": 0,
    "flip": False,
    "device": "cpu",
}


def digits_model(reit=True, **timm_arguments):
    with seeded("digits model"):
        model = build_classifier(
            "vit_micro", 10, image_size=8, statistics=([0.3], [0.38]), **timm_arguments
        )
    return entangle(model, seed=0) if reit else model


def tiny(name=VIT, **changes):
    """A timm model for 16 px, with weights large enough for the tokens to show."""
    shape = {"patch_size": 4, "embed_dim": 12, "depth": 2, "num_heads": 3}
    if name.startswith("swin"):
        shape = {"patch_size": 2, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2)}
        shape |= {"window_size": 4, "drop_path_rate": 0.0}
    model = timm.create_model(name, **{"img_size": 16, "num_classes": 5} | shape | changes)
    return shaken(model).double()


def shaken(model, size=0.2):
    """So that every weight, an adapter's too, shows in the logits."""
    for parameter in model.parameters():
        parameter.data.add_(size * torch.randn_like(parameter))
    return model.eval()


class Recomputing(torch.nn.Module):
    """It runs its block again in the backward pass, and asks for the weights' gradients too."""

    class Again(torch.autograd.Function):
        @staticmethod
        def forward(context, block, x, *weights):
            context.parts = block, x, weights
            return block(x)

        @staticmethod
        def backward(context, outer):
            block, x, weights = context.parts
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return None, *torch.autograd.grad(block(x), (x, *weights), outer)

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.Again.apply(self.block, x, *self.block.parameters())


def target_of(model, batch_size, x):
    return look(Target(model, batch_size, x), x)


def pictures(count=3, size=16):
    return torch.rand(count, 3, size, size, dtype=torch.float64)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def same_weights(first, second):
    first, second = (m if isinstance(m, dict) else m.state_dict() for m in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def tensors_of(split):
    return split.images / 255, split.labels


def reit(*arguments, ranks=1):
    """The command line that starts `reit`, alone or under torchrun on the loopback address."""
    launcher = []
    if ranks > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, *launcher, "-m", "reit_study", *map(str, arguments)]


def run(command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=2400, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def outputs_of(notebook, kind="text/html"):
    cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    return [o["data"][kind] for cell in cells for o in cell.outputs if kind in o.get("data", {})]
