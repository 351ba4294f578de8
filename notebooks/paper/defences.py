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
# ReiT changes a model's attention layers, and needs a training of its own. Other defences against
# black-box attacks wrap a finished model, and take a few lines. This notebook wraps five of them
# around **vanilla** (adversarial training without tokens), and attacks them as it attacks ReiT.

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

from reit_audit.auditing.sentences import ATTACKERS, NAMES, STANDINGS, Contest, clauses
from reit_audit.defences import disagreement, match_strength
from reit_audit.results import AHEAD, Estimate, bounded_mean
from reit_study import plots, verdicts, wording
from reit_study.experiments.models import defended

# %% [markdown]
# ## The defences, at equal cost
#
# | defence | what it does | its strength is |
# |---|---|---|
# | pixel noise (Qin et al., 2021) | adds Gaussian noise to the image | its standard deviation |
# | feature noise (Nguyen et al., 2024) | adds it to each block's output | the same |
# | resize and pad (Xie et al., 2018) | shrinks and shifts at random | the largest share cut off |
# | logit noise | adds Gaussian noise to the outputs | the same |
# | AAA (Chen et al., 2022) | makes a falling score seem to rise | the period of that pattern |
#
# AAA stands for "adversarial attack on attackers". Three of our versions differ from the originals:
#
# - Nguyen et al. add the noise before each block, and we add it after.
# - Xie et al. enlarge the image by nearest neighbour, and we shrink it smoothly.
# - Chen et al. use a period of 6, and recalibrate the scores. We use 4, and do not recalibrate.
#
# More noise confuses an attacker more, and also changes more answers on clean images. So we give
# each random defence the largest strength at which two draws disagree no more often than two of
# ReiT's do, on validation images. AAA changes no answer, so it has no cost to match.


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
# ## The attacks
#
# They are those of the `audit` notebook, but with budgets of their own.
#
# - **Stock Square** is the paper's black-box attack, as published. It sees only the outputs.
# - **The adaptive black-box attack** (`query_adaptive`) sees no more, but allows for noise and for
#   misleading scores.
# - **The adaptive white-box attack** (`adaptive`) also has the weights, and follows gradients. AAA
#   reverses the gradient, so against AAA it also attacks the vanilla model inside.

# %%
attackers = {attack: NAMES[attack].removeprefix("the ") for attack in ATTACKERS}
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
    "percentage of clean validation images on which two draws disagree. Each black-box attack has "
    f"{settings.defence_queries:,} queries, and each gradient attack {settings.defence_steps} "
    f"steps of {settings.defence_draws} draws.",
    {"strength": ".3f"},
    images=images,
)

# %%
for name, found in results.items():
    for message in found["adaptive"][0].warnings:
        expected = " That is expected, as AAA turns its own gradient round." * (name == "AAA")
        report.note(f"The audit of {name} gave a warning. {message}{expected}")

# %% [markdown]
# ## What each defence gains
#
# A *gain* is a model's accuracy minus vanilla's on the same images, in points. The five defences
# have vanilla's own weights. ReiT was trained separately, and its interval is about this one
# trained model.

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
    "Each defence's gain over vanilla under three attacks, with paired 95% intervals. A gain that "
    "comes from robustness stays as the attack gets stronger, from left to right.",
    images=images,
)

# %% [markdown]
# ## Where ReiT stands
#
# A positive number means that ReiT is the more accurate. This is one training seed, and the table
# makes many comparisons, so a narrow lead may be chance. The `controls` notebook has a separate
# comparison of ReiT with pixel noise.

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

# %% [markdown]
# ReiT and vanilla are two trainings. If ReiT happens to be more accurate on these clean images,
# that lead can carry over into an attack, and is no merit of the tokens. So we count a lead only if
# it is still statistically significant after we subtract the lead on clean images. We added this
# rule after seeing the shipped results, so each lead is given with and without it.


# %%
def beyond_clean(name, attack):
    ours, theirs = (
        results[model][attack][0].outcomes - results[model]["clean"][0].outcomes
        for model in ("ReiT", name)
    )
    halved = bounded_mean((ours - theirs) / 2, lowest=-1)  # the difference lies in [−2, 2]
    return Estimate(*(2 * part for part in verdicts.percent(halved)))


beyond = {
    (name, attack): beyond_clean(name, attack)
    for attack in attackers
    for name, contest in against.items()
    if contest.gain(attack).standing == AHEAD
}
if beyond:
    report.table(
        "defences_beyond_clean",
        [
            {"defence": name, "attack": attackers[attack], "lead": against[name].gain(attack)}
            | {"minus_the_clean_lead": rest}
            for (name, attack), rest in beyond.items()
        ],
        "Each statistically significant lead of ReiT, and what is left of it after subtracting the "
        "lead on clean images, in points with paired 95% intervals.",
        {"lead": "+.1f", "minus_the_clean_lead": "+.1f"},
        images=images,
    )
else:
    report.note("ReiT has no significant lead in this run.")

# %%
findings = {}  # with the attacks under which each holds
for attack in attackers:
    carried = [name for (name, a), rest in beyond.items() if a == attack and rest.standing != AHEAD]
    counted = {
        name: STANDINGS[contest.gain(attack).standing]
        for name, contest in against.items()
        if name not in carried
    }
    if not carried and len(phrases := set(counted.values())) == 1:
        counted = {"the five other defences": phrases.pop()}
    sentences = [f"ReiT {clauses(counted)}."] if counted else []
    if carried:
        sentences.append(
            f"ReiT leads {wording.listed(carried)}, but not by significantly more than it does on "
            "clean images."
        )
    findings.setdefault(" ".join(sentences), []).append(NAMES[attack])
report.answer(
    " ".join(f"Under {wording.listed(names)}, {finding}" for finding, names in findings.items())
)

# %%
study.finish()
