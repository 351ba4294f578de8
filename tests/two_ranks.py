"""Run by test_processes.py under torchrun."""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from helpers import digits_model
from torch.optim.optimizer import register_optimizer_step_post_hook

from reit_audit import evaluate
from reit_audit.target import Target
from reit_core import save_checkpoint, train
from reit_core.method.entangle import entangled_layers
from reit_study import load_data
from reit_support import ranks
from reit_support.seeds import digest

# Nothing random but the order, and a batch that two ranks cannot halve.
RECIPE = {"trainer": "fgsm", "max_steps": 3, "batch_size": 127, "crop_padding": 0, "flip": False}
RECIPE |= {"device": "cpu"}
ATTACKS = {"attacks": ["eot_pgd"], "batch_size": 8, "eps": 0.01}


def fixed_model():
    return digits_model(reit=False)


def main(folder):
    digits, model = load_data("digits"), digits_model()
    tokens, trained_with = [], []

    def watch(layer, *_):
        if layer.draw.kind != "off":  # `train` first measures R beside the plain model
            tokens.append(digest(layer.draw.values[0]))

    def after_a_step(*_):  # the checks before the first step draw the same on every rank
        trained_with.append(tokens[-1])

    hook = entangled_layers(model)[0].register_forward_hook(watch)
    recipe = RECIPE | {"trainer": "trades", "attack_steps": 1, "micro_batch": 40}
    with register_optimizer_step_post_hook(after_a_step):
        train(model, digits.train, digits.validation, **recipe)
    hook.remove()

    def stop_one_rank(*_):
        if ranks.rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop_one_rank), suppress(KeyboardInterrupt):
        train(fixed_model(), digits.train, out=folder / "run", micro_batch=40, **RECIPE)

    test = digits.test.head(25)
    correct = evaluate(model, test, **ATTACKS)["eot_pgd"].correct
    with patch.object(Target, "score", autospec=True, side_effect=Target.score) as score:
        evaluate(fixed_model(), test, attacks=["clean"], batch_size=10)
    rows = {digest(image): row for row, (image, _) in enumerate(test)}
    scored = [rows[digest(x)] for call in score.call_args_list for x in call.args[1]]
    found = {"tokens": trained_with[0], "weights": digest(model.state_dict()), "scored": scored}
    found = {key: ranks.gather(value) for key, value in found.items()} | {"correct": correct}
    if ranks.rank() == 0:
        save_checkpoint(model, folder / "reit.safetensors")
        (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
