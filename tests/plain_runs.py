"""A fix, judged without the check that accepted it: by a plain session, on inputs of its own."""

import contextlib
import warnings

import numpy as np
import onnx
import onnxruntime
import torch

import onnxconform as oc
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.calls.outputs import flat_tensors, to_numpy
from onnxconform.pytorch.state.copies import private_copy
from onnxconform.pytorch.wrappers import as_module

DRAWS = 3


def graph_written_by(code, model, args, kwargs=None, options=()):
    """It is run in the current folder."""
    model, args, kwargs = private_copy((model, args, kwargs))
    with warnings.catch_warnings(action="ignore"):
        exec(code, {**dict(options), "model": model, "args": args, "kwargs": kwargs})
    return onnx.load("model.onnx")


def disagreement(graph, model, args, kwargs=None, options=(), floats_only=False):
    """Empty if it agrees with eager on the example and on the fresh inputs that eager takes."""
    options = dict(options)
    module = as_module(model, options.get("state_dict"))
    call = Call.of(module, args, kwargs, options.get("input_names", ()))
    names = call.input_names(options.get("input_names", ()), options.get("output_names", ()))
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    generator = torch.Generator().manual_seed(1)
    pairs = [(x, x.is_floating_point() or not floats_only) for x in call.tensors]
    draws = ([fresh(x, generator) if varies else x for x, varies in pairs] for _ in range(DRAWS))
    rejected = 0
    for tensors in (call.tensors, *draws):
        feeds = {name: to_numpy(x) for name, x in zip(names, tensors, strict=True)}
        try:
            runs = [eager(module, call.with_tensors(tensors), options) for _ in range(2)]
        except Exception:
            if tensors is call.tensors:
                raise
            rejected += 1
            continue
        actual = session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})
        actual = [x for each in actual for x in (each if isinstance(each, list) else [each])]
        for got, wanted, again in zip(actual, *runs, strict=True):
            if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
                return f"got {got.dtype}{got.shape}, expected {wanted.dtype}{wanted.shape}"
            is_random = wanted.tobytes() != again.tobytes()
            rtol = 1e-2 if wanted.dtype == np.float16 else 1e-3 if wanted.dtype.kind == "f" else 0
            off = ~np.isclose(got, wanted, rtol, rtol / 100, equal_nan=True)
            if not is_random and off.any():
                return f"{off.sum()} of {off.size}: got {got[off][:4]}, expected {wanted[off][:4]}"
    if rejected < DRAWS:
        return ""
    if floats_only or not any(x.is_floating_point() for x in call.tensors):
        return "eager rejects every fresh input"
    return disagreement(graph, model, args, kwargs, options, True)  # Lengths must stay sorted.


def fresh(x, generator):
    """Floats shrink, and so stay finite. Integers change places, since they may be indices."""
    if x.is_floating_point():
        return (x.detach() * (1 - torch.rand(x.shape, generator=generator) / 2)).to(x.dtype)
    return x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape)


def eager(module, call, options):
    module, args, kwargs = private_copy((module, call.args, call.kwargs))
    with contextlib.suppress(AttributeError, NotImplementedError):  # A script, or a program.
        module.train(bool(options.get("training")))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return list(map(to_numpy, flat_tensors(module(*args, **kwargs))))


def assert_mended(model, args, *summaries, kwargs=None, **options):
    """With a fix that has each of these in its summary. Its code is run in the current folder."""
    result = oc.fix(model, args, kwargs, **options)
    assert result.ok, result
    assert len(result.fixes) == len(summaries), result
    for fix, words in zip(result.fixes, summaries, strict=True):
        assert words in fix.summary, result
        assert "onnxconform" not in fix.code
    written = graph_written_by(result.fixes[0].code, model, args, kwargs, options)
    assert oc.graph.operators(written) == oc.graph.operators(result.model)
    assert declared_inputs(written) == declared_inputs(result.model)
    assert [x.name for x in written.graph.output] == [x.name for x in result.model.graph.output]
    if "accept" not in options and "run the file" not in str(result):
        assert not disagreement(written, model, args, kwargs, options)
    return result


def declared_inputs(model):
    return [(x.name, x.type) for x in model.graph.input]
