"""Starting weights that are the same bits on every machine that uses a store.

One seed gives weights whose last bit differs between processors, as between Intel's and AMD's. A
training's key holds their digest, so a store that moved would otherwise train everything again.
"""

from pathlib import Path

from torch import Tensor, nn

from reit_core.runtime import ranks
from reit_core.runtime.files import DamagedFileError, read_tensors, write_tensors
from reit_core.runtime.seeds import digest

ROUNDING = 1e-6  # of a tensor's largest entry: about eight times float32's last bit
Weights = dict[str, Tensor]


def adopt_stored_start(model: nn.Module, folder: Path) -> None:
    """Load the weights in `folder` that only rounding sets apart from these, or else save these."""
    ours = model.state_dict()
    signs = digest({name: values.real > 0 for name, values in ours.items()})  # rounding keeps them
    path = ranks.gather(folder / f"{signs}.safetensors")[0]
    ranks.on_first_rank(lambda: _save_unless_whole(path, ours))
    stored = read_tensors(path, "starting weights")[0]
    if all(_differ_by_rounding(values, stored[name]) for name, values in ours.items()):
        model.load_state_dict(stored)


def _save_unless_whole(path: Path, weights: Weights) -> None:
    try:
        read_tensors(path, "starting weights")
    except (FileNotFoundError, DamagedFileError):
        write_tensors(path, "starting weights", weights, {})


def _differ_by_rounding(ours: Tensor, theirs: Tensor) -> bool:
    ours = ours.cpu()
    if ours.equal(theirs):
        return True
    if not ours.is_floating_point():
        return False
    return bool((ours - theirs).abs().max() <= ROUNDING * ours.abs().max())
