"""Released names of a study, its store and its report."""

import dis
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

MODULES: dict[str, str] = {
    "reit_core.evaluation.flops": "reit_study.experiments.flops",
    "reit_core.runtime.bytecode": __name__,
    "reit_core.runtime.fingerprints": __name__,
    "reit_core.study.dry_run": "reit_study.experiments.dry_run",
    "reit_core.study.models": "reit_study.experiments.models",
    "reit_core.study.pages": "reit_study.report.pages",
    "reit_core.study.plots": "reit_study.report.plots",
    "reit_core.study.report": "reit_study.report.report",
    "reit_core.study.resources": "reit_study.resources",
    "reit_core.study.shipped": "reit_study.experiments.shipped",
    "reit_core.study.speed": "reit_study.experiments.speed",
    "reit_core.study.store": "reit_study.experiments.store",
    "reit_core.study.study": "reit_study.experiments.study",
    "reit_core.study.tables": "reit_study.report.tables",
    "reit_core.study.verdicts": "reit_study.report.verdicts",
    "reit_study.experiments.released": "reit_study.experiments.migrations",
    "reit_study.experiments.starts": __name__,
}
NAMES: dict[str, dict[str, str]] = {
    "reit_study.experiments.dry_run": {"UNBROKEN": "reit_audit.attacks.attack:UNBROKEN"},
    "reit_study.experiments.methods": {"Method.settings_read": f"{__name__}:settings_read"},
    "reit_study.experiments.migrations": {"answers": f"{__name__}:answers"},
    "reit_study.experiments.store": {
        "CODE": f"{__name__}:CODE",
        "RELEASED": "reit_study.experiments.migrations:RELEASED",
        "Store.was_asked": f"{__name__}:was_asked",
    },
    "reit_study.resources": {name: f"{__name__}:{name}" for name in ("code_of", "source_digest")},
}

PACKAGES = ("reit_core", "reit_audit", "reit_study")
PLUMBING = tuple(f"reit_core.runtime.{name}" for name in ("deadline", "files", "progress"))
PLUMBING_LIBRARIES = {"pydantic", "pydantic_core", "annotated_types", "tqdm"}
CODE = {"train": ("method", "training"), "attack": ("method", "evaluation"), "measure": ("method",)}
ROUNDING = 1e-6
Weights = dict[str, Any]


@dataclass(frozen=True)
class Fingerprint:
    own: str
    code: dict[str, str]

    @property
    def digest(self) -> str:
        from reit_core.runtime.seeds import digest

        return digest(self.own, self.code)


def fingerprint(*things: Any, weights: bool = True) -> Fingerprint:
    """A digest of models, functions and plain values, with the revisions of our code."""
    import torch

    from reit_core.method.entangling import token_settings
    from reit_core.runtime.seeds import digest
    from reit_core.runtime.sources import function_digest, model_digest
    from reit_core.runtime.witness import REVISIONS

    def described(thing: Any) -> Any:
        if isinstance(thing, torch.nn.Module):
            state = thing.state_dict() if weights else None
            return [repr(thing), model_digest(thing), token_settings(thing), state]
        if isinstance(thing, dict | list | tuple):
            return [*map(described, thing.items() if isinstance(thing, dict) else thing)]
        if hasattr(thing, "tolist"):
            return thing.tolist()
        return function_digest(thing) if hasattr(thing, "__dict__") else repr(thing)

    return Fingerprint(digest(described(things)), {k: str(v) for k, v in REVISIONS.items()})


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in before.items() ^ now.items()})


def operations(code: CodeType) -> str:
    """A digest of a function's instructions."""
    from reit_core.runtime.sources import compiled_digest

    return compiled_digest(code)


class Names(NamedTuple):
    variables: list[str]
    attributes: list[str]
    imports: list[tuple[str, str | None]]


def names_used(code: CodeType) -> Names:
    steps = list(_instructions(code))
    return Names(
        sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}),
        sorted({step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}),
        [
            ("." * dots.argval + step.argval, name)
            for dots, names, step in zip(steps, steps[1:], steps[2:], strict=False)
            if step.opname == "IMPORT_NAME"
            for name in names.argval or [None]
        ],
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def adopt_stored_start(model: Any, folder: Path) -> None:
    """Load the weights in `folder` that differ from these by rounding alone, or else save these."""
    from reit_core.runtime.files import read_tensors, write_tensors
    from reit_core.runtime.seeds import digest

    ours = model.state_dict()
    path = folder / f"{digest({name: v.real > 0 for name, v in ours.items()})}.safetensors"
    if not path.exists():
        write_tensors(path, "starting weights", ours, {})
    stored = read_tensors(path, "starting weights")[0]
    pairs = [(v.cpu().double(), stored[name].double()) for name, v in ours.items()]
    if all((a - b).abs().max() <= ROUNDING * a.abs().max() for a, b in pairs):
        model.load_state_dict(stored)


def answers(record_file: Path, request: dict[str, Any], inputs: dict[str, Any]) -> bool:
    """Whether a record of ad4df92 is of this request, data and weights."""
    from reit_core.runtime.files import read_json
    from reit_study.experiments.requests import request_id

    with suppress(OSError, ValueError):
        record = read_json(record_file, "record")
        theirs = {k: v for k, v in record["inputs"].items() if k not in ("code", "source")}
        same_request = request_id(record["request"]) == request_id(request)
        return same_request and all(inputs.get(key) == value for key, value in theirs.items())
    return False


def was_asked(self: Any, request: dict[str, Any], inputs: dict[str, Any]) -> bool:
    """Whether a store has an entry for this request and these inputs, finished or not."""
    from reit_core.runtime.witness import differences

    return any(not differences(entry["inputs"], inputs) for entry in self.entries(request))


def settings_read(self: Any, settings: Any) -> dict[str, Any] | None:
    """The settings that a user's method can see."""
    parameters = [] if self.built_in else self._parameters()
    if "settings" in parameters:
        return settings.deciding()
    return {"images": settings.calibration_images} if "images" in parameters else None


def code_of(*patterns: str) -> list[str]:
    """The bare code of the core's files that match."""
    from reit_study.resources import PACKAGE, bare_code

    files = (file for pattern in patterns for file in sorted(PACKAGE.glob(pattern)))
    return [bare_code(file.read_text(encoding="utf-8")) for file in files]


def source_digest(folder: str) -> str:
    from reit_core.runtime.seeds import digest

    return digest(code_of(f"{'../reit_audit' if folder == 'evaluation' else folder}/**/*.py"))
