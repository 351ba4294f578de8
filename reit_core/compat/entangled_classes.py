"""The first release's attention classes, for `isinstance` and for the models that it pickled."""

from dataclasses import asdict
from typing import Any

from timm.layers import Attention
from timm.models.swin_transformer import WindowAttention

from reit_core.method.entangling import entangle


class _AnyEntangled(type):
    stock: Any

    def __instancecheck__(cls, module: Any) -> bool:
        return isinstance(module, cls.stock) and "sampler" in vars(module)


class _Entangled(metaclass=_AnyEntangled):
    stock: Any

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        """Become timm's own module, with the same token settings."""
        settings = state.pop("sampler").settings
        self.__class__ = self.stock
        self.__setstate__(state)
        entangle(self, **asdict(settings))


class EntangledAttention(_Entangled, Attention):
    stock = Attention


class EntangledWindowAttention(_Entangled, WindowAttention):
    stock = WindowAttention


def call_with_tokens(host: Any, paths: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Such a pickle has this in place of `forward_features`."""
    return getattr(type(host), method)(host, *args, **kwargs)
