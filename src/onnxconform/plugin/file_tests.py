"""Tests that check files and export nothing, so that exporters and opsets do not multiply them."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import pytest

from onnxconform.exporters.interface import FromFile
from onnxconform.options.matrix import Cell, Matrix

MARK = "onnx_files"
_CHECKS_OF_FILES = ("verify", "compare")
"""How the names of those methods of the fixture start."""


def checks_only_files(metafunc: pytest.Metafunc) -> bool:
    """Targets are given out before a test has run, so this goes by its mark or its source."""
    if metafunc.definition.get_closest_marker(MARK):
        return True
    uses = _uses_of_the_fixture(metafunc.function) - {"target"}
    return bool(uses) and all(use.startswith(_CHECKS_OF_FILES) for use in uses)


def cells_for_files(matrix: Matrix) -> list[Cell]:
    """Only its passes, backends and providers count."""
    without_exports = dataclasses.replace(
        matrix, exporters=(FromFile,), opsets=None, initializers=Matrix.initializers
    )
    return [
        dataclasses.replace(cell, options={**cell.options, "opset_version": None})
        for cell in without_exports.cells()
    ]


def _uses_of_the_fixture(function: Callable[..., Any]) -> set[str]:
    """The attributes that it reads; and an empty name if it calls the fixture or passes it on."""
    try:
        code = inspect.unwrap(function).__code__
        is_named = any(name.startswith(_CHECKS_OF_FILES) for name in code.co_names)
        if not is_named and "conform" not in code.co_cellvars:
            return set()  # This spares nearly every test the search for its source.
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (AttributeError, OSError, SyntaxError):  # The fixture then asks for the mark.
        return set()
    return {
        parent.attr if isinstance(parent, ast.Attribute) else ""
        for parent in ast.walk(tree)
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, ast.Name) and node.id == "conform"
    }
