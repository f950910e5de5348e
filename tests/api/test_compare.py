import subprocess
import sys

import broken
import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import numpy_helper
from onnx_files import parsed
from wording import without_coverage

import onnxconform as oc
from onnxconform.cli import main

X = np.float32([[1, 2, 3]])
TABLE = np.arange(200, dtype=np.float32).reshape(50, 4)


def unary(operator, name="x", shape="n, 3"):
    return parsed(f"g (float[{shape}] {name}) => (float[{shape}] y) {{ y = {operator}({name}) }}")


def feeds_seen(model, **options):
    seen = []

    def backend(request):
        evaluator = onnx.reference.ReferenceEvaluator(request.model)
        return lambda feeds: (evaluator.run(None, feeds), seen.append(feeds))[0]

    assert oc.compare(model, model, backend=backend, **options).ok
    return seen


def test_generated_inputs_tell_two_models_apart():
    assert without_coverage(oc.compare(unary("Relu"), unary("Relu", "other"))) == "pass"
    result = oc.compare(unary("Relu"), unary("Abs"))
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "the input was generated from the declared types and shapes" in result.message
    assert "export" not in result.details


def test_given_inputs_are_probed_unless_that_is_turned_off():
    alone = oc.compare(unary("Relu"), unary("Abs"), {"x": X}, probe=False)
    assert alone.outputs[0].tolist() == X.tolist()
    assert not oc.compare(unary("Relu"), unary("Abs"), {"x": X}).ok
    assert not oc.compare(unary("Relu"), unary("Abs"), X, probe=lambda rng: {"x": -X}).ok


@pytest.mark.parametrize("isolate", [False, True])
def test_each_form_of_inputs(tmp_path, isolate):
    np.savez(tmp_path / "named.npz", theirs=-X)
    np.savez_compressed(tmp_path / "unnamed.npz", (-X).astype(">f4"))
    for number, x in enumerate((X, -X)):
        (folder := tmp_path / "case" / f"test_data_set_{number}").mkdir(parents=True)
        onnx.save_tensor(numpy_helper.from_array(x, "x"), folder / "input_0.pb")
    files = [tmp_path / "named.npz", str(tmp_path / "unnamed.npz"), tmp_path / "case", folder]
    for inputs in (-X, [-X], {"x": -X}, [{"x": X}, {"theirs": -X}], *files):
        result = oc.compare(unary("Relu"), unary("Abs", "theirs"), inputs, isolate=isolate)
        assert "got 3.0, expected 0.0" in result.message


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": X.astype(float)}, r"is float32\[n, 3\], but .* float64\[1, 3\]; .* same dtype"),
        ({"x": X[0]}, "same rank"),
        ({"x": X[:, :2]}, "same shape"),
        ({"x": X, "z": X}, r"the reference has \(x: .*has \(x: .*, z: "),
        ({}, "cannot match the inputs"),
        ([], "inputs is empty"),
        ("missing.npz", "No such file"),
        (__file__, "not an .npz file"),
        (".", "has no test_data_set_0"),
    ],
)
def test_bad_inputs(inputs, words):
    with pytest.raises(oc.UsageError, match=words):
        oc.compare(unary("Relu"), unary("Abs"), inputs)


def test_an_npz_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.array([print], object))
    with pytest.raises(oc.UsageError, match="plain arrays"):
        oc.compare(unary("Relu"), unary("Abs"), tmp_path / "x.npz")


def test_dynamic_axes_are_probed():
    mean = parsed("g (float[n] x) => (float y) { y = ReduceMean<keepdims=0>(x) }")
    graph = "g (float[n] x) => (float y) { s = ReduceSum<keepdims=0>(x) y = Div(s, count) }"
    assert "(n=10)" in oc.compare(mean, parsed(graph, count=np.float32(7))).message


def test_a_size_that_the_candidate_may_fix_is_used():
    result = oc.compare(unary("Relu"), unary("Relu", shape="5, 3"), sizes={"n": [5]})
    assert (result.ok, result.outputs[0].shape) == (True, (5, 3))
    with pytest.raises(oc.UsageError, match=r"declared with shape \[5, 3\], but has \[1, 3\]"):
        oc.compare(unary("Relu"), unary("Relu", shape="5, 3"), X, sizes={"n": [5]})


def test_sizes_grow_until_the_reference_takes_them():
    graph = "g (float[n, 1, h, w] x) => (float[n, 1, a, b] y) { y = Conv(x, kernel) }"
    model = parsed(graph, kernel=np.ones((1, 1, 20, 20), np.float32))
    assert oc.compare(model, model).outputs[0].shape == (2, 1, 13, 13)


def test_outputs_go_by_name():
    both = parsed("g (float[2] x) => (float[2] a, float[2] b) { a = Neg(x) b = Abs(x) }")
    swapped = parsed("g (float[2] x) => (float[2] b, float[2] a) { a = Neg(x) b = Abs(x) }")
    one = parsed("g (float[2] x) => (float[2] b) { b = Abs(x) }")
    assert without_coverage(oc.compare(both, swapped)) == "pass"
    assert without_coverage(oc.compare(both, one, outputs=["b"])) == "pass"
    with pytest.raises(oc.UsageError, match=r"candidate has \(a: .*reference has \(b: "):
        oc.compare(one, both)


def test_ids_stay_within_their_table_and_cover_it():
    graph = """g (int32[b, t] p) => (float[b, t, 4] y) {
        wide = Cast<to=7>(p) shifted = Add(wide, two) y = Gather(table, shifted) }"""
    seen = feeds_seen(parsed(graph, table=TABLE, two=np.int64(2)))
    ids = np.concatenate([feeds["p"].ravel() for feeds in seen])
    assert (ids.min() >= 0, 40 < ids.max() < 48) == (True, True)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("attention_mask", "y = Cast<to=1>(attention_mask)"),
        ("p", "f = Cast<to=1>(p) y = Sub(one, f)"),
        ("p", "flags = Cast<to=9>(p) y = Where(flags, one, one)"),
    ],
)
def test_masks_are_padded_on_either_side(name, use):
    model = parsed(f"g (int64[b, t] {name}) => (float[b, t] y) {{ {use} }}", one=np.float32(1))
    rows = [row.tolist() for feeds in feeds_seen(model) for row in feeds[name]]
    assert all(1 in row and set(row) <= {0, 1} for row in rows)
    assert all(sorted(row) in (row, row[::-1]) for row in rows)
    assert {(1, 0), (0, 1)} <= {(row[0], row[-1]) for row in rows}


def test_an_index_that_is_computed_from_an_input_is_kept_small():
    graph = "g (int64[9] i) => (float[9, 4] y) { row = Mul(i, step) y = Gather(table, row) }"
    model = parsed(graph, table=TABLE, step=np.int64(25))
    assert without_coverage(oc.compare(model, model)) == "pass"


def test_a_divisor_is_never_zero():
    model = parsed("g (int64[500] a, int64[500] b) => (int64[500] y) { y = Div(a, b) }")
    assert all(feeds["b"].all() and feeds["a"].min() < 0 for feeds in feeds_seen(model))


def test_inputs_keep_to_the_domain_so_that_more_than_nan_is_compared():
    assert np.isfinite(oc.compare(unary("Log"), unary("Log")).outputs[0]).all()


def test_a_reference_that_takes_no_generated_input_asks_for_some():
    model = parsed("g (float[1009] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    with pytest.raises(oc.UsageError, match=r"fails on every generated input.*inputs of your own"):
        oc.compare(model, model)
    text = parsed("g (string[1] s) => (string[1] y) { y = Identity(s) }")
    with pytest.raises(oc.UsageError, match="cannot generate input 's'"):
        oc.compare(text, text)
    assert oc.compare(text, text, {"s": np.array(["a"])}).ok


def test_a_broken_reference_is_the_callers_and_a_broken_candidate_a_verdict():
    invalid = broken.append_node(unary("Relu"), "Add", "nowhere")
    assert oc.compare(unary("Relu"), invalid).verdict == "invalid_model"
    with pytest.raises(oc.UsageError, match="the reference is unusable"):
        oc.compare(invalid, unary("Relu"))


def test_a_candidate_that_has_lost_a_draw_gets_the_blame():
    result = oc.compare(unary("RandomNormalLike"), unary("Relu"))
    assert (result.verdict, result.blame) == ("mismatch", "exporter")


def test_rounding_is_excused_also_where_only_weights_can_be_nudged():
    rng = np.random.default_rng(0)
    table, weights = rng.standard_normal((1, 600)) * 100, rng.standard_normal((600, 120))
    stored = {"table": table, "w": weights, "exact": table @ weights - np.eye(1, 120)}
    stored = {name: x.astype(np.float32) for name, x in stored.items()}
    graph = """g (int64[1] i) => (float[1, 120] y) {
        row = Gather(table, i) x = Gather<axis=1>(row, order) v = Gather(w, order)
        sums = MatMul(x, v) y = Sub(sums, exact) }"""
    first, second = (parsed(graph, order=np.arange(600)[::step], **stored) for step in (1, -1))
    result = oc.compare(first, second)
    assert result.ok
    assert "by rounding alone" in result.notes[0]


def test_options_for_pytorch_are_refused():
    with pytest.raises(oc.UsageError, match="training is an option for a PyTorch model"):
        oc.compare(unary("Relu"), unary("Relu"), training=True)


def test_it_runs_where_torch_cannot_be_imported(tmp_path, monkeypatch):
    """Through a package that shadows torch, so that the isolated process lacks it as well."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('no torch', name='torch')")
    onnx.save(unary("Relu"), "a.onnx")
    onnx.save(unary("Abs"), "b.onnx")

    def run(*arguments):
        command = [sys.executable, "-m", "onnxconform", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    status, output = run("compare", "a.onnx", "a.onnx")
    assert (status, without_coverage(output)) == (0, "pass")
    status, output = run("compare", "a.onnx", "b.onnx", "--artifacts=out")
    assert (status, "nodes: y (Abs)" in output, "note:" in output) == (1, True, False)
    assert run("replay", "out/b")[1].startswith("mismatch: y: ")
    assert run("verify", "a.onnx", "m.py:build") == (
        2,
        "onnxconform: verify needs torch; install it, or use compare or replay\n",
    )
    assert main(["compare", "a.onnx", "b.onnx", "--atol=100", "--no-isolation"]) == 0
