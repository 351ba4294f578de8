"""Digests, and seeds derived from names, so that no generator's state needs saving."""

import hashlib
import json
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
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
def seeded(*names: Any, model: nn.Module | None = None) -> Iterator[None]:
    """Seed the global generators and the model's own from `names`, then put them all back."""
    generators: list[Any] = [torch.default_generator, random, np.random]
    modules = [] if model is None else model.modules()
    attributes = [v for module in modules for v in vars(module).values() if _draws(v.__class__)]
    generators += [value for value in attributes if not isinstance(value, Stream)]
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
def _draws(kind: type) -> bool:
    generators = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return issubclass(kind, (*generators, Stream))


def _seed(generator: Any, seed: int, restore: ExitStack) -> None:
    if isinstance(generator, torch.Generator):
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif hasattr(generator, "get_state"):
        restore.callback(generator.set_state, generator.get_state())
        generator.seed(seed % 2**32)
    else:
        restore.callback(generator.setstate, generator.getstate())
        generator.seed(seed)
