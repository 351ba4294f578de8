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
# stronger. A gain under stock Square alone means that the noise misleads that attack. We gave the
# attacks few queries, so in a real audit, raise `queries` until the solid lines level off.
#
# `report.answer` is the text, `report.table` a data frame, and `report.results` has the outcome of
# each image. `save` writes the page as one file that opens without a network. For a paper, give it
# a name that ends in `.tex` or `.csv` for the table, or in `.pdf` for the figure.

# %% tags=["nbval-ignore-output"]
print(report.save("runs/tutorial_5/audit.html").as_posix())

# %% [markdown]
# To add an attack, give `attacks=["autoattack"]` or a function of your own (tutorial 7).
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

# %%
torch.manual_seed(0)
w, s, eps = torch.linspace(-1.5, 1.5, 48), 1.0, 0.02


def noisy_linear(x):
    score = (x.flatten(1) - 0.5) @ w + s * torch.randn(len(x))
    return torch.stack([torch.zeros_like(score), score], dim=1)


images = 0.2 + 0.6 * torch.rand(500, 3, 4, 4)
scores = (images.flatten(1) - 0.5) @ w
labels = (scores > 0).long()
truth = torch.special.ndtr((scores.abs() - eps * w.abs().sum()) / s).mean().item()

# %% [markdown]
# `evaluate` is the function under `audit`. It runs the attacks that you name on one model, and
# scores each on fresh draws of the noise.

# %%
warnings.simplefilter("ignore", reit_audit.EvaluationWarning)  # they are in the results too
budgets = {
    "square": {"n_queries": 200},
    "averaged_square": {"n_queries": 50},
    "eot_apgd": {"steps": 5, "draws": 2},
}
names = {"clean": "no attack", "square": "stock Square", "adaptive": "adaptive white-box attack"}
options = {"batch_size": 500, "sanity": False, "progress": False}
results = reit_audit.evaluate(
    noisy_linear, images, labels, attacks=list(names), eps=eps, settings=budgets, **options
)

figure, panel = plots.panels(height=2)
measured = [verdicts.accuracy(results[name]) for name in names]
plots.dots(panel, list(names.values()), {"measured": measured})
panel.axvline(100 * truth, color="0.2", linestyle="--", label="true worst case")
panel.set(xlabel="accuracy (%) on 500 random images, with 95% intervals")
plots.legend(figure)
plt.show()

# %%
for name in ("square", "adaptive"):
    outcome = "within 3 points of" if abs(results[name].accuracy - truth) < 0.03 else "far from"
    print(f"{names[name]}: {outcome} the true worst case")

# %% [markdown]
# Stock Square stops at the first draw that happens to be wrong, and the next draw is right again.
#
# ## A defence that votes and abstains
#
# Randomized smoothing (Cohen et al., 2019) classifies many noisy copies of an image, and answers
# only if one class wins clearly. Otherwise ours returns a row of zeros, and `abstain="tie"` says
# that this is an abstention. The attacks then aim at an answer that is accepted and wrong.
#
# A vote has no gradient. So we give the plain model as a *surrogate*, for the attack to follow.
# `audit` takes the same two arguments, and uses its baseline as a surrogate by itself.


# %% tags=["nbval-ignore-output"]
def smoothed(images, copies=25, quorum=19):
    noisy = images[:, None] + 0.2 * torch.randn(len(images), copies, *images.shape[1:])
    votes = nn.functional.one_hot(plain(noisy.flatten(0, 1)).argmax(1), 10)
    return votes.view(len(images), copies, 10).sum(1) >= quorum


options |= {"attacks": ["clean", "transfer"], "surrogates": [plain], "norm": "L2", "eps": 0.5}
options["settings"] = {"transfer": {"steps": 20}}
for label, model, abstain in (("plain", plain, None), ("smoothed", smoothed, "tie")):
    results = reit_audit.evaluate(model, x[test], y[test], abstain=abstain, **options)
    for name, result in results.items():
        print(
            f"{label:>8}, {name:>8}: {result.accuracy:4.0%} right, "
            f"{result.abstention:4.0%} abstained, {result.error:4.0%} wrong"
        )

# %% [markdown]
# Smoothing turns most wrong answers into abstentions. Its price is the clean images on which it
# abstains, and `audit` weighs the one against the other.
