"""An identity sees every edit and forgives rounding, and a file is checked against its digest."""

import importlib
import json
import os
import runpy
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import digits_model, run
from torch import nn

from reit_core import entangle, token_mode
from reit_core.method import layer
from reit_core.training import muon
from reit_support import reach, release
from reit_support.files import (
    DamagedFileError,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from reit_support.identity import FILES, code_identity, differences, sketch, start_identity
from reit_support.seeds import digest


def identity_of(thing):
    return code_identity({"it": thing}, ())


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_sketches_agree_through_rounding_and_not_through_an_edit(size):
    generator = torch.Generator().manual_seed(size)
    values, noise = torch.randn(2, size, generator=generator)
    stored = {"part": sketch(values)}
    assert not differences(stored, {"part": sketch(values * (1 + 1e-5 * noise))})
    for edited in (values * 1.001, values + 0.01 * noise, torch.cat([values[1:], -values[:1]])):
        assert differences(stored, {"part": sketch(edited)}) == ["part"]


def test_a_missing_part_is_not_compared_but_a_missing_file_is():
    assert differences({"a": "x", "b": 1, "c": 2}, {"a": "y", "b": 1, "d": 3}) == ["a"]
    assert differences({}, {FILES: {"new.py": "x"}}) == ["new.py"]
    assert differences({FILES: {"old.py": "x"}}, {FILES: {}}) == ["old.py"]


def test_a_small_tensor_of_the_start_counts_beside_a_large_one():
    large = torch.randn(1000, 1000)
    first, rounded, edited = (
        start_identity({"large": large, "gate": torch.tensor([gate])})
        for gate in (1e-3, 1.000001e-3, 2e-3)
    )
    assert not differences(first, rounded)
    assert differences(first, edited)


SCRIPT = '''
import dataclasses, functools, types, torch
STEPS, UNUSED, log = 10, 1, []
config = types.SimpleNamespace(sizes={"first": 3}, unread=4)
table = {"by key": lambda: 21}
@dataclasses.dataclass
class Base:
    """A class."""
    width: int = 31
    @property
    def doubled(self): return 32 * self.width
    @staticmethod
    def fixed(): return 33
class Part(Base):
    SHARE = 34
    @functools.cached_property
    def late(self): return 35
@functools.cache
def cached(): return 41
@torch.no_grad()
def helper(depth):
    return helper(depth - 1) + cached() if depth else sorted([], reverse=True)
def by_name(): return 51
def dynamic(): return globals()["by_" + "name"]()
def idea(model, rate=0.5):
    """What it does."""
    total = rate * STEPS  # a comment
    log.append(total * config.sizes["first"])
    return [table[key]() for key in table], Part().doubled, helper(2), model in {"a", "b", "c"}
'''


def defined(folder, text, name="idea", run_name="__main__"):
    (folder / "script.py").write_text(text)
    return identity_of(runpy.run_path(str(folder / "script.py"), run_name=run_name)[name])


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("# a comment", "\n\n    # another", False),
        ('"""What it does."""', "", False),
        ("depth else sorted([], reverse=True)", "depth else sorted(\n[],\nreverse=True,\n)", False),
        ("A class.", "More words.", False),
        ("10, 1, []", "10, 2, [7]", False),
        ("unread=4", "unread=5", False),
        ("10,", "11,", True),
        ("0.5", "0.6", True),
        ('"first": 3', '"first": 2', True),
        ("reverse=", "key=", True),
        *((str(number), "99", True) for number in (21, 31, 32, 33, 34, 35, 41)),
    ],
)
def test_a_function_of_a_script_counts_with_all_that_it_reaches(old, new, counts, tmp_path):
    assert old in SCRIPT
    assert (defined(tmp_path, SCRIPT) != defined(tmp_path, SCRIPT.replace(old, new))) is counts


def test_a_function_that_is_looked_up_by_a_computed_name_counts(tmp_path):
    first, same, other = (
        defined(tmp_path, text, "dynamic") for text in (SCRIPT, SCRIPT, SCRIPT.replace("51", "99"))
    )
    assert first == same != other


def test_a_function_counts_by_its_syntax_tree_and_as_it_was_loaded(tmp_path):
    terse = "def idea(x):\n    try: x = f'{x!r:>{x}}'\n    except OSError: pass\n"
    formatted = terse.replace(": x", ":\n        x").replace(": pass", ":\n        pass")
    assert defined(tmp_path, terse) == defined(tmp_path, formatted.replace("'", '"'))
    # Python 3.11, 3.12 and 3.13 all gave this.
    assert release.bare_digest(terse.encode()) == "f057bd1db7df4dec"
    loaded = runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")["idea"]
    edited = defined(tmp_path, formatted.replace("OSError", "KeyError"))
    assert identity_of(loaded) != edited


def test_a_file_that_is_imported_by_a_computed_name_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (tmp_path / "losses").mkdir()
    found = []
    for text in ("x = 1", "x = 1  # the same", "x = 2"):
        (tmp_path / "losses" / "mine.py").write_text(text)
        found.append(identity_of(lambda name: importlib.import_module(f"losses.{name}")))
    assert found[0] == found[1]
    assert differences(found[0], found[2]) == ["mine.py"]


def test_a_project_may_move_but_not_read_another_of_its_files(tmp_path):
    text = "import pathlib\nDATA = pathlib.Path(__file__).parents[1] / 'a'\ndef idea(): DATA"
    folders = [tmp_path / place / "src" for place in ("here", "over/there")]
    for folder in folders:
        folder.mkdir(parents=True)
    first, moved = (defined(folder, text) for folder in folders)
    assert first == moved != defined(folders[0], text.replace("'a'", "'b'"))


def test_what_a_pass_leaves_in_an_attribute_does_not_count():
    class Remembering(nn.Flatten):
        def __init__(self, threshold):
            super().__init__()
            self.calls, self.seen, self.threshold = 0, [], torch.tensor(threshold)

        def forward(self, x):
            self.calls, self.last, self.threshold = self.calls + 1, x, self.threshold.clone()
            self.seen.append(len(x))
            return super().forward(x)

    def found(model):
        return code_identity({"it": model}, (), torch.rand(2, 1, 2, 2))

    model = Remembering(2)
    assert found(model) == found(model) == found(Remembering(2)) != found(Remembering(3))


def test_a_distribution_is_a_library_wherever_it_lies(tmp_path, monkeypatch):
    (info := tmp_path / "targeted-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("targeted.py,sha256=a,1")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("targeted", "beside_it"):
        (tmp_path / f"{name}.py").write_text("def idea(): pass")
    assert not reach.is_users(__import__("targeted").idea)
    assert reach.is_users(__import__("beside_it").idea)


def test_an_imported_file_counts_whole_but_for_its_comments(tmp_path):
    edits = SCRIPT, SCRIPT.replace("a comment", "another"), SCRIPT + "torch.manual_seed(0)"
    first, same, other = (defined(tmp_path, text, run_name="imported") for text in edits)
    assert first == same
    assert differences(first, other) == ["script.py"]


def test_an_import_inside_a_function_is_followed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def late():
        from imported_late import STEPS

        return STEPS

    found = []
    for steps in (1, 1, 2):
        (tmp_path / "imported_late.py").write_text(f"STEPS = {steps}")
        found.append(identity_of(late))
        del sys.modules["imported_late"]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(("origin", "changed"), [("dir_info", ["mine"]), ("archive_info", [])])
def test_a_package_that_pip_copied_from_a_folder_counts(origin, changed, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (info := site / "mine-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0")
    (info / "direct_url.json").write_text(json.dumps({origin: {}}))
    (site / "mine.py").write_text("def idea(): pass")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(reach, "_installed_from_source", reach._installed_from_source.__wrapped__)
    found = []
    for content in ("first", "second"):
        (info / "RECORD").write_text(f"mine.py,sha256={content},16")
        found.append(identity_of(__import__("mine").idea))
    del sys.modules["mine"]
    assert differences(*found) == changed


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self._factor, self.lock, self.generator = factor, threading.Lock(), np.random.default_rng()


def hooked(value):
    model = digits_model()
    model.backbone.head.register_forward_hook(lambda module, x, y: value * y)
    return model


def with_a_masked_gradient(value):
    model = nn.Linear(2, 2)
    model.weight.register_hook(lambda gradient: value * gradient)
    return model


def with_frozen_head(value):
    model = digits_model()
    model.backbone.head.requires_grad_(value == 2)
    return model


@pytest.mark.parametrize(
    "made_with",
    [
        Scaled,
        hooked,
        with_frozen_head,
        with_a_masked_gradient,
        lambda value: Scaled(SimpleNamespace(deep=[{"down": np.array([value])}])).forward,
        lambda value: nn.BatchNorm1d(4, momentum=1 / value),
        lambda value: entangle(digits_model(False), steps=value),
        lambda value: torch.fx.symbolic_trace(nn.Sequential(*[nn.ReLU()] * value)),
        lambda value: partial(pow, exp=value),
        lambda value: partial(torch.mul, torch.tensor(value)),
        lambda value: {"steps": value}.get,
        lambda value: np.random.default_rng(value).normal,
        lambda value: eval(f"lambda x: {value} * x"),  # no file holds its source
    ],
)
def test_a_value_counts_however_it_is_held(made_with):
    first, same, other = (identity_of(made_with(value)) for value in (2, 2, 3))
    assert first == same != other


def test_a_model_counts_by_its_mode_and_not_by_its_draws():
    model = digits_model().eval()
    before = identity_of(model)
    model(torch.rand(2, 1, 8, 8))
    assert identity_of(model) == before
    with token_mode(model, "off"):
        assert identity_of(model) != before


def test_a_fingerprint_stands_for_the_attributes():
    class Counting(Scaled):
        def __fingerprint__(self):
            return self._factor > 0

    assert identity_of(Counting(1)) == identity_of(Counting(2)) != identity_of(Counting(-1))


def our_edits():
    return code_identity({}, release.PACKAGES)[FILES]


@pytest.mark.parametrize(
    ("owner", "name", "value", "file"),
    [
        (muon.Muon, "step", lambda self: None, "reit_core/training/muon.py"),
        (layer, "search", lambda: None, "reit_core/method/layer.py"),
    ],
)
def test_a_patch_of_our_code_in_memory_counts(owner, name, value, file, monkeypatch):
    monkeypatch.setattr(release, "RELEASED", release.manifest())
    assert our_edits() == {}
    monkeypatch.setattr(owner, name, value, raising=False)
    assert list(our_edits()) == [file]


def test_a_clone_shows_its_edits_until_they_are_released(tmp_path, monkeypatch):
    file = tmp_path / "reit_core" / "stage.py"
    file.parent.mkdir()
    monkeypatch.setattr(release, "ROOT", tmp_path)

    def edits_after(text, restart=True, released=False):
        file.write_bytes(text.encode())
        if restart:
            monkeypatch.setattr(release, "AT_IMPORT", release.our_files("reit_core"))
        if released:
            monkeypatch.setattr(release, "RELEASED", release.manifest())
        return our_edits()

    assert edits_after("x = 1\n", released=True) == {}
    assert edits_after('"""Words."""\r\nx = 1  # more\r\n', restart=False) == {}
    under_a_running_process, edited = edits_after("x = 2", restart=False), edits_after("x = 2")
    assert list(edited) == list(under_a_running_process) == ["reit_core/stage.py"]
    assert under_a_running_process != edited != edits_after("x = 3")
    assert edits_after("x = 1", restart=False)  # the process may still run the edit
    assert edits_after("x = 2", released=True) == {}  # as after a pull or an upgrade
    assert edits_after("x = 4", restart=False)
    monkeypatch.setattr(release, "MANIFEST", tmp_path / "release.json")
    (file.parent / "added.py").write_text("y = 1")
    release.MANIFEST.write_text(json.dumps(release.manifest()))
    assert our_edits() == {}  # as during a pull


IN_A_NEW_PROCESS = """
import runpy, reit_core
from reit_support.identity import code_identity
model = reit_core.entangle(reit_core.build_classifier("vit_micro", 2, image_size=8))
print(code_identity({"f": runpy.run_path("script.py")["idea"], "model": model}, ()))
"""


@pytest.mark.slow
def test_a_new_process_finds_the_same_identity(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT)
    exec(IN_A_NEW_PROCESS, {})
    other = run([sys.executable, "-c", IN_A_NEW_PROCESS], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert other.stdout == capsys.readouterr().out


def test_any_changed_byte_of_a_file_is_refused_or_changes_nothing(tmp_path):
    tensors, content = {"w": torch.arange(4.0), "none": torch.zeros(0)}, {"step": 12, "a": {1: 0.5}}
    write_tensors(tmp_path / "tensors", "checkpoint", tensors, content)
    write_json(tmp_path / "json", "record", content)
    for name, kind, read in (
        ("tensors", "checkpoint", read_tensors),
        ("json", "record", read_json),
    ):
        path = tmp_path / name
        whole, expected = path.read_bytes(), digest(read(path, kind))
        name_of_digest = range(start := whole.index(b"content_digest"), start + 14)
        for place in set(range(len(whole))) - set(name_of_digest):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            try:
                found = digest(read(path, kind))
            except ValueError as error:
                found = expected if str(path) in str(error) else error
            assert found == expected


def test_a_file_that_ends_in_zeros_is_damaged_and_one_without_a_digest_opens(tmp_path):
    path, tensors = tmp_path / "model.safetensors", {"w": torch.ones(100)}
    write_tensors(path, "checkpoint", tensors, {})
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(DamagedFileError, match=r"model\.safetensors"):
        read_tensors(path, "checkpoint")
    stamp = {"format": "reit checkpoint", "format_version": 1}
    safetensors.torch.save_file(tensors, path, {"reit": json.dumps(stamp)})
    assert read_tensors(path, "checkpoint")[0]["w"].equal(tensors["w"])
