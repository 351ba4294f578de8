"""`reit evaluate`: attack a checkpoint."""

import json
import shutil
import warnings
from argparse import Namespace
from pathlib import Path

from reit_core.evaluation.catalog import ATTACKS
from reit_core.evaluation.evaluate import evaluate
from reit_core.runtime import ranks
from reit_core.runtime.devices import choose_device
from reit_core.runtime.seeds import digest
from reit_core.training.checkpoints import checkpoint_settings, load_checkpoint
from reit_study.experiments.models import data_of
from reit_study.report.tables import show
from reit_study.report.verdicts import accuracy
from reit_study.settings.profiles import Settings


def evaluate_command(args: Namespace) -> None:
    model = load_checkpoint(args.checkpoint)
    saved = checkpoint_settings(args.checkpoint)
    trained_on = saved.get("data_name")
    if args.data is None and trained_on not in ("digits", "CIFAR-10", "cifar10", "cifar100"):
        raise ValueError(f"Give --data DIR: {args.checkpoint} was trained on its user's own data.")
    values = {key: value for key, value in saved.items() if key in Settings.model_fields}
    values |= {"image_size": model.spec["image_size"], "data": args.data, "device": args.device}
    given = {"eps": args.eps, "images": args.images, "eval_batch_size": args.batch_size}
    settings = Settings.read(values | {k: v for k, v in given.items() if v is not None})
    device, data = choose_device(settings.device), data_of(settings)
    if data.classes != model.classes:
        strays = sorted(set(data.classes) ^ set(model.classes))
        difference = f"only one has {', '.join(map(repr, strays[:5]))}" if strays else "their order"
        raise ValueError(f"The classes of {args.checkpoint} and of the data differ: {difference}.")
    if (channels := len(model.spec["mean"])) != len(data.statistics[0]):
        raise ValueError(f"{args.checkpoint} takes {channels} channel(s), and folders are RGB.")
    request = (args.attack, args.seed, settings.portable(), model.state_dict(), data.test.digest)
    unfinished = Path(args.out, f"evaluate-{digest(*request)}")
    ranks.join(device)
    with ranks.holding(unfinished), warnings.catch_warnings(action="ignore"):
        results = evaluate(
            model.to(device),
            data.test.head(settings.images),
            attacks=args.attack,
            eps=settings.eps,
            seed=args.seed,
            draws=settings.draws,
            batch_size=settings.eval_batch_size,
            settings=settings.attack_settings(),
            out=unfinished,
        )
    if ranks.rank() > 0:
        return
    shutil.rmtree(unfinished, ignore_errors=True)
    if args.json:
        summary = ("accuracy", "interval", "persistent_accuracy")
        content = {n: {k: getattr(r, k) for k in summary} | r.to_dict() for n, r in results.items()}
        header = {"format": "reit evaluation", "format_version": 1, "data": data.name}
        print(json.dumps(header | {"seed": args.seed, "results": content}))
        return
    first = next(iter(results.values()))
    print(f"{data.name}, {len(first.correct):,} test images, eps {255 * settings.eps:.3g}/255")
    repeated = f"right on all {first.draws} draws" if first.draws > 1 else ""
    print(f"{'attack':<28}{'accuracy % [95%]':<24}{repeated}")
    for name, result in results.items():
        persistent = f"{100 * result.persistent_accuracy:.1f}" if repeated else ""
        print(f"{ATTACKS[name].label:<28}{show(accuracy(result)):<24}{persistent}")
    for result in results.values():
        for message in result.warnings:
            print(f"Warning: {message}")
