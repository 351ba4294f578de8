"""The parameters cell is the truth, in a kernel that remembers everything."""

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from studies import statuses_of
from traitlets.config import Config

from reit_core import entangle
from reit_core.runtime.deadline import DEADLINE_VARIABLE
from reit_study.settings.parameters import open_study
from reit_study.settings.profiles import profile_settings
from reit_study.settings.run import Run

pytestmark = pytest.mark.filterwarnings("ignore:Validation accuracy stays")
CELL = 'profile = "quick"\nrecompute = False\nfresh = False\nepochs = ...\nimages = ...\n'
OPEN = 'from reit_study.settings.parameters import open_study\nstudy = open_study("x", globals())'
LATER = "rows = [1, 2]\nfor epoch in range(3): count = epoch"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv(DEADLINE_VARIABLE, "inf")  # so that it is put back
    config = Config({"HistoryManager": {"enabled": False}})
    yield InteractiveShell.instance(config=config, user_ns={"__name__": "notebook"})
    InteractiveShell.instance().restore_sys_module_state()
    InteractiveShell.clear_instance()


def run(shell, *cells):
    """The study that the cells leave, or the error that stops them."""
    for cell in cells:
        if error := shell.run_cell(cell, store_history=True).error_in_exec:
            return error
    return shell.user_ns.get("study")


def test_a_deleted_line_is_forgotten(shell):
    assert run(shell, CELL + "std = 0.5", OPEN, LATER).settings.std == 0.5
    assert run(shell, CELL, OPEN, LATER).settings == profile_settings("quick")
    assert run(shell, CELL + "std = 0.5", CELL, OPEN).settings.std == 0.1


def test_a_misspelt_line_is_refused_on_any_run_and_only_while_it_stands(shell):
    for _ in range(2):
        assert "Did you mean 'epochs'" in str(run(shell, CELL + "epoch = 2", OPEN))
        assert run(shell, CELL + "epochs = 2", OPEN, LATER).settings.epochs == 2


def test_cells_run_out_of_turn_never_lose_the_profile(shell):
    run(shell, CELL.replace("quick", "cpu") + "epochs = 2", OPEN, LATER)
    assert run(shell, OPEN).settings == profile_settings("cpu", epochs=2)
    assert "Run the parameters cell" in str(run(shell, "epochs = 3", OPEN))
    settings = run(shell, CELL + "epochs = 4", 'profile = "cpu"', OPEN).settings
    assert settings == profile_settings("cpu", epochs=4)


def test_none_means_none_except_in_the_blanks_of_a_released_notebook(shell):
    released = CELL.replace("...", "None")
    assert run(shell, CELL + "images = None", OPEN).settings.images is None
    assert run(shell, released, OPEN).settings == profile_settings("quick")
    assert run(shell, released, "# Parameters\nimages = None", OPEN).settings.images is None
    injected = '# Parameters\nprofile = "pretrained"\nweights = None'
    assert run(shell, CELL, injected, OPEN).settings.weights is None


@pytest.mark.parametrize("own", ["std = 0.5", '# Parameters\nprofile = "cpu"\nstd = 0.5'])
def test_papermills_cell_adds_to_a_users_own(own, shell):
    injected = '# Parameters\nprofile = "quick"\nrecompute = True'
    assert run(shell, own, injected, OPEN).settings == profile_settings("quick", std=0.5)


def test_a_refusal_is_one_line_and_the_users_own_error_keeps_its_traceback(shell, capsys):
    run(shell, CELL + "eps = 8", OPEN)
    (line,) = capsys.readouterr().out.splitlines()
    assert "Is it 8/255?" in line
    run(shell, "%tb")
    assert "Traceback" in capsys.readouterr().out
    run(shell, "int('x')")
    assert "Traceback" in capsys.readouterr().out


def test_a_fresh_run_that_was_stopped_goes_on(shell, capsys):
    cell = CELL + "fresh = True\nmax_steps = 2\nvalidation_images = 8\n"
    train = "study.train('vanilla'); study.finish()"
    assert statuses_of(run(shell, cell, OPEN, train)) == ["computed"]
    capsys.readouterr()
    assert isinstance(run(shell, cell + "time_limit = '0s'", OPEN, train), KeyboardInterrupt)
    assert "Traceback" not in capsys.readouterr().out
    assert statuses_of(run(shell, cell, OPEN, train)) == ["resumed"]
    assert statuses_of(run(shell, cell, OPEN, train)) == ["computed"]


def test_a_page_names_the_settings_that_differ_from_its_profile(tmp_path):
    report = open_study("x", {"profile": "quick", "std": 0.5, "draws": 10, "out": tmp_path}).report
    report.table("numbers", [{"value": 1}], "A caption.")
    assert "the quick profile, with std = 0.5 (for 0.1)." in report.blocks[0]
    assert "Changed: std = 0.5." in (tmp_path / "tables" / "numbers.md").read_text("utf-8")


def test_cells_that_leave_no_history_are_still_read(shell):
    for cell in (CELL + "epochs = 2", OPEN):
        assert shell.run_cell(cell, store_history=False).success
    assert shell.user_ns["study"].settings.epochs == 2


def test_the_studys_tokens_default_to_the_librarys():
    defaults = dict(entangle.__kwdefaults__)
    del defaults["seed"]
    assert profile_settings("paper").tokens() == defaults


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("eps", "8/255", 8 / 255),
        ("lr", "1e-3", 0.001),
        ("flip", "false", False),
        ("seeds", "[1,2]", (1, 2)),
        ("seeds", "0 1 2", (0, 1, 2)),
        ("seeds", 3, (3,)),
        ("seeds", range(1), (0,)),
        ("seeds", np.arange(2), (0, 1)),
        ("epochs", np.int64(3), 3),
        ("std", "1/10", 0.1),
        ("std", "0 0.3", (0, 0.3)),
        ("std", [0.3], (0.3,)),
        ("queries", "1e3", 1000),
        ("backbones", "['vit_t', 'swin_t']", ("vit_t", "swin_t")),
        ("methods", ["vanilla", "ReiT calibrated"], ("vanilla", "reit_calibrated")),
        ("images", "none", None),
        ("data", 2024, "2024"),
    ],
)
def test_parameters_mean_what_they_say(key, typed, meant):
    study = open_study("table_s1", {"profile": "quick", "fresh": "false", key: typed})
    assert getattr(study.settings, key) == meant
    assert study.fresh_since is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epohcs": 3}, "Did you mean 'epochs'"),
        ({"weight": None}, "Did you mean 'weights'"),
        ({"EPS": 0.1}, "Did you mean 'eps'"),
        ({"eps": 8}, "8/255"),
        ({"epochs": 0}, "epochs=0.*greater than or equal to 1"),
        ({"lr": "nan"}, "lr"),
        ({"seeds": "1,1"}, "repeated"),
        ({"seeds": range(10**12)}, "at most"),
        ({"std": [0.1, -1]}, "std"),
        ({"profile": "qick"}, "Did you mean 'quick'"),
        ({"backbones": "[vit_mni]"}, "Did you mean 'vit_mini'"),
        ({"methods": "vanila"}, "Did you mean 'vanilla'"),
        ({"trainer": "trade"}, "'trades'"),
        ({"out": 2024.1}, "read as a number"),
        ({"time_limit": "30:00"}, "with its unit"),
    ],
)
def test_a_wrong_parameter_stops_the_run(given, message):
    with pytest.raises(ValueError, match=message):
        open_study("table_s1", {"profile": "quick"} | given)


@pytest.mark.parametrize("typed", ["1.5h", "90m", "90 min", "1h30m", "5400s", "1:30:00"])
def test_a_time_limit_as_people_type_it(typed):
    assert Run.read({"time_limit": typed}).time_limit == 5400


def test_the_paper_profile_is_the_papers_recipe():
    cifar, imagenet = profile_settings("paper"), profile_settings("paper", dataset="imagenet")
    assert (cifar.epochs, cifar.milestones, cifar.lr, cifar.eps) == (40, (20, 30), 0.1, 8 / 255)
    assert (imagenet.epochs, imagenet.milestones, imagenet.lr) == (10, (5, 8), 0.01)
    assert (imagenet.eps, imagenet.image_size, imagenet.weights) == (4 / 255, 224, "timm")


def test_milestones_follow_the_epochs_unless_they_are_given():
    def rates(epochs, **given):
        settings = profile_settings("paper", epochs=epochs, **given)
        return [settings.lr_at(epoch, 0) for epoch in range(1, epochs + 1)]

    assert rates(8) == pytest.approx([0.1] * 3 + [0.01] * 2 + [0.001] * 3)
    assert rates(2) == pytest.approx([0.1, 0.01])
    assert rates(3, milestones=[20, 30]) == [0.1] * 3


def test_the_query_attacks_images_follow_the_others_unless_they_are_given():
    fewer = {"audit_images": 8, "sweep_images": 5}
    followed = profile_settings("paper", **fewer)
    assert (followed.query_audit_images, followed.query_sweep_images) == (8, 5)
    given = profile_settings("paper", **fewer, query_audit_images=9, query_sweep_images="none")
    assert (given.query_audit_images, given.query_sweep_images) == (9, None)
    assert profile_settings("quick", sweep_images=300).query_sweep_images == 20
