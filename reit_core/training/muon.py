"""torch's Muon, in the weights' own precision.

torch orthogonalises each update in bfloat16. A CPU without bfloat16 arithmetic emulates that, and
spends a third of a small model's step on it.
"""

from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Muon):
    """Nesterov momentum, with updates of AdamW's root mean square. Its state is torch's."""

    def __init__(self, matrices: list[Any], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, lr, weight_decay, adjust_lr_fn="match_rms_adamw")

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            buffer = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            buffer.lerp_(matrix.grad, 1 - group["momentum"])
            update = _orthogonalised(matrix.grad.lerp(buffer, group["momentum"]), group)
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=0.2 * max(matrix.shape) ** 0.5 * group["lr"])


def _orthogonalised(update: Tensor, group: dict[str, Any]) -> Tensor:
    """Newton–Schulz steps, each of which takes a singular value s to a s + b s³ + c s⁵."""
    if update.shape[0] > update.shape[1]:  # the smaller Gram matrix is cheaper
        return _orthogonalised(update.T, group).T
    a, b, c = group["ns_coefficients"]
    update = update / update.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = update @ update.T
        update = a * update + (b * gram + c * gram @ gram) @ update
    return update
