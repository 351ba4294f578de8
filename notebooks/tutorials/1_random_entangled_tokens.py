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
# # 1. Random entangled tokens
#
# In self-attention, each token's query meets the keys of the image's other tokens. ReiT adds one
# more token, $r \sim N(0, \sigma^2 I)$, that belongs to no image. It passes through the layer's own
# `qkv`, and each head adds
#
# $$R(X, r)[n] = (q(x_n) \cdot k(r)) \, v(r)$$
#
# to its output. There is no softmax in $R$, and no new parameter. Here it is for one head.
#
# The paper's $\sigma$ is 0.1. Change it and run the notebook again: every picture follows it.

# %%
std = 0.1

# %%
import matplotlib.pyplot as plt
import torch

import reit_core
from reit_study import load_data, plots

torch.manual_seed(0)
qkv = torch.nn.Linear(16, 3 * 16).requires_grad_(False)
x = torch.randn(8, 16)  # 8 tokens of width 16
r = std * torch.randn(16)

q, k, v = qkv(x).chunk(3, dim=-1)
_, k_r, v_r = qkv(r).chunk(3)
R = torch.outer(q @ k_r, v_r)

from_the_library = reit_core.entangled_term(qkv, 1, x[None], r[None])[0]
print(f"R has shape {tuple(R.shape)}, rank {torch.linalg.matrix_rank(R)} and size {R.norm():.3f}.")
print(f"The library's R differs from it by {(R - from_the_library).norm():.4f}.")

# %% [markdown]
# $R$ has rank one. The random token chooses one direction, $v(r)$, and the image chooses how far
# each of the image's tokens moves along it. That is the entanglement: the noise depends on the
# input. The attention weights themselves do not change, and $R$ is added to what they produce.
#
# `qkv` has biases, so $k(r)$ and $v(r)$ are not zero even at $r = 0$. That gives $R$ a fixed part,
# and at the paper's $\sigma$ it is the larger one. This is why the middle panel hardly changes as
# you lower $\sigma$. The right panel shows the rest, on a scale of its own. That is the random
# part, which vanishes at $\sigma = 0$.

# %%
attended = (q @ k.T / 16**0.5).softmax(-1) @ v
fixed_part = reit_core.entangled_term(qkv, 1, x[None], torch.zeros(1, 16))[0]
figure, axes = plots.panels(3, height=1.7)
pictures = {
    "softmax attention": attended,
    f"R at σ = {std:g}": R,
    "R's random part": R - fixed_part,
}
for panel, (title, values) in zip(axes, pictures.items(), strict=True):
    largest = values.abs().max()  # each panel has its own scale
    image = panel.imshow(values, cmap="RdBu_r", vmin=-largest, vmax=largest)
    panel.set(title=title, xlabel="channel", ylabel="token", xticks=[], yticks=[])
    figure.colorbar(image, ax=panel)
plt.show()

# %% [markdown]
# ## In a whole model
#
# `entangle` does this in every attention layer of a timm model. We train a tiny one on the bundled
# digits first, so that its logits mean something. `entangle` treats `std=0` as a special case,
# which switches off all of $R$, the fixed part too.

# %%
digits = load_data("digits")
model = reit_core.build_classifier("vit_micro", 10, image_size=8, statistics=digits.statistics)
recipe = {"trainer": "natural", "optimizer": "muon", "lr": 0.01, "crop_padding": 0, "flip": False}
run = reit_core.train(model, digits.train, epochs=10, device="cpu", progress=False, **recipe)

image, label = digits.test[0]
copies = image.expand(500, 1, 8, 8)

# %% tags=["nbval-ignore-output"]
for size in (0, std):
    reit_core.entangle(model, std=size, seed=0)
    difference = (model(copies) - model(copies)).abs().mean()
    print(f"σ = {size:g}: the logits of two passes differ by {difference:.3f} on average")
    assert (difference > 0) == (size > 0), "the model should be random exactly if σ is above 0"

# %% [markdown]
# Every pass draws new tokens, so one image has a *distribution* of logits. At the paper's $\sigma$
# it is too narrow to see at this scale. Its width grows quickly with $\sigma$, because $R$ is a
# product of two functions of $r$.

# %%
figure, axes = plots.panels(3, height=2.2, sharex=True, sharey=True)
for panel, size in zip(axes, (std, 5 * std, 10 * std), strict=True):
    with torch.no_grad():
        logits = reit_core.entangle(model, std=size, seed=0)(copies)
    colours = [plots.COLOURS[digit == label] for digit in range(10)]
    panel.scatter(torch.arange(10).repeat(500), logits.flatten(), 6, colours * 500, alpha=0.15)
    panel.set(title=f"σ = {size:g}", xlabel="class (the true one in orange)", xticks=range(10))
axes[0].set(ylabel="logit, over 500 draws")
plt.show()

# %% [markdown]
# Training uses one plain token. Inference draws two, changes the second until its input gradient
# opposes the first's, and flips a coin to choose between them. The next tutorial is about that
# search.
