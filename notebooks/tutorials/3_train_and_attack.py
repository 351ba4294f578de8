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
# # 3. Train and attack
#
# Adversarial training minimises the loss at the worst point near each image:
#
# $$\min_w \; E \, \max_{\|\delta\|_\infty \le \varepsilon} \; L(f_w(x + \delta), y).$$
#
# We train three tiny models on the bundled digits: one on clean images (*natural*), one
# adversarially (*vanilla*), and one adversarially with ReiT's tokens. The digits have 17 grey
# levels, and $\varepsilon$ is two steps between them, or 2/16.

# %%
import matplotlib.pyplot as plt
import torch

import reit_audit
import reit_core
from reit_study import load_data, plots, verdicts

digits = load_data("digits")
eps = 2 / 16
recipe = {"optimizer": "muon", "lr": 0.01, "schedule": "linear", "epochs": 12, "batch_size": 128}
recipe |= {"eps": eps, "eps_ramp": (0.1, 0.4), "crop_padding": 0, "flip": False}

models = {}
for name, trainer in {"natural": "natural", "vanilla": "fgsm_rs", "ReiT": "fgsm_rs"}.items():
    torch.manual_seed(0)
    model = reit_core.build_classifier("vit_micro", 10, image_size=8, statistics=digits.statistics)
    models[name] = reit_core.entangle(model) if name == "ReiT" else model
    reit_core.train(
        model,
        digits.train,
        digits.validation,
        trainer=trainer,
        device="cpu",
        progress=False,
        **recipe,
    )

# %% [markdown]
# The attacker climbs the same loss by sign steps. EoT ("expectation over transformation") averages
# each gradient over draws of the tokens:
#
# $$\delta \leftarrow \mathrm{clip}(\delta + \alpha \, \mathrm{sign}(E_r \nabla_x L)).$$

# %%
attacks = {"clean": "clean", "eot_pgd20": "EoT PGD-20"}
results = {
    name: reit_audit.evaluate(
        model, digits.test, attacks=list(attacks), eps=eps, keep_images=True, progress=False
    )
    for name, model in models.items()
}
figure, panel = plots.panels(height=2.2)
series = {
    label: [verdicts.accuracy(r[attack]) for r in results.values()]
    for attack, label in attacks.items()
}
plots.dots(panel, list(models), series)
panel.set(xlabel=f"accuracy on {len(digits.test)} test digits (%), with 95% intervals")
plots.legend(figure)
plt.show()

# %% [markdown]
# Adversarial training matters a great deal. Against an attacker who has gradients, the tokens
# matter little.

# %% tags=["nbval-ignore-output"]
robust = {name: 100 * result["eot_pgd20"].accuracy for name, result in results.items()}
from_training = robust["vanilla"] - robust["natural"]
from_tokens = robust["ReiT"] - robust["vanilla"]
print(f"Under EoT PGD-20, adversarial training adds {from_training:+.1f} points.")
print(f"The tokens add {from_tokens:+.1f}.")
assert from_training > 10 and abs(from_tokens) < 5  # or the sentence above is wrong

# %% [markdown]
# ## What the attack does to a digit
#
# These are the first digits that ReiT gets right on every draw when they are clean, and on no draw
# after the attack. In the middle row, red is more ink and blue is less.

# %%
clean, attacked = results["ReiT"].values()
broken = ((clean.outcomes == 1) & (attacked.outcomes == 0)).nonzero()[0][:8]
predicted = models["ReiT"](attacked.adversarial).argmax(1)
figure, axes = plots.panels(8, 3, height=3.3, subplot_kw={"xticks": [], "yticks": []})
for (top, middle, bottom), row in zip(axes.T, broken, strict=True):
    before, after = clean.adversarial[row, 0], attacked.adversarial[row, 0]
    top.imshow(before, cmap="gray_r", vmin=0, vmax=1)
    middle.imshow(after - before, cmap="RdBu_r", vmin=-eps, vmax=eps)
    bottom.imshow(after, cmap="gray_r", vmin=0, vmax=1)
    top.set(title=f"true {digits.test.labels[row]}")
    bottom.set(xlabel=f"read as {predicted[row]}")
for panel, title in zip(axes[:, 0], ("clean", "change", "attacked"), strict=True):
    panel.set(ylabel=title)
plt.show()
