"""No stale result is reused, and an edit that cannot change a number computes nothing again."""

import importlib
import itertools
import json
import random
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import ship
import torch
from helpers import digits_model, same_weights
from studies import photos, statuses_of
from studies import tiny_study as study_of
from torch import nn

from reit_core import entangle, load_checkpoint, train
from reit_core.method import layer
from reit_core.method.entangle import token_settings
from reit_core.training import muon, objectives
from reit_study import open_study, resources
from reit_study.experiments import models, records
from reit_study.experiments.records import caveat, copied
from reit_study.experiments.requests import request_id, training_request
from reit_study.settings.profiles import PROFILES, profile_settings
from reit_support import identity, release
from reit_support.files import read_json
from reit_support.stopping import OutOfTime

COMPUTED, REUSED = ["computed"] * 2, ["reused"] * 2
SMALL = {"train_images": 16, "batch_size": 8, "validation_images": 4, "optimizer": "adamw"}
CPU = torch.device("cpu")
_loaded = {}


def tiny_study(out, *options, **changes):
    study = study_of(out, *options, **SMALL | changes)
    if not changes.keys() & {"data", "train_images", "validation_images"}:
        _loaded["data"] = study.data = _loaded.get("data") or study.data
    return study


@pytest.fixture(scope="module", autouse=True)
def as_released():
    with patch.object(release, "RELEASED", release.manifest()):
        yield


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    assert statuses(out) == COMPUTED
    return out


@pytest.fixture
def out(first_run, tmp_path):
    """A store that has trained and attacked ReiT."""
    return shutil.copytree(first_run, tmp_path / "out")


def statuses(out, *options, method="reit", seed=0, images=10, **changes):
    study = tiny_study(out, *options, **changes)
    if callable(method):
        study.add_method("mine", method)
    study.attack(study.train("mine" if callable(method) else method, seed), "fgsm", images)
    return statuses_of(study)


def patch_the_layer(monkeypatch):
    original = layer.add_term
    monkeypatch.setattr(layer, "add_term", lambda *a, **k: 2 * original(*a, **k))


def test_the_store_reuses_only_what_nothing_has_changed(out):
    assert statuses(out, micro_batch=7, seeds=[5], calibration_ratio=1, queries=7) == REUSED
    assert statuses(out, images=11) == statuses(out, draws=3) == ["reused", "computed"]
    for change in ({"std": [0.1, 0.2]}, {"lr": 0.02}, {"seed": 1}):
        assert statuses(out, **change) == COMPUTED
    started = time.time()
    assert statuses(out, started) == COMPUTED
    assert statuses(out, started) == REUSED


def test_every_way_to_type_a_number_makes_one_request(out):
    def seed_of(device, seed, scale):
        return seed * scale

    study = tiny_study(out)
    for zero, ten in ((0, 10), (0.0, 10.0), ("0", "10"), (np.int64(0), np.float32(10))):
        model = study.train("reit", zero)
        study.attack(model, "fgsm", ten)
        study.attack(model.at_inference(seed=zero, std=ten), "clean", 2)
        study.measure(seed_of, seed=zero, scale=ten if ten != "10" else 10)
    assert statuses_of(study) == REUSED + COMPUTED


def test_data_counts_by_content_and_not_by_path(tmp_path):
    statuses(tmp_path, data=photos(tmp_path / "first"))
    assert statuses(tmp_path, data=photos(tmp_path / "second")) == REUSED
    shutil.move(tmp_path / "second" / "0" / "0.png", tmp_path / "second" / "1")
    assert statuses(tmp_path, data=str(tmp_path / "second")) == COMPUTED


def test_changed_code_computes_again_even_within_one_study(out, monkeypatch, capsys):
    study = tiny_study(out)
    model = study.train("reit")
    with monkeypatch.context() as edit:
        patch_the_layer(edit)
        study.attack(model, "fgsm", 10)
        assert study.train("reit").record["result"]["weights"] != model.record["result"]["weights"]
    attack, training = capsys.readouterr().err.splitlines()[-2:]
    assert "reit_core/method/layer.py" in attack
    assert "first input gradient" in training
    assert "--keep training" in training
    assert study.train("reit").record == model.record


def test_an_edit_of_our_objective_or_a_new_revision_computes_again(out, monkeypatch):
    monkeypatch.setitem(identity.REVISIONS, "attack", 99)
    assert statuses(out) == ["reused", "computed"]
    monkeypatch.setattr(objectives, "ascend", lambda loss, x, *_: x)
    assert statuses(out) == COMPUTED


def test_the_user_can_keep_results_and_the_page_says_so(out, monkeypatch):
    patch_the_layer(monkeypatch)
    assert statuses(out, None, "training") == ["kept", "computed"]
    study = tiny_study(out)
    study.train("reit")
    study.finish()
    assert statuses_of(study) == ["kept"]
    assert "were kept although" in "".join(study.report.blocks)


def begin_training(out):
    with pytest.raises(OutOfTime):
        statuses(out, None, None, time.time())


def test_a_record_has_the_seconds_of_all_its_slices(tmp_path, monkeypatch):
    ticks = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: 100.0 * next(ticks), time=time.time)
    for module in ("reit_core.training.loop", "reit_audit.resuming"):
        monkeypatch.setattr(f"{module}.time", clock)
    for slices in itertools.count(1):  # noqa: B007
        with suppress(OutOfTime):
            study = tiny_study(tmp_path, None, None, time.time(), max_steps=4, eval_batch_size=2)
            study.attack(study.train("vanilla"), "fgsm", 6)
            break
    training, attack = (record for _, record, _ in study.served.values())
    assert slices > 6
    assert training["seconds"] >= training["result"]["seconds"] * 3 / 4 >= 300
    assert attack["seconds"] == pytest.approx(300, abs=50)


def test_a_time_limit_reaches_no_other_training(tmp_path, digits):
    study = open_study("x", profile="quick", time_limit="0s", out=tmp_path, **SMALL)
    with pytest.raises(OutOfTime):
        study.train("vanilla")
    mine = train(digits_model(), digits.train, max_steps=2, out=tmp_path / "mine", device="cpu")
    assert len(mine.history) == 1


def test_an_unfinished_training_can_be_kept_too(tmp_path, monkeypatch):
    begin_training(tmp_path)
    patch_the_layer(monkeypatch)
    assert statuses(tmp_path, None, "training")[0] == "resumed"


def test_unfinished_work_begins_again_after_an_edit_and_says_why(tmp_path, monkeypatch, capsys):
    begin_training(tmp_path)
    patch_the_layer(monkeypatch)
    assert statuses(tmp_path) == COMPUTED
    assert "The store has the training reit, but it differs in" in capsys.readouterr().err


def scale_the_start(monkeypatch, factor):
    build = models.build_classifier

    @torch.no_grad()
    def scaled(*given, **named):
        model = build(*given, **named)
        for weights in model.parameters():
            weights *= factor
        return model

    monkeypatch.setattr(models, "build_classifier", Mock(side_effect=scaled))  # so it is no edit


LAST_BIT = 1 + 2**-23


def test_a_processor_that_rounds_otherwise_goes_on_from_the_store(out, tmp_path, monkeypatch):
    unbroken = tiny_study(out).train("reit").record["result"]["weights"]
    begin_training(tmp_path / "begun")
    scale_the_start(monkeypatch, LAST_BIT)
    assert tiny_study(tmp_path / "empty").train("reit").record["result"]["weights"] != unbroken
    assert statuses(out) == REUSED
    study = tiny_study(tmp_path / "begun")
    assert study.train("reit").record["result"]["weights"] == unbroken
    assert statuses_of(study) == ["resumed"]


def test_a_start_that_differs_by_more_than_rounding_is_never_kept(out, monkeypatch):
    scale_the_start(monkeypatch, 1.001)
    assert statuses(out, None, "all") == COMPUTED


NOTEBOOK = """import reit_core, parts
SCALE = {scale}
def scaled(logits):
    return logits * SCALE
def idea(model):{comment}
    reit_core.entangle(model.backbone.blocks[-1], std=parts.STD)
    model.backbone.patch_drop = parts.LateNoise()
    model.register_forward_hook(lambda module, x, logits: scaled(logits))
def shift(model, images, labels, eps):
    from search import walk
    return walk(images, eps)
def in_percent(value):
    return {percent} * value
def spread(model, images):
    return in_percent(model(images).std().item())
"""
PARTS = """import torch
STD, WARMUP = {std}, {warmup}
class LateNoise(torch.nn.Module):
    steps = 0
    def forward(self, x):
        self.steps += self.training
        return x + torch.randn_like(x) if self.training and self.steps > WARMUP else x
"""
SEARCH = """STEPS = {steps}
def walk(images, eps):
    return (images + eps * sum(step > 150 for step in range(STEPS)) / 100).clamp(0, 1)
"""
# Each with its two values, and whether it must compute the training, attack and measurement again.
EDITS = {
    "comment": ("", "  # a remark", [False, False, False]),
    "queries": (10, 20, [False, False, False]),
    "scale": (1, 2, [True, True, True]),
    "std": (0.3, 0.6, [True, True, True]),
    "warmup": (1000, 1, [True, True, True]),
    "lr": (0.01, 0.02, [True, True, True]),
    "optimiser": (None, lambda update, group: update, [True, True, True]),
    "steps": (160, 240, [False, True, False]),
    "percent": (1, 100, [False, False, True]),
}


@pytest.mark.slow
def test_after_any_edits_the_old_store_gives_what_an_empty_one_gives(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(out, state):
        for name, text in (("parts", PARTS), ("search", SEARCH)):
            (tmp_path / f"{name}.py").write_text(text.format(**state))
        if state["optimiser"]:
            monkeypatch.setattr(muon, "_orthogonalised", state["optimiser"])
        mine = {"__name__": "__main__"}
        exec(NOTEBOOK.format(**state), mine)
        study = tiny_study(out, optimizer="muon", **{k: state[k] for k in ("lr", "queries")})
        study.add_method("idea", mine["idea"])
        model = study.train("idea")
        attacked = study.attack(model, mine["shift"], 4).to_dict()
        found = model.record["result"]["weights"], attacked, study.measure(mine["spread"], model)
        del sys.modules["parts"], sys.modules["search"]
        return found, [status == "computed" for status in statuses_of(study)]

    chance, state = random.Random(0), {name: values[0] for name, values in EDITS.items()}
    before = run(tmp_path / "old", state)[0]
    for name in chance.sample(list(EDITS), len(EDITS)):
        _, state[name], expected = EDITS[name]
        found, computed = run(tmp_path / "old", state)
        assert (computed, found != before) == (expected, any(expected)), name
        if any(expected):
            assert found == run(tmp_path / f"empty {name}", state)[0], name
        before = found


def test_an_edit_of_our_attacks_in_a_clone_trains_nothing_again(out, monkeypatch, capsys):
    unreleased = {k: v for k, v in release.RELEASED.items() if k != "reit_audit/attacks/ball.py"}
    monkeypatch.setattr(release, "RELEASED", unreleased)
    assert statuses(out) == ["reused", "computed"]
    assert "differs in reit_audit/attacks/ball.py" in capsys.readouterr().err


def test_keep_takes_the_version_that_differs_least_and_refuses_a_toss_up(tmp_path):
    def loss(body, variable="block", **options):
        cell = {"__name__": "__main__"}
        exec(f"def idea(model):\n for {variable} in model.backbone.blocks: {variable}.{body}", cell)
        study = study_of(tmp_path, **options)
        study.add_method("idea", cell["idea"])
        return study.train("idea").history[-1]["loss"]

    low, high = loss("mlp.drop1.p = 0.1"), loss("mlp.drop1.p = 0.5")
    assert loss("mlp.drop1.p = 0.1", "renamed", keep="training") == low != high
    with pytest.raises(ValueError, match="`keep` could mean any of"):
        loss("mlp.drop1.p = 0.3", "other", keep="training")


def test_a_model_keeps_the_value_that_its_loop_had(tmp_path):
    study, config, trained = tiny_study(tmp_path), SimpleNamespace(), []
    for std in (0.01, 3.0):
        config.std = std
        study.add_method("variable", lambda model: entangle(model, std=std))  # noqa: B023
        study.add_method("object", lambda model: entangle(model, std=config.std))
        trained += [study.train("variable"), study.train("object")]
    with trained[0].opened(CPU) as model:
        assert token_settings(model)["std"] == 0.01
    with pytest.raises(ValueError, match="has changed since this model was trained"):
        study.attack(trained[1], "clean", 2)


def test_each_way_to_run_a_model_has_its_own_probe(out):
    study = tiny_study(out)
    model = study.train("reit")
    ways = [{"mode": "mean"}, {"inference": "token"}, {"gains": [9, 9]}, {"input_noise": 0.5}]
    for way in ways:
        study.attack(model.at_inference(**way), "clean", 2)
    attacks = [record for _, record, _ in study.served.values()][1:]
    assert len({str(record["witness"]) for record in attacks}) == len(ways)


def test_chained_changes_at_inference_equal_one_call(out):
    model = tiny_study(out).train("reit")
    choices = {"std": [0.1, 3], "steps": [10, 1], "input_noise": [None, 1], "mode": [None, "mean"]}
    chance = random.Random(0)
    for _ in range(50):
        chained, together = model, {}
        for name in chance.choices(list(choices), k=4):
            together[name] = chance.choice(choices[name])
            chained = chained.at_inference(**{name: together[name]})
        assert chained.changes == {k: v for k, v in together.items() if v != choices[k][0]}


def test_a_change_for_one_training_is_honoured_or_refused(out, tmp_path):
    study = tiny_study(out)
    fewer = tiny_study(tmp_path, train_images=8).train("reit")
    assert same_weights(
        *(load_checkpoint(m.path) for m in (study.train("reit", train_images=8), fewer))
    )
    for change in ({"data": "other.npz"}, {"draws": 9}):
        with pytest.raises(ValueError, match=f"Cannot change {next(iter(change))} for one"):
            study.train("reit", **change)
    assert load_checkpoint(study.train("vanilla", enlarge_to=16).path).enlarge_to == 16


def test_a_methods_file_finds_what_lies_beside_it_or_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab").mkdir()
    Path("lab/beside_the_idea.py").write_text("STD = 0.25")
    Path("lab/steps.txt").write_text("3")
    Path("size.txt").write_text("0.5")
    Path("lab/idea.py").write_text(
        "import pathlib, reit_core, beside_the_idea\n"
        "SIZE = float(pathlib.Path('size.txt').read_text())\n"
        "def idea(model):\n"
        "    steps = int(pathlib.Path('steps.txt').read_text())\n"
        "    reit_core.entangle(model, std=beside_the_idea.STD, steps=steps, step_size=SIZE)\n"
    )
    study = tiny_study(tmp_path, methods="lab/idea.py:idea")
    found = token_settings(study.initial_model(study.settings, "idea", 0))
    assert (found["std"], found["steps"], found["step_size"]) == (0.25, 3, 0.5)
    assert Path.cwd() == tmp_path


def test_a_file_that_was_edited_counts_as_it_was_loaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    text = "def scale(model):\n    model.register_forward_hook(lambda m, x, y: y * {})\n"
    (tmp_path / "idea.py").write_text(text.format(2))
    idea = importlib.import_module("idea")
    assert statuses(tmp_path, method=idea.scale) == COMPUTED
    (tmp_path / "idea.py").write_text(text.format(3))
    assert statuses(tmp_path, method=idea.scale) == REUSED
    # `keep` does not overrule the probe of a user's model.
    assert statuses(tmp_path, None, "all", method=importlib.reload(idea).scale) == COMPUTED
    (tmp_path / "idea.py").write_text("# as at first\n" + text.format(2))
    assert statuses(tmp_path, method=importlib.reload(idea).scale) == REUSED
    (tmp_path / "idea.py").write_text("UNUSED = 1\n" + text.format(2))
    assert statuses(tmp_path, None, "all", method=importlib.reload(idea).scale) == ["kept"] * 2
    del sys.modules["idea"]


def test_a_users_method_is_attacked_as_it_was_trained(tmp_path):
    def mine(model, images):
        assert images.shape[1:] == (1, 8, 8)
        return nn.Sequential(nn.Hardtanh(0, 0.5), entangle(model, std=0), nn.BatchNorm1d(10))

    assert statuses(tmp_path, method=mine) == COMPUTED
    study = tiny_study(tmp_path)
    study.add_method("mine", mine)
    trained = study.train("mine")
    assert statuses_of(study) == ["reused"]
    with trained.opened(study.device) as model:
        assert model[2].num_batches_tracked == 2  # the probe's pass is not among them
        assert isinstance(model[0], nn.Hardtanh)


def test_a_checkpoint_of_a_users_method_never_opens_without_it(tmp_path):
    study = tiny_study(tmp_path)
    study.add_method("mine", lambda model: model.register_forward_hook(lambda m, x, y: -y) and None)
    with pytest.raises(ValueError, match="model="):
        load_checkpoint(study.train("mine").path)


def test_calibration_is_trained_and_stored_with_its_own_sigmas(tmp_path):
    def stds(ratio):
        model = load_checkpoint(tiny_study(tmp_path, calibration_ratio=ratio).train(method).path)
        settings = [block.attn.sampler.settings for block in model.backbone.blocks]
        assert not any(layer.bias for layer in settings)
        return [layer.std for layer in settings]

    method = "reit_calibrated"
    assert stds(0.2) == pytest.approx([2 * std for std in stds(0.05)], rel=0.02)  # R grows as σ²


@pytest.mark.parametrize("damage", [lambda b: b[:3], lambda b: b[:-4000] + bytes(4000)])
def test_damaged_weights_are_trained_again(damage, out):
    study = tiny_study(out)
    model = study.train("reit")
    model.path.write_bytes(damage(model.path.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        study.attack(model, "clean", 10)
    assert statuses(out) == ["computed", "reused"]


def test_a_record_with_one_wrong_digit_is_computed_again(out, capsys):
    (path,) = out.glob("store/attack-*/record.json")
    path.write_text(path.read_text("utf-8").replace('"draws":2,"correct', '"draws":3,"correct'))
    assert statuses(out) == ["reused", "computed"]
    assert str(path) in capsys.readouterr().err


def test_a_record_from_before_a_setting_answers_for_its_default_alone():
    def request(**changes):
        return training_request("reit", 0, profile_settings("quick", **changes))

    older = request()
    del older["tokens"]["bias"], older["recipe"]["clip_norm"]
    assert request_id(older) == request_id(request())
    assert request_id(older) != request_id(request(bias=False))
    assert request_id(older) != request_id(request(clip_norm=2))


def test_a_record_says_where_it_came_from_and_names_no_path(tmp_path):
    statuses(tmp_path, data=photos(tmp_path / "photos"))
    records = [read_json(path, "record") for path in tmp_path.glob("store/*/record.json")]
    assert len(records) == 2
    for record in records:
        assert {"commit", "versions", "hardware", "seconds"} <= record.keys()
        assert record["request"]["seed"] == 0
        assert str(tmp_path) not in json.dumps(record)


def test_a_hub_name_is_recorded_and_a_path_is_not(tmp_path):
    for weights, recorded in (("facebook/dinov2-small",) * 2, (tmp_path / "a.pt", "file")):
        assert profile_settings("quick", weights=weights).portable()["weights"] == recorded


def test_copied_records_say_when_a_stage_has_a_new_revision(out, monkeypatch):
    study = tiny_study(out)
    study.train("reit")
    study.finish()
    monkeypatch.setitem(identity.REVISIONS, "attack", 99)
    assert not caveat(copied("test", out / "results").all)
    monkeypatch.setitem(identity.REVISIONS, "layer", 99)
    said = caveat(copied("test", out / "results").all)
    assert "changed the method since" in said


def test_records_do_not_answer_for_an_edited_measurement(tmp_path):
    study = tiny_study(tmp_path)
    study.measure(lambda device: 1)
    study.measure(lambda device: 3)
    study.finish()
    drawn = open_study("test", records=str(tmp_path))
    assert drawn.measure(lambda device: 1) == 1
    with pytest.raises(ValueError, match="No copied record"):
        drawn.measure(lambda device: 2)


def test_a_study_goes_on_in_slices_from_what_was_shipped(tmp_path, monkeypatch, request):
    monkeypatch.setitem(PROFILES, "quick", PROFILES["quick"] | SMALL | {"max_steps": 2})
    monkeypatch.setattr(ship, "WITH_RECORDS", ("quick",))
    monkeypatch.setattr(resources, "SHIPPED_RESULTS", tmp_path / "results")
    monkeypatch.setattr(resources, "SHIPPED_CHECKPOINTS", tmp_path / "checkpoints")

    def one_slice(machine, methods):
        records.shipped.cache_clear()
        records._shipped_weights.cache_clear()
        study = open_study("table_s1", profile="quick", out=str(tmp_path / machine))
        for method in methods:
            study.attack(study.train(method), "fgsm", 4)
        study.finish()
        return study

    request.addfinalizer(records.shipped.cache_clear)
    first = one_slice("first", ["vanilla"])
    first.train("vanilla", lr=0.5)  # an experiment, which is not the profile's
    ship.ship(first.out, "quick")
    assert len(list(tmp_path.glob("results/quick/records/*"))) == 2
    second = one_slice("second", ["vanilla", "reit"])
    assert statuses_of(second) == ["shipped", "shipped", *COMPUTED]
    ship.ship(second.out, "quick")
    assert statuses_of(one_slice("third", ["vanilla", "reit"])) == ["shipped"] * 4
    names = {path.stem for path in tmp_path.glob("checkpoints/quick/*")}
    assert names == {"vanilla", "reit", "SHA256SUMS"}


def test_own_data_has_no_reported_numbers(tmp_path):
    study = tiny_study(tmp_path, data=photos(tmp_path / "CIFAR-10"))
    assert (study.settings.eps, study.settings.image_size) == (8 / 255, 32)
    assert not study.has_reported


def test_a_transfer_attack_is_stored_under_its_surrogate(tmp_path):
    def status(seed):
        study = tiny_study(tmp_path)
        model, surrogate = study.train("vanilla"), study.train("vanilla", seed)
        result = study.attack(model, "transfer", 4, surrogates=[surrogate])
        assert result.settings["steps"] == study.settings.audit_steps
        assert result.spent["gradients"] > 0 or result.accuracy == 0
        return statuses_of(study)[-1]

    assert [status(1), status(2), status(1)] == ["computed", "computed", "reused"]


def test_starting_sizes_are_those_of_the_untrained_model(tmp_path):
    study = tiny_study(tmp_path, calibration_ratio=0.2, validation_images=140)
    assert study.starting_sizes("reit_calibrated") == pytest.approx([0.2, 0.2], rel=0.1)
    assert study.starting_sizes("vanilla") == []
    assert not list(tmp_path.glob("store/train-*"))
