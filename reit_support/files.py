"""Atomic writes, and JSON and safetensors files that carry a kind, a version and a digest."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from reit_support.progress import notice
from reit_support.seeds import digest

# The newest version of each kind of file. Older versions must keep opening.
FORMAT_VERSIONS = {
    "checkpoint": 3,  # 2 and 3 only add keys, which an older release would ignore
    "training state": 1,
    "attack state": 1,
    "record": 2,  # these two are migrated in reit_study/experiments/migrations.py
    "begun result": 2,
    "study": 1,
    "page": 1,
    "image index": 1,
}


class DamagedFileError(ValueError):
    """A stored file is cut short, is unreadable, or does not match its digest."""


def write_atomically(path: Path, content: bytes | str, *, backup: Path | None = None) -> None:
    """Readers see the old file or the whole new one. The old one moves to `backup`, if given."""
    if isinstance(content, str):
        content = content.encode("utf-8", "backslashreplace")  # a file name may not be UTF-8
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if backup is not None and path.exists():
            path.replace(backup)
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    write_atomically(path, json_text(kind, content))


def json_text(kind: str, content: Mapping[str, Any]) -> str:
    """One top-level key to a line, so that a long list of outcomes stays one line."""
    lines = (
        f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
        for key, value in _stamped(kind, content, {}).items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_json(path: Path, kind: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise DamagedFileError(f"{path} is truncated or is not JSON.") from error
    return _checked(path, kind, content, {})


def write_tensors(
    path: Path,
    kind: str,
    tensors: Mapping[str, Tensor],
    content: Mapping[str, Any],
    *,
    backup: Path | None = None,
) -> None:
    # Copies, because safetensors refuses tied weights.
    copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
    metadata = {"reit": json.dumps(_stamped(kind, content, copies))}
    write_atomically(path, safetensors.torch.save(copies, metadata), backup=backup)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kind} file {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            content = json.loads((file.metadata() or {}).get("reit", "null"))
            # Clones let go of the file, which Windows must be able to replace.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError) as error:
        raise DamagedFileError(f"{path} is truncated or is not a safetensors file.") from error
    return tensors, _checked(path, kind, content, tensors)


def _stamped(kind: str, content: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    as_read = json.loads(json.dumps(dict(content)))
    stamp = {"format": f"reit {kind}", "format_version": FORMAT_VERSIONS[kind]}
    return stamp | {"content_digest": digest(as_read, tensors)} | as_read


def _checked(path: Path, kind: str, content: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    if not isinstance(content, dict) or content.pop("format", None) != f"reit {kind}":
        raise ValueError(f"{path} is not a reit {kind}.")
    version = content.pop("format_version", None)
    if version not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}. Upgrade reit-core."
        )
    written = content.pop("content_digest", None)  # release 0.1.0 wrote none
    if written is not None and written != digest(content, tensors):
        raise DamagedFileError(f"{path} is damaged or was edited: it does not match its digest.")
    return content


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other runs. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        notice("Waiting for another run that is computing the same result.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
