"""A model's pass as a pure function of images and noise, for torch.compile and CUDA graphs."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.method.draws import Draw, pair_width
from reit_core.method.entangle import entangled_layers, layer_input, token_mode
from reit_support.modes import frozen
from reit_support.seeds import seeded


def token_state(layers: list[Any]) -> tuple[Any, ...]:
    """Changes whenever a FixedPass of these entangled layers would be out of date."""
    pairs = ((layer, layer.sampler) for layer in layers)
    return tuple((s.mode_of(layer), s.settings, s.scale, id(s.mean)) for layer, s in pairs)


class FixedPass:
    """`fixed(images, fixed.draw())` is `model(images)`, for images of the example's shape.

    The call draws nothing and reads nothing back from the device, and no shape in it depends on a
    coin. It follows the weights as they change. Each layer keeps the token mode that it had when
    this was built; dropout follows train() and eval() as usual.
    """

    def __init__(self, model: nn.Module, example_images: Tensor) -> None:
        self.model = model
        self.layers = entangled_layers(model)
        self.modes = [layer.sampler.mode_of(layer) for layer in self.layers]
        self.means = [layer.sampler.mean for layer in self.layers]
        self.like = example_images.new_empty(0)
        self.shapes: list[tuple[int, int, int]] = []  # layer, rows and width of each draw
        for index, x in self._inputs(example_images):
            if self.modes[index] in ("single", "paired"):
                width = pair_width(x[-1]) if self.modes[index] == "paired" else x[-1]
                self.shapes.append((index, x[0], width))
        self.sizes = [rows * width for _, rows, width in self.shapes]

    def draw(self) -> Tensor:
        """All the noise of one pass, flat, from the model's own generator."""
        if not self.shapes:
            return self.like
        return self.layers[0].sampler.normal(1, sum(self.sizes), self.like)[0]

    def __call__(self, images: Tensor, noise: Tensor) -> Any:
        before = [(layer.sampler.mode, layer.sampler.mean) for layer in self.layers]
        for layer, mode, mean in zip(self.layers, self.modes, self.means, strict=True):
            layer.sampler.mode, layer.sampler.mean = mode, mean
            layer.sampler.given, layer.sampler.ahead = [], None
        if self.shapes:
            for part, (index, rows, width) in zip(
                noise.split(self.sizes), self.shapes, strict=True
            ):
                self.layers[index].sampler.given.append(part.view(rows, width))
        try:
            return self.model(images)
        finally:
            for layer, (mode, mean) in zip(self.layers, before, strict=True):
                layer.sampler.mode, layer.sampler.mean = mode, mean
                # No tensor may outlive the call: a CUDA graph overwrites its memory.
                layer.sampler.given, layer.draw = None, Draw("off")

    def _inputs(self, images: Tensor) -> list[tuple[int, torch.Size]]:
        """Each call of an entangled layer in one pass, and the shape of its input."""
        calls = []

        def record(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append((self.layers.index(layer), layer_input(args, kwargs).shape))

        if not {"single", "paired"} & set(self.modes):
            return calls
        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            model = self.model
            with torch.no_grad(), frozen(model), token_mode(model, "off"), seeded("shapes"):
                model(images.clone())
        return calls
