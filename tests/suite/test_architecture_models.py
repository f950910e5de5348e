"""The catalog's models are such that a wrong export would show."""

import dataclasses

import pytest
import torch

from onnxconform.suite.architectures import examples
from onnxconform.suite.architectures.architecture import Family
from onnxconform.suite.architectures.catalog import CATALOG, WINDOW

pytestmark = pytest.mark.extended
WINDOW_KEYS = {"sliding_window", "window_size", "local_attention"}


def each_row(condition=lambda row: True):
    rows = filter(condition, CATALOG)
    return pytest.mark.parametrize("row", [pytest.param(row, id=row.model_type) for row in rows])


def output_of(row, model=None, **changed):
    with torch.no_grad():
        return (model or row.build())(**row.example() | changed, **row.flags)[0]


def differ(one, other):
    """By ten times the tolerance."""
    return not torch.allclose(one, other, rtol=1e-2, atol=1e-4)


@each_row()
def test_it_is_tiny_and_the_same_every_time(row):
    model = row.build()
    assert sum(weight.numel() for weight in model.parameters()) < 100_000
    assert not any(module.training for module in model.modules())
    assert torch.equal(output_of(row, model), output_of(row))


@each_row(lambda row: row.inputs in (examples.TEXT, examples.TEXT_AND_TARGET))
def test_the_order_of_words_and_the_mask_change_the_output(row):
    ids, mask, *_ = row.example().values()
    swapped = ids[:, [1, 0, *range(2, examples.LENGTH)]]
    assert differ(output_of(row)[:, 2:], output_of(row, input_ids=swapped)[:, 2:])
    assert differ(output_of(row), output_of(row, attention_mask=torch.ones_like(mask)))


@each_row(lambda row: row.family is Family.SLIDING_WINDOW or "sliding_window" in row.overrides)
def test_the_window_changes_the_output(row):
    [key] = WINDOW_KEYS & row.overrides.keys()
    wider = dataclasses.replace(row, overrides={**row.overrides, key: WINDOW + 2})
    assert differ(output_of(row), output_of(wider))


@each_row(lambda row: row.family is Family.EXPERTS)
def test_tokens_go_to_several_experts_and_not_all_to_the_same(row):
    model, routes = row.build(), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: routes.append(args[1]))
    output_of(row, model)
    assert routes
    for chosen in routes:
        assert chosen.shape[-1] > 1
        assert len(chosen.unique()) > chosen.shape[-1] + 1
