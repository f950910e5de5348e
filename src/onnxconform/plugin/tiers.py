"""The parts of the suite that are collected only when an option asks for them."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pytest


class Tier(NamedTuple):
    name: str
    """Of its option."""
    package: str
    """What pytest collects for it."""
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
    def path(self) -> Path:
        path = Path(__file__).parents[2].joinpath(*self.package.split("."))
        return path if path.is_dir() else path.with_suffix(".py")

    def is_asked_for(self, config: pytest.Config) -> bool:
        return bool(config.getoption(self.key) or config.getini(self.key))

    def require_installed(self) -> None:
        from onnxconform.core.errors import UsageError

        if self.requires and importlib.util.find_spec(self.requires) is None:
            raise UsageError(
                f"the {self.name} need {self.requires}: pip install onnxconform[{self.requires}]"
            )


SWEEP = Tier("sweep", "onnxconform.suite.sweep")
ARCHITECTURES = Tier("architectures", "onnxconform.suite.architectures", requires="transformers")
NODES = Tier("nodes", "onnxconform.plugin.node_cases")
TIERS = (SWEEP, ARCHITECTURES, NODES)


STORED_CASES = "onnxconform.plugin.stored_cases"
"""The module that is collected, in place of all the rest, for a corpus."""


def names_the_suite(config: pytest.Config) -> bool:
    """Or a corpus, or the node cases."""
    own = ("onnxconform.suite", STORED_CASES, NODES.package)
    return any(package in each for each in config.args for package in own)


def names_only(config: pytest.Config, package: str) -> bool:
    return all(each.startswith(package) for each in config.args or [""])


def add_the_node_cases(config: pytest.Config) -> None:
    """They belong to no folder that pytest could be given. A single test still runs alone."""
    if not any(each.startswith(NODES.package) or "::" in each for each in config.args):
        config.args = [*config.args, NODES.package if config.option.pyargs else str(NODES.path)]
