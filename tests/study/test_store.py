"""No stale result: what decides one is in its key, and what cannot decide one is not."""

import importlib
import json
import shutil
import sys
import time

import pytest
import torch
from studies import photos, statuses_of, tiny_study
from torch import nn

from reit_core import entangle, load_checkpoint
from reit_core.method import layer
from reit_core.runtime.deadline import OutOfTime, set_time_limit
from reit_core.runtime.files import read_json, write_json
from reit_study.experiments import models
from reit_study.experiments.requests import request_id, training_request
from reit_study.experiments.shipped import ShippedStudy
from reit_study.settings.profiles import profile_settings

pytestmark = pytest.mark.filterwarnings("ignore:Validation accuracy stays")
COMPUTED, REUSED = ["computed"] * 2, ["reused"] * 2


def statuses(out, *options, method="reit", seed=0, images=10, **changes):
    study = tiny_study(out, *options, **changes)
    if callable(method):
        study.add_method("mine", method)
    study.attack(study.train("mine" if callable(method) else method, seed), "fgsm", images)
    return statuses_of(study)


def patch_the_layer(monkeypatch):
    original = layer.with_draw
    monkeypatch.setattr(layer, "with_draw", lambda *given: 2 * original(*given))


def test_the_store_reuses_only_what_nothing_has_changed(tmp_path):
    assert statuses(tmp_path) == COMPUTED
    assert statuses(tmp_path, micro_batch=7, seeds=[5], calibration_ratio=1) == REUSED
    assert statuses(tmp_path, images=11) == statuses(tmp_path, draws=3) == ["reused", "computed"]
    for change in ({"std": [0.1, 0.2]}, {"bias": False}, {"lr": 0.02}, {"seed": 1}):
        assert statuses(tmp_path, **change) == COMPUTED
    started = time.time()
    assert statuses(tmp_path, started) == COMPUTED
    assert statuses(tmp_path, started) == REUSED


def test_data_counts_by_content_and_not_by_path(tmp_path):
    statuses(tmp_path, data=photos(tmp_path / "first"))
    assert statuses(tmp_path, data=photos(tmp_path / "second")) == REUSED
    shutil.move(tmp_path / "second" / "0" / "0.png", tmp_path / "second" / "1")
    assert statuses(tmp_path, data=str(tmp_path / "second")) == COMPUTED


def test_changed_code_computes_again_even_within_one_study(tmp_path, monkeypatch, capsys):
    study = tiny_study(tmp_path)
    before = study.train("reit").record["result"]["weights"]
    study.train("vanilla")
    with monkeypatch.context() as edit:
        patch_the_layer(edit)
        assert study.train("reit").record["result"]["weights"] != before
        message = capsys.readouterr().err
        assert "reit_core.method.layer" in message
        assert "--keep training" in message
    assert study.train("reit").record["result"]["weights"] == before


def test_the_user_can_keep_results_and_the_page_says_so(tmp_path, monkeypatch):
    statuses(tmp_path)
    patch_the_layer(monkeypatch)
    assert statuses(tmp_path, None, "training") == ["kept", "computed"]
    study = tiny_study(tmp_path)
    study.train("reit")
    study.finish()
    assert statuses_of(study) == ["kept"]
    assert "come from other code" in "".join(study.report.blocks)


def begin_training(out):
    set_time_limit(0)
    try:
        with pytest.raises(OutOfTime):
            statuses(out)
    finally:
        set_time_limit(None)


def test_an_unfinished_training_can_be_kept_too(tmp_path, monkeypatch):
    begin_training(tmp_path)
    patch_the_layer(monkeypatch)
    assert statuses(tmp_path, None, "training")[0] == "resumed"


def scale_the_start(monkeypatch, factor):
    build = models.build_classifier

    @torch.no_grad()
    def scaled(*given, **named):
        model = build(*given, **named)
        for weights in model.parameters():
            weights *= factor
        return model

    monkeypatch.setattr(models, "build_classifier", scaled)


LAST_BIT = 1 + 2**-23


def test_a_processor_that_rounds_the_start_otherwise_goes_on_from_the_store(tmp_path, monkeypatch):
    unbroken = tiny_study(tmp_path / "finished").train("reit").record["result"]["weights"]
    statuses(tmp_path / "finished")
    begin_training(tmp_path / "begun")
    scale_the_start(monkeypatch, LAST_BIT)
    assert tiny_study(tmp_path / "empty").train("reit").record["result"]["weights"] != unbroken
    assert statuses(tmp_path / "finished") == REUSED
    study = tiny_study(tmp_path / "begun")
    assert study.train("reit").record["result"]["weights"] == unbroken
    assert statuses_of(study) == ["resumed"]


def test_a_start_that_differs_by_more_than_rounding_is_trained(tmp_path, monkeypatch):
    statuses(tmp_path)
    scale_the_start(monkeypatch, 1.00001)
    assert statuses(tmp_path) == COMPUTED
    assert statuses(tmp_path) == REUSED


def test_a_damaged_start_orphans_no_result(tmp_path, monkeypatch):
    statuses(tmp_path)
    (start,) = tmp_path.glob("store/starts/*")
    start.write_bytes(start.read_bytes()[:100])
    with monkeypatch.context() as elsewhere:
        scale_the_start(elsewhere, LAST_BIT)
        assert statuses(tmp_path) == COMPUTED
    assert statuses(tmp_path) == REUSED


def test_code_counts_as_it_was_loaded_and_not_as_it_is_on_disk(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    text = "def scale(model):\n    model.register_forward_hook(lambda m, x, y: y * {})\n"
    (tmp_path / "idea.py").write_text(text.format(2))
    idea = importlib.import_module("idea")
    (tmp_path / "idea.py").write_text(text.format(3))
    assert statuses(tmp_path, method=idea.scale) == COMPUTED
    # No word of the user's keeps the results of another function of their own.
    assert statuses(tmp_path, None, "all", method=importlib.reload(idea).scale) == COMPUTED
    (tmp_path / "idea.py").write_text("# as at first\n" + text.format(2))
    assert statuses(tmp_path, method=importlib.reload(idea).scale) == REUSED
    del sys.modules["idea"]


def test_a_users_method_is_attacked_as_it_was_trained(tmp_path, digits):
    def mine(model, images):
        assert images.shape[1:] == (1, 8, 8)
        return nn.Sequential(nn.Hardtanh(0, 0.5), entangle(model, std=0), nn.BatchNorm1d(10))

    assert statuses(tmp_path, method=mine) == COMPUTED
    assert statuses(tmp_path, method=mine) == REUSED
    study = tiny_study(tmp_path)
    study.add_method("mine", mine)
    trained = study.train("mine")
    with trained.opened(study.device) as model:
        assert model[2].num_batches_tracked > 0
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
def test_damaged_weights_are_trained_again(damage, tmp_path):
    study = tiny_study(tmp_path)
    model = study.train("reit")
    study.attack(model, "fgsm", 10)
    model.path.write_bytes(damage(model.path.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        study.attack(model, "clean", 10)
    assert statuses(tmp_path) == ["computed", "reused"]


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


def test_copied_records_say_when_the_methods_code_is_no_longer_theirs(tmp_path):
    study = tiny_study(tmp_path)
    key = study.train("reit").record["key"]
    study.finish()
    assert not ShippedStudy.copied("test", tmp_path / "results", None).caveat()
    path = tmp_path / "results" / "records" / f"{key}.json"
    record = read_json(path, "record")
    record["source"]["method"] = "other"
    write_json(path, "record", record)
    caveat = ShippedStudy.copied("test", tmp_path / "results", None).caveat()
    assert "code of the method is no longer" in caveat


def test_own_data_has_no_reported_numbers(tmp_path):
    study = tiny_study(tmp_path, data=photos(tmp_path / "CIFAR-10"))
    assert (study.settings.eps, study.settings.image_size) == (8 / 255, 32)
    assert not study.has_reported


def test_a_transfer_attack_is_stored_under_its_surrogate(tmp_path):
    def status(seed):
        study = tiny_study(tmp_path)
        model, surrogate = study.train("vanilla"), study.train("vanilla", seed)
        result = study.attack(model, "transfer", 4, surrogates=[surrogate], steps=2)
        assert result.spent["gradients"] > 0 or result.accuracy == 0
        return statuses_of(study)[-1]

    assert [status(1), status(2), status(1)] == ["computed", "computed", "reused"]


def test_starting_sizes_are_those_of_the_untrained_model(tmp_path):
    study = tiny_study(tmp_path, calibration_ratio=0.2, validation_images=140)
    assert study.starting_sizes("reit_calibrated") == pytest.approx([0.2, 0.2], rel=0.1)
    assert study.starting_sizes("vanilla") == []
    assert not list(tmp_path.glob("store/train-*"))
