"""Case ids, and the command that runs one case again."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from onnxconform.core.shell import command_line
from onnxconform.core.target import Target
from onnxconform.nodes.matrix import NodeCell
from onnxconform.options.matrix import Cell
from onnxconform.plugin.settings import Settings
from onnxconform.plugin.tiers import NODES, STORED_CASES, SWEEP, TIERS

_SUITE = "onnxconform.suite."
# Where a class sets one of these itself, the option is not needed.
_CLASS_ATTRIBUTES = {"exporter": "exporter", "backend": "backend", "pass": "passes"}


def with_cells(items: Iterable[pytest.Item]) -> Iterator[tuple[pytest.Function, Cell]]:
    """The tests that have a target."""
    for item in items:
        cell = getattr(getattr(item, "callspec", None), "params", {}).get("conform")
        if isinstance(item, pytest.Function) and isinstance(cell, Cell):
            yield item, cell


def export_key(item: pytest.Item, target: Target) -> str:
    """The same for tests that differ only in where the model runs."""
    return item.nodeid.replace(_id_of(target), _id_of(target.at_home))


def capture_key(item: pytest.Item, target: Target) -> str:
    """The same for all the tests of one case under one exporter."""
    return item.nodeid.replace(_id_of(target), target.exporter)


def case_id(item: pytest.Function, cell: Cell) -> str:
    """`TestIndexing::test_slice[open]`: where the test is defined, whichever class inherits it."""
    if cell.stored:
        return cell.stored.case
    if isinstance(cell, NodeCell):
        return cell.case.id
    name = without_target(item.name, cell.target)
    ancestry = item.cls.__mro__ if item.cls else ()
    owner = next((cls for cls in ancestry if item.originalname in vars(cls)), None)
    # `for_opsets` copies the tests into each class that it makes.
    owner = getattr(owner, "__dict__", {}).get("_template", owner)
    module = (owner or item.function).__module__
    scopes = [] if module.startswith(_SUITE) else [module.rpartition(".")[2]]
    return "::".join([*scopes, *([owner.__name__] if owner else []), name])


def without_target(test_name: str, target: Target) -> str:
    # As a whole id, since a word such as "file" may be in the test's name and parameters too.
    own_id = rf"(?<=[\[-]){re.escape(_id_of(target))}(?=-|$)"
    name = re.sub(own_id, "\0", test_name.removesuffix("]"), count=1)
    name = name.replace("\0-", "").replace("-\0", "").replace("[\0", "")
    return f"{name}]" if "[" in name else name


def _id_of(target: Target) -> str:
    """The target in a test's node id, escaped as pytest would."""
    return str(target).encode("unicode_escape").decode("ascii")


def repeat_command(arguments: Iterable[str]) -> str:
    return command_line(["pytest", *arguments])


def repeat_arguments(
    item: pytest.Function, cell: Cell, baselines: Iterable[str] | None = None
) -> list[str]:
    """With `baselines`, those files and the shipped ones apply; else none does."""
    module = (item.cls or item.function).__module__
    test, folder = item.nodeid.partition("::")[2], item.config.invocation_params.dir
    if corpus := Settings.of(item.config).corpus:
        where = [
            "--pyargs",
            f"{STORED_CASES}::{test}",
            f"--onnx-corpus={_path_from(folder, corpus.root)}",
        ]
    elif module == NODES.package or (item.cls and module.startswith(_SUITE)):
        where = ["--pyargs", f"{module}::{test}"]
    else:
        where = [f"{_path_from(folder, item.path)}::{test}"]
    flags = (
        f"--onnx-{name}={value}"
        for name, value in cell.flags
        if getattr(item.cls, _CLASS_ATTRIBUTES.get(name, ""), None) is None
        if not (name == "opset" and cell.target.is_for_files)
    )
    tiers = [tier.flag for tier in TIERS if item.get_closest_marker(tier.key)]
    if SWEEP.flag in tiers:
        dtype = item.callspec.params["sample"].dtype  # type: ignore[attr-defined]
        tiers += [f"--onnx-dtype={dtype}", "--onnx-samples=all"]
    known = ["--onnx-no-baseline"]
    if baselines is not None:
        known = [f"--onnx-baseline={_path_from(folder, Path(file))}" for file in baselines]
    return [*where, *flags, *tiers, *known]


def _path_from(folder: Path, file: Path) -> str:
    # On Windows no relative path leads to another drive.
    return os.path.relpath(file, folder) if file.drive == folder.drive else str(file)
