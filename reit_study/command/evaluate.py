"""`reit evaluate`: attack a checkpoint."""

import json
import shutil
import sys
import warnings
from argparse import Namespace

from reit_audit.attacks.table import ATTACKS
from reit_audit.comparison import accuracy
from reit_audit.evaluation import EvaluationWarning, evaluate
from reit_audit.results import Result
from reit_core.method.entangle import weights_of
from reit_core.training.checkpoints import checkpoint_settings, load_checkpoint
from reit_study.command.attacking import (
    bound_of,
    checkpoint_file,
    data_for_classifier,
    output_folder,
    settings_of,
)
from reit_support import ranks
from reit_support.devices import choose_device
from reit_support.seeds import digest


def evaluate_command(args: Namespace) -> None:
    out = output_folder(args)
    file = checkpoint_file(args.checkpoint)
    model, saved = load_checkpoint(file), checkpoint_settings(file)
    settings = settings_of(args, saved)
    eps, norm = bound_of(args, settings)
    device = choose_device(settings.device)
    data = data_for_classifier(args, model, saved)
    images = data.test.head(settings.images)

    budgets = settings.attack_settings()
    if args.queries is not None:  # without it, this attack's own default is larger
        budgets["label_adaptive"] = {"n_queries": settings.queries}
    effort = budgets, settings.draws, settings.eval_batch_size
    key = digest(args.attack, args.seed, eps, norm, effort, weights_of(model), images.digest)
    unfinished = out / f"evaluate-{key}"
    ranks.join(device)
    # The lock lies outside the folder that is removed, as another run may be waiting for it.
    with ranks.holding(out / ".locks" / key):
        with warnings.catch_warnings(action="ignore", category=EvaluationWarning):  # printed below
            results = evaluate(
                model.to(device),
                images,
                attacks=args.attack,
                eps=eps,
                norm=norm,
                seed=args.seed,
                draws=settings.draws,
                batch_size=settings.eval_batch_size,
                settings=budgets,
                out=unfinished,
                deadline=args.deadline,
            )
        ranks.gather(None)  # every rank has finished with the folder
        if ranks.rank() > 0:
            return
        if args.json:
            print(_as_json(results, data.name, args.seed))
        else:
            radius = f"eps {255 * eps:.3g}/255" if norm == "Linf" else f"eps {eps:.3g} in L2"
            print(_as_text(results, data.name, radius))
        sys.stdout.flush()  # the work stays unless its result has been written
        shutil.rmtree(unfinished, ignore_errors=True)


def _as_json(results: dict[str, Result], data_name: str, seed: int) -> str:
    summary = ("accuracy", "interval", "persistent_accuracy")
    content = {
        name: {key: getattr(result, key) for key in summary} | result.to_dict()
        for name, result in results.items()
    }
    for values in content.values():
        del values["marks"]  # long, and of use only for pairing
    header = {"format": "reit evaluation", "format_version": 1, "data": data_name, "seed": seed}
    return json.dumps(header | {"results": content})


def _as_text(results: dict[str, Result], data_name: str, radius: str) -> str:
    first = next(iter(results.values()))
    header = ["attack", "accuracy % [95% over images]", "attacker's passes an image"]
    if first.draws > 1:
        header.append(f"right on all {first.draws} draws")
    rows = [header]
    for name, result in results.items():
        cells = [
            ATTACKS[name].label,
            f"{accuracy(result):.1f}",
            f"{result.spent.get('queries', 0):,.0f}",
            f"{100 * result.persistent_accuracy:.1f}",
        ]
        rows.append(cells[: len(header)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{data_name}, {len(first.correct):,} test images, {radius}"]
    lines += ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    messages = dict.fromkeys(message for result in results.values() for message in result.warnings)
    return "\n".join([*lines, *(f"Warning: {message}" for message in messages)])
