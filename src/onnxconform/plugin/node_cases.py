"""The one test of ONNX's node cases. It is not in the suite's package, which imports torch."""

from __future__ import annotations

import functools

import pytest

from onnxconform.nodes.check import node_task
from onnxconform.nodes.opsets import NotAtThisOpset, at_opset
from onnxconform.plugin.check_runner import CheckRunner


@pytest.mark.onnx_nodes
def test(conform: CheckRunner, request: pytest.FixtureRequest) -> None:
    __tracebackhide__ = True
    cell = request.node.callspec.params["conform"]
    try:
        case = at_opset(cell.case, cell.target.opset)
    except NotAtThisOpset as reason:
        pytest.skip(f"ONNX's case is for another opset: {reason}")
    conform.run(functools.partial(node_task, case), {})
