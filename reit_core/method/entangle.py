"""Put ReiT into a model: `entangle`, each layer's state, the hooks that run it, and the modes.

The model's own code runs untouched. Just before an attention module, one hook picks its tokens
(draws.py). Just after it, another adds R to its output (layer.py).
"""

import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.method import draws
from reit_core.method import layer as paper
from reit_core.method.architectures import (
    Attention,
    Layout,
    Projections,
    attribute,
    find_attention,
    is_never_called,
    is_read_directly,
    left_plain,
    read_projections,
    refuse_changes_by_hooks,
)
from reit_core.method.draws import Draw, autocasts, is_concrete, is_exporting
from reit_core.method.hugging_face import note_calibration, place_in_config, saved_calibration
from reit_core.method.mean_field import expected_draw, mean_term
from reit_core.method.settings import TokenSettings
from reit_support.seeds import Stream, derive_seed

Model = TypeVar("Model", bound=nn.Module)
Saved = Mapping[nn.Module, list[float] | None]  # a calibration from a Hugging Face config
MODES = ("paired", "single", "mean", "off")
CALIBRATION_KEY = "reit_calibration"  # in the state_dict of a calibrated layer
_CALIBRATED = ("std", "step_size", "bias")  # the settings that `calibrate` chooses
_BYPASSED = (
    "The model does not call its entangled attention modules, so they add no token and it is not "
    "ReiT. Call each as `attn(x)`. `attn.forward(x)`, or using its parts directly, skips its hooks."
)


class Sampler(Stream):
    """All the state of one entangled attention module, which holds it as `layer.sampler`.

    It has no reference back to that module, so deleting a model frees its weights at once.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout  # where the module keeps its weights
        # Those that can share this layer's search. The last comes first, or a deepcopy would
        # recurse through them all.
        self.later_layers: list[Any] = []
        self.given: list[Tensor] | None = None  # noise that a FixedPass has drawn beforehand
        self.memos: dict[int, Any] | None = None  # in which the next draw is saved for backward
        self.calibrated = False  # whether `calibrate` chose the std, the step size and the bias
        self.place: int | None = None  # in the config of a Hugging Face model
        # For `_require_hooks`: its handle, whether our hooks have run, and whether we ourselves are
        # calling a projection to read its weights.
        self.guard: Any = None
        self.has_run = self.reading = False

    def reset(self, settings: TokenSettings, scale: float) -> None:
        self.settings, self.scale = settings, scale  # `scale` is a factor on R
        self.mode: str | None = None  # of `token_mode`. None follows train() and eval().
        self.mean: Draw | None = None  # what the layer adds in the mode "mean"
        self.reseed(secrets.randbits(63))

    def reseed(self, seed: int) -> None:
        self.stream = draws.new_stream(seed)
        # Tokens that were made ahead: for this pass, and for many small ones.
        self.ahead: tuple[Any, Draw] | None = None
        self.reserve: Any = None

    def get_state(self) -> Any:
        return self.stream, self.ahead, self.reserve

    def set_state(self, state: Any) -> None:
        self.stream, self.ahead, self.reserve = state

    def description(self) -> list[Any]:
        """Rounded, because another processor calibrates σ to other last digits."""
        values = self.mode, self.scale, *vars(self.settings).values()
        return [f"{value:.4g}" if type(value) is float else value for value in values]

    def mode_of(self, layer: Any) -> str:
        if self.settings.std == 0:
            return "off"
        return self.mode or ("single" if layer.training else "paired")

    def normal(self, rows: int, width: int, like: Tensor) -> Tensor:
        if self.given is not None:
            return self.given.pop(0)
        return draws.normal(self.stream, [rows, width], like)

    def projections(self, layer: Any) -> Projections:
        self.reading = True
        try:
            return read_projections(layer, self.layout)
        except ValueError as error:  # `entangle` accepted the layer, so it has changed since
            raise ValueError(f"An entangled {type(layer).__name__} now {error}.") from None
        finally:
            self.reading = False


def entangled_layers(model: nn.Module) -> list[Any]:
    """The attention layers that `entangle` changed, in order."""
    return [m for m in model.modules() if isinstance(vars(m).get("sampler"), Sampler)]


def seed_tokens(model: nn.Module, seed: int) -> None:
    """Restart the model's token generators. A plain model is left alone."""
    for index, layer in enumerate(entangled_layers(model)):
        layer.sampler.reseed(derive_seed("tokens", int(seed), index))


def entangle(
    model: Model,
    *,
    std: float | Sequence[float | None] | None = None,
    steps: int | Sequence[int] = TokenSettings.steps,
    step_size: float | Sequence[float] | None = None,
    optimizer: str | Sequence[str] = TokenSettings.optimizer,
    inference: str | Sequence[str] = TokenSettings.inference,
    seed: int | None = None,
    renormalize: bool | Sequence[bool] = TokenSettings.renormalize,
    bias: bool | Sequence[bool] | None = None,
) -> Model:
    """Add a random token to each attention layer of a vision transformer, in place.

    In train mode a layer draws one token of deviation `std`. In eval mode it also searches for a
    second one, in `steps` steps of `step_size`, and a coin picks one of the two. `std=0` is the
    plain model. Without a `seed`, tokens are unpredictable.

    `inference="token"` adds the chosen token itself in place of R, as the authors' released code
    does. `bias=False` leaves the layer's biases out of the token's key and value.

    The defaults are the paper's: `std=0.1`, `step_size=0.01` and `bias=True`. That is the method as
    published, which needs fine-tuning. To keep what pretrained weights know, follow with
    `calibrate`. A second call replaces the settings of the first, but a calibration stays unless
    you give a `std`. So does one that came through Hugging Face's `from_pretrained`.

    A list gives each layer its own value, and None in a list of `std` leaves that layer as it is.
    `model` may also be a part of a model, such as one block. The state_dict does not change.
    """
    found = find_attention(model)
    for attention in found:
        if attention.layout is None:
            reason = "is an unknown kind of attention. `register_attention` can describe it"
            raise _refusal(model, attention, reason)
    arguments = {
        "std": std,
        "steps": steps,
        "step_size": step_size,
        "optimizer": optimizer,
        "inference": inference,
        "renormalize": renormalize,
        "bias": bias,
    }
    saved = saved_calibration([each.module for each in found]) if std is None else {}
    _entangle_layers(model, found, arguments, seed, saved)
    for reason, names in left_plain(model, found).items():
        warnings.warn(f"entangle left {', '.join(names)} plain: {reason}.", stacklevel=2)
    return model


def _entangle_layers(
    model: nn.Module,
    found: list[Attention],
    arguments: dict[str, Any],
    seed: int | None,
    saved: Saved = MappingProxyType({}),
) -> None:
    """Check every layer first, so that a refusal leaves the model untouched."""
    if not found:
        raise ValueError(
            f"Cannot entangle {type(model).__name__}: it has neither the attention of timm's ViT, "
            "Swin, BEiT or EVA, nor that of Hugging Face's or torchvision's ViTs. "
            "`register_attention` can describe another."
        )
    pairs = zip(found, _settings_by_layer(arguments, found, saved), strict=True)
    chosen = [(attention, settings) for attention, settings in pairs if settings is not None]
    for attention, settings in chosen:
        try:
            _require_exact(attention, settings)
        except ValueError as error:
            raise _refusal(model, attention, str(error)) from None
    for attention, settings in chosen:
        layer, layout = attention.module, attention.layout
        assert layout is not None
        if not entangled_layers(layer):
            layer.sampler = Sampler(layout)
            _add_hooks(attention, _stages(model, attention, found))
        layer.sampler.reset(
            settings, 1.0 if layout.scale is None else attribute(layer, layout.scale)
        )
        layer.sampler.calibrated |= layer in saved
        layer.sampler.calibrated &= arguments["std"] is None and not settings.bias
        layer.draw = Draw("off")  # that of the latest call
    note_calibrations(model)
    layers = entangled_layers(model)
    for index, layer in enumerate(layers):
        layer.sampler.later_layers = layers[:index:-1]
    if seed is not None:
        seed_tokens(model, seed)


def note_calibrations(model: nn.Module) -> None:
    """Write each layer's calibration where Hugging Face's `save_pretrained` will find it."""
    places = place_in_config([attention.module for attention in find_attention(model)])
    for layer in entangled_layers(model):
        layer.sampler.place = places.get(layer, layer.sampler.place)
        note_calibration(layer)


def _settings_by_layer(
    arguments: dict[str, Any], found: list[Attention], saved: Saved
) -> list[TokenSettings | None]:
    """None stands for a layer that is left as it is."""
    columns, count = {}, len(found)
    for name, given in arguments.items():
        if given is None and name in _CALIBRATED:
            continue
        value = given.tolist() if hasattr(given, "tolist") else given  # NumPy's or torch's
        columns[name] = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(columns[name]) != count:
            raise ValueError(f"{name} has {len(value)} values for {count} attention layers.")
    if columns.get("std") == [None] * count:
        raise ValueError("std must be a number for at least one layer.")
    settings = []
    for index, attention in enumerate(found):
        row = {name: column[index] for name, column in columns.items()}
        sampler = vars(attention.module).get("sampler")
        if "std" not in row and isinstance(sampler, Sampler) and sampler.calibrated:
            row = {name: getattr(sampler.settings, name) for name in _CALIBRATED} | row
        elif attention.module in saved:
            std, step_size = saved[attention.module] or (None, None)
            row = {"std": std, "step_size": step_size, "bias": False} | row
        settings.append(None if row.get("std", 0) is None else TokenSettings(**row))
    return settings


def _require_exact(attention: Attention, settings: TokenSettings) -> None:
    layer, layout = attention.module, attention.layout
    assert layout is not None
    for norm in ("q_norm", "k_norm"):
        if not isinstance(getattr(layer, norm, None), nn.Identity | None):
            raise ValueError(f"has {norm} (qk_norm), under which the closed form of S7 fails")
    if not getattr(layer, "batch_first", True):
        raise ValueError("takes its tokens first and its images second")
    if not isinstance(attribute(layer, layout.heads), int):
        raise ValueError(f"has no number of heads in `{layout.heads}`")
    if entangled_layers(layer):
        projections = layer.sampler.projections(layer)
    else:
        projections = read_projections(layer, layout, check=True)
    inner_width = projections.out.shape[1]
    if sum(len(matrix) for matrix in projections.matrices) != 3 * inner_width:
        raise ValueError("has q, k and v of unlike widths")
    if settings.inference == "token" and projections.matrices[0].shape[1] != inner_width:
        raise ValueError('has heads of another width than the token that inference="token" adds')


def _refusal(model: nn.Module, attention: Attention, reason: str) -> ValueError:
    layer = f"{attention.name} ({type(attention.module).__name__})"
    return ValueError(f"Cannot entangle {type(model).__name__}: {layer} {reason}.")


# The hooks.


def _add_hooks(attention: Attention, stages: list[nn.Module]) -> None:
    layer, block, layout = attention.module, attention.block, attention.module.sampler.layout
    layer.register_forward_pre_hook(_before_attention, with_kwargs=True)
    layer.register_forward_hook(_after_attention, with_kwargs=True, prepend=True)
    layer.register_state_dict_post_hook(_save_calibration)
    layer.register_load_state_dict_pre_hook(_load_calibration)
    if isinstance(out := attribute(layer, layout.out), nn.Module):
        layer.sampler.guard = out.register_forward_pre_hook(partial(_require_hooks, layer.sampler))
    if block is not None:
        for enclosing in (*stages, attribute(block, layout.entry) if layout.entry else block):
            enclosing.register_forward_pre_hook(partial(draws.note_input, layer.sampler))


def _stages(model: nn.Module, attention: Attention, found: list[Attention]) -> list[nn.Module]:
    """The modules around a layer's block that checkpointing may rerun, as in MobileViT.

    One that holds every layer is left out. Its input is the user's, and would keep the draws alive.
    """
    path = attention.name.split(".")[:-1]
    names = [".".join(path[:depth]) for depth in range(1, len(path))]
    parts = [name for name in names if not all(a.name.startswith(f"{name}.") for a in found)]
    return [model.get_submodule(name) for name in parts]


def _before_attention(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Set `layer.draw`. A pre-hook that is registered later may read it or replace it."""
    x, sampler = layer_input(args, kwargs), layer.sampler
    sampler.has_run = True
    if isinstance(x, torch.fx.Proxy) and sampler.mode_of(layer) != "off":
        raise RuntimeError(
            "torch.fx cannot trace an entangled model's random tokens. Use hooks (in timm, "
            'method="hook") or torch.export, or trace inside token_mode(model, "off").'
        )
    if is_exporting():  # which allows no tensor to be kept on a module
        return
    if torch.compiler.is_compiling():
        layer.draw = draws.draw(layer, x)
    else:  # Module.__setattr__ is slow enough to show at batch 1
        vars(layer)["draw"] = draws.draw_once(layer, x)
        if sampler.guard is not None:  # it has done its job, and would slow every pass
            sampler.guard.remove()
            sampler.guard = None
        if layer.draw.kind != "off":
            _watch_other_hooks(layer, x)


def _watch_other_hooks(layer: Any, x: Tensor) -> None:
    """R reads a projection's weights, so it would miss what a user's hook adds to them."""
    sampler = layer.sampler
    for name in (*sampler.layout.qkv, sampler.layout.out):
        linear = attribute(layer, name)
        # torch has no public way to ask whether a module has hooks.
        hooked = isinstance(linear, nn.Linear) and (
            linear._forward_pre_hooks or linear._forward_hooks
        )
        if (
            hooked
            and is_concrete(x)
            and is_read_directly(linear)
            and not is_never_called(layer, name)
        ):
            refuse_changes_by_hooks(linear, f"{name} of an entangled {type(layer).__name__}")


def _require_hooks(sampler: Sampler, projection: nn.Module, args: tuple[Any, ...]) -> None:
    """On the output projection: refuse an attention that runs before our hooks have ever run."""
    if not (sampler.reading or sampler.has_run or sampler.settings.std == 0):
        raise ValueError(_BYPASSED)


def require_tokens(model: nn.Module) -> None:
    """After a pass: refuse an entangled model in which no layer has ever drawn a token."""
    samplers = [layer.sampler for layer in entangled_layers(model) if layer.sampler.settings.std]
    if samplers and not any(sampler.has_run for sampler in samplers):
        raise ValueError(_BYPASSED)


def _after_attention(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """Add the draw to the module's output, which may be the first of a tuple."""
    x = layer_input(args, kwargs)
    drawn = draws.draw(layer, x) if is_exporting() else layer.draw
    if drawn.kind == "off":
        return None
    output = result[0] if isinstance(result, tuple) else result
    if x.ndim != 3 or output.ndim != 3:
        shapes = f"takes {tuple(x.shape)} and returns {tuple(output.shape)}"
        raise ValueError(f"An entangled {type(layer).__name__} {shapes}, not (images, N, C).")
    output = add_draw(layer, x, output, drawn)
    return (output, *result[1:]) if isinstance(result, tuple) else output


def add_draw(layer: Any, x: Tensor, output: Tensor, drawn: Draw) -> Tensor:
    """output + R(x, r), where `output` is what the attention module made of x (images, N, C)."""
    sampler, scale, term = layer.sampler, layer.sampler.scale, drawn.factors
    if term is None or _is_learning(layer):  # factors that were made ahead carry no gradient
        projections = sampler.projections(layer)
        weights = projections.weights(sampler.settings.bias)
        if drawn.kind == "token":  # r in place of R, as the authors' released code has it
            return output + F.linear(drawn.values, projections.out)[:, None]
        if drawn.kind == "mean":
            return output.add(mean_term(x, weights, projections.out, drawn.values), alpha=scale)
        term = paper.factors(weights, projections.out, drawn.values)
    # Without autograd or autocast nothing else needs the output as it was, which spares a copy.
    in_place = not torch.is_grad_enabled() and not autocasts(x) and is_concrete(x)
    return paper.add_term(output, x, term, scale, out=output if in_place else None)


def _is_learning(layer: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()))


# The modes.


@contextmanager
def token_mode(model: nn.Module, mode: str) -> Iterator[None]:
    """Choose what the layers add inside a `with` block, whatever train() and eval() say.

    "paired" is inference, "single" is training's one token, and "off" adds nothing. "mean" adds
    the expectation of "paired" (or of an enclosing "single"), so the model is no longer random. It
    is computed from the weights as they are on entry. A plain model is left alone.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    layers = entangled_layers(model)
    means = expectations(model) if mode == "mean" else [layer.sampler.mean for layer in layers]
    with in_token_mode(model, mode, means):
        yield


@contextmanager
def in_token_mode(model: nn.Module, mode: str, means: list[Draw]) -> Iterator[None]:
    """`token_mode`, with `expectations` that were computed earlier."""
    samplers = [layer.sampler for layer in entangled_layers(model)]
    before = [(sampler.mode, sampler.mean) for sampler in samplers]
    for sampler, mean in zip(samplers, means, strict=True):
        sampler.mode, sampler.mean = mode, mean
    try:
        yield
    finally:
        for sampler, earlier in zip(samplers, before, strict=True):
            sampler.mode, sampler.mean = earlier


def expectations(model: nn.Module) -> list[Draw]:
    """What each entangled layer would add inside token_mode(model, "mean")."""
    return [_expectation(layer) for layer in entangled_layers(model)]


@torch.no_grad()
def _expectation(layer: Any) -> Draw:
    sampler, settings = layer.sampler, layer.sampler.settings
    if sampler.mode == "mean":
        return sampler.mean
    if sampler.mode == "off" or settings.std == 0:
        return Draw("off")
    weights = sampler.projections(layer).weights(settings.bias)
    return expected_draw(weights, settings, single=sampler.mode == "single")


# Saving and loading.


def _save_calibration(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A calibration belongs to the weights. Without one, the state_dict has only its stock keys."""
    if layer.sampler.calibrated:
        values = [layer.sampler.settings.std, layer.sampler.settings.step_size]
        state[prefix + CALIBRATION_KEY] = torch.tensor(values, dtype=torch.float64, device="cpu")


def _load_calibration(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + CALIBRATION_KEY in state:
        sampler, (std, step_size) = layer.sampler, state.pop(prefix + CALIBRATION_KEY).tolist()
        sampler.settings = replace(sampler.settings, std=std, step_size=step_size, bias=False)
        sampler.calibrated = True
        note_calibration(layer)


def token_settings(model: nn.Module) -> dict[str, Any] | None:
    """The arguments under which `entangle` gives this model, or None for a plain one.

    A value that differs between the layers is a list, and a plain layer has a `std` of None.
    """
    entangled = entangled_layers(model)
    if not entangled:
        return None
    plain = asdict(entangled[0].sampler.settings) | {"std": None}
    layers = [found.module for found in find_attention(model) if found.layout is not None]
    rows = [asdict(layer.sampler.settings) if layer in entangled else plain for layer in layers]
    arguments = {}
    for name in plain:
        values = [row[name] for row in rows]
        arguments[name] = values[0] if len(set(values)) == 1 else values
    if arguments["bias"] is True:  # the default, which version 1 of the checkpoint format lacks
        del arguments["bias"]
    return arguments


def restore_token_settings(
    model: nn.Module, saved: dict[str, Any] | None, seed: int | None
) -> None:
    """Entangle `model` as the one that `token_settings` described."""
    if saved is None:
        return
    for layer in entangled_layers(model):  # one that was plain when it was saved adds nothing
        layer.sampler.settings = replace(layer.sampler.settings, std=0)
        layer.sampler.calibrated = False
    known = [found for found in find_attention(model) if found.layout is not None]
    _entangle_layers(model, known, saved, seed)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's state_dict without its calibration, which `token_settings` describes."""
    return {k: v for k, v in model.state_dict().items() if not k.endswith(CALIBRATION_KEY)}
