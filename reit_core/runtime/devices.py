"""Choose the device, and set a model's mode and precision for the length of a `with` block."""

import itertools
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.runtime.classifiers import classify
from reit_core.runtime.progress import notice
from reit_core.runtime.seeds import seeded


def choose_device(name: str = "auto") -> torch.device:
    """A usable GPU if there is one, for "auto". Without one, "cuda" stops and names the cause."""
    if name == "auto":
        name = "cpu" if gpu_problem() else "cuda"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise ValueError(f"Device {name!r} is not supported. Use auto, cpu, cuda or cuda:N.")
    if problem := gpu_problem():
        raise ValueError(f"No usable GPU: {problem}. To run on the CPU anyway, set device=cpu.")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"There is no GPU {index}: torch sees {torch.cuda.device_count()}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpu_problem() -> str | None:
    """Why no GPU can be used, or None if one can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available() and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").add(1).item()
    except RuntimeError as error:  # torch's message tells no driver from an old driver or card
        cause = str(error).split(". ")[0].splitlines()[0]
        return f"{cause} (this torch is built for CUDA {torch.version.cuda})"
    return None


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), default)


def describe(device: torch.device) -> str:
    """The hardware, for a record."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, cpuinfo = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    for line in cpuinfo.read_text(encoding="utf-8").splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and TF32, which cuDNN would use for the patch convolution.

    torch has an older and a newer set of switches, and refuses to read the older while the two
    disagree. So both are set, and both are put back.
    """
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    before = [switch.fp32_precision for switch in switches]
    gpu_products, cpu_products, convolutions, _ = before
    try:
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        reduced = "medium" if cpu_products == "bf16" else "high"
        torch.set_float32_matmul_precision(reduced if gpu_products == "tf32" else "highest")
        backends.cudnn.allow_tf32 = convolutions == "tf32"
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def repeatable(model: nn.Module, images: Tensor) -> Iterator[None]:
    """Use deterministic kernels on a GPU, unless the caller has already asked torch for them."""
    with ExitStack() as stack:
        if images.is_cuda and not torch.are_deterministic_algorithms_enabled():
            stack.enter_context(deterministic_kernels(model, images))
        yield


@contextmanager
def deterministic_kernels(model: nn.Module, images: Tensor) -> Iterator[None]:
    """Require deterministic kernels, unless a pass over `images` shows that torch lacks one.

    torch's `warn_only` is not enough, because the gradient of fused attention ignores it.
    """
    options: Any = torch.utils.deterministic
    fills = options.fill_uninitialized_memory
    try:
        options.fill_uninitialized_memory = False  # a debugging aid that slows every allocation
        torch.use_deterministic_algorithms(True)
        if lacking := _lacking_kernel(model, images):
            torch.use_deterministic_algorithms(True, warn_only=True)
            notice(f"One seed may not give one result on this GPU: {lacking}.")
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        options.fill_uninitialized_memory = fills


def _lacking_kernel(model: nn.Module, images: Tensor) -> str | None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    images = images.detach().requires_grad_()
    try:
        with in_mode(model, training=False), seeded("kernels", model=model), torch.enable_grad():
            logits = classify(model, images)
            if logits.requires_grad:
                torch.autograd.grad(logits.sum(), [images, *weights], allow_unused=True)
    except RuntimeError as error:
        # The real pass raises any other error again, if it matters there.
        if "deterministic" in str(error):
            return str(error).splitlines()[0].split(", but")[0]
    return None


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode and stop weight gradients, as an attack needs. Both are put back."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        with in_mode(model, training=False):
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Modes change and return through `train`, where modules merge adapters and drop caches."""
    # Parents come before their children, and a shared module comes once for each parent.
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    modes = [_is_training(module) for module in modules]
    with ExitStack() as stack:
        for module in filter(_refuses_modes, modules):
            # Its graph has the mode that it was exported in, so the flag may change harmlessly.
            refusals = {name: vars(module).pop(name) for name in ("train", "eval")}
            stack.callback(vars(module).update, refusals)
        try:
            if training:
                model.train()
            else:
                model.eval()  # which a module may override too
            yield
        finally:
            for module, before in zip(modules, modes, strict=True):
                if _is_training(module) != before:
                    module.train(before)


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # torch.jit.freeze removes the flag


def _refuses_modes(module: nn.Module) -> bool:
    """Whether it comes from torch.export, whose `train` and `eval` only raise an error."""
    replacement = vars(module).get("train")
    return getattr(replacement, "__qualname__", "").startswith("ExportedProgram.")


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn the allocator's failure, on either kind of device, into advice."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(f"Out of memory. {advice}") from error
        raise
