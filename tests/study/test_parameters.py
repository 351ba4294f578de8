"""What the user set is what runs, in a script and in a kernel that remembers everything."""

import jupytext
import pytest
from IPython.core.interactiveshell import InteractiveShell
from papermill.translators import PythonTranslator
from studies import statuses_of
from traitlets.config import Config

from reit_study import open_study, profile_settings
from reit_study.resources import PAPER_NOTEBOOKS
from reit_study.settings.profiles import ALL_NOTEBOOKS, changed_settings
from reit_study.settings.run import Run

FORGET = "from reit_study import forget_settings\nforget_settings(globals())\n"
BARE = 'profile = "quick"\nrecompute = False\nfresh = False\nepochs = ...\nimages = ...\n'
CELL = FORGET + BARE
OPEN = 'from reit_study import open_study\nstudy = open_study("x", globals())'
LATER = (
    "import statistics\nrows = [1, 2]\nbackbone = 'swin_micro'\nfor epoch in range(3): n = epoch"
)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    config = Config({"HistoryManager": {"enabled": False}})
    folder = str(tmp_path_factory.mktemp("ipython"))
    shell = InteractiveShell(config=config, ipython_dir=folder, user_ns={"__name__": "notebook"})
    yield shell
    shell.restore_sys_module_state()


@pytest.fixture
def shell(kernel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(InteractiveShell, "_instance", kernel)
    kernel.user_ns.clear()
    kernel.user_ns["__name__"] = "notebook"
    del kernel.history_manager.input_hist_raw[1:], kernel.history_manager.input_hist_parsed[1:]
    kernel.init_user_ns()
    return kernel


def run(shell, *cells):
    """The study that the cells leave, or the error that stops them."""
    for cell in cells:
        if error := shell.run_cell(cell, store_history=True).error_in_exec:
            return error
    return shell.user_ns.get("study")


def injected(**values):
    return PythonTranslator.codify(values)


def test_keywords_are_the_settings_and_go_on_top_of_variables():
    for std in (0.05, 0.3):
        assert open_study("x", profile="quick", std=std).settings.std == std
    settings = open_study("x", {"profile": "quick", "std": 0.2, "lr": 0.5}, std=0.4).settings
    assert (settings.std, settings.lr) == (0.4, 0.5)


def test_a_loop_or_a_timed_cell_sets_a_value_like_any_other(shell, capsys):
    load, call = OPEN.splitlines()
    loop = (
        f"{load}\nused = []\nfor std in (0.05, 0.3):\n    {call}\n    used += [study.settings.std]"
    )
    for _ in range(2):
        study = run(shell, CELL, "%%time\nlr = 0.5", loop)
        assert (shell.user_ns["used"], study.settings.lr) == ([0.05, 0.3], 0.5)
    assert "Warning" not in capsys.readouterr().err


def test_a_deleted_line_and_a_later_cell_are_forgotten(shell):
    for _ in range(2):
        study = run(shell, CELL + "std = 0.5", OPEN, LATER)
        assert study.settings == profile_settings("quick", std=0.5)
    assert run(shell, CELL + "# std = 0.5", OPEN, LATER).settings == profile_settings("quick")
    assert run(shell, CELL + "std = 0.5", CELL, OPEN).settings.std == 0.1


def test_a_misspelt_line_is_refused_on_any_run_and_only_while_it_stands(shell):
    for _ in range(2):
        assert "Did you mean 'epochs'" in str(run(shell, CELL + "epoch = 5", OPEN))
        assert "Did you mean 'epochs'" in str(run(shell, OPEN))
        assert "Did you mean 'epochs'" in str(run(shell, CELL + "epoch = 5", OPEN))
        assert run(shell, CELL + "epochs = 5", OPEN, LATER).settings.epochs == 5


def test_cells_run_out_of_turn_name_what_they_read(shell, capsys):
    assert run(shell, CELL + "epochs = 2", 'profile = "cpu"', OPEN, LATER).settings.epochs == 2
    capsys.readouterr()
    assert run(shell, OPEN).settings.backbone == "swin_micro"
    assert "backbone as the kernel holds them" in capsys.readouterr().err


def test_a_setting_above_the_line_that_forgets_is_named(shell, capsys):
    assert run(shell, "std = 0.5", CELL, OPEN).settings.std == 0.1
    assert "not used: std" in capsys.readouterr().err


def test_none_means_none(shell):
    settings = run(shell, CELL + "images = retrained_stds = lr = None", OPEN).settings
    assert (settings.images, settings.retrained_stds, settings.lr) == (None, (), 0.01)


@pytest.mark.parametrize("own", ["std = 0.5", '# Parameters\nprofile = "cpu"\nstd = 0.5'])
def test_papermills_cell_adds_to_a_users_own(own, shell):
    added = injected(profile="quick", fresh=False, epochs=3)
    assert run(shell, own, added, OPEN).settings == profile_settings("quick", std=0.5, epochs=3)


@pytest.mark.parametrize("name", ALL_NOTEBOOKS)
def test_each_paper_notebook_forgets_a_deleted_line(name, shell):
    cells = jupytext.read(PAPER_NOTEBOOKS / f"{name}.py").cells
    first = next(cell.source for cell in cells if "parameters" in cell.metadata.get("tags", []))
    run(shell, first + "\nbeta = 1", first)
    assert "profile" in shell.user_ns
    assert "beta" not in shell.user_ns


def test_a_refusal_is_one_line_and_the_users_own_error_keeps_its_traceback(shell, capsys):
    run(shell, CELL + "eps = 8", OPEN)
    (line,) = capsys.readouterr().out.splitlines()
    assert "Is it 8/255?" in line
    run(shell, "%tb")
    assert "Traceback" in capsys.readouterr().out
    run(shell, "int('x')")
    assert "Traceback" in capsys.readouterr().out


def test_a_fresh_run_that_was_stopped_goes_on(shell, capsys):
    cell = CELL + "fresh = True\nmax_steps = 2\nvalidation_images = 4\nbatch_size = 8\n"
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
    assert "the quick profile, with std = 0.5 (instead of 0.1)." in report.blocks[0]
    assert "Changed: std = 0.5." in (tmp_path / "tables" / "numbers.md").read_text("utf-8")


def test_cells_that_leave_no_history_are_still_read(shell):
    for cell in (CELL + "epochs = 2", OPEN):
        assert shell.run_cell(cell, store_history=False).success
    assert shell.user_ns["study"].settings.epochs == 2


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
        ({"backbone_attacks": "pdg"}, "Did you mean 'pgd'"),
        ({"sigma": [0.1]}, "'sigma'. Did you mean 'std'"),
        ({"Epsilon": 0.1}, "Did you mean 'eps'"),
        ({"statistics": "weights"}, "needs pretrained weights"),
        ({"enlarge_to": 4}, "less than image_size"),
        ({"methods": "vanila"}, "Did you mean 'vanilla'"),
        ({"trainer": "trade"}, "'trades'"),
        ({"out": 2024.1}, "read as a number"),
        ({"time_limit": "30:00"}, "with its unit"),
    ],
)
def test_a_wrong_parameter_stops_the_run(given, message):
    with pytest.raises(ValueError, match=message):
        open_study("table_s1", {"profile": "quick"} | given)
    with pytest.raises(ValueError, match=message):
        open_study("table_s1", **{"profile": "quick"} | given)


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
    assert profile_settings("cpu", schedule="step").milestones == (5, 8)
    assert profile_settings("cpu", schedule="step", epochs=40).milestones == (20, 30)


@pytest.mark.parametrize(
    ("given", "name", "expected"),
    [
        ({"audit_images": 8}, "query_audit_images", 8),
        ({"audit_images": 8}, "in_ball_images", 8),
        ({"audit_images": 8, "query_audit_images": 9}, "query_audit_images", 9),
        ({"sweep_images": 5}, "query_sweep_images", 5),
        ({"query_sweep_images": "none"}, "query_sweep_images", None),
        ({"images": 8}, "clean_images", 8),
        ({"images": 8, "clean_images": 20}, "clean_images", 20),
        ({"query_images": 20}, "onepixel_images", 20),
        ({"onepixel_images": 500, "images": 300}, "onepixel_images", 300),
        ({"images": 64}, "released_code_images", 64),
        ({}, "released_code_images", 10_000),
    ],
)
def test_a_number_of_images_may_stand_for_another_or_stay_below_it(given, name, expected):
    assert profile_settings("paper", **given).count(name) == expected


def test_the_step_schedule_ends_the_cycles_unless_they_are_given():
    settings = profile_settings("cpu", restarts="2,6")
    assert changed_settings(settings, epochs=8).restarts == (2, 6)
    assert changed_settings(settings, schedule="step").restarts == ()
    with pytest.raises(ValueError, match="restarts needs schedule=linear"):
        changed_settings(settings, schedule="step", restarts=2)
