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
# # 7. Your own variant, and your own attack
#
# Suppose that you have an idea: put the token into the last block alone, and make it louder. This
# tutorial trains that beside the paper's two models, finds a gain, and then tries to break it.
#
# A *study* does the bookkeeping. It gives every method the same starting weights, batches and
# attacks, and stores each result. It reuses one only if the code that made it is unchanged.

# %% tags=["nbval-ignore-output"]
import tempfile

import matplotlib.pyplot as plt
import torch

import reit_core
from reit_audit import compare
from reit_audit.comparison import as_table
from reit_study import open_study, plots, verdicts

scratch = tempfile.TemporaryDirectory()  # name a folder of your own to keep the results
study = open_study("mine", profile="quick", device="cpu", out=scratch.name)

# %% [markdown]
# ## The variant
#
# A method is a function that changes a new model before it is trained. If you edit it and run the
# cell again, only its own model is trained anew.


# %% tags=["nbval-ignore-output"]
def loud_last_block(model):
    reit_core.entangle(model.backbone.blocks[-1], std=0.3)


variant = "loud last block"
study.add_method(variant, loud_last_block)
models = {label: study.train(method) for method, label in study.methods.items()}

# %% [markdown]
# First the paper's attack, Square, on 100 test digits. `compare` sets the models side by side, with
# each one's gain over the first in points.

# %% tags=["nbval-ignore-output"]
results = {
    label: {attack: study.attack(model, attack, 100) for attack in ("clean", "square")}
    for label, model in models.items()
}
as_table(compare(results)).iloc[:, :2]

# %% [markdown]
# ## The attack
#
# A gain here looks like a defence. But Square trusts each answer, and these models give another
# one each time. So write an attack that does not. An attack is a function from a model and images
# to images. This one climbs the loss by sign steps, and averages each gradient over several draws:
#
# $$x \leftarrow \mathrm{clip}(x + \alpha \, \mathrm{sign}(\sum_{\mathrm{draws}} \nabla_x L)).$$


# %%
def patient(model, images, labels, eps, steps=10, draws=4):
    x = images.clone()
    for _ in range(steps):
        x.requires_grad_()
        loss = sum(torch.nn.functional.cross_entropy(model(x), labels) for _ in range(draws))
        (gradient,) = torch.autograd.grad(loss, x)
        x = (x.detach() + eps / 4 * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
    return x


# %% [markdown]
# The study guards against the usual slips. Your images are checked against ε, and scored on draws
# that the attack never saw. Beside it runs `query_adaptive`, the adaptive black-box attack, which
# like Square sees only the outputs.

# %% tags=["nbval-ignore-output"]
for label, model in models.items():
    results[label]["query_adaptive"] = study.attack(model, "query_adaptive", 100)
    results[label]["patient"] = study.attack(model, patient, 100)

attacks = {
    "clean": "no attack",
    "square": "stock Square",
    "query_adaptive": "adaptive black-box attack",
    "patient": "your attack (patient)",
}
figure, panel = plots.panels(height=3.0)
series = {label: [verdicts.accuracy(results[label][a]) for a in attacks] for label in models}
plots.dots(panel, list(attacks.values()), series)
panel.set(xlabel="accuracy on 100 test digits (%), with 95% intervals")
plots.legend(figure)
plt.show()


# %% tags=["nbval-ignore-output"]
def gain(attack):
    return verdicts.gain([results[variant][attack]], [results["vanilla"][attack]])


for attack, name in attacks.items():
    print(f"{name:<28}{gain(attack):+.1f} points over vanilla")

under_square, left = gain("square"), gain("query_adaptive")
if under_square.standing == "behind":
    print(f"Under Square, {variant} is less accurate than vanilla.")
elif under_square.standing == "unclear":
    print("Under Square, the difference from vanilla is not statistically significant.")
elif left.value < under_square.value / 2:
    print(f"Most of the gain of {variant} under Square was a failure of that attack.")
else:
    print(f"Half or more of the gain of {variant} survives the adaptive black-box attack.")

# %% [markdown]
# This is one seed and 100 digits, so treat it as a rehearsal. For three seeds, verdicts and a
# report, put the function in a file:
#
#     reit reproduce table_s1 --set methods=vanilla,reit,idea.py:loud_last_block
#
# `docs/reproducing.md` has the details, and a notebook of your own that runs the whole audit.
