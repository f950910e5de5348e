"""`sizes`, `values` and `outputs`, by which a caller says what a model is meant for."""

import numpy as np
import onnx
import pytest
import torch
from onnx_files import parsed
from planted import assert_mismatch, assert_passes, traced
from torch import rand, randn, tensor

import onnxconform as oc
from onnxconform.backends.onnxruntime import load
from onnxconform.bundles.replay import replay
from onnxconform.cli import main

ROWS = {"x": {0: "n"}}


def recording(seen):
    def backend(request):
        run = load(request)
        return lambda feeds: (seen.append(feeds), run(feeds))[1]

    return backend


@pytest.mark.parametrize(
    ("sizes", "allowed"),
    [
        ((2, 700), range(2, 701)),
        (range(4, 5000, 4), range(4, 5000, 4)),
        ([1, 4, 6, 100], [1, 4, 6, 100]),
        ((0, 4), range(5)),
        (4, [4]),
    ],
)
def test_probes_stay_inside_the_sizes_and_reach_both_ends(sizes, allowed):
    result = traced(lambda x: x * 2, randn(4, 2), dynamic_axes=ROWS, sizes={"n": sizes})
    file = result.model
    others = (
        oc.verify(file, lambda x: x * 2, randn(4, 2), sizes={"n": sizes}),
        oc.compare(file, file, sizes={"n": sizes}),
    )
    for each in (result, *others):
        tried = each.coverage.sizes["n"]
        assert (each.ok, each.notes, tried[0], tried[-1]) == (True, (), allowed[0], allowed[-1])
        assert set(tried) <= set(allowed)


def test_a_fault_beyond_the_sizes_does_not_count_and_one_at_their_end_does():
    def model(x):
        return x * 2 if len(x) + 1 > 778 else x

    assert_mismatch(traced(model, randn(4), dynamic_axes=ROWS), "sizes={'n': (least, most)}")
    assert_passes(traced(model, randn(4), dynamic_axes=ROWS, sizes={"n": (1, 777)}))
    assert_mismatch(traced(model, randn(4), dynamic_axes=ROWS, sizes={"n": (1, 778)}), "n=778")


def test_an_end_that_cannot_be_run_is_noted():
    def model(x):
        assert len(x) > 1
        return x * 2

    notes = traced(model, randn(4), dynamic_axes=ROWS, sizes={"n": (1, 10**12)}).notes
    assert notes == (
        "n=1 is among the sizes, but eager rejected it",
        "n=1000000000000 is among the sizes, but too large to run",
    )


def test_probes_stay_inside_the_values_and_reach_both_ends():
    def model(x, ids, scale):
        return x * scale + ids if x.max() < 50 else x

    seen, axes = [], {"x": {0: "n"}, "ids": {0: "n"}}
    args = rand(6), tensor([3, 4, 3, 5, 4, 3]), tensor([2.0])
    advice = "values={'x': (low, high) or 'fixed', 'scale': (low, high) or 'fixed'}"
    assert_mismatch(traced(model, args, dynamic_axes=axes), advice)
    values = {"x": (-0.5, 7), "ids": (3, 90), "scale": "fixed"}
    assert_passes(traced(model, args, dynamic_axes=axes, values=values, backend=recording(seen)))
    for name, ends in (values | {"scale": (2, 2)}).items():
        fed = np.concatenate([feeds[name] for feeds in seen])
        assert (fed.min(), fed.max()) == ends


def unary(operator, name="x", shape="n"):
    return parsed(f"g (float[{shape}] {name}) => (float[{shape}] y) {{ y = {operator}({name}) }}")


@pytest.mark.parametrize("inputs", [None, np.float32([1, 2])], ids=["generated", "given"])
@pytest.mark.parametrize("name", ["x", "other"])
def test_compare_takes_values_by_either_models_names(inputs, name):
    pair = unary("Relu"), unary("Abs", "other", "m")
    assert_mismatch(oc.compare(*pair, inputs), "values")
    assert_passes(oc.compare(*pair, inputs, values={name: (0, np.inf)}, sizes={"n": (2, 9)}))
    assert_mismatch(oc.compare(*pair, inputs, values={name: (-0.01, 5)}, sizes={"m": (2, 9)}))


def partly_wrong(x):
    return {"right": x * 2, "frozen": x * x.max().item(), "random": torch.rand_like(x)}


@pytest.mark.parametrize("outputs", [["right"], [0], "right", ['out["right"]']])
def test_only_the_chosen_outputs_are_compared(outputs):
    result = traced(partly_wrong, randn(3), outputs=outputs)
    assert (result.ok, list(result.metrics), len(result.outputs)) == (True, ['out["right"]'], 3)
    assert_passes(oc.verify(result.model, partly_wrong, randn(3), outputs=outputs))


def test_a_bundle_keeps_the_choice(tmp_path):
    result = traced(partly_wrong, randn(3), outputs=["frozen"], artifacts=tmp_path)
    assert_mismatch(result, "blame: exporter", 'out["frozen"]')
    assert "random" not in replay(result.bundle, None, None).message


def test_the_others_need_not_exist():
    def without_the_second(model):
        del model.graph.output[1]
        return model

    x = randn(3)
    assert_mismatch(traced(partly_wrong, x, passes=[without_the_second]), "outputs=[...]")
    assert_passes(traced(partly_wrong, x, passes=[without_the_second], outputs=["right"]))
    assert_mismatch(traced(partly_wrong, x, passes=[without_the_second], outputs=["frozen"]))
    larger = traced(partly_wrong, x, output_names=["right", "frozen"], outputs=[0]).model
    assert_passes(oc.verify(larger, lambda x: {"right": x * 2}, x, outputs=["right"]))
    assert_mismatch(oc.verify(larger, lambda x: {"right": x * 3}, x, outputs=["right"]))


def test_a_file_may_lack_an_output_unless_it_is_chosen():
    file = traced(lambda x: x * 2, randn(3), output_names=["right"]).model
    assert_passes(oc.verify(file, partly_wrong, randn(3)))
    assert_mismatch(oc.verify(file, partly_wrong, randn(3), outputs=["right", "frozen"]))


def test_an_output_that_is_not_compared_is_still_fed_back():
    def model(x, state):
        return state * 1, state + x

    def off(request):
        run = load(request)
        return lambda feeds: [(y := run(feeds))[0], y[1] + 1]

    options = {"steps": 2, "feedback": lambda _, out: {"state": out[1]}, "outputs": [0]}
    assert_passes(traced(model, (randn(3), randn(3)), **options))
    assert_mismatch(traced(model, (randn(3), randn(3)), backend=off, **options), "step 2")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": {"m": (1, 2)}}, "sizes: unknown axis 'm'"),
        ({"sizes": {"n": (3, 2)}}, r"sizes\['n'\] must be a pair"),
        ({"sizes": {"n": [-1]}}, "must be a pair"),
        ({"sizes": {"n": "1:5"}}, "must be a pair"),
        ({"sizes": {"n": (1.5, 2)}}, "must be a pair"),
        ({"sizes": [1, 2]}, "sizes must be a dict"),
        ({"sizes": {"n": (1, 2)}, "dynamic_axes": None}, "has no dynamic axis"),
        ({"values": {"xs": (0, 1)}}, "values: unknown input 'xs'; did you mean 'x'"),
        ({"values": {"x": (1, 0)}}, r"values\['x'\] must be a pair"),
        ({"values": {"x": (0, np.nan)}}, "must be a pair"),
        ({"values": {"x": "constant"}}, "or 'fixed'"),
        ({"values": {"ids": (0.2, 0.8)}}, "holds no int64"),
        ({"outputs": []}, "at least one"),
        ({"outputs": [1.0]}, "at least one name or position"),
        ({"outputs": [2]}, "outputs: unknown output 2"),
        ({"outputs": ["outt"]}, "did you mean"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(oc.UsageError, match=words):
        traced(lambda x, ids: x + ids, (randn(3), tensor(1)), **{"dynamic_axes": ROWS} | options)


BUILDER = """
import torch

def model(x):
    return x * (2 if x.max() > 5 else 1), x * (2 if len(x) > 9 else 1), x * x.min().item()

def build():
    return {"model": model, "args": torch.rand(4), "dynamic_axes": {"x": {0: "n"}}}
"""


def test_the_flags(tmp_path, capsys):
    (tmp_path / "narrow.py").write_text(BUILDER)
    namespace = {}
    exec(BUILDER, namespace)
    built = namespace["build"]()
    file, right = tmp_path / "frozen.onnx", tmp_path / "right.onnx"
    onnx.save(traced(built["model"], built["args"], dynamic_axes=ROWS, probe=False).model, file)
    builder, flags = (
        f"{tmp_path / 'narrow.py'}:build",
        ["--size=n=1:9", "--values=x=-1:5", "--outputs=0,1"],
    )
    for command in (["check", builder, "--exporter=torchscript"], ["verify", str(file), builder]):
        assert main([*command, "--no-isolation", *flags]) == 0
        for flag in flags:
            assert main([*command, "--no-isolation", *(set(flags) - {flag})]) == 1
    onnx.save(unary("Relu"), right)
    onnx.save(unary("Abs", shape="8"), file)
    command = ["compare", str(right), str(file), "--no-isolation", "--values", "x=0:1"]
    assert (main(command), main([*command, "--size", "n=8"])) == (1, 0)
    capsys.readouterr()
    for flag in ("--size=n", "--size=n=1:", "--size=n=1:9:0", "--values=x=0", "--values=0:1"):
        assert main([*command, flag]) == 2
        assert "write it as" in capsys.readouterr().err
