"""Released names of the token layer and the trainers."""

from typing import Any

_METHOD, _CLASSES = "reit_core.method", "reit_core.compat.entangled_classes"
MODULES: dict[str, str] = {
    "reit_core.aliases": "reit_core.compat",
    "reit_core.method.drawing": f"{_METHOD}.fast_draws",
    "reit_core.method.fixed": "reit_core.acceleration.fixed_pass",
    "reit_core.method.mean_field": f"{_METHOD}.modes",
    "reit_core.method.noise": f"{_METHOD}.sampler",
    "reit_core.method.pairs": f"{_METHOD}.layer",
    "reit_core.method.reserve": f"{_METHOD}.fast_draws",
    "reit_core.method.saved": f"{_METHOD}.entangling",
}
NAMES: dict[str, dict[str, str]] = {
    "reit_core.compat": {
        "Aliases": "reit_core.compat:ReleasedPaths",
        "MOVED": "reit_core.compat:MODULES",
    },
    "reit_core.method.fast_draws": {
        "SIZE": f"{_METHOD}.fast_draws:RESERVE_SIZE",
        "suits": f"{_METHOD}.fast_draws:suits_reserve",
        "take": f"{_METHOD}.fast_draws:from_reserve",
    },
    "reit_core.method.layer": {
        "EntangledAttention": f"{_CLASSES}:EntangledAttention",
        "EntangledWindowAttention": f"{_CLASSES}:EntangledWindowAttention",
        "Model": f"{_METHOD}.entangling:Model",
        "choose_tokens": f"{__name__}:choose_tokens",
        "entangle": f"{_METHOD}.entangling:entangle",
        "entangle_layers": f"{_METHOD}.entangling:entangle_layers",
        "layer_input": f"{_METHOD}.hooks:layer_input",
        "partners": f"{_METHOD}.layer:search",
        "with_draw": f"{_METHOD}.layer:add_draw",
        # A pickled model names its hooks.
        "_add_to_output": f"{_METHOD}.hooks:after_attention",
        "_call_with_tokens": f"{_CLASSES}:call_with_tokens",
        "_draw_tokens": f"{_METHOD}.hooks:before_attention",
        "_enter_block": f"{_METHOD}.replay:note_input",
    },
    "reit_core.training.acceleration": {
        "compiled_blocks": "reit_core.compat.compiled_blocks:compiled_blocks",
    },
    "reit_core.method.modes": {
        "SAMPLES": f"{_METHOD}.modes:MEAN_FIELD_SAMPLES",
        "mean_term": f"{_METHOD}.tokens:mean_term",
    },
    "reit_core.method.sampler": {
        "MEAN_FIELD_SAMPLES": f"{_METHOD}.modes:MEAN_FIELD_SAMPLES",
        "MODES": f"{_METHOD}.modes:MODES",
        "Sampler.draw": f"{__name__}:draw_for_layers",
        "Sampler.expectation": f"{_METHOD}.modes:expectation",
        "expectations": f"{_METHOD}.modes:expectations",
        "mean_mode": f"{_METHOD}.modes:mean_mode",
        "token_mode": f"{_METHOD}.modes:token_mode",
    },
}


def choose_tokens(noise: Any, layers: Any, settings: Any, *, fixed: bool) -> Any:
    """`fixed` chose between two ways to the same tokens."""
    from reit_core.method.layer import draw_token

    return draw_token(noise, layers, settings, training=False)


def draw_for_layers(self: Any, layers: Any, rows: Any) -> list[Any]:
    """A draw for each layer, of as many tokens as its `rows`."""
    from reit_core.method.fast_draws import draw

    matrices = [layer.sampler.projections(layer).matrices[0] for layer in layers]
    inputs = [m.new_zeros(count, 1, m.shape[1]) for m, count in zip(matrices, rows, strict=True)]
    return list(map(draw, layers, inputs))
