"""Studies small enough to train in a moment."""

from PIL import Image

from reit_study.experiments.study import Study
from reit_study.settings.profiles import profile_settings

TINY = {
    "device": "cpu",
    "max_steps": 2,
    "seeds": [0],
    "train_images": 256,
    "validation_images": 8,
    "images": 6,
    "query_images": 2,
    "audit_images": 2,
    "sweep_images": 4,
    "queries": 10,
    "audit_steps": 2,
    "audit_draws": 2,
    "draws": 2,
}


def tiny_study(out, fresh_since=None, keep=None, deadline=None, **changes):
    settings = profile_settings("quick", **TINY | changes)
    return Study("test", settings, out, fresh_since, keep, deadline)


def statuses_of(study):
    return [status for _, _, status in study.served.values()]


def photos(folder):
    for number in range(20):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / str(number % 2) / f"{number}.png")
    return str(folder)


def run_notebook(script, **parameters):
    """A notebook's .py in this process, with `parameters` set as papermill sets them."""
    first, start, rest = script.read_text("utf-8").partition("# %%\nfrom reit_")
    namespace = {"__name__": "notebook"}
    exec(first, namespace)
    namespace.update(parameters)
    # The same line numbers, because a study reads the source of a function that it measures with.
    exec(compile("\n" * first.count("\n") + start + rest, str(script), "exec"), namespace)
    return namespace
