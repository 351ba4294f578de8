"""Coordinate the processes (ranks) of a torchrun job. Each function also works with just one."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from reit_support.files import locked

T = TypeVar("T")


def launched() -> int:
    """How many processes torchrun has started, whether or not they have joined."""
    return int(os.environ.get("WORLD_SIZE", 1))


def join(device: torch.device, name: str = "reit") -> None:
    """Join the other ranks if torchrun started this process."""
    if launched() == 1 or dist.is_initialized():
        return
    store, my_rank, size = next(dist.rendezvous("env://"))
    # One launch may run several notebooks in turn, whose groups must not read each other's keys.
    prefix = f"{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(prefix, store),
        rank=my_rank,
        world_size=size,
        timeout=timedelta(hours=24),  # a rank may wait for another's long attack
    )
    atexit.register(dist.destroy_process_group)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether some rank raised it. It travels on the host, so no GPU is awaited."""
    raised = torch.tensor(flags, dtype=torch.int32)
    if world_size() > 1:
        dist.all_reduce(raised)
    return raised.bool().tolist()


def on_first_rank(action: Callable[[], T]) -> T:
    """Run `action` once, and give every rank its value or its error."""
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = action()
        except (OSError, ValueError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@contextmanager
def holding(folder: Path | None) -> Iterator[None]:
    """Lock a folder against other runs, on behalf of all ranks of this one."""
    with ExitStack() as stack:
        if folder is not None:
            on_first_rank(lambda: stack.enter_context(locked(folder)))
        yield
