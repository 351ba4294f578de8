"""What earlier releases stored still opens and resumes."""

import shutil
from pathlib import Path

import pytest
import stored_runs
import torch
from helpers import same_weights
from studies import run_notebook, statuses_of

from reit_audit import evaluate
from reit_core import load_checkpoint, token_mode, train
from reit_core.method.entangle import token_settings
from reit_study import open_study
from reit_study.experiments.migrations import read_entry, recorded_settings
from reit_study.experiments.records import caveat, copied, shipped
from reit_study.experiments.study import Study
from reit_study.resources import notebook_file
from reit_study.settings.profiles import profile_settings
from reit_support.files import read_json, read_tensors, write_json, write_tensors
from reit_support.seeds import digest
from reit_support.stopping import OutOfTime

RELEASE = Path(__file__).parents[1] / "data" / "release"
SECOND_RELEASE = RELEASE.with_name("release_5e6a4a3")
THIRD_RELEASE = RELEASE.with_name("release_ba1cb4c")
VALUES = read_json(RELEASE / "values.json", "record")


@pytest.fixture
def out(tmp_path):
    """The release's study, as if made here: another processor rounds new weights differently."""
    out = shutil.copytree(RELEASE / "study", tmp_path / "study")
    study = study_in(out)
    start = study.initial_model(study.settings, "reit", 0).state_dict()
    sums = {key: value.abs().sum().item() for key, value in start.items()}
    assert sums == pytest.approx(VALUES["starting weights"], rel=1e-5)
    (state,) = out.rglob("state.safetensors")
    tensors, content = read_tensors(state, "training state")
    write_tensors(state, "training state", tensors, content | {"start": digest(start)})
    return out


def study_in(out, keep=None, **changes):
    settings = profile_settings("quick", device="cpu", **stored_runs.SETTINGS | changes)
    return Study("test", settings, out, keep=keep)


def drawn_from(out):
    return open_study("finished", records=str(out))


def test_a_checkpoint_gives_the_logits_that_it_gave(digits):
    model = load_checkpoint(RELEASE / "model.safetensors")
    assert token_settings(model)["std"] == 0.3
    with token_mode(model, "off"):
        logits = model(digits.test.images[:2] / 255)
    assert torch.allclose(logits, torch.tensor(VALUES["logits"]), atol=1e-5)


@pytest.mark.parametrize("made_by", [RELEASE, THIRD_RELEASE], ids=["first", "third"])
def test_an_unfinished_call_of_train_ends_where_the_release_ended(made_by, tmp_path):
    data, model = study_in(tmp_path).data, stored_runs.small_model()
    folder = shutil.copytree(made_by / "run", tmp_path / "run")
    # The first release kept only a digest of its start, which another processor rounds otherwise.
    options = stored_runs.RECIPE | {"out": folder, "keep": made_by == RELEASE}
    assert train(model, data.train, data.validation, **options).resumed
    expected = load_checkpoint(RELEASE / "model.safetensors")
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-4)


def test_an_unfinished_training_in_a_store_is_resumed_by_its_own_request_alone(out, capsys):
    other = study_in(out, lr=0.02)
    other.train("reit")
    study = study_in(out)
    study.train("reit")
    assert statuses_of(other) + statuses_of(study) == ["computed", "resumed"]
    assert "at step 5 of 8" in capsys.readouterr().err


def test_finished_results_in_a_store_are_kept_if_the_user_says_so(out, tmp_path, capsys):
    unasked = study_in(shutil.copytree(out, tmp_path / "copy"))
    unasked.train("vanilla")
    assert statuses_of(unasked) == ["computed"]
    assert "from release 0.1.0, but it differs in the revision" in capsys.readouterr().err

    study = study_in(out, keep="all")
    model = study.train("vanilla")
    study.attack(model, "fgsm", 20)
    assert statuses_of(study) == ["kept", "kept"]
    (original,) = RELEASE.glob("study/store/*/model.safetensors")
    assert same_weights(load_checkpoint(model.path), load_checkpoint(original))


def test_a_store_of_the_second_release_is_reused_and_gains_a_witness(tmp_path, monkeypatch):
    out = shutil.copytree(SECOND_RELEASE / "study", tmp_path / "study")
    assert not caveat(drawn_from(out).records.all)
    study = study_in(out)
    study.attack(study.train("vanilla"), "fgsm", 20)
    study.train("reit")
    assert statuses_of(study) == ["reused", "reused", "resumed"]
    monkeypatch.setattr("reit_core.training.objectives.ascend", lambda loss, x, *_: x)
    study.train("vanilla")
    assert statuses_of(study)[0] == "computed"


def test_a_store_of_the_third_release_is_reused_but_for_a_users_function(tmp_path):
    def mean_logit(model, images):
        return model(images).mean().item()

    out = shutil.copytree(THIRD_RELEASE / "study", tmp_path / "study")
    drawn = drawn_from(out)
    recorded = drawn.measure(mean_logit, drawn.train("vanilla"))
    study = study_in(out)
    model = study.train("vanilla")
    study.attack(model, "fgsm", 20)
    assert study.measure(mean_logit, model) == pytest.approx(recorded, rel=1e-4)
    study.train("reit")
    assert statuses_of(study) == ["reused", "reused", "computed", "resumed"]


def test_an_edited_checkpoint_and_its_chunks_of_the_third_release_open(tmp_path, digits):
    values = read_json(THIRD_RELEASE / "values.json", "record")
    model = load_checkpoint(THIRD_RELEASE / "edited.safetensors")
    with token_mode(model, "off"):
        logits = model(digits.test.images[:2] / 255)
    assert torch.allclose(logits, torch.tensor(values["logits"]), atol=1e-5)
    out = shutil.copytree(THIRD_RELEASE / "chunks", tmp_path / "chunks")
    files = set(out.rglob("*"))
    results = evaluate(model, digits.test.head(8), out=out, **stored_runs.EVALUATION)
    assert {name: result.correct for name, result in results.items()} == values["correct"]
    assert set(out.rglob("*")) == files
    model.register_forward_hook(lambda *_: None)  # which no probe can see
    evaluate(model, digits.test.head(8), out=out, **stored_runs.EVALUATION)
    assert len(list(out.iterdir())) == 2


def test_a_training_under_the_first_quick_profile_is_reused_with_its_settings(tmp_path):
    out = shutil.copytree(RELEASE / "quick", tmp_path / "quick")
    small = {"backbone": "swin_micro", "train_images": 32, "device": "cpu"}
    settings = profile_settings("quick", epochs=15, validation_images=1000, **small)
    (original,) = RELEASE.glob("quick/store/*/model.safetensors")
    trained = Study("test", settings, out, keep="all").train("vanilla")
    assert trained.path.read_bytes() == original.read_bytes()


@pytest.mark.slow
def test_the_first_releases_records_are_drawn(tmp_path):
    records = RELEASE / "quick" / "results"
    script = notebook_file("cost").with_suffix(".py")
    study = run_notebook(script, records=str(records), out=str(tmp_path))["study"]
    assert len(study.served) == len(study.records.all)
    assert (tmp_path / "figures" / "cost.png").exists()


def test_an_old_warning_gets_its_cause(tmp_path):
    texts = ["Square stops, so it overstates the accuracy of a random model.", "A note."]
    texts += ["PGD may overstate the accuracy.", "The sanity check “a” failed (b)."]
    (stored,) = RELEASE.glob("study/results/records/attack-*.json")
    record = read_json(stored, "record")
    record["result"]["fgsm"]["warnings"] = texts
    write_json(tmp_path / "record.json", "record", record)
    causes = read_entry(tmp_path / "record.json")["result"]["fgsm"]["causes"]
    assert causes == ["noise", "other", "misled", "failed check"]


def test_a_studys_attack_goes_on_from_the_chunks_of_release_0_3(tmp_path):
    study = study_in(tmp_path, eval_batch_size=4)
    model = study.train("vanilla")
    study.deadline = 0
    with pytest.raises(OutOfTime):
        study.attack(model, "fgsm", 8)
    (chunk,) = tmp_path.rglob("chunk-*")
    (version := chunk.parent / "model-0123-4567").mkdir()
    written = chunk.rename(version / chunk.name).stat().st_mtime_ns
    with pytest.raises(OutOfTime):
        study.attack(model, "fgsm", 8)
    assert len(list(tmp_path.rglob("chunk-*"))) == 2
    assert chunk.stat().st_mtime_ns == written


def test_records_are_drawn_and_say_that_the_code_has_changed():
    study = drawn_from(RELEASE / "study")
    (stored,) = RELEASE.glob("study/results/records/attack-*.json")
    result = study.attack(study.train("vanilla"), "fgsm", 20)
    assert result.correct == read_json(stored, "record")["result"]["fgsm"]["correct"]
    assert "since these records were made" in caveat(study.records.all)
    assert study.settings.query_sweep_images is None  # or `ablations` would ask for more


def test_an_old_record_does_not_answer_for_an_attack_whose_default_has_changed():
    study = drawn_from(THIRD_RELEASE / "study")
    assert study.attack(study.train("vanilla"), "cw", 2, steps=2, c=1e-4).settings["c"] == 1e-4
    with pytest.raises(ValueError, match="No copied record"):
        study.attack(study.train("vanilla"), "cw", 2, steps=2)
    attacks = [record for record in shipped("cpu").all if record["request"]["kind"] == "attack"]
    names = {name for record in attacks for name in record["result"]}
    assert "autoattack" not in names | set(shipped("cpu").settings.backbone_attacks)
    assert "short_autoattack" in names


def test_a_new_index_keeps_the_real_autoattack(tmp_path):
    study_in(tmp_path, backbone_attacks="autoattack").finish()
    assert copied("test", tmp_path / "results").settings.backbone_attacks == ("autoattack",)


def test_a_released_cpu_run_keeps_the_size_of_its_audit():
    settings = recorded_settings({"profile": "cpu", "audit_seeds": 1, "audit_images": 256})
    assert (settings.audit_seeds, settings.query_audit_images) == (1, 256)
