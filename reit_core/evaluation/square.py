"""torchattacks' L∞ Square with a faster inner loop. A test holds the two equal, bit for bit."""

import math

import torch
import torchattacks
from torch import Tensor


class Square(torchattacks.Square):
    """Edits each query's window in place.

    The original gathers, clips and scatters every whole image for each query, which takes a fifth
    as long as a small model does.
    """

    @torch.no_grad()
    def attack_single_run(self, x: Tensor, y: Tensor) -> tuple[None, Tensor]:
        count, channels, height, width = x.shape
        found = (x + self.eps * self.random_choice([count, channels, 1, width])).clamp(0, 1)
        margin, least = self.margin_and_loss(found, y)
        rows, best = torch.arange(count, device=x.device), found.clone()
        for query in range(self.n_queries):
            unbroken = margin > 0
            if not unbroken.all():
                found[rows[~unbroken]] = best[~unbroken]
                rows, best, least = rows[unbroken], best[unbroken], least[unbroken]
                if len(rows) == 0:
                    break
            area = self.p_selection(query) * (channels * height * width) / channels
            side = max(round(math.sqrt(area)), 1)
            top, left = (int(self.random_int(0, length - side)) for length in (height, width))
            window = (..., slice(top, top + side), slice(left, left + side))
            clean, before = x[window][rows], best[window].clone()
            moved = before + 2.0 * self.eps * self.random_choice([channels, 1, 1])
            best[window] = moved.clamp(clean - self.eps, clean + self.eps).clamp(0, 1)
            margin, loss = self.margin_and_loss(best, y[rows])
            keep = (loss < least) | (margin <= 0)
            best[window] = torch.where(keep.view(-1, 1, 1, 1), best[window], before)
            least = least.minimum(loss)
        found[rows] = best
        return None, found
