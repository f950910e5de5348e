"""The copies of a large model, which map its parameters from one file."""

import pytest
import torch
from torch import nn, randn

import onnxconform as oc
from onnxconform.graph import storage
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.state import weight_file
from onnxconform.pytorch.state.copies import Copies, widened


@pytest.fixture(autouse=True)
def _low_limit(monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_LIGHT_BYTES", 1000)


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


def copies_of(model):
    return Copies(model, Call.of(model, (randn(2, 128),), None), ["x"], training=False)


def test_weights_are_copied_once_for_each_precision_however_many_runs_there_are(monkeypatch):
    written, bytes_in = [], weight_file.bytes_in
    monkeypatch.setattr(
        weight_file, "bytes_in", lambda x, dtype: written.append(dtype) or bytes_in(x, dtype)
    )
    copies = copies_of(model := nn.Linear(128, 128))
    for convert in (None, widened) * 3:
        with copies.fresh(convert=convert) as (own, _):
            assert torch.equal(own.weight, (convert or torch.clone)(model.weight))
            assert not own.weight.untyped_storage().resizable()  # So it is no copy in memory.
    assert written == [torch.float32, torch.float64]
    assert model.weight.untyped_storage().resizable()


def test_a_copy_keeps_ties_and_attributes_and_writes_only_to_itself():
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    model[1].weight = model[0].weight.requires_grad_(False)
    model[0].weight.role, before = "tied", model[0].weight.clone()
    copies = copies_of(model)
    with copies.fresh() as (first, _), copies.fresh() as (second, _):
        assert first[0].weight is first[1].weight
        assert (first[0].weight.role, first[0].weight.requires_grad) == ("tied", False)
        first[0].weight.zero_()
        assert torch.equal(second[0].weight, before)
    assert torch.equal(model[0].weight, before)


def test_a_call_that_writes_to_a_weight_is_still_caught():
    model = Decaying(128, 128)
    before = model.weight.clone()
    result = oc.check(model, randn(2, 128), exporter="torchscript")
    assert result.verdict == "mismatch"
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_bytes_come_in_parts_and_in_c_order(monkeypatch, dtype):
    monkeypatch.setattr(weight_file, "_ELEMENTS_AT_ONCE", 4)
    x = torch.arange(15).reshape(3, 5).to(dtype)
    for view in (x, x.T):
        parts = list(weight_file.bytes_in(view, dtype))
        assert len(parts) > 1
        assert b"".join(parts) == view.contiguous().view(torch.uint8).numpy().tobytes()
