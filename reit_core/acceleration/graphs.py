"""CUDA graphs for a pass over frozen weights, made safe to call in any order.

A graph has one set of buffers. Each replay overwrites the logits and the activations of the last,
and a backward replay spoils the activations that it reads.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

Run = Callable[[Tensor, Tensor], Tensor]  # images and noise to logits
WARM_UP_PASSES = 3  # libraries set themselves up on first use, which a capture does not allow


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(run: Run, images: Tensor, noise: Tensor) -> Run:
    """`run` as one graph, and its input gradient as another if `images` requires one."""
    return partial(_Replay.apply, _Graphs(run, images, noise))


class _Graphs:
    """The graphs, and the buffers that they read and write.

    `torch.cuda.make_graphed_callables` would do this, but in torch 2.9 to 2.11 it cannot let a data
    loader's or NCCL's thread use the GPU during the capture.
    """

    def __init__(self, run: Run, images: Tensor, noise: Tensor) -> None:
        # The buffers start from other values, so a graph that ignores its input fails the check.
        self.images = torch.zeros_like(images, requires_grad=images.requires_grad)
        self.noise = torch.ones_like(noise)
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        gc.collect()  # an old graph that was freed during the capture would void it
        stream = torch.cuda.Stream()
        options: dict[str, Any] = {"stream": stream, "capture_error_mode": "thread_local"}
        torch.cuda.synchronize()
        # The outer `stream` also returns to the caller's stream after a failure.
        with _spare_generator_state(), torch.cuda.stream(stream):
            for _ in range(WARM_UP_PASSES):
                logits = run(self.images, self.noise)
                self.upstream = torch.ones_like(logits)
                if images.requires_grad:
                    torch.autograd.grad(logits, self.images, self.upstream)
            with torch.cuda.graph(self.forward, **options):
                logits = run(self.images, self.noise)
            if images.requires_grad:
                with torch.cuda.graph(self.backward, pool=self.forward.pool(), **options):
                    (self.gradient,) = torch.autograd.grad(logits, self.images, self.upstream)
        torch.cuda.synchronize()
        self.logits = logits.detach()


@contextmanager
def _spare_generator_state() -> Iterator[None]:
    """Capture with a copy of the GPU generator's state. The pass draws nothing from it.

    Up to torch 2.11 a failed capture leaves that state unusable (pytorch/pytorch#171263), so the
    slower pass that takes over would crash at its first random number.
    """
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphs: _Graphs, images: Tensor, noise: Tensor) -> Tensor:
        context.graphs = graphs
        graphs.images.copy_(images)
        graphs.noise.copy_(noise)
        graphs.forward.replay()
        return graphs.logits.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        context.graphs.upstream.copy_(upstream)
        context.graphs.backward.replay()
        return None, context.graphs.gradient.detach(), None


class Repeatable:
    """A pure `run` whose results the caller may keep, and differentiate late or many times.

    It holds the activations of its latest call alone. The gradient of any other call repeats that
    call first, on the same images and noise.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.latest: tuple[object, Tensor, Tensor] | None = None  # a call, its input and its logits

    def __call__(self, images: Tensor, noise: Tensor) -> Tensor:
        if not images.requires_grad:
            return self.run(images, noise).clone()
        return _Call.apply(self, images, noise)

    def start(self, call: object, images: Tensor, noise: Tensor) -> Tensor:
        self.latest = None  # frees the last call's activations first
        with torch.enable_grad():
            leaf = images.detach().requires_grad_()
            logits = self.run(leaf, noise)
        self.latest = call, leaf, logits
        return logits.detach().clone()

    def gradient(self, call: object, images: Tensor, noise: Tensor, upstream: Tensor) -> Tensor:
        if self.latest is None or self.latest[0] is not call:
            self.start(call, images, noise)
        assert self.latest is not None
        (_, leaf, logits), self.latest = self.latest, None
        return torch.autograd.grad(logits, leaf, upstream)[0].clone()


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: Repeatable, images: Tensor, noise: Tensor) -> Tensor:
        context.owner, context.call = owner, object()
        context.save_for_backward(images, noise)
        return owner.start(context.call, images, noise)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        return None, context.owner.gradient(context.call, *context.saved_tensors, upstream), None
