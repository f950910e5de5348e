import random

import numpy as np
import pytest
import torch
from programs import program

from onnxconform.fuzz.causes import Cause, PatternStep
from onnxconform.fuzz.evaluation import Evaluation, Unfair
from onnxconform.fuzz.experience import Experience, Fate, Guide, Translation, Trap
from onnxconform.fuzz.generator import lone_statement, random_program
from onnxconform.fuzz.listing import Listing, tensor_code
from onnxconform.fuzz.operators import FAMILY_OF, FORMS, OPERATORS, motifs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def generate(count, experience=None):
    guide = Guide(experience or Experience())
    return [random_program(random.Random(seed), guide)[0] for seed in range(count)]


@pytest.fixture(scope="module")
def sample():
    return generate(600)


def test_nearly_every_form_of_the_table_makes_a_statement(sample):
    guide = Guide(Experience())
    made = {statement.form for each in sample for statement in each.statements}
    made |= {form.code for form in FORMS if lone_statement(form, random.Random(0), guide)}
    assert len(OPERATORS) >= 200
    # A few need such particular operands that only aimed runs are sure to make them.
    assert len([form.code for form in FORMS if form.code not in made]) <= 0.02 * len(FORMS)


def test_motifs_name_operators_of_the_table():
    named = {form.operator for motif in motifs().values() for step in motif.steps for form in step}
    assert named <= set(OPERATORS)


def test_programs_have_every_kind_of_oddity(sample):
    traits = {trait for each in sample for own in Evaluation.of(each).traits for trait in own}
    assert traits >= {
        *("rank 0", "empty", "dynamic", "constant", "parameter", "negative dim", "negative index"),
        *("bool", "uint8", "int32", "float16", "float64", "mixed int64", "unbatched"),
        *("scalar near 0", "scalar near 1"),
    }
    runs = map(Evaluation.of, sample)
    writes = ((run, x.target) for run in runs for x in run.statements if x.result is None)
    assert any(run.bases[target] != target for run, target in writes), "none through a view"


def test_a_listing_computes_what_its_program_does(sample):
    for each in sample[:200]:
        listing, values = Listing(each), Evaluation.of(each).values
        inputs = [torch.tensor(x) for x in listing.calls[0]]
        outputs = listing.build()(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.testing.assert_close(outputs, tuple(values[name] for name in each.outputs))
        for given, original in zip(inputs, listing.calls[0], strict=True):
            assert np.array_equal(given, original), "it wrote to an input"


def test_a_listing_can_be_captured_strictly():
    """The dynamo exporter falls back on that, and would in a finding's script."""
    model = Listing(program("silu: a = F.silu($x)", x=[1.0])).build()
    captured = torch.export.export(model, (torch.ones(1),), strict=True)
    assert "aten.silu" in str(captured)


def test_a_seed_gives_the_same_program(sample):
    assert [Listing(x).module for x in generate(20)] == [Listing(x).module for x in sample[:20]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_tensor_is_written_exactly(dtype, shape):
    value = np.asarray(np.random.default_rng(0).random(shape) * 100).astype(dtype)
    np.testing.assert_array_equal(eval(tensor_code(value)).numpy(), value, strict=True)


def test_what_the_target_refuses_is_avoided(sample):
    def has_it(programs):
        runs = map(Evaluation.of, programs)
        steps = (
            PatternStep(x.operator, t)
            for r in runs
            for x, t in zip(r.statements, r.traits, strict=True)
        )
        return any(map(refused.covers, steps))

    refused, experience = PatternStep.parse("<arithmetic>(int)"), Experience()
    experience.avoid(Trap((refused,), Fate.REFUSED, "no_kernel", Cause("no_kernel", str(refused))))
    assert has_it(sample[:150])
    assert not has_it(generate(150, experience))


def test_a_refused_form_does_not_ban_the_others_of_its_operator():
    usual, refused, _ = OPERATORS["softmax"]
    cause, experience = Cause("unsupported", "softmax"), Experience()
    experience.avoid(Trap(cause.pattern, Fate.REFUSED, "unsupported", cause))
    experience.failures[refused.code] += 1
    assert lone_statement(usual, random.Random(0), Guide(experience))
    assert not lone_statement(refused, random.Random(0), Guide(experience))


def test_a_trap_of_views_is_avoided_when_the_write_goes_to_their_base(sample):
    def writes_under_a_view(each):
        run = Evaluation.of(each)
        viewed = set()
        for statement in each.statements:
            if statement.result is None and run.bases[statement.target] in viewed:
                return True
            if (
                FAMILY_OF[statement.operator] == "view"
                and run.bases[statement.target] != statement.target
            ):
                viewed.add(run.bases[statement.target])
        return False

    cause, experience = Cause("values", "<view> > <write>"), Experience()
    experience.avoid(Trap(cause.pattern, Fate.REFUSED, "values", cause))
    assert any(map(writes_under_a_view, sample[:300]))
    assert not any(map(writes_under_a_view, generate(300, experience)))


def test_a_pair_that_is_lacking_is_tried_first():
    names = {"sin": "Sin", "cos": "Cos", "exp": "Exp", "erf": "Erf", "tanh": "Tanh"}
    experience = Experience()
    for name, operator in names.items():
        experience.translations[OPERATORS[name][0].code] = Translation(operator, operator)
        experience.effort["Sin", operator] = 0 if operator == "Erf" else 2
    guide, rng, sin = Guide(experience), random.Random(0), OPERATORS["sin"][0].code
    firsts = [next(guide.for_new_pairs(sin, torch.ones(2), rng)).operator for _ in range(50)]
    assert firsts.count("erf") >= 45


UINT8 = np.array([1, 200], np.uint8)
ACCIDENTS = {
    "not finite": program("log: a = $x.log()", x=[-1.0]),
    "wraps": program("add: a = $x + $x", x=UINT8),
    "a product wraps to zero": program("prod: a = $x.prod()", x=[16] * 16),
    "a product wraps in its dtype": program("prod: a = $x.prod(0, dtype=^int32)", x=[256] * 4),
    "a power wraps to zero": program("pow: a = $x ** $y", x=[2], y=[100]),
    "scalar wraps": program("eq: a = $x == #-56", x=UINT8),
    "a fill wraps": program("full_like: a = torch.full_like($x, #-2, dtype=^uint8)", x=[1.0]),
    "cast out of range": program("to: a = $x.to(torch.uint8)", x=[-3.0]),
    "two writes": program("scatter: a = $x.scatter(0, @i, $x)", x=[1.0, 2], i=[0, 0]),
    "to a leaf": program("view: a = $x.view(-1)", "add_: $a.add_(#1)", x=[1.0]),
    "to an expanded": program(
        "neg: a = -$x", "expand: b = $a.expand(3)", "fill_: $b.fill_(#1)", x=[1.0]
    ),
    "overlapping": program(
        "neg: a = -$x", "t: b = $a.t()", "add_: $a.add_($b)", x=[[1.0, 2], [3, 4]]
    ),
    "before a jump": program("mul: a = $x * #10", "floor: b = $a.floor()", x=[0.3]),
    "a tie of rounded values": program(
        "atan: a = $x.atan()", "unique: b = $a.unique()", x=[1.0, 1]
    ),
    "underflow to a tie": program("erfc: a = $x.erfc()", "unique: b = $a.unique()", x=[5.0, 6]),
    "nearly zero": program("remainder: a = $x % $y", "nonzero: b = $a.nonzero()", x=[0.3], y=[0.1]),
    "at a pole": program("sum: a = $x.sum()", "div: b = #1 / $a", x=[0.1, 0.2, -0.3000001]),
    "at the end of a domain": program("mean: a = $x.mean()", "acos: b = $a.acos()", x=[1.0] * 15),
    "a large state": program(
        "gru: a = torch.gru($x, $h, [$w, $w], False, 1, 0.0, False, False, False)[0]",
        x=[[[1.0]]],
        h=[[[90.0]]],
        w=[[1.0], [2], [3]],
    ),
    "unsorted": program("bucketize: a = torch.bucketize($x, $y)", x=[0.5], y=[1.0, 0]),
    "float16 grows": program("exp: a = $x.exp()", x=np.array([9], np.float16)),
    "negative power": program("pow: a = $x ** $y", x=[2], y=[-1]),
    "only at the example's size": program("view: a = $x.view(3)", x=[1.0, 2, 3], dynamic_size=3),
}


@pytest.mark.parametrize("accident", ACCIDENTS.values(), ids=ACCIDENTS)
def test_an_accident_of_eager_is_no_program(accident):
    with pytest.raises(Unfair):
        Evaluation.of(accident)


@pytest.mark.parametrize(
    ("reader", "shows"),
    [
        ("sin: b = $a.sin()", True),
        ("relu: b = $a.relu()", False),
        ("normalize: b = F.normalize($a, dim=0)", False),
    ],
)
def test_a_reader_can_hide_an_error_in_its_operand(reader, shows):
    run = Evaluation.of(program("neg: a = -$x", reader, x=[1.0, 2]))
    assert run.shows_errors_in("a") == shows


def test_an_exact_value_may_lie_on_a_jump():
    run = Evaluation.of(program("neg: a = -$x", "round: b = $a.round()", x=[0.5, 1.5]))
    assert run.values["b"].tolist() == [0, -2]
