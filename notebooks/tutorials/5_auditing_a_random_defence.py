# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 5. Auditing any random defence
#
# Noise can make an attack fail without making the model robust. To see the difference we need a
# model whose true worst case is known. Take a linear score with Gaussian noise. An image with
# margin $m$ is classified rightly with probability $\Phi(m / s)$, and the best attack lowers the
# margin by exactly $\varepsilon \|w\|_1$:
#
# $$\text{true robust accuracy} = E \, \Phi((m - \varepsilon \|w\|_1) / s).$$

# %%
import warnings

import matplotlib.pyplot as plt
import torch

import reit_core
from reit_core.evaluation.catalog import ATTACKS
from reit_study.report.plots import curve, dots, panels
from reit_study.report.verdicts import accuracy, percent

torch.manual_seed(0)
w, s, eps = torch.linspace(-1.5, 1.5, 48), 1.0, 0.02


class NoisyLinear(torch.nn.Module):
    def forward(self, x):
        score = (x.flatten(1) - 0.5) @ w + s * torch.randn(len(x))
        return torch.stack([torch.zeros_like(score), score], dim=1)


images = 0.2 + 0.6 * torch.rand(1000, 3, 4, 4)
scores = (images.flatten(1) - 0.5) @ w
labels = (scores > 0).long()
truth = torch.special.ndtr((scores.abs() - eps * w.abs().sum()) / s).mean().item()

# %% [markdown]
# `evaluate` takes any classifier of pixels in $[0, 1]$. It notices that this one is random, scores
# each attack on fresh draws, and warns about the stock attacks that noise is known to mislead.

# %%
with warnings.catch_warnings(action="ignore"):  # they are in the results too
    results = reit_core.evaluate(
        *(NoisyLinear(), images, labels),
        attacks=["clean", "square", "autoattack", "adaptive"],
        eps=eps,
        batch_size=1000,
        settings={"square": {"n_queries": 1000}, "averaged_square": {"n_queries": 1000}},
        progress=False,
    )
print(results["square"].warnings[0])
for name in ("square", "autoattack", "adaptive"):
    print(f"{name} is within 1.5 points of the truth:", abs(results[name].accuracy - truth) < 0.015)

# %%
figure, panel = panels(height=2.6)
labelled = {ATTACKS[name].label: accuracy(result) for name, result in results.items()}
dots(panel, list(labelled), {"measured": list(labelled.values())})
panel.axvline(100 * truth, color="0.2", linestyle="--", label="true worst case")
panel.set(xlabel="accuracy (%), with 95% intervals over 1,000 images")
panel.legend()
plt.show()

# %% [markdown]
# Stock Square makes the model look untouched. It stops at the first draw that happens to be wrong,
# and the next draw is right again. `adaptive` keeps, for each image, the worst of several attacks
# that average over draws. It also checks itself.

# %%
for check in results["adaptive"].checks:
    print("passed:" if check["passed"] else "FAILED:", check["check"])

# %% [markdown]
# ## An attacker who may try again
#
# Noise has a price that expected accuracy hides. If one wrong answer is enough, the attacker sends
# the same image $K$ times, and an image that is right with probability $p$ survives with $p^K$.
# Report `persistent_accuracy` beside `accuracy`.

# %%
figure, panel = panels(height=2.4)
tries = range(1, 21)
for series, name in enumerate(("clean", "adaptive")):
    curve(
        panel, tries, [percent(results[name].after_resubmissions(k)) for k in tries], name, series
    )
panel.set(xlabel="submissions, K", ylabel="right on all K (%)", xticks=[1, 5, 10, 15, 20])
panel.legend()
plt.show()
