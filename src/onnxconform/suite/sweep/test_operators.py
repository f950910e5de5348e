"""Each of PyTorch's operators, on the sample inputs that PyTorch tests it with."""

from __future__ import annotations

from typing import Any

import pytest

from onnxconform.core.errors import UsageError
from onnxconform.plugin.settings import Settings
from onnxconform.pytorch.calls.tree import tensors_in
from onnxconform.suite.support import Conform, Function
from onnxconform.suite.sweep.opinfo import Sample, samples
from onnxconform.suite.sweep.specified import (
    Inexpressible,
    Specified,
    what_is_specified,
    with_plain_tensors,
)


def first_output(function: Function) -> Function:
    return lambda *args, **kwargs: tensors_in(function(*args, **kwargs))[0]


def first_output_and_forms(function: Function) -> Function:
    """The other outputs are zeroed, which leaves their dtypes and shapes to be compared."""

    def model(*args: Any, **kwargs: Any) -> Any:
        first, *others = tensors_in(function(*args, **kwargs))
        return first, *(other - other for other in others)

    return model


@pytest.mark.onnx_sweep
class TestSweep:
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        chosen: list[Sample] = []
        if sweep := Settings.of(metafunc.config).sweep:
            try:
                chosen = [each for dtype in sweep.dtypes for each in samples(dtype, sweep.samples)]
            except UsageError as error:
                pytest.fail(str(error), pytrace=False)
        metafunc.parametrize("sample", chosen, ids=[sample.id for sample in chosen])

    def test_operator(self, conform: Conform, sample: Sample) -> None:
        try:
            sample = with_plain_tensors(sample)
            specified = what_is_specified(sample)
        except Inexpressible as reason:
            pytest.skip(f"ONNX cannot express it: {reason}")
        function = sample.function
        if specified is Specified.FIRST_OUTPUT:
            function = first_output(function)
        elif specified is Specified.FIRST_OUTPUT_AND_SHAPES:
            function = first_output_and_forms(function)
        check = conform.draw if specified is Specified.SHAPES else conform
        # No probes: the samples keep to each operator's domain, and generated inputs would not.
        check(function, sample.args, sample.kwargs, probe=False)
