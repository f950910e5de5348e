import gc
import importlib

import pytest
import torch
from old_torch import fails_on_torch_29
from onnxscript import opset18 as op
from torch import randn
from wording import without_coverage

import onnxconform as oc
from onnxconform.exporters.cache import dispatcher, warm


@pytest.fixture
def torchs_functions():
    return lambda: [vars(owner)[name] for owner, name in warm._internals()._places]


@pytest.fixture
def registry_builds(monkeypatch):
    """Grows whenever torch builds its registry of translations, which a warm export does not."""
    assert oc.check(torch.relu, randn(2)).ok
    apis = importlib.import_module("torch.onnx._internal.exporter._registration").onnxscript_apis
    builds, real = [], apis.get_torchlib_ops
    monkeypatch.setattr(apis, "get_torchlib_ops", lambda: (builds.append(1), real())[1])
    return builds


def test_a_users_wrapper_is_served(registry_builds):
    def wrapper(request):
        names = {"input_names": request.input_names, "opset_version": request.opset_version}
        return torch.onnx.export(request.model, request.args, dynamo=True, **names).model_proto

    assert oc.check(torch.exp, randn(2), exporter=wrapper).ok
    assert registry_builds == []


def test_a_failure_is_confirmed_cold(registry_builds):
    assert oc.check(torch.digamma, torch.rand(2)).verdict == "unsupported"
    assert registry_builds == [1]


def test_a_failure_of_the_warm_path_alone_is_not_reported(monkeypatch):
    monkeypatch.setattr(warm._TorchInternals, "_table", lambda self, ops: 1 / 0)
    result = oc.check(torch.exp, randn(2))
    assert result.ok
    assert result.notes[0].startswith("a warm export gave export_error")


def test_torch_is_left_as_it_was_found(torchs_functions):
    operators = [torch.ops.aten.linear.default, torch.ops.aten.lstm.input]
    assert oc.check(torch.relu, randn(2)).ok
    before = torchs_functions(), dispatcher.kernel_state(operators)
    assert oc.check(torch.nn.Linear(2, 2), randn(2)).ok
    assert not oc.check(lambda x: x if x.sum() > 0 else -x, randn(2)).ok
    assert (torchs_functions(), dispatcher.kernel_state(operators)) == before
    assert gc.isenabled()


@fails_on_torch_29("it passes over this translation")
def test_a_custom_translation_counts_for_its_own_export_only():
    def negation(x):
        return op.Neg(x)

    table = {"custom_translation_table": {torch.ops.aten.exp.default: negation}}
    assert oc.check(torch.exp, randn(2)).ok
    assert "Neg" in oc.graph.operators(oc.check(torch.exp, randn(2), export_options=table).model)
    assert without_coverage(oc.check(torch.exp, randn(2))) == "pass"


def test_an_operator_registered_later_and_then_replaced_is_not_stale():
    assert oc.check(torch.relu, randn(2)).ok
    for function, operator in ((torch.sin, "Sin"), (torch.cos, "Cos")):
        with torch.library._scoped_library("onnxconform_test", "FRAGMENT") as library:
            library.define("late(Tensor x) -> Tensor")
            library.impl("late", function, "CompositeImplicitAutograd")
            result = oc.check(lambda x: torch.ops.onnxconform_test.late(x), randn(2))
            assert without_coverage(result) == "pass"
            assert oc.graph.operators(result.model) == [operator]


def test_a_decomposition_registered_later_is_used():
    @torch.library.custom_op("onnxconform_test::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x.tanh()

    opaque.register_fake(torch.empty_like)
    assert oc.check(opaque, randn(2)).verdict == "unsupported"
    torch._decomp.register_decomposition(torch.ops.onnxconform_test.opaque.default)(
        lambda x: x.tanh()
    )
    assert without_coverage(oc.check(opaque, randn(2))) == "pass"


def test_it_switches_itself_off_on_a_torch_that_it_does_not_know(monkeypatch):
    module, path, _ = warm._REPLACED[1]
    monkeypatch.setattr(warm, "_REPLACED", [(module, path, ["renamed"])])
    monkeypatch.setattr(warm, "_internals", warm._internals.__wrapped__)
    result = oc.check(torch.exp, randn(2))
    assert result.ok
    assert "the warm path is off, since it does not recognise torch" in result.notes[0]


@fails_on_torch_29("it cannot export a GRU with a dynamic length")
def test_a_verdict_does_not_depend_on_earlier_exports():
    options = {"dynamic_axes": {"input": [0]}}
    first, second = (oc.check(torch.nn.GRU(2, 2), randn(3, 2, 2), **options) for _ in range(2))
    assert first.model is not None
    assert first.verdict == second.verdict
