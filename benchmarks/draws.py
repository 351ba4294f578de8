"""What each of the three ways in reit_core/method/draws.py buys.

python benchmarks/draws.py (on an idle machine)
"""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from reit_core import build_classifier, entangle
from reit_core.method import draws
from reit_core.method.draws import inference_tokens
from reit_core.method.entangle import entangled_layers

WITHOUT: dict[tuple[str, str, int], tuple[str, Any]] = {
    ("one search for all layers", "deit_t", 64): ("_alike", lambda *one: [one[:2]]),
    ("skipping unused searches", "swin_t", 64): (
        "skipping_unused_searches",
        inference_tokens,
    ),
    ("the reserve", "deit_t", 1): ("SMALL_BATCH", 0),
}


@torch.no_grad()
def milliseconds(backbone: str, images: int, change: AbstractContextManager[Any]) -> float:
    """The processor time of one pass's draws, as a mean over enough passes to use up a reserve."""
    model, calls = entangle(build_classifier(backbone, 10)).eval(), []
    for layer in entangled_layers(model):
        layer.register_forward_pre_hook(lambda layer, inputs: calls.append((layer, inputs[0])))
    model(torch.rand(images, 3, 32, 32))
    passes = max(2 * draws.RESERVE_SIZE // images, 10)
    with change:
        start = time.process_time()
        for layer, x in passes * calls:
            draws.draw(layer, x)
        return 1000 * (time.process_time() - start) / passes


if __name__ == "__main__":
    torch.set_num_threads(1)
    for (way, backbone, images), replacement in WITHOUT.items():
        ours = milliseconds(backbone, images, nullcontext())
        plain = milliseconds(backbone, images, patch.object(draws, *replacement))
        print(f"{way}, {backbone} at batch {images}: {ours:.1f} ms, and {plain:.1f} ms without")
