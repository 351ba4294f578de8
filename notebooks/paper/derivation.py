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
# # Equations S1 to S7: is the search for r₂ right, and what does it find?
#
# ReiT draws a random token $r$, passes it through an attention layer's own `qkv`, and adds to each
# head
#
# $$R(X, r)[n] = (q(x_n) \cdot k(r)) \, v(r).$$
#
# At inference it draws two tokens, and moves $r_2$ until its input gradient opposes that of $r_1$.
# The supplement derives the gradient for this search in seven equations. This notebook computes
# each as written, by autograd, and holds it against a closed form. The layer has $N$ tokens (the
# supplement's $d$) of width $C$ (its $n$ and $m$), and $H$ heads.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

# Shipped results are plotted. "quick" computes on bundled digits, in a minute or two.
profile = "cpu"  # quick, cpu, pretrained, deit or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # allow a long run for what is not shipped
fresh = False  # compute everything anew
# ... keeps the profile's value. Any other setting may be added here.
seeds = ...

# %%
from reit_study import open_study

study = open_study("derivation", globals())
settings, report = study.settings, study.report

# %%
study.introduce(
    paper="The supplement derives the gradient of the search in equations S1 to S7, and finds that "
    "it does not depend on the image. It gives no numbers for them."
)

# %%
from itertools import product

import numpy as np
import torch

from reit_core import entangled_term, s7_gradient, search_partner
from reit_core.method import derivation as literal
from reit_core.method.entangle import entangled_layers
from reit_study import plots, show

torch.manual_seed(0)
N, C, H = 5, 12, 3
qkv = torch.nn.Linear(C, 3 * C, dtype=torch.float64)
x, other_x = torch.randn(2, 1, N, C, dtype=torch.float64)
r1, r2 = 0.1 * torch.randn(2, 1, C, dtype=torch.float64)
checks = []


def check(claim, ours, expected, tolerance=1e-10):
    """By relative error: S7 is so small that any absolute tolerance would pass on zeros."""
    error = ((ours - expected).norm() / expected.norm()).item()
    checks.append({"check": claim, "relative_error": error, "tolerance": tolerance})
    print(f"{claim}: {error:.0e}")


# %% [markdown]
# ## S1–S3: the input gradient of the term
#
# S1 averages the derivative of every entry of $R$ with respect to one entry of $X$. S2 collects
# these for $r_1$, and S3 for $r_2$:
#
# $$G(r)[s, t] = \frac{1}{NC} \sum_{i, j} \frac{\partial R[i, j]}{\partial X[s, t]}.$$

# %%
entries = [literal.s1_entry(qkv, H, x, r1, s, t) for s, t in product(range(N), range(C))]
G1 = literal.s2_input_gradient(qkv, H, x, r1)
check("S1, entry by entry, is S2", torch.stack(entries).view(1, N, C), G1)

# %% [markdown]
# $R$ is affine in $X$, because only $q$ sees the input. So every row of $G$ is the same vector, and
# $X$ drops out. With $s_h(r)$ the sum of the entries of $v_h(r)$, each row is $g(r) / (NC)$:
#
# $$g(r) = \sum_h s_h(r) \, W_{q,h}^T \, k_h(r).$$


# %%
def g(r):
    _, k, v = qkv(r).view(-1, 3, H, C // H).unbind(1)
    return (v.sum(-1, keepdim=True) * k).flatten(1) @ qkv.weight[:C]


check("each row of S2 is g(r₁) / NC", (g(r1) / (N * C)).expand(1, N, C), G1)
G2 = literal.s3_input_gradient(qkv, H, x, r2)
check("each row of S3 is g(r₂) / NC", (g(r2) / (N * C)).expand(1, N, C), G2)

# %% [markdown]
# ## S4, S5: the objective
#
# S4 multiplies the two gradients entry by entry, $f = G(r_1) \odot G(r_2)$, and S5 minimises that
# over $r_2$. A matrix has no minimum, but S6 goes on to average it, and the average is a dot
# product:
#
# $$\mathrm{mean}(f) = \frac{g(r_1) \cdot g(r_2)}{C \, (NC)^2}.$$

# %%
constant = 1 / (C * (N * C) ** 2)
f = literal.s4_product(qkv, H, x, r1, r2)
check("each row of S4 is g(r₁) g(r₂) / (NC)²", (g(r1) * g(r2) / (N * C) ** 2).expand(1, N, C), f)
objective = literal.s5_objective(qkv, H, x, r1, r2)
check("S5 is a dot product", constant * (g(r1) * g(r2)).sum(1), objective)

# %% [markdown]
# ## S6, S7: its gradient
#
# S6 differentiates by one entry of $r_2$, and S7 collects the entries. Put
# $u_h = W_{q,h} \, g(r_1)$ and $p_h(r) = u_h \cdot k_h(r)$. Then
# $g(r_1) \cdot g(r_2) = \sum_h p_h(r_2) \, s_h(r_2)$. Both factors are affine in $r_2$, with slopes
# $a_h = W_{k,h}^T u_h$ and $c_h = W_{v,h}^T 1$, so the product rule gives
#
# $$\mathrm{S7} = \frac{1}{C \, (NC)^2} \sum_h (p_h(r_2) \, c_h + s_h(r_2) \, a_h).$$
#
# This needs no image and no autograd, so it is far cheaper than the search as written. The `cost`
# notebook measures how much time ReiT still adds.

# %%
S7 = literal.s7_literal(qkv, H, x, r1, r2)
entries = [literal.s6_entry(qkv, H, x, r1, r2, k) for k in range(C)]
check("S6, entry by entry, is S7", torch.stack(entries, dim=1), S7)
check("the closed form is S7", s7_gradient(qkv, H, r1, r2, N), S7)

nudges = 1e-4 * torch.eye(C, dtype=torch.float64)
slopes = [
    literal.s5_objective(qkv, H, x, r1, r2 + nudge)
    - literal.s5_objective(qkv, H, x, r1, r2 - nudge)
    for nudge in nudges
]
check("finite differences give S7", torch.stack(slopes, dim=1) / 2e-4, S7, tolerance=1e-7)
searched = literal.literal_search(qkv, H, x, r1, r2)
check("both searches end at the same r₂", search_partner(qkv, H, r1, r2), searched)
check("S7 is the same for another X", literal.s7_literal(qkv, H, 100 * other_x, r1, r2), S7)

# %% [markdown]
# ## All the checks

# %%
report.table(
    "derivation",
    checks,
    f"Each of S1–S7 by autograd against its closed form, in float64, on a layer of {N} tokens, "
    f"width {C} and {H} heads. These are computed on every run.",
    {"relative_error": ".0e", "tolerance": ".0e"},
    profile=settings.profile,
    data="random inputs",
    model="one random layer",
)
claims = {
    "Equations S1–S7 agree with the closed form": checks[:-1],
    "The search's gradient (S7) does not depend on the image": checks[-1:],
}
for claim, rows in claims.items():
    holds = all(row["relative_error"] <= row["tolerance"] for row in rows)
    worst = max(row["relative_error"] for row in rows)
    evidence = f"The largest relative error is {show(worst, '.0e')}."
    report.verdict(claim, "supported" if holds else "contradicted", evidence)

# %% [markdown]
# ## The search, on trained weights
#
# Each step moves $r_2$ against the sign of S7, or by Adam as the supplement suggests, and then puts
# it back on the sphere of centred tokens with standard deviation $\sigma$. On that sphere the
# objective is a quadratic whose true minimum can be computed, which gives a yardstick.
#
# S5 is a dot product and not a cosine. It rewards a *large* gradient as well as an opposite one, so
# the search also makes the term grow.


# %%
def search_curves(model, images, most_steps):
    """By optimiser and step, each quantity's value for every layer and image."""
    layers, seen = entangled_layers(model), []
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:64].detach()))
    model(images[:64])
    quantities = {}
    for layer, x in zip(layers, seen, strict=True):
        qkv, heads, tokens = layer.qkv, layer.num_heads, layer.sampler.settings
        r1, start = tokens.std * torch.randn(2, len(x), x.shape[-1], device=x.device)
        scale = x.shape[1] * x.shape[2]
        g1 = scale * literal.s2_input_gradient(qkv, heads, x, r1)[:, 0]
        least = literal.true_minimum(qkv, heads, r1, std=tokens.std)
        size1 = entangled_term(qkv, heads, x, r1).norm(dim=(1, 2))
        for optimizer, steps in product(("sign", "adam"), range(most_steps + 1)):
            options = {"std": tokens.std, "step_size": tokens.step_size, "optimizer": optimizer}
            r2 = search_partner(qkv, heads, r1, start, steps=steps, **options)
            g2 = scale * literal.s3_input_gradient(qkv, heads, x, r2)[:, 0]
            size2 = entangled_term(qkv, heads, x, r2).norm(dim=(1, 2))
            values = [
                (g1 * g2).sum(1) / least.abs(),
                torch.cosine_similarity(g1, g2),
                size2 / size1,
            ]
            quantities.setdefault((optimizer, steps), []).append(torch.stack(values).detach())
    quartiles = torch.tensor([0.5, 0.25, 0.75])
    curves = {"sign": [], "adam": []}
    for (optimizer, _), values in quantities.items():
        curves[optimizer].append(torch.cat(values, 1).cpu().quantile(quartiles, dim=1).T.tolist())
    return curves


most_steps = max(30, settings.search_steps)
curves = study.measure(search_curves, study.train("reit"), most_steps=most_steps)

# %%
titles = ["objective / |true minimum|", "cosine of g(r₁) and g(r₂)", "‖R(X, r₂)‖ / ‖R(X, r₁)‖"]
figure, axes = plots.panels(3)
for index, (panel, title) in enumerate(zip(axes, titles, strict=True)):
    for series, (name, label) in enumerate({"sign": "sign steps", "adam": "Adam"}.items()):
        values = np.array(curves[name])[:, index]
        plots.curve(panel, range(most_steps + 1), values, label, series, markevery=5)
    panel.axvline(settings.search_steps, color="0.5", linewidth=0.8, linestyle=":")
    panel.set(xlabel="step", ylabel=title)
axes[0].axhline(-1, color="0.2", linewidth=0.8, linestyle="--", label="true minimum")
plots.legend(figure)
reached, cosine, growth = np.array(curves["sign"])[settings.search_steps, :, 0]
report.figure(
    "derivation_search",
    figure,
    "The search for r₂ on trained weights, step by step: its objective, how far r₂'s gradient has "
    "turned against r₁'s, and the size of its term. Lines and bands are medians and quartiles over "
    "layers and tokens. The dotted line is where ReiT stops.",
    images="up to 64 from the validation split",
)

# %% [markdown]
# ## Conclusion
#
# The search works on the token's own term, which is a small part of the model. Whether that
# troubles an attacker is the question of the `audit` and `ablations` notebooks.

# %%
passed = sum(row["relative_error"] <= row["tolerance"] for row in checks)
report.answer(
    f"{passed} of {len(checks)} numeric checks of S1–S7 pass. On trained weights, "
    f"{settings.search_steps} sign steps lower the objective {-reached:.0%} of the way from 0 to "
    f"its true minimum. The two tokens' gradients then have a cosine of {show(cosine, '.2f')}, and "
    f"the term is {growth:.1f} times as large."
)

# %%
study.finish()
