"""`postprocess` gates on what a task makes of the outputs."""

import collections
import subprocess
import sys

import numpy as np
import pytest
import torch
from broken import negate, scale_initializer
from lossy import to_int8
from onnx_files import exported, parsed
from planted import assert_mismatch, assert_passes, changing, then, traced
from torch import nn, rand, randn

import onnxconform as oc
from onnxconform.bundles.replay import replay
from onnxconform.pytorch.wrappers import as_module

AXES = {"x": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "length"}}
Encoded = collections.namedtuple("Encoded", "hidden extras")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 32), nn.Linear(32, 16)

    def forward(self, x, mask):
        hidden = self.second(self.first(x).tanh())
        return Encoded(hidden, {"lengths": mask.sum(1), "nothing": None})


def tokens():
    return randn(4, 6, 8), (torch.arange(6) < torch.tensor([[6], [4], [5], [2]])).long()


def pooled(inputs, out):
    """The mask's integers make it float64."""
    return (out.hidden * inputs["mask"][..., None]).sum(1) / out.extras["lengths"].clip(1)[:, None]


def wrong_weight(model):
    return scale_initializer(model, (32, 16), 1.02)


def text(inputs, out):
    return ["".join(chr(ord("a") + n) for n in row) for row in out.argmax(-1)]


def test_it_gets_arrays_in_the_models_own_structure(exporter):
    seen = []

    def postprocess(inputs, out):
        seen.append((inputs, out))
        return pooled(inputs, out)

    options = {"exporter": exporter, "dynamic_axes": AXES, "postprocess": postprocess}
    result = oc.check(Encoder(), tokens(), **options)
    assert_passes(result)
    assert (list(result.metrics), len(result.outputs)) == (["postprocess"], 2)
    assert len(result.coverage.sizes["length"]) > 3
    for inputs, out in seen:
        assert (list(inputs), type(out), out.extras["nothing"]) == (["x", "mask"], Encoded, None)
        assert {type(inputs["x"]), type(out.hidden), type(out.extras["lengths"])} == {np.ndarray}


@pytest.mark.parametrize("isolate", [False, True])
def test_a_failure_names_the_result_and_still_finds_the_layer(isolate):
    result = traced(Encoder(), tokens(), postprocess=pooled, passes=[wrong_weight], isolate=isolate)
    assert_mismatch(result, "(blame: optimizer): postprocess: ", "submodule second (Linear)")


def test_only_the_result_counts():
    model, x = nn.Linear(4, 20), randn(2, 7, 4)
    assert_mismatch(traced(model, x, passes=[then("Mul", np.float32(2))]))
    assert_passes(traced(model, x, passes=[then("Mul", np.float32(2))], postprocess=text))


def test_text_is_shown_where_it_parts():
    def swapping(y):
        y[1, 90] = -y[1, 90]
        return y

    result = traced(torch.neg, randn(2, 200, 20), backend=changing(swapping), postprocess=text)
    assert_mismatch(result, "blame: runtime", "postprocess: 1 of 2 values differ")
    _, got, _, expected, _ = result.message.splitlines()[1].split("'")
    assert (len(got), got[:23]) == (66, expected[:23])
    assert got[23] != expected[23]


def test_accept_and_the_metrics_are_about_the_result():
    model, args = Encoder(), tokens()
    options = {"passes": [to_int8], "postprocess": pooled, "dynamic_axes": AXES}
    result = traced(model, args, accept=oc.Accuracy(cosine=0.999), **options)
    assert_passes(result)
    raw = traced(model, args, passes=[to_int8], accept=oc.Accuracy(cosine=0.9))
    assert result.metrics[0].max_abs < raw.metrics[0].max_abs
    result = traced(model, args, accept=oc.Accuracy(sqnr_db=80), **options)
    assert_mismatch(result, "postprocess: values differ too much", "adds the most error")


def test_accept_by_name_and_a_function_of_text():
    def both(inputs, out):
        return {"scores": out, "text": text(inputs, out)}

    def verdict(is_accepted):
        accept = {"scores": oc.Accuracy(cosine=0.99), "text": lambda *_: is_accepted}
        return traced(nn.Linear(4, 20), randn(2, 7, 4), postprocess=both, accept=accept)

    assert_passes(verdict(True))
    assert_mismatch(verdict(False), 'postprocess["text"]', "accept returned False")


def test_a_lossy_graph_that_is_wrong_on_a_probe():
    def model(x):
        return x * (2 if len(x) < 4 else -1), x + 1

    def both(inputs, out):
        return out[1], out[0]

    file = exported(as_module(model), (randn(2, 40),), input_names=["x"], dynamic_axes={"x": [0]})
    options = {"postprocess": both, "accept": oc.Accuracy(cosine=0.99)}
    result = oc.verify(then("Mul", np.float32(1.001))(file), model, randn(2, 40), **options)
    assert_mismatch(result, "blame: exporter", "postprocess[1]: values differ too much", "len(x)")


def audio(samples, gain=1):
    body = "padded = Pad(x, pads) y = Mul(padded, gain)"
    weights = {"pads": np.array([0, samples]), "gain": np.float32(gain)}
    return parsed(f"g (float[n] x) => (float[t] y) {{ {body} }}", **weights)


def test_outputs_of_unequal_length_in_compare():
    def trimmed(inputs, out):
        return out["y"][: len(inputs["x"])]

    assert_mismatch(oc.compare(audio(3), audio(5)), "shape differs")
    assert_passes(oc.compare(audio(3), audio(5), postprocess=trimmed))
    result = oc.compare(audio(3), audio(5, gain=1.1), postprocess=trimmed)
    assert_mismatch(result, "(blame: exporter): postprocess: ")


def boxes(threshold):
    def above(inputs, out):
        return [
            {"corner": row[:2], "label": str(row.argmax())} for row in out if row[0] > threshold
        ]

    return above


def test_a_list_of_any_length():
    options = {"postprocess": boxes(0), "dynamic_axes": {"input": [0]}}
    assert_passes(traced(nn.Tanh(), randn(6, 3), **options))
    result = traced(nn.Tanh(), rand(6, 3), passes=[negate], **options)
    assert_mismatch(result, "blame: optimizer", "the graph's result lacks postprocess[0]")


def test_a_result_that_is_always_empty_is_no_pass():
    assert traced(nn.Tanh(), randn(6, 3), postprocess=boxes(2)).verdict == "inconclusive"


def test_accept_needs_one_structure():
    options = {"postprocess": lambda inputs, out: list(out), "accept": oc.Accuracy(cosine=0.9)}
    options |= {"dynamic_axes": {"input": [0]}, "test_with_inputs": [randn(3, 4)]}
    with pytest.raises(oc.UsageError, match="accept needs the same ones each time"):
        traced(nn.Tanh(), randn(2, 4), **options)


def test_feedback_gets_the_outputs_and_drift_is_excused():
    def chaotic(x):
        return (3.9 * x * (1 - x)).clamp(0, 1)

    def last_bit(y):
        return np.nextafter(y, np.float32(1))

    options = {"steps": 30, "feedback": lambda inputs, out: {"x": out}, "probe": False}
    options["postprocess"] = lambda inputs, out: out[::2] * 2
    result = traced(chaotic, rand(8), backend=changing(last_bit), **options)
    assert_passes(result)
    assert result.coverage.rounded
    assert_mismatch(traced(chaotic, rand(8), backend=changing(lambda y: y + 1e-4), **options))


@pytest.mark.parametrize(
    "labels",
    [lambda _, out: out.argmax(-1), lambda _, out: text(_, out[:, None])],
    ids=["ids", "text"],
)
def test_rounding_may_flip_a_label_that_is_nearly_tied(labels):
    def model(x):
        return torch.stack([x.cumsum(1)[:, -1], x.flip(1).cumsum(1)[:, -1], x[:, 0] - 999], -1)

    options = {"postprocess": labels, "probe": False}
    result = traced(model, randn(40, 500), **options)
    assert_passes(result)
    assert result.coverage.rounded
    assert_mismatch(traced(model, randn(40, 500), passes=[negate], **options))


def test_where_applies_to_the_result_and_outputs_to_what_it_gets():
    def hidden(inputs, out):
        assert out.extras["lengths"] is None
        return out.hidden[..., 0]

    def in_padding(hidden, lengths):
        hidden[3, 5] += 1
        return hidden, lengths + 1

    options = {"postprocess": hidden, "outputs": [0], "backend": changing(in_padding)}
    assert_mismatch(traced(Encoder(), tokens(), probe=False, **options))
    assert_passes(traced(Encoder(), tokens(), probe=False, where=lambda x: x["mask"], **options))


def test_a_random_model():
    def model(x):
        return x + torch.randn_like(x)

    assert_passes(traced(model, randn(2, 5, 20), postprocess=text))
    assert_mismatch(traced(model, randn(2, 5, 20), postprocess=text, passes=[negate]))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda inputs, out: out.logits, "postprocess raises on the example: AttributeError"),
        (lambda out: out, "postprocess raises on the example: TypeError"),
        (lambda inputs, out: None, "gave None for the example: nothing to compare"),
        (lambda inputs, out: {"words": {"a"}}, r'postprocess\["words"\] is a set'),
        ("mean", "postprocess must be a function"),
    ],
)
def test_the_callers_mistakes(function, words):
    with pytest.raises(oc.UsageError, match=words):
        traced(nn.Tanh(), randn(3), postprocess=function)


def only_positive(inputs, out):
    if (out < 0).any():
        raise ValueError("no such token")
    return out


def test_raising_fails_the_graph_and_drops_a_probe():
    result = traced(nn.Tanh(), rand(3), postprocess=only_positive)
    assert_passes(result)
    assert "a probe was dropped, as postprocess has no result" in result.notes[0]
    result = traced(nn.Tanh(), rand(3), postprocess=only_positive, passes=[negate])
    assert_mismatch(result, "blame: optimizer", "raises on the graph's outputs", "no such token")


def test_a_bundle_reproduces_the_failure(tmp_path):
    def doubled(inputs, out):
        return out * 2

    options = {"postprocess": doubled, "artifacts": tmp_path}
    result = traced(lambda x: x.roll(7, 0), randn(3), **options)
    assert_mismatch(replay(result.bundle, None, None), "the model's own outputs are compared")
    script = [sys.executable, result.bundle / "repro.py"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert (done.returncode, "postprocess: " in done.stdout) == (1, True), done.stderr


def test_fix_is_held_to_the_result():
    options = {"exporter": "torchscript", "isolate": False}
    assert oc.fix(lambda x: x.roll(7, 0), randn(3), postprocess=lambda _, y: y[0], **options).fixes
    result = oc.fix(lambda x: x.roll(7, 0), randn(3), postprocess=lambda _, y: y.max(), **options)
    assert (result.ok, result.fixes) == (True, ())
