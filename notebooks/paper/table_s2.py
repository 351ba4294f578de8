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
# # Table S2: how many operations does ReiT add?
#
# At inference, ReiT sends a random token through each attention layer, and searches for a second
# token that opposes it. This notebook counts what that costs: first as the paper seems to, and then
# in full. It needs no data and no training, so every profile counts the paper's own models.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

profile = "cpu"  # quick, cpu, pretrained, deit or paper
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # allow a long run for what is not shipped
fresh = False  # compute everything anew

# %%
from reit_study import open_study

study = open_study("table_s2", globals())
report = study.report
report.opening(
    paper="ReiT adds between 0.12% and 2.24% to the operations of ViT, DeiT and Swin, in their "
    "tiny and small sizes, at 32 and 224 px.",
    here="The same architectures from timm, at the same sizes. A count does not depend on weights.",
)

# %%
from contextlib import ExitStack

import torch
from timm.models.swin_transformer import WindowAttention
from torch import nn

from reit_core import build_classifier, entangle, token_mode
from reit_core.method.derivation import searching_literally
from reit_core.method.entangle import entangled_layers
from reit_study import full_count, matrix_count, plots, reported

about = {
    "profile": study.settings.profile,
    "data": "one image",
    "model": "the paper's six backbones",
}

# %% [markdown]
# ## The paper's count
#
# The supplement does not say how it counts. **We inferred this rule from the table itself.** So
# agreement shows that the table fits the models, and not that this is the authors' rule. It counts:
#
# - the multiply-adds of each linear and convolution layer, without biases;
# - 4 for each element of a LayerNorm;
# - in Swin only, $3N - 1$ for each softmax row of length $N$;
# - for ReiT, one more `qkv` projection, $3C^2$, for each token drawn.


# %%
def paper_count(model, image):
    total = 0
    entangled = entangled_layers(model)

    def count(module, inputs, output):
        nonlocal total
        if isinstance(module, nn.Linear | nn.Conv2d):
            total += output.numel() * module.weight[0].numel()
        elif isinstance(module, nn.LayerNorm):
            total += 4 * output.numel()
        elif isinstance(module, WindowAttention):
            windows, tokens, _ = inputs[0].shape
            total += windows * module.num_heads * tokens * (3 * tokens - 1)  # softmax
        if module in entangled:
            matrices = module.sampler.projections(module).matrices  # each token passes them all
            total += len(inputs[0]) * sum(matrix.numel() for matrix in matrices)

    with ExitStack() as hooks, torch.no_grad(), token_mode(model, "off"):
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(count))
        model(image[None])
    return total


# %% [markdown]
# Each model is built without weights, on torch's meta device. We pass one image through it under
# this rule, and under a counter of every product, which the next section uses.


# %%
def operation_counts(device, backbone, size, classes):
    """Billions of operations for one image. They do not depend on the device or the weights."""
    with torch.device("meta"):  # shapes are enough
        model = build_classifier(backbone, classes, image_size=size).eval()
        image = torch.zeros(3, size, size)
    counts = {"vanilla": paper_count(model, image), "full_vanilla": full_count(model, image)}
    entangle(model, seed=0)
    counts |= {"reit": paper_count(model, image), "closed_form": full_count(model, image)}
    # Every literal step costs the same, so the default ten follow from none and one.
    literal = []
    for steps in (0, 1):
        with searching_literally(entangle(model, steps=steps)):
            literal.append(matrix_count(model, image))
    counts["literal"] = literal[0] + 10 * (literal[1] - literal[0])
    return {key: count / 1e9 for key, count in counts.items()}


inputs = {"CIFAR-10/100": (32, 10), "ImageNet(te)": (224, 1000)}
columns = {
    "ViT-S/DeiT-S": "deit_s",
    "ViT-T/DeiT-T": "deit_t",
    "Swin-S": "swin_s",
    "Swin-T": "swin_t",
}
counts = {
    (name, column): study.measure(operation_counts, backbone=short, size=size, classes=classes)
    for name, (size, classes) in inputs.items()
    for column, short in columns.items()
}

# %%
paper = reported("table_s2")["counts"]
quantities = {"vanilla": ("vanilla (G)", 4), "reit": ("ReiT (G)", 4), "extra": ("extra (%)", 2)}
rows = []
for (name, column), count in counts.items():
    values = count | {"extra": 100 * (count["reit"] / count["vanilla"] - 1)}
    for key, (quantity, decimals) in quantities.items():
        ours, theirs = round(values[key], decimals), paper[name][column][key]
        row = {"input": name, "backbone": column, "quantity": quantity}
        rows.append(row | {"measured": ours, "reported": theirs, "equal": ours == theirs})

# %%
report.table(
    "table_s2",
    rows,
    "Billions of operations (G) for one image, by a rule inferred from Table S2, and as reported.",
    {"measured": "g", "reported": "g"},
    **about,
)
equal = sum(row["equal"] for row in rows)
report.verdict(
    "Table S2's entries follow from the models, by a rule that we inferred",
    "supported" if equal == len(rows) else "contradicted",
    f"{equal} of {len(rows)} are equal to the last digit.",
)

# %% [markdown]
# ## The full count
#
# That rule leaves out the attention products, the product that forms the token's term $R$, and the
# whole search. Here every matrix product counts, with the search done in two ways:
#
# - The *literal* search follows equations S1–S7, and runs double autograd on the activations.
# - Our *closed form* needs only the weights. We count it for every token, as a GPU runs it.

# %%
rows = [
    {
        "input": name,
        "backbone": column,
        "vanilla_(G)": count["full_vanilla"],
        "closed_form_(G)": count["closed_form"],
        "literal_(G)": count["literal"],
        "paper's_count_(+%)": 100 * (count["reit"] / count["vanilla"] - 1),
        "closed_form_(+%)": 100 * (count["closed_form"] / count["full_vanilla"] - 1),
        "literal_(+%)": 100 * (count["literal"] / count["full_vanilla"] - 1),
    }
    for (name, column), count in counts.items()
]
formats = dict.fromkeys(rows[0], ".4f") | {"literal_(G)": ".2f", "literal_(+%)": ",.0f"}
formats |= {"paper's_count_(+%)": ".2f", "closed_form_(+%)": ".2f"}
report.table(
    "table_s2_full",
    rows,
    "All multiply-adds for one image, in billions (G), and ReiT's extra over vanilla in percent.",
    formats,
    **about,
)

# %%
figure, panel = plots.panels(height=3.2)
for series, key in enumerate(("paper's_count_(+%)", "closed_form_(+%)", "literal_(+%)")):
    label = key.removesuffix("_(+%)").replace("_", " ")
    panel.plot([row[key] for row in rows], range(len(rows)), plots.MARKERS[series], label=label)
panel.set_yticks(range(len(rows)), [f"{row['backbone']}, {row['input']}" for row in rows])
panel.set(xscale="log", xlabel="extra operations over vanilla (%)", ylim=(len(rows) - 0.5, -0.5))
plots.legend(figure)
report.figure(
    "table_s2",
    figure,
    "ReiT's extra operations: as Table S2 counts them, which leaves out the search for r₂, and in "
    "full, with that search in closed form or done literally.",
    **about,
)

# %% [markdown]
# ## Conclusion
#
# The limit of a tenth, below, is our own reading of a small cost. Operations are also not seconds:
# small products run slower than large ones. The `cost` notebook uses a clock.

# %%
closed, literal = ([row[key] for row in rows] for key in ("closed_form_(+%)", "literal_(+%)"))
searches = ("in closed form", closed, ".1f"), ("as S1–S7 write it", literal, ",.0f")
for search, extra, spec in searches:
    report.verdict(
        f"With the search {search}, ReiT adds under a tenth to the operations",
        "supported" if max(extra) < 10 else "contradicted",
        f"It adds {min(extra):{spec}}% to {max(extra):{spec}}%.",
    )
report.answer(
    f"One counting rule gives {equal} of the table's {3 * len(counts)} entries, but it leaves out "
    f"the search. With the search as the supplement writes it, ReiT adds {min(literal):,.0f}% to "
    f"{max(literal):,.0f}%. With our closed form it adds {min(closed):.1f}% to {max(closed):.1f}%."
)

# %%
study.finish()
