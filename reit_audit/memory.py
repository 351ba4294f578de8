"""Refuse a model that keeps state between calls, such as a detector of repeated queries.

An evaluation shows the model each image many times, so such a model would be scored on what we
had asked it before. A model that only counts or logs its calls is fine.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reit_audit.callables import DEPTH, held_by
from reit_audit.reit import without_tokens
from reit_audit.target import PROBE_PASSES, Target
from reit_core.runtime.seeds import Stream, is_generator, seeded

LONG_TRIAL = 128  # passes. A published detector waits for 50 similar queries.
LAST_ITEMS = 32  # of a long container, which is where it grows
_TORCHS_OWN = vars(nn.Module()).keys()


@contextmanager
def requiring_no_state(target: Target, sample: Tensor) -> Iterator[None]:
    """The same images under the same seed must get the same answer, before and after the block."""
    # Unseeded, because the model must never have seen these images. No result depends on them.
    unseen = np.random.default_rng().random(sample[:2].shape)
    x = (sample[:2] + torch.from_numpy(unseen).to(sample)) / 2
    values = [value for held in _attributes(target.model).values() for value in held]
    generators = [value for value in values if is_generator(value.__class__)]

    @torch.no_grad()
    def answer() -> Tensor:
        with seeded("state", model=target, also=generators), without_tokens(target):
            return target(x)

    def repeats(expected: Tensor, passes: int) -> Iterator[bool]:
        return (_agree(answer(), expected) for _ in range(passes))

    first, before = answer(), _memory(target.model)
    second, after = answer(), _memory(target.model)
    steady = _agree(first, second)
    changed = [name for name in after if before.get(name) != after[name]]
    if changed and not (steady and all(repeats(first, LONG_TRIAL))):
        raise _refusal(f"its answer to the same images changes with `{changed[0]}`")
    if not steady and all(repeats(second, PROBE_PASSES)):  # or it is noise that no seed controls
        raise _refusal("it answers a repeated query otherwise than the first")
    yield
    if steady and not any(repeats(first, PROBE_PASSES)):
        raise _refusal("it no longer gives the answers that it gave before the attacks")


def _refusal(evidence: str) -> ValueError:
    return ValueError(
        f"The model keeps state between calls: {evidence}. Attacks and scoring repeat their "
        "queries, so no accuracy would hold. Evaluate it without that state, or reset the state "
        "in each call."
    )


def _agree(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)


def _attributes(model: nn.Module) -> dict[str, list[Any]]:
    """Each weight, buffer and attribute of the model, with all the values that it holds."""
    named: dict[str, Any] = dict((*model.named_parameters(), *model.named_buffers()))
    for path, module in model.named_modules():
        own = vars(module).keys() - _TORCHS_OWN
        named |= {f"{path}.{name}".lstrip("."): vars(module)[name] for name in sorted(own)}
    return {name: list(_values_in(value, DEPTH)) for name, value in named.items()}


def _values_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray | Number | str) or is_generator(value.__class__):
        yield from () if isinstance(value, Stream) else [value]
    elif depth > 0 and not isinstance(value, nn.Module):
        held = held_by(value)
        yield len(held)
        for item in held[-LAST_ITEMS:]:
            yield from _values_in(item, depth - 1)


def _memory(model: nn.Module) -> dict[str, list[str]]:
    return {name: list(map(_summary, held)) for name, held in _attributes(model).items()}


def _summary(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        with suppress(RuntimeError, TypeError):  # a quantized tensor has no sum, for one
            return f"{value.shape} {value.sum().item()}"
    return str(value) if isinstance(value, Number | str) else ""
