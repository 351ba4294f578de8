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
# # Is ReiT better than the cheaper defences of its kind?
#
# ReiT changes a model's attention layers, and needs a training of its own. Other published defences
# against query attacks go round a finished model, and take a few lines. This notebook puts five of
# them round **vanilla** (adversarial training without tokens), and gives them all the same
# attackers as ReiT.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

# As it stands, this redraws our records in seconds. Under "cpu", changing any setting
# downloads CIFAR-10 and starts a long run. "quick" runs on bundled digits in a minute or two.
profile = "cpu"  # quick, cpu, pretrained, deit or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# ... keeps the profile's value. Any other setting may be added here.
eps = ...
audit_images = ...
defence_queries = ...
defence_steps = ...
defence_draws = ...

# %%
from reit_study import open_study

study = open_study("defences", globals())
settings, report = study.settings, study.report

# %%
study.introduce(paper="Table S1 compares ReiT with vanilla, and with no other defence.")

# %%
from functools import partial

from reit_audit.auditing.sentences import Contest
from reit_audit.defences import disagreement, match_strength
from reit_study import plots, verdicts, wording
from reit_study.experiments.defended import defended

# %% [markdown]
# ## The defences, at equal cost
#
# | defence | what it does | its strength is |
# |---|---|---|
# | pixel noise (Qin et al., 2021) | adds Gaussian noise to the image | the deviation |
# | feature noise (Nguyen et al., 2024) | adds it to each block's output | the deviation |
# | resize and pad (Xie et al., 2018) | shrinks and shifts at random | the largest share cut off |
# | logit noise | adds Gaussian noise to the outputs | the deviation |
# | AAA (Chen et al., 2022) | makes a falling score seem to rise | the period of its mirroring |
#
# More noise confuses an attacker more, and also changes more answers on clean images. So we give
# each random defence the largest strength at which two draws disagree no more often than two of
# ReiT's do, on validation images. AAA changes no answer, and keeps its published strength.


# %%
def equal_cost(vanilla, reit, images, name, strongest):
    """The strength at which the defence's draws disagree as often as ReiT's, and both rates."""
    defence, cost = partial(defended, vanilla, name), partial(disagreement, images=images)
    wanted = cost(reit)
    strength = match_strength(defence, cost, wanted, between=(strongest / 10_000, strongest))
    return {"strength": strength, "cost": cost(defence(strength)), "reit": wanted}


vanilla, reit = study.train("vanilla"), study.train("reit")
strongest = {"pixel noise": 1, "feature noise": 10, "resize and pad": 0.5, "logit noise": 10}
matched = {
    name: study.measure(equal_cost, vanilla, reit, name=name, strongest=limit)
    for name, limit in strongest.items()
}
matched["AAA"] = {"strength": 4, "cost": 0}
models = {"vanilla": vanilla, "ReiT": reit}
for name, match in matched.items():
    models[name] = vanilla.at_inference(defence=(name, match["strength"]))

# %% [markdown]
# ## The attackers
#
# They are those of the `audit` notebook, with smaller budgets. *Stock Square* is the paper's query
# attack, which sees only the outputs. The *adaptive query attack* sees no more, but allows for
# noise and for misleading scores. The attacker *with the weights* also follows gradients, and takes
# the worst of everything that was run. AAA turns the gradient round as well, so against it they
# also attack the vanilla model inside it.

# %%
attackers = {
    "square": "stock Square",
    "query_adaptive": "adaptive queries",
    "adaptive": "with the weights",
}
queries, steps = {"n_queries": settings.defence_queries}, {"steps": settings.defence_steps}
budgets = {
    "square": queries,
    "query_adaptive": queries,
    "eot_apgd": steps | {"draws": settings.defence_draws},
    "mean_field": steps | queries,
}
results = {}
for name, model in models.items():
    given = {"settings": budgets}
    if name == "AAA":
        given = {"settings": budgets | {"transfer": steps}, "surrogates": [vanilla]}
    found = study.audit(model, settings.audit_images, ["clean", *attackers], **given)
    results[name] = {attack: [result] for attack, result in found.items()}

# %%
costs = {"vanilla": 0, "ReiT": matched["pixel noise"]["reit"]}
costs |= {name: match["cost"] for name, match in matched.items()}
columns = {"clean": "clean"} | attackers
images = f"{len(results['ReiT']['clean'][0].correct):,}"
report.table(
    "defences",
    [
        {"model": name, "strength": matched.get(name, {}).get("strength")}
        | {"draws_disagree": 100.0 * costs[name]}
        | {label: verdicts.accuracy(*results[name][attack]) for attack, label in columns.items()}
        for name in models
    ],
    f"Measured accuracy in percent at {wording.radius(settings.eps)}, with 95% intervals, and the "
    "percentage of clean validation images on which two draws disagree. Each query search has "
    f"{settings.defence_queries:,} queries, and each gradient search {settings.defence_steps} "
    f"steps of {settings.defence_draws} draws.",
    {"strength": ".3f"},
    images=images,
)

# %% [markdown]
# The audit checks its own attacks, and any warning follows. One check is that gradients do at least
# as well as queries. It is expected to fail on AAA, whose own gradient points the wrong way.

# %%
for name, found in results.items():
    for message in found["adaptive"][0].warnings:
        report.note(f"{name}: {message}")

# %% [markdown]
# ## What each defence gains
#
# A *gain* is a model's accuracy minus vanilla's on the same images, in points. The five defences
# have vanilla's own weights. ReiT is another training, so its intervals are wider: they allow for
# the luck of a training as well.

# %%
over_vanilla = {
    name: Contest(name, results[name], results["vanilla"]) for name in models if name != "vanilla"
}
figure, axes = plots.panels(len(attackers), sharex=True, sharey=True)
for panel, (attack, label) in zip(axes, attackers.items(), strict=True):
    gains = [contest.gain(attack) for contest in over_vanilla.values()]
    plots.dots(panel, list(over_vanilla), {label: gains}, first=1)
    panel.axvline(0, color="0.3", linewidth=0.8)
    panel.set(title=label, xlabel="gain over vanilla (points)")
report.figure(
    "defences",
    figure,
    "Each defence's gain over vanilla under three attackers, with paired 95% intervals. A gain "
    "that comes from robustness stays as the attacker gets stronger, from left to right.",
    images=images,
)

# %% [markdown]
# ## Where ReiT stands
#
# A positive number means that ReiT is the more accurate. A lead on clean images comes from the two
# trainings as much as from the defences, and carries over into the other columns. This is one
# training seed, and the table makes many comparisons, so take a narrow lead as one to follow up.

# %%
against = {name: Contest("ReiT", results["ReiT"], results[name]) for name in matched}
report.table(
    "defences_leads",
    [
        {"defence": name} | {label: contest.gain(attack) for attack, label in columns.items()}
        for name, contest in against.items()
    ],
    "ReiT's accuracy minus that of each defence, in points. The 95% intervals are paired over "
    "images, and are about these trained models.",
    dict.fromkeys(columns.values(), "+.1f"),
    images=images,
)


# %%
def standing(attack):
    """Which defences ReiT beats by the whole interval, which beat it, and which are level."""
    groups = {"is ahead of": [], "is behind": [], "cannot be told from": []}
    ahead, behind, level = groups.values()
    for name, contest in against.items():
        lead = contest.gain(attack)
        (ahead if lead.low > 0 else behind if lead.high < 0 else level).append(name)
    clauses = [
        f"{words} {'the other defences' if len(names) == len(against) else wording.listed(names)}"
        for words, names in groups.items()
        if names
    ]
    return "; it ".join(clauses)


report.answer(
    f"Under the paper's query attack, stock Square, ReiT {standing('square')}. Under an adaptive "
    f"attack with as many queries, it {standing('query_adaptive')}. Against an attacker who has "
    f"the weights, it {standing('adaptive')}."
)
study.finish()
