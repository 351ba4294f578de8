"""Reading the records, stores and study indexes that earlier releases wrote.

Format 1 came from two commits of release 0.1.0. Records of 5e6a4a3 have digests of the code that
made them, and those of ad4df92 have none. Format 2 has a witness in their place.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from reit_audit.results import Cause
from reit_core.method.entangle import weights_of
from reit_core.training.state import PREVIOUS_STATE, STATE
from reit_study.data.datasets import Data
from reit_study.experiments.requests import STARTING_POINT, Record, Request, request_id, stages_of
from reit_study.settings.fields import Settings
from reit_study.settings.profiles import profile_settings
from reit_support.files import read_json, read_tensors
from reit_support.identity import Identity, revisions
from reit_support.progress import notice
from reit_support.seeds import digest

RELEASED = "release 0.1.0"
# The digests of the source that is revision 1 of each stage. Any other source is revision 0.
_REVISION_1 = {"0aea95b8550df2ee", "9a310bc855ad59cb", "47682b8f6c395e06", "8f6c9117e29105c0"}
_EXACT_START, _DATA_AND_SHAPE = "the exact starting weights", "the data or the model's shape"
# The audit notebook's `matching_noise` under its two texts, which set the noise by one rule.
_REWRITTEN = {"95576e78bd12a735": "ff890ddde223c5fe"}
# Earlier releases saw only a part of a user's code. Their results are reused only under `keep`.
_CHECK = "the way in which your function is checked"
OF_A_USERS_FUNCTION = {_CHECK: 3}
# Commit ba1cb4c knew a measurement by a `text`. These are the paper notebooks', with the `source`.
_SOURCE_OF_TEXT = {
    "c0dce5a47e342f49": "13d9f837beb9244c",  # gradient_cosines
    "fc1622eea907664d": "95576e78bd12a735",  # matching_noise
    "9b4eb6f29bc63a9d": "4b3aac50d642cdcf",  # size_of_the_pair
    "2e744b85014863df": "1a868d59a43b75a2",  # search_curves
    "6cd7ce2e3da2ed5e": "6c3de4b6afed2dae",  # equal_cost
    "0f209c924558cffd": "0704eda9735eafc7",  # operation_counts
}
SETTINGS_FORMAT = {"format": 2}  # in an index whose `autoattack` is the real one


def read_entry(path: Path, kind: str = "record") -> Record:
    """A record or a begun result, in format 2."""
    entry = read_json(path, kind)
    entry = entry if "witness" in entry else _entry_1_to_2(entry)
    entry = _with_causes(_with_the_short_autoattack(entry))
    # A stage that had no number when the entry was written was at its first revision.
    first = dict.fromkeys(revisions(*stages_of(entry["request"])), 1)
    return entry | {"witness": first | entry["witness"]}


def _with_the_short_autoattack(entry: Record) -> Record:
    """Until `autoattack` had `steps`, it meant the attack that is now `short_autoattack`."""
    request = entry["request"]
    settings = request.get("settings", {}).get("autoattack")
    if settings is None or "steps" in settings or "autoattack" in request.get("own", ()):
        return entry
    return json.loads(json.dumps(entry).replace('"autoattack"', '"short_autoattack"'))


def _with_causes(entry: Record) -> Record:
    """Up to release 0.3, the cause of a result's warning showed only in these words of it."""
    causes = {"of a random model": Cause.NOISE, "overstate": Cause.MISLED}
    causes["The sanity check"] = Cause.FAILED_CHECK

    def cause_of(text: str) -> str:
        return next((causes[words] for words in causes if words in text), Cause.OTHER).value

    for result in entry.get("result", {}).values() if entry["request"]["kind"] == "attack" else ():
        result.setdefault("causes", [cause_of(text) for text in result.get("warnings", ())])
    return entry


def settle_attack_work(work: Path) -> None:
    """Up to release 0.3, a study's attack kept its chunks in a subfolder for its model."""
    for version in sorted(work.glob("model-*"), key=lambda folder: folder.stat().st_mtime):
        for chunk in sorted(version.rglob("chunk-*"), key=lambda file: file.stat().st_mtime):
            chunk.replace(work / chunk.name)
        shutil.rmtree(version)


def _entry_1_to_2(old: Record) -> Record:
    request, inputs = old["request"], old.get("inputs", {})
    has_our_code = "code" in old and set(old.get("source", {}).values()) <= _REVISION_1
    revision = int(has_our_code or bool(old.get("kept")))
    witness: Identity = dict.fromkeys(revisions(*stages_of(request)), revision)
    if request["kind"] == "measure" or inputs.get("method") or inputs.get("attacks"):
        witness[_CHECK] = 1
    entry = {key: value for key, value in old.items() if key not in ("code", "source")}
    entry |= {"inputs": _inputs_1_to_2(request, inputs), "witness": witness}
    if request.get("function") == "speed_ratios" and "result" in old:
        entry["result"] = [_timing_1_to_2(case) for case in old["result"]]
    return entry | {"kept": old.get("kept", [])}


def _inputs_1_to_2(request: Request, old: dict[str, Any]) -> Identity:
    if request["kind"] == "train":
        new: Identity = {}
        if "splits" in old:
            new["the training data"], new["the validation data"] = old["splits"]
        else:
            new[_DATA_AND_SHAPE] = old.get("data")
        if request["recipe"]["weights"] == "file":  # any other start follows from the request
            new[_EXACT_START] = old.get("weights")
    elif request["kind"] == "attack":
        new = {
            "the test data": old.get("data"),
            "the weights": [old.get("weights"), *(other[0] for other in old.get("surrogates", ()))],
            "the search's precision": "float16" if old.get("float16") else "float32",
        }
    else:
        names = {"data": "the images", "weights": "the weights", "hardware": "the hardware"}
        new = {names[key]: value for key, value in old.items() if key in names}
    return new


def _timing_1_to_2(case: dict[str, Any]) -> dict[str, Any]:
    return {"is_ratio": True, "limit": float(case["target"].split()[-1])} | case


def format_1_inputs(model: nn.Module, data: Data) -> Identity:
    """What a training of format 1 is compared by. They are not stored again."""
    spec = getattr(model, "spec", None)
    return {
        _EXACT_START: digest(weights_of(model)),
        _DATA_AND_SHAPE: digest(data.train.digest, data.validation.digest, spec),
    }


def without_format_1_inputs(inputs: Identity) -> Identity:
    return {k: v for k, v in inputs.items() if k not in (_EXACT_START, _DATA_AND_SHAPE)}


def released_entries(root: Path, kind: str) -> list[Path]:
    """The folders that ad4df92 made."""
    return sorted(root.glob(f"{kind}-{'?' * 16}"))


def unfinished_format_1_training(root: Path, asked: Record) -> Record | None:
    """A begun result for a training that ad4df92 began, which left nothing but its state."""
    if _EXACT_START not in (inputs := asked["inputs"]):
        return None
    splits = [inputs["the training data"], inputs["the validation data"]]
    old_inputs = {"weights": inputs[_EXACT_START], "splits": splits}
    for folder in released_entries(root, "train"):
        if (folder / "begun.json").exists():  # it has been taken over before
            continue
        if is_unfinished_run_of(folder / "unfinished", asked["request"], old_inputs):
            notice(f"Going on with a training that {RELEASED} began.")
            return asked | {"key": folder.name, "time": folder.stat().st_mtime, "kept": [RELEASED]}
    return None


def is_unfinished_run_of(work: Path, request: Request, inputs: dict[str, Any]) -> bool:
    """Whether `work` holds this training, begun from the same weights on the same data."""
    for path in (work / STATE, work / PREVIOUS_STATE):
        with suppress(OSError, ValueError):
            content = read_tensors(path, "training state")[1]
            identity = content["identity"]
            theirs = request | {key: identity[key] for key in ("seed", "tokens")}
            # The state names no backbone. The digests of its weights and data stand for that.
            theirs["recipe"] = {
                key: identity.get(key, value)
                for key, value in request["recipe"].items()
                if key in identity or key in STARTING_POINT
            }
            return (
                request["method"] in ("vanilla", "reit")
                and request["recipe"].get("statistics") != "weights"
                and request["recipe"].get("enlarge_to") is None
                and request_id(theirs) == request_id(request)
                and content["start"] == inputs["weights"]
                and [identity["data"], identity["validation"]] == inputs["splits"]
            )
    return False


def recorded_settings(recorded: dict[str, Any]) -> Settings:
    """The settings in a study's index. One that it lacks gets the value that describes that run."""
    lacking: dict[str, Any] = {
        "restarts": (),
        "query_sweep_images": None,
        "released_code_images": None,
        "query_audit_images": recorded["audit_images"],
        "onepixel_images": None,
        "clean_images": None,
        "in_ball_images": None,
        "square_budgets": (10, 100, 1000),
        "audit_in_ball": "full_audit" not in recorded,
    }
    if recorded.get("full_audit"):  # which included that attack
        recorded = recorded | {"audit_in_ball": True}
    known = {key: value for key, value in recorded.items() if key in Settings.model_fields}
    if SETTINGS_FORMAT.keys().isdisjoint(recorded) and "backbone_attacks" in known:
        renamed = {"autoattack": "short_autoattack"}
        known["backbone_attacks"] = [renamed.get(name, name) for name in known["backbone_attacks"]]
    return profile_settings(**lacking | known)


def measured_by(record: Record, source: str) -> bool:
    """Whether a measurement was made by this text of its function, as far as the record shows."""
    request = record["request"]
    recorded = request.get("source") or _SOURCE_OF_TEXT.get(request.get("text"), source)
    return bool(recorded in (source, _REWRITTEN.get(source)))
