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
# # Ablations: which parts of ReiT matter?
#
# ReiT has two ideas. It adds a random token of standard deviation $\sigma$ to each attention layer.
# And at inference it *searches* for a second token, $r_2$, whose gradient opposes that of the
# first, $r_1$, and uses one of the two by a coin. This notebook changes one thing at a time, to see
# what each contributes.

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
eps = ...
retrained_stds = ...
sweep_images = ...
query_sweep_images = ...

# %%
from reit_study import open_study

study = open_study("ablations", globals())
settings, report = study.settings, study.report

# %%
study.introduce(
    paper="The supplement, on a pretrained DeiT-T, has no ablation. Its method is σ = 0.1 with a "
    "search for r₂, and the authors' code takes ten sign steps for that search."
)

# %%
from reit_audit.auditing.sentences import NAMES, clauses
from reit_audit.results import AHEAD, BEHIND
from reit_study import plots, verdicts, wording

# %% [markdown]
# ## The variants
#
# Training uses one token and no search, so only $\sigma$ can change what a model learns. These
# variants are **trained** anew.

# %%
default = study.train("reit")
retrained = {"σ = 0 (vanilla)": study.train("vanilla")}
for value in settings.retrained_stds:
    retrained[f"σ = {value:g}, retrained"] = study.train("reit", std=value)

# %% [markdown]
# The others run the default's weights in another way at **inference**. The variant "r₁ only" has no
# search at all. The last is what the authors' released code does: it adds the token itself, where
# the supplement adds the token's term $R$.

# %%
variants = {"default": default, **retrained}
for value in settings.retrained_stds:
    variants[f"σ = {value:g}"] = default.at_inference(std=value)
variants |= {
    "1 search step": default.at_inference(steps=1),
    "3 search steps": default.at_inference(steps=3),
    "30 search steps": default.at_inference(steps=30),
    "Adam": default.at_inference(optimizer="adam"),
    "no rescaling": default.at_inference(renormalize=False),
    "r₁ only": default.at_inference(mode="single"),
    "adding the token itself": default.at_inference(inference="token"),
}

# %% [markdown]
# ## The attacks
#
# Each variant is attacked with EoT PGD-20, a white-box attack that follows the gradient. But noise
# helps most against attacks that see only the outputs, so we also run the `audit` notebook's
# adaptive black-box attack (`query_adaptive`).

# %%
attacks = {
    "clean": ("clean", settings.sweep_images),
    "EoT PGD-20": ("eot_pgd20", settings.sweep_images),
}
if settings.count("query_sweep_images"):
    attacks["adaptive black-box"] = ("query_adaptive", settings.count("query_sweep_images"))
else:
    report.note("query_sweep_images is none, so this run leaves out the adaptive black-box attack.")

results = {
    label: {column: study.attack(model, *attack) for column, attack in attacks.items()}
    for label, model in variants.items()
}

# %% [markdown]
# ## What changes
#
# Each variant is compared with the default image by image. A retrained one may also differ by the
# luck of its training. Its interval does not allow for that: it is about these two trained models.


# %%
def change_in(label, column):
    ours, base = results[label][column], results["default"][column]
    return None if label == "default" else verdicts.gain([ours], [base])


changed = dict.fromkeys(variants, "inference") | dict.fromkeys(retrained, "training")
rows = [
    {"variant": label, "changes": "nothing" if label == "default" else changed[label]}
    | {column: verdicts.accuracy(results[label][column]) for column in attacks}
    | {f"{column}_change": change_in(label, column) for column in attacks}
    for label in variants
]
sizes = ", ".join(f"{len(run.correct):,} ({column})" for column, run in results["default"].items())
report.table(
    "ablations",
    rows,
    f"Measured accuracy in percent of ReiT's variants at {wording.radius(settings.eps)}, and the "
    "change from the default in points, for one training seed.",
    {f"{column}_change": "+.1f" for column in attacks},
    images=sizes,
)

# %%
others = rows[1:]
figure, axes = plots.panels(len(attacks), height=3.8, sharey=True)
for panel, column in zip(axes, attacks, strict=True):
    changes = [row[f"{column}_change"] for row in others]
    plots.dots(panel, [row["variant"] for row in others], {column: changes}, first=1)
    panel.axvline(0, color="0.3", linewidth=0.8)
    panel.set(title=column, xlabel="change (points)")
plots.group_rows(axes, [row["changes"] for row in others])
report.figure(
    "ablations",
    figure,
    "What each variant changes from the default ReiT, with paired 95% intervals. A bar that "
    "crosses 0 is not statistically significant.",
    images=sizes,
)

# %% [markdown]
# ## Does the search add anything?
#
# The search is the paper's main addition at inference, and the subject of its equations S1 to S7.
# The test is the default against the same weights with $r_1$ alone.

# %%
attackers = {"EoT PGD-20": "EoT PGD-20", "adaptive black-box": NAMES["query_adaptive"]}
search = {
    column: verdicts.judge(
        [results["default"][column]],
        [results["r₁ only"][column]],
        clean=[results["default"]["clean"]],
        classes=study.classes,
        same_weights=True,
    )
    for column in attacks
    if column != "clean"
}
report.table(
    "ablations_search",
    [
        {"under": attackers[column], "images": len(results["default"][column].correct)}
        | {"gain": verdict.gain, "verdict": str(verdict)}
        for column, verdict in search.items()
    ],
    "Accuracy with the search minus that with r₁ alone, in points, on the same weights.",
    {"gain": "+.1f"},
)
report.note(verdicts.limits(search.values()))
for column, verdict in search.items():
    claim = f"On these weights, the search for r₂ raises accuracy under {attackers[column]}"
    report.verdict(claim, verdict.word, verdict.evidence)

# %% [markdown]
# ## Conclusion
#
# The table makes many comparisons, and one in twenty may look significant by chance. Confirm a
# single result before you rely on it.

# %%
added = [f"{wording.points(search[column].gain)} under {attackers[column]}" for column in search]
answer = [f"The search changes accuracy by {wording.listed(added)}."]
where = {"clean": "on clean images"} | {column: f"under {attackers[column]}" for column in search}
words = {AHEAD: "is significantly better", BEHIND: "is significantly worse"}
for row in others:
    standings = {place: row[f"{column}_change"].standing for column, place in where.items()}
    if found := {place: words[each] for place, each in standings.items() if each in words}:
        answer.append(f"The variant “{row['variant']}” {clauses(found)}.")
other = "other " * (len(answer) > 1)
answer.append(f"No {other}change from the default is statistically significant.")
report.answer(" ".join(answer))

# %%
study.finish()
