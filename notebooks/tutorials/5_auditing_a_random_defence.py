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
from reit_audit.attacks.catalog import ATTACKS
from reit_audit.evaluation import EvaluationWarning
from reit_study.report.plots import curve, dots, legend, panels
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
warnings.simplefilter("ignore", EvaluationWarning)  # they are in the results too
budgets = {
    "square": {"n_queries": 500},
    "query_adaptive": {"n_queries": 500},
    "eot_apgd": {"steps": 20, "draws": 5},
    "estimated_gradient": {"n_queries": 500},
}
options = {"eps": eps, "settings": budgets, "batch_size": 1000, "progress": False}
attacks = ["clean", "square", "autoattack", "adaptive", "query_adaptive"]
results = reit_core.evaluate(NoisyLinear(), images, labels, attacks=attacks, **options)
print(results["square"].warnings[0])


# %% tags=["nbval-ignore-output"]
def beside_the_truth(results, *names):
    """Print each attack's accuracy, and return how many points too many it leaves."""
    excess = {name: 100 * (results[name].accuracy - truth) for name in names}
    for name in names:
        print(f"{name:<20}{results[name].accuracy:6.1%}, {excess[name]:+5.1f} from the truth")
    return excess


excess = beside_the_truth(results, "square", "autoattack", "adaptive")
assert abs(excess["adaptive"]) < 1.5 < min(excess["square"], excess["autoattack"])

# %%
figure, panel = panels(height=3.0)
weakest_first = sorted(results.values(), key=lambda result: -result.accuracy)
labelled = {ATTACKS[result.attack].label: accuracy(result) for result in weakest_first}
dots(panel, list(labelled), {"measured": list(labelled.values())})
panel.axvline(100 * truth, color="0.2", linestyle="--", label="true worst case")
panel.set(xlabel="accuracy (%), with 95% intervals over 1,000 images")
legend(figure)
plt.show()

# %% [markdown]
# Stock Square makes the model look untouched. It stops at the first draw that happens to be wrong,
# and the next draw is right again. `adaptive` keeps, for each image, the worst of several attacks
# that average over draws. `query_adaptive` sees logits alone. Its Squares drown in the noise, but
# its wide probes change the image by enough to rise above it, and so estimate the gradient.
# `adaptive` also checks itself.

# %%
for check in results["adaptive"].checks:
    print("passed:" if check["passed"] else "FAILED:", check["check"])

# %% [markdown]
# ## A gradient that lies
#
# Now round the pixels to 8 bits first. The worst case hardly moves, but the gradient is zero, so
# PGD has nothing to follow. `adaptive` notices, and estimates the gradient from logits.
#
# If you know what hides the gradient, write the attack yourself. It is checked against the bound,
# scored on fresh draws, and joins the worst case.


# %%
def rounded(x):
    return NoisyLinear()((255 * x).round() / 255)


def knows_w(model, images, labels, eps):
    away_from_the_label = (1 - 2 * labels).view(-1, 1, 1, 1)
    return images + eps * away_from_the_label * w.sign().view(3, 4, 4)


attacks = ["pgd", "adaptive", knows_w]
hidden = reit_core.evaluate(rounded, images, labels, attacks=attacks, sanity=False, **options)
print(hidden["adaptive"].warnings[0])

# %% tags=["nbval-ignore-output"]
excess = beside_the_truth(hidden, "pgd", "estimated_gradient", "knows_w", "adaptive")
assert excess.pop("pgd") > 1.5 > max(map(abs, excess.values()))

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
legend(figure)
plt.show()
