"""Many inputs, each with an axis of its own. benchmarks/axes.py times that."""

import numpy as np
import onnx
import torch
from planted import traced

from onnxconform.probes.dimensions import Dimensions, Sum
from onnxconform.verifier.axes import DynamicAxis, SizeFormula


def dimensions(**shapes):
    """The first axis of each input is dynamic, and has its name."""
    axes = [DynamicAxis(name, 0, SizeFormula.named(name)) for name in shapes]
    example = {name: np.zeros(shape) for name, shape in shapes.items()}
    return Dimensions(axes, onnx.ModelProto(), example, [], {})


def test_sums_are_looked_up_and_not_tried_one_by_one(monkeypatch):
    made, new = [], Sum.__new__
    monkeypatch.setattr(Sum, "__new__", lambda *args: made.append(args) or new(*args))
    others = {f"x{n}": (100, 1) for n in range(50)}
    found = dimensions(**others, mask=(7,), past=(4,), new=(3,), longer=(102,), fixed=(50, 2))
    sums = map(str, found.likely_sums(masks={"mask"}))
    assert list(sums) == ["longer = x0 + 2", "mask = past + new"]
    assert len(made) == 2


def test_each_of_many_axes_gets_the_sizes_that_one_of_a_few_gets():
    def sizes(count):
        names = [f"x{n}" for n in range(count)]
        result = traced(
            lambda *xs: torch.cat([x.mean(0) for x in xs]),
            tuple(torch.randn(4, 3) for _ in names),
            input_names=names,
            dynamic_axes={name: {0: name} for name in names},
        )
        assert result.ok
        return list(result.coverage.sizes.values())

    assert sizes(20) == sizes(2) * 10


def test_a_graph_that_is_wrong_only_where_one_of_many_axes_is_long_fails():
    def model(*xs):
        most = 100 if torch.onnx.is_in_onnx_export() else None
        return torch.cat([(x[:most] if n == 13 else x).mean(0) for n, x in enumerate(xs)])

    names = [f"x{n}" for n in range(20)]
    axes = {name: {0: name} for name in names}
    args = tuple(torch.randn(4, 3) for _ in names)
    result = traced(model, args, input_names=names, dynamic_axes=axes, diagnose=False)
    assert result.verdict == "mismatch"
