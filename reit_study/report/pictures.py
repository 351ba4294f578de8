"""Pictures of single images under attack."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from reit_study.report import plots
from reit_study.report.trace import Trace

SHOWN = 8


def attacked_images(
    clean: Tensor, attacked: Tensor, labels: Tensor, votes: Sequence[Tensor], classes: Sequence[str]
) -> Figure:
    """The first images, the attack's change, and the result.

    `votes` holds the predictions for the clean and for the attacked images, each (draws, images).
    """
    count, change = min(len(clean), SHOWN), attacked - clean
    change = 0.5 + change / (2 * change.abs().max().clamp(min=1e-6))
    figure, axes = plots.panels(count, 3, height=3.9, squeeze=False)
    for index, (top, middle, bottom) in enumerate(axes.T):
        top.set_title(_short(classes[int(labels[index])]), fontsize=8, parse_math=False)
        for panel, images in ((top, clean), (middle, change), (bottom, attacked)):
            _show(panel, images[index])
        for panel, predictions in zip((top, bottom), votes, strict=True):
            favourite = int(predictions[:, index].cpu().mode().values)
            share = (predictions[:, index].cpu() == favourite).float().mean()
            is_right = favourite == int(labels[index])
            text = f"{'✓' if is_right else '✗'} {_short(classes[favourite])}\n{share:.0%} of draws"
            colour = "0.2" if is_right else plots.COLOURS[1]
            panel.set_xlabel(text, fontsize=7, color=colour, parse_math=False)
    for panel, title in zip(axes[:, 0], ("clean", "change,\nmagnified", "attacked"), strict=True):
        panel.set_ylabel(title)
    return figure


def margins(quiet: Trace, noisy: Trace, image: int, fresh: Tensor) -> Figure:
    """One image under Square without and with noise, and `fresh` margins of what was handed in."""
    figure, axes = plots.panels(3, height=3.4, sharey=True, width_ratios=[3, 3, 1.5])
    titles = ("without noise", "the same weights with noise")
    for panel, trace, title in zip(axes[:2], (quiet, noisy), titles, strict=True):
        stop = trace.stop(image)
        end = len(trace.answers) if stop is None else stop + 1
        answers, kept = trace.answers[:end, image], trace.kept(image)[:end]
        panel.plot(answers, ".", color="0.65", markersize=3, label="the answer to a query")
        style = {"drawstyle": "steps-post", "linewidth": 1.5}
        panel.plot(answers[kept], color=plots.COLOURS[1], label="Square's best answer", **style)
        panel.plot(
            trace.truths[kept, image],
            color=plots.COLOURS[0],
            linestyle="--",
            label="that image's margin without noise",
            **style,
        )
        if stop is not None:
            star = {"color": "black", "markersize": 10}
            panel.plot(stop, answers[stop], "*", label="Square stops", **star)
        panel.set(title=title, xlabel="query")
        panel.locator_params("x", integer=True)
    axes[0].set(ylabel="margin (below 0 is wrong)")
    axes[2].hist(fresh.cpu(), bins=20, orientation="horizontal", color="0.65")
    right = (fresh > 0).float().mean()
    axes[2].set(title="asked again", xlabel=f"right on {right:.0%}\nof draws", xticks=[])
    for panel in axes:
        panel.axhline(0, color="0.2", linewidth=0.8)
    plots.legend(figure, columns=2)
    return figure


def _show(panel: Any, image: Tensor) -> None:
    pixels = image.detach().cpu().expand(3, -1, -1).permute(1, 2, 0)
    panel.imshow(pixels.clamp(0, 1).numpy(), interpolation="nearest")
    panel.set(xticks=[], yticks=[])


def _short(name: str) -> str:
    return name if len(name) <= 12 else f"{name[:11]}…"
