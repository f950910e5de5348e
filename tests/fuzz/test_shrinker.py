import dataclasses

import broken
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from programs import leaf, program

from onnxconform.core.verdicts import Verdict
from onnxconform.fuzz.bench import Bench, Setup
from onnxconform.fuzz.causes import Cause
from onnxconform.fuzz.evaluation import Evaluation
from onnxconform.fuzz.experience import Experience, Fate
from onnxconform.fuzz.exploration import shrunk
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.program import LeafKind
from onnxconform.fuzz.shrinker import Shrinker, fewest
from onnxconform.options.matrix import Matrix
from onnxconform.verifier.workspace import Workspace

pytestmark = pytest.mark.filterwarnings("ignore")
MATRIX = [[0.5, -1.25, 2.5], [1.5, 0.75, -2.0]]


@pytest.fixture
def shrink(tmp_path):
    def shrink(failing, experience=None, **matrix):
        [cell] = dataclasses.replace(Matrix(exporters=("torchscript",)), **matrix).cells()
        bench = Bench(Setup(cell.target, cell.options), {}, Workspace(tmp_path))
        shrink.bench = bench
        shrinker = shrink.shrinker = Shrinker(bench, failing, bench.observe(failing))
        return shrunk(shrinker, bench, experience or Experience())

    return shrink


def buried(*lines, **leaves):
    """These read `c` and give `d`."""
    before = ["sin: a = $x.sin()", "mul: b = $a * $x", "tanh: c = $b.tanh()"]
    return program(*before, *lines, "exp: e = $d.exp()", "add: f = $e + #3", x=MATRIX, **leaves)


@given(
    st.integers(1, 40).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1))
    )
)
def test_fewest_finds_exactly_the_items_that_are_needed(drawn):
    count, needed = drawn
    assert fewest(range(count), needed.issubset) == sorted(needed)


def test_one_of_many_items_is_found_by_halving():
    asked = []
    assert fewest(range(16), lambda kept: asked.append(kept) or 11 in kept) == [11]
    assert len(asked) <= 8


def test_two_of_many_items_are_found_by_bisection():
    asked = []
    assert fewest(range(256), lambda kept: asked.append(kept) or {9, 200} <= set(kept)) == [9, 200]
    assert len(asked) <= 20


def test_a_fault_is_cut_out_and_made_small(shrink):
    failing = shrink(buried("roll: d = $c.roll(~7, ~1)"))
    assert failing.trap.cause.case == "Fuzz::values[roll]"
    shrink.shrinker.polish()
    polished = shrink.shrinker.program
    assert Listing(polished).body == ["a = x.roll(7, 1)", "return a"]
    assert [x.tolist() for x in polished.inputs.values()] in ([[[1, 2]]], [[[1, 2, 3]]])
    assert shrink.shrinker.observed.failure.kind == "values"


def test_only_the_traits_that_matter_are_left(shrink):
    halves = np.array([[0.5]], np.float16)
    for x in (halves, leaf(halves, LeafKind.PARAMETER)):
        assert shrink(program("any: a = $x.any(~1)", x=x)).trap.cause.subject == "any"
    for dtype in ("uint8", "int64"):
        clamped = program("clamp: a = $x.clamp(max=#0.5)", x=np.array([3], dtype))
        assert shrink(clamped).trap.cause.case == "Fuzz::dtype[clamp(float scalar, int)]"


@pytest.mark.parametrize(("rows", "is_empty"), [(1, True), (2, False)])
def test_a_write_to_no_element_is_told_from_other_writes(rows, is_empty):
    written = program("clone: a = $x.clone()", "setitem: $a[~1:] = #2", x=MATRIX[:rows])
    assert ("nothing written" in Evaluation.of(written).traits[-1]) is is_empty


@pytest.mark.parametrize(
    ("view", "write"),
    [
        ("t: v = $d.t()", "mul_: $v.mul_(#3)"),
        ("t: v = $d.t()", "setitem: $v[~:] = #2"),
        ("flatten: v = $d.flatten()", "zero_: $v.zero_()"),
    ],
)
def test_any_view_and_any_write_are_one_cause(shrink, view, write):
    failing = shrink(buried("cos: d = $c.cos()", view, write))
    assert failing.trap.cause.case == "Fuzz::values[<view> > <write>]"
    assert len(failing.program.statements) == 3


def test_a_wrong_dtype_is_not_charged_to_what_reads_it(shrink):
    halves = np.array([[1, 2], [3, 4]], np.float16)
    failing = shrink(program("log10: a = $x.log10()", "matmul: b = $a @ $x", x=halves))
    assert failing.trap.cause.case == "Fuzz::dtype[log10(float16)]"


def test_a_value_that_trips_any_reader_is_one_cause(shrink):
    reduced = "scatter_reduce: a = $x.scatter_reduce(1, @i, $x, 'sum')"
    failing = program(reduced, "flip: b = $a.flip((0, 1))", x=MATRIX, i=[[0, 0, 1], [2, 1, 0]])
    assert shrink(failing).trap.cause.subject == "scatter_reduce > <any>"


def test_a_failure_that_is_known_takes_fewer_checks(shrink):
    failing, experience = buried("roll: d = $c.roll(~7, ~1)"), Experience()
    trap, first = shrink(failing).trap, shrink.bench.checks
    experience.avoid(trap)
    assert shrink(failing, experience).trap == trap
    assert shrink.bench.checks < first


@pytest.mark.parametrize("line", ["tanh: d = $c.tanh()", "tanhshrink: d = F.tanhshrink($c)"])
def test_a_backends_fault_is_named_by_its_nodes(shrink, line):
    failing = program("sin: c = $x.sin()", line, "exp: e = $d.exp()", x=MATRIX)
    found = shrink(failing, backends=(broken.backend_with_sigmoid_for_tanh,))
    assert found.trap.cause.case == "Fuzz::values[Tanh]"


def test_a_fault_of_onnxruntimes_optimizer_is_named_by_its_nodes(shrink):
    failing = program("t: a = $x.t()", "matmul: b = $a @ $y", x=MATRIX, y=[1.0, 10])
    assert shrink(failing).trap.cause.case == "Fuzz::values[Transpose > MatMul]"


def test_a_wrong_size_in_the_graph_is_the_root_of_a_later_error(shrink):
    def add_for_sub(model):
        for node in model.graph.node:
            node.op_type = "Add" if node.op_type == "Sub" else node.op_type
        return model

    failing = shrink(program("tile: a = $x.tile((2,))", x=MATRIX), passes=(add_for_sub,))
    assert failing.verdict is Verdict.RUNTIME_ERROR
    assert failing.trap.cause.case == "Fuzz::values[Sub(int64)]"


def test_a_shape_that_is_inferred_wrongly_is_one_cause(shrink):
    def misreads_softmax(model):
        """It folds `Shape` from its own inference, which takes Softmax's result for flat."""
        producers = {node.output[0]: node.op_type for node in model.graph.node}
        for node in model.graph.node:
            if node.op_type == "Shape" and producers.get(node.input[0]) == "Softmax":
                node.attribute.append(onnx.helper.make_attribute("end", 1))
        return model

    failing = program("softmax: a = $x.softmax(0)", "tile: b = $a.tile((2, 2))", x=MATRIX)
    found = shrink(failing, passes=(misreads_softmax,))
    assert found.trap.cause.subject == "Softmax > Shape"


def test_a_pass_is_not_charged_with_the_exports_fault(shrink):
    failing = shrink(buried("roll: d = $c.roll(~7, ~1)"), passes=(broken.keep,))
    assert (failing.trap.fate, failing.verdict) == (Fate.INHERITED, Verdict.MISMATCH)


def test_what_breaks_every_model_is_one_cause(shrink):
    failing = shrink(buried("cos: d = $c.cos()"), exporters=(broken.wrong_opset,))
    assert failing.trap.cause.case == "Fuzz::ignored_request[<any>]"


def test_an_error_is_known_by_its_words_and_its_origin(shrink):
    failing = shrink(buried("cos: d = $c.cos()"), passes=(broken.raises,))
    assert failing.trap.cause.subject == "pass broken:raises failed: KeyError: '_' in raises"


@pytest.mark.parametrize(
    ("known", "other", "explains"),
    [
        ("sum", "sum(float16)", True),
        ("sum(float16)", "sum", False),
        ("sum(int)", "sum(rank 0, uint8)", True),
        ("add(int)", "add(mixed int)", False),
        ("add(scalar)", "add(negative scalar)", True),
        ("clamp(float scalar)", "clamp(scalar near 1)", True),
        ("softmax(to float32)", "softmax(to float64)", True),
        ("softmax(to float64)", "softmax(to float32)", False),
        ("<reduction>", "amax", True),
        ("amax", "<reduction>", False),
        ("sum", "mul > sum", False),
        ("<view> > <write>", "t > select > fill_(scalar)", True),
        ("Div > Mul", "Mul > Div", False),
        ("<any> > Div", "Mul > Div", False),
    ],
)
def test_a_cause_explains_only_its_special_cases(known, other, explains):
    assert Cause("values", known).explains(Cause("values", other)) == explains
    assert not Cause("shape", known).explains(Cause("values", other))
    assert Cause.from_case(Cause("values", other).case) == Cause("values", other)
