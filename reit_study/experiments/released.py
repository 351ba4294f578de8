"""Finding what release 0.1.0 left in a store, whose keys cannot be worked out any more."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from reit_core.runtime.files import read_json, read_tensors
from reit_core.training.state import STATE
from reit_study.experiments.requests import STARTING_POINT, Request, request_id


def released_entries(root: Path, kind: str) -> list[Path]:
    return sorted(root.glob(f"{kind}-{'?' * 16}"))


def answers(record_file: Path, request: Request, inputs: dict[str, Any]) -> bool:
    """Whether a released record is of this request, data and weights."""
    with suppress(OSError, ValueError):
        record = read_json(record_file, "record")
        theirs = {k: v for k, v in record["inputs"].items() if k not in ("code", "source")}
        same_request = request_id(record["request"]) == request_id(request)
        return same_request and all(inputs.get(key) == value for key, value in theirs.items())
    return False


def is_unfinished_run_of(work: Path, request: Request, inputs: dict[str, Any]) -> bool:
    """Whether `work` holds this training, begun from the same weights on the same data."""
    for path in (work / STATE, *work.glob("*.previous.safetensors")):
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
                and request_id(theirs) == request_id(request)
                and content["start"] == inputs["weights"]
                and [identity["data"], identity["validation"]] == inputs["splits"]
            )
    return False
