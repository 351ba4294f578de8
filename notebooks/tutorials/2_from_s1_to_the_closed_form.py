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
# # 2. From S1 to S7, and the closed form
#
# At inference ReiT wants a token $r_2$ whose input gradient opposes that of $r_1$. The paper's
# supplement derives the search for it in equations S1 to S7. We follow them on a layer that is
# small enough for a pencil: one head, $N = 3$ tokens of width $C = 2$, whole numbers and no bias.

# %%
import matplotlib.pyplot as plt
import torch

import reit_core
from reit_core.method import derivation
from reit_study.report.plots import COLOURS, legend, panels

torch.set_default_dtype(torch.float64)
Wq = torch.tensor([[1.0, 0], [1, 1]])
Wk = torch.tensor([[2.0, 0], [0, 1]])
Wv = torch.tensor([[1.0, 1], [0, 2]])
qkv = torch.nn.Linear(2, 6, bias=False).requires_grad_(False)
qkv.weight.copy_(torch.cat([Wq, Wk, Wv]))

N, C = 3, 2
x = torch.tensor([[[1.0, 2], [3, 4], [5, 6]]])
r1, r2 = torch.tensor([1.0, 1]), torch.tensor([2.0, -1])

# %% [markdown]
# ## S1–S3: the gradient of the mean of R
#
# The entries of row $n$ of $R$ add up to $(W_q x_n \cdot k) \, s$, where $s$ is the sum of the
# entries of $v$. The gradient of that with respect to $x_n$ is
#
# $$g(r) = s(r) \, W_q^T k(r).$$
#
# For $r_1$: $k = (2, 1)$, $v = (2, 2)$ and $s = 4$, so $g = 4 \, (3, 1) = (12, 4)$. S2 takes the
# mean of $R$ and not the sum, so it should be $g / NC$ in every row, whatever $X$ is.

# %%
G1 = derivation.s2_input_gradient(qkv, 1, x, r1[None])[0]
(N * C * G1).round(decimals=9).tolist()

# %% [markdown]
# ## S4, S5: the objective
#
# For $r_2$: $k = (4, -1)$, $v = (1, -2)$ and $s = -1$, so $g = (-3, 1)$. S4 multiplies the two
# gradients entry by entry. The mean of that is their dot product, $-36 + 4 = -32$, over a constant.

# %%
constant = C * (N * C) ** 2
round(constant * derivation.s5_objective(qkv, 1, x, r1[None], r2[None]).item(), 9)

# %% [markdown]
# ## S6, S7: its gradient
#
# The dot product is a product of two linear functions of $r_2$:
#
# $$g(r_1) \cdot g(r_2) = (a \cdot r_2)(c \cdot r_2),
# \quad a = W_k^T W_q \, g(r_1), \quad c = W_v^T 1.$$
#
# Here $a = (24, 16)$ and $c = (1, 3)$, so the factors are $32$ and $-1$. The product rule gives
# $32 \, c - a = (8, 80)$. Double autograd and the closed form should both agree.

# %%
literal = derivation.s7_literal(qkv, 1, x, r1[None], r2[None])
closed = reit_core.s7_gradient(qkv, 1, r1[None], r2[None], N)
for name, gradient in (("autograd", literal), ("closed form", closed)):
    print(name, (constant * gradient[0]).round(decimals=9).tolist())

# %% [markdown]
# ## The search
#
# A product of two linear functions is a saddle, whose valleys fall without end. So the real search
# centres $r_2$ and rescales it to the standard deviation $\sigma$ after each step. In two
# dimensions that would leave only two points, so the picture shows the steps without it.

# %%
a, c = Wk.T @ Wq @ (N * C * G1[0]), Wv.sum(0)
side = torch.linspace(-3, 3, 101)
grid = torch.stack(torch.meshgrid(side, side, indexing="xy"), dim=-1)
options = {"step_size": 0.125, "renormalize": False}
start = torch.tensor([[0.5, 2.5]])
path = [reit_core.search_partner(qkv, 1, r1[None], start, steps=n, **options) for n in range(26)]

figure, panel = panels(height=3.6)
levels = torch.linspace(-600, 600, 25)
image = panel.contourf(side, side, (grid @ a) * (grid @ c), levels, cmap="RdBu_r", extend="both")
panel.plot(*torch.cat(path).T, "o-", color="black", markersize=3, label="sign steps")
panel.plot(*start[0], "s", color=COLOURS[2], label="start")
panel.set(xlabel="first entry of r₂", ylabel="second entry of r₂", aspect="equal")
legend(figure)
figure.colorbar(image, label="g(r₁) · g(r₂)")
plt.show()

# %% [markdown]
# Neither $a$ nor $c$ depends on the image. So the searches of all layers can run together, as one
# batch, before the layers see the image, and they cost a small part of the forward pass.
