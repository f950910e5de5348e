"""The base of the modules that are exported in the place of a model."""

from __future__ import annotations

import re
from typing import Any, Self

import torch

PATH_BEHIND_A_FACADE = "_behind_facade"
# Dotted, or as part of an identifier. torch leaves out the second step in some places.
_WAY_TO_THE_MODEL = re.compile(rf"{PATH_BEHIND_A_FACADE}[._](_export_root[._])?")
_REGISTRIES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class Facade(torch.nn.Module):
    """Another `forward` for a model, which leaves no trace in the names of an export.

    The model is no submodule. The two share their weights and submodules, and tracers, which name
    what `named_modules` lists, find the model at the root.
    """

    # As it is before a tracer patches it to record each call of a module.
    __call__ = torch.nn.Module.__call__
    _behind_facade: Any

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        vars(self)[PATH_BEHIND_A_FACADE] = torch.nn.Module()  # So that it is not registered.
        # Where modules are shared, torch.export takes each one's path from the attributes that
        # led to it, and this is its name for the root.
        self._behind_facade._export_root = model
        self._share_state()

    @property
    def _model(self) -> Any:
        return self._behind_facade._export_root

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._share_state()  # A model that copies itself in its own way has new registries.

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        self.training = mode
        return self

    def _share_state(self) -> None:
        model = self._model
        self.training = model.training
        for name, value in vars(model).items():
            if name in _REGISTRIES or torch.is_tensor(value):
                vars(self)[name] = value


def without_facades(text: str) -> str:
    """Strict tracing reaches the model by its attributes, and quotes those."""
    return _WAY_TO_THE_MODEL.sub("", text)
