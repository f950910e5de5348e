"""The parts of the suite that are collected only when an option asks for them."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pytest


class Tier(NamedTuple):
    name: str
    """Of its option, and of its package in the suite."""
    requires: str | None = None
    """A package that decides its verdicts too, and the extra that installs it."""

    @property
    def key(self) -> str:
        """Its option's key, and the mark of its tests."""
        return f"onnx_{self.name}"

    @property
    def flag(self) -> str:
        return f"--onnx-{self.name}"

    @property
    def package(self) -> str:
        return f"onnxconform.suite.{self.name}"

    @property
    def folder(self) -> Path:
        return Path(__file__).parents[1] / "suite" / self.name

    def is_asked_for(self, config: pytest.Config) -> bool:
        return bool(config.getoption(self.key) or config.getini(self.key))

    def require_installed(self) -> None:
        from onnxconform.core.errors import UsageError

        if self.requires and importlib.util.find_spec(self.requires) is None:
            raise UsageError(
                f"the {self.name} need {self.requires}: pip install onnxconform[{self.requires}]"
            )


SWEEP = Tier("sweep")
ARCHITECTURES = Tier("architectures", requires="transformers")
TIERS = (SWEEP, ARCHITECTURES)


STORED_CASES = "onnxconform.plugin.stored_cases"
"""The module that is collected, in place of all the rest, for a corpus."""


def names_the_suite(config: pytest.Config) -> bool:
    """Or a corpus."""
    return any("onnxconform.suite" in each or STORED_CASES in each for each in config.args)
