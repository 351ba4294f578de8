"""Hashes, and repeatable randomness.

Each piece of work takes its seed from a hash of its name, such as ("validation", 256). A resumed
run therefore draws the same numbers as an unbroken one, and no generator's state has to be saved.
"""

import hashlib
import json
import pickle
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Stream(ABC):
    """A source of randomness that a module keeps as an attribute, and that `seeded` controls."""

    @abstractmethod
    def reseed(self, seed: int) -> None: ...

    @abstractmethod
    def get_state(self) -> Any:
        """The present state, which a later call of `reseed` must not alter."""

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    @abstractmethod
    def description(self) -> list[Any]:
        """The settings that decide what it draws. They are part of the identity of a result."""


def digest(*parts: Any) -> str:
    """A hash, of 16 hex digits, of JSON values and tensors."""
    text = json.dumps(parts, sort_keys=True, default=_tensor_digest)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _tensor_digest(tensor: Tensor) -> tuple[str, str, tuple[int, ...]]:
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha256(raw.data).hexdigest(), str(tensor.dtype), tuple(tensor.shape)


def derive_seed(*names: Any) -> int:
    return int(digest(*names), 16) >> 2


@contextmanager
def seeded(*names: Any, model: nn.Module | None = None, also: Sequence[Any] = ()) -> Iterator[None]:
    """Seed the global generators, the model's own and `also` from `names`, then put them back."""
    generators: list[Any] = [torch.default_generator, random, np.random]
    modules = [] if model is None else model.modules()
    attributes = [v for m in modules for v in vars(m).values() if is_generator(v.__class__)]
    generators += [value for value in (*attributes, *also) if not isinstance(value, Stream)]
    with ExitStack() as restore:
        for index, generator in enumerate(generators):
            _seed(generator, derive_seed(*names, index), restore)
        # One seed for every GPU, so that a result does not depend on which of them computes it.
        if torch.cuda.is_initialized():
            for generator in torch.cuda.default_generators:
                _seed(generator, derive_seed(*names, "cuda"), restore)
        for index, stream in enumerate(value for value in attributes if isinstance(value, Stream)):
            restore.callback(stream.set_state, stream.get_state())
            stream.reseed(derive_seed(*names, "tokens", index))
        yield


@cache  # a model has thousands of attributes, and every step and probe is seeded
def is_generator(kind: type) -> bool:
    generators = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return issubclass(kind, (*generators, Stream))


def global_generators(device: torch.device) -> list[Any]:
    """Those of torch, Python and NumPy, and that of the GPU if `device` is one."""
    gpu = [torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []
    return [torch.default_generator, random, np.random, *gpu]


def states_of(generators: list[Any]) -> list[bytes]:
    """The generators' states, in a form that can be compared."""
    states = (_state_of(generator)[0] for generator in generators)
    return [pickle.dumps(s.numpy() if isinstance(s, Tensor) else s) for s in states]


def reseeded_by(action: Callable[[], Any], generators: list[Any], model: nn.Module) -> list[Any]:
    """Those of the global `generators` that `action` leaves in one state, however it finds them."""
    states = []
    for seed in range(2):
        with seeded("reseeding", seed, model=model):
            action()
            states.append(states_of(generators))
    return [g for g, first, second in zip(generators, *states, strict=True) if first == second]


@contextmanager
def keeping_states(generators: Sequence[Any]) -> Iterator[None]:
    """Put the generators back after the block."""
    with ExitStack() as restore:
        for state, set_state in map(_state_of, generators):
            restore.callback(set_state, state)
        yield


def _state_of(generator: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Its state, and the function that sets one. Each library has its own names."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state, partial(setattr, generator.bit_generator, "state")
    if hasattr(generator, "get_state"):
        return generator.get_state(), generator.set_state
    return generator.getstate(), generator.setstate


def _seed(generator: Any, seed: int, restore: ExitStack) -> None:
    state, set_state = _state_of(generator)
    restore.callback(set_state, state)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        set_state(type(generator.bit_generator)(seed).state)
    else:
        generator.seed(seed % 2**32 if hasattr(generator, "get_state") else seed)
