"""Choose the device, and set torch's precision and kernels for the length of a `with` block."""

import itertools
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_support.classifiers import classify
from reit_support.modes import in_mode
from reit_support.progress import notice
from reit_support.seeds import seeded


def choose_device(name: str = "auto") -> torch.device:
    """A usable GPU if there is one, for "auto". Without one, "cuda" stops and names the cause."""
    if name == "auto":
        name = "cpu" if gpu_problem() else "cuda"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.") from error
    require_supported(device)
    if device.type == "cpu":
        return device
    index = _own_gpu() if device.index is None else device.index
    if 0 < torch.cuda.device_count() <= index:
        raise ValueError(f"There is no GPU {index}: torch sees {torch.cuda.device_count()}.")
    if problem := gpu_problem(index):
        raise ValueError(f"No usable GPU: {problem}. To run on the CPU anyway, set device=cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def require_supported(device: torch.device) -> None:
    """Apple's MPS, for one, has no float64, which the attacks and the statistics use."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"Device '{device}' is not supported. Use cpu, cuda or cuda:N.")


def _own_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def gpu_problem(index: int | None = None) -> str | None:
    """Why that GPU (by default, this process's own) cannot be used, or None if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available() and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        torch.ones(1, device=f"cuda:{_own_gpu() if index is None else index}").add(1).item()
    except RuntimeError as error:  # torch's message tells no driver from an old driver or card
        cause = str(error).split(". ")[0].splitlines()[0]
        return f"{cause} (this torch is built for CUDA {torch.version.cuda})"
    return None


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), default)


def like_weights(model: nn.Module, images: Tensor) -> Tensor:
    """The images on the model's device and in its precision, if it has weights."""
    floats = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
    device = device_of(model, images.device)
    require_supported(device)
    return images.to(device, next(floats, images).dtype)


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
def ordinary_torch() -> Iterator[None]:
    """Record gradients and do not autocast, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, and afterwards leave torch's switches as they were.

    A switch that was never set follows a more general one, and setting it would end that. torch
    also has older switches, which must agree with the newer ones where the caller has used them.
    cuDNN's must always agree, so on a GPU it gets its value back but is set from then on.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as undo:

        def set_precision(precision: str, *switches: Any) -> None:
            for switch in switches:
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = precision

        set_precision("none", backends, cudnn, mkldnn)  # now the others show their own values
        gpu_products = backends.cuda.matmul.fp32_precision
        cpu_products = mkldnn.matmul.fp32_precision
        set_precision("ieee", backends.cuda.matmul, mkldnn.matmul, mkldnn.conv)
        if gpu_products == "tf32":
            reduced = "medium" if cpu_products == "bf16" else "high"
            undo.callback(torch.set_float32_matmul_precision, reduced)
            torch.set_float32_matmul_precision("highest")
        if device.type == "cuda":
            uses_tf32 = cudnn.conv.fp32_precision == "tf32"
            set_precision("ieee", cudnn.conv, cudnn.rnn, cudnn)
            undo.callback(setattr, cudnn, "allow_tf32", uses_tf32)
            cudnn.allow_tf32 = False
        with torch.autocast(device.type, enabled=False):
            yield


@contextmanager
def repeatable(images: Tensor, *models: nn.Module) -> Iterator[None]:
    """Use deterministic kernels on a GPU, unless the caller has already asked torch for them."""
    with ExitStack() as stack:
        if images.is_cuda and not torch.are_deterministic_algorithms_enabled():
            stack.enter_context(deterministic_kernels(images, *models))
        yield


@contextmanager
def any_kernel() -> Iterator[None]:
    """For code that we cannot try first. An operation with no deterministic kernel only warns."""
    wanted = torch.are_deterministic_algorithms_enabled()
    with ExitStack() as undo:
        if wanted and not torch.is_deterministic_algorithms_warn_only_enabled():
            undo.callback(torch.use_deterministic_algorithms, True)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


@contextmanager
def deterministic_kernels(images: Tensor, *models: nn.Module) -> Iterator[None]:
    """Require deterministic kernels, unless a pass over `images` shows that torch lacks one.

    torch's `warn_only` is not enough, because the gradient of fused attention ignores it.
    """
    options: Any = torch.utils.deterministic
    fills = options.fill_uninitialized_memory
    try:
        options.fill_uninitialized_memory = False  # a debugging aid that slows every allocation
        torch.use_deterministic_algorithms(True)
        if lacking := next(filter(None, (_lacking_kernel(m, images) for m in models)), None):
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
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn the allocator's failure, on either kind of device, into advice."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(f"Out of memory. {advice}") from error
        raise
