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
# # 5. Auditing your own defence
#
# Noise can make an attack fail without making the model robust. `reit_audit.audit` tells the two
# apart for any classifier, with or without ReiT. This tutorial goes from a model of your own to a
# page that says whether its defence helps.
#
# ## Your model, with and without the defence
#
# A model takes a batch of pixels in $[0, 1]$, of shape (N, C, H, W), and returns logits. It does
# any normalising itself. Here is a small one for scikit-learn's digits.

# %%
import warnings

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import reit_audit
from reit_study import plots, verdicts

torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.images))
x, y = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]
test, validation, train = slice(100), slice(100, 300), slice(300, None)

plain = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
optimizer = torch.optim.Adam(plain.parameters(), lr=0.02)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(plain(x[train]), y[train]).backward()
    optimizer.step()

# %% [markdown]
# The defence is any module or function that wraps the model. Ours adds noise to the hidden layer.
# Five well-known defences are ready to use in `reit_audit.defences`.


# %%
class NoisyHidden(nn.Module):
    def __init__(self, model, std):
        super().__init__()
        self.body, self.head, self.std = model[:-1], model[-1], std

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden + self.std * torch.randn_like(hidden))


defended = NoisyHidden(plain, std=0.4)

# %% [markdown]
# ## The audit
#
# The audit runs three attacks, each of which may move every pixel by `eps`. A *black-box* attack
# sees only the model's outputs, and a *white-box* attack has its weights. An *adaptive* attack is
# designed for the kind of defence that it attacks.
#
# | attack | what it does |
# |---|---|
# | stock Square | a standard black-box attack, written for models without noise |
# | the adaptive black-box attack (`query_adaptive`) | several attacks that allow for noise |
# | the adaptive white-box attack (`adaptive`) | also follows gradients, averaged over the noise |
#
# They attack the defended model, the plain one, and the plain one with noise on its pixels. That
# last control is the cheapest random defence. Its size is set on the validation images, so that it
# costs as much on clean images as your defence does.

# %% tags=["nbval-ignore-output"]
report = reit_audit.audit(
    defended,
    x[test],
    y[test],
    baseline=plain,
    validation=(x[validation], y[validation]),
    eps=0.08,
    queries=200,  # small budgets, for small images: the defaults are 1,000, 40 and 5
    steps=8,
    gradient_draws=2,
    draws=10,  # that score each image
    title="Noise in a hidden layer, on scikit-learn's digits",
)
report  # noqa: B018

# %% [markdown]
# Read the gains from top to bottom. Robustness shows as a gain that stays as the attack gets
# stronger. A gain under stock Square alone means that the noise misleads that attack. The solid
# lines in the figure are still falling, because we gave the attacks few queries. In a real audit,
# raise `queries`.
#
# `report.answer` is the text, `report.table` a data frame, and `report.results` has the outcome of
# each image. `save` writes the page as one file that opens without a network. For a paper, give it
# a name that ends in `.tex` or `.csv` for the table, or in `.pdf` for the figure.

# %% tags=["nbval-ignore-output"]
print(report.save("runs/tutorial_5/audit.html").as_posix())

# %% [markdown]
# For a large model, add `out="runs/my_audit"`: an interrupted audit then resumes. The same audit
# runs from a terminal, if `mine.py` defines the two models:
#
# ```
# reit audit mine.py:defended --baseline mine.py:plain --data photos/ --time-limit 30m
# ```
#
# ## Why trust the adaptive attacks?
#
# Try them on a model whose true worst case is known: a linear score with Gaussian noise of size
# $s$. An image with margin $m$ is classified rightly with probability $\Phi(m / s)$, and the best
# attack lowers the margin by exactly $\varepsilon \|w\|_1$:
#
# $$\text{true robust accuracy} = E \, \Phi((m - \varepsilon \|w\|_1) / s).$$
#
# To make it harder, the model first rounds its pixels to 8 bits. The worst case hardly moves, but
# the gradient is zero, so a gradient attack such as PGD has nothing to follow.

# %%
torch.manual_seed(0)
w, s, eps = torch.linspace(-1.5, 1.5, 48), 1.0, 0.02


def noisy_linear(x):
    score = ((255 * x).round().flatten(1) / 255 - 0.5) @ w + s * torch.randn(len(x))
    return torch.stack([torch.zeros_like(score), score], dim=1)


images = 0.2 + 0.6 * torch.rand(500, 3, 4, 4)
scores = (images.flatten(1) - 0.5) @ w
labels = (scores > 0).long()
truth = torch.special.ndtr((scores.abs() - eps * w.abs().sum()) / s).mean().item()

# %% [markdown]
# `evaluate` is the function under `audit`. It runs the attacks that you name on one model, and
# scores each on fresh draws of the noise. If you know a defence's weak point, write the attack
# yourself. It is checked against the bound, and becomes a part of the adaptive white-box attack.


# %%
def knows_w(model, images, labels, eps):
    away_from_the_label = (1 - 2 * labels).view(-1, 1, 1, 1)
    return images + eps * away_from_the_label * w.sign().view(3, 4, 4)


warnings.simplefilter("ignore", reit_audit.EvaluationWarning)  # they are in the results too
budgets = {
    "square": {"n_queries": 200},
    "estimated_gradient": {"n_queries": 500},
    "averaged_square": {"n_queries": 50},
    "eot_apgd": {"steps": 2, "draws": 1},  # there is no gradient for it to follow
}
results = reit_audit.evaluate(
    noisy_linear,
    images,
    labels,
    attacks=["clean", "pgd", "square", "estimated_gradient", "adaptive", knows_w],
    eps=eps,
    settings=budgets,
    batch_size=500,
    sanity=False,
    progress=False,
)
print(results["adaptive"].warnings[0])

# %%
names = {
    "clean": "no attack",
    "pgd": "PGD",
    "square": "stock Square",
    "estimated_gradient": "a gradient estimated from outputs",
    "knows_w": "the attack that knows w",
    "adaptive": "the adaptive white-box attack",
}
figure, panel = plots.panels(height=2.8)
plots.dots(
    panel, list(names.values()), {"measured": [verdicts.accuracy(results[n]) for n in names]}
)
panel.axvline(100 * truth, color="0.2", linestyle="--", label="true worst case")
panel.set(xlabel="accuracy (%) on 500 random images, with 95% intervals")
plots.legend(figure)
plt.show()

# %% [markdown]
# PGD and stock Square make the model look untouched. Square stops at the first draw that happens to
# be wrong, and the next draw is right again. The adaptive white-box attack notices the missing
# gradient and estimates one from the outputs. Its row also includes the attack that knows $w$, so
# the fair test is the row of the estimated gradient, which comes close to the true worst case by
# itself.

# %%
for name in ("pgd", "square", "estimated_gradient", "adaptive"):
    outcome = "within 3 points of" if abs(results[name].accuracy - truth) < 0.03 else "far from"
    print(f"{names[name]}: {outcome} the true worst case")
