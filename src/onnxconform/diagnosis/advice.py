"""The next step after a failure."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxconform.core.failure import Failure, Stage
from onnxconform.core.places import Frozen
from onnxconform.core.result import Result
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.diagnosis.ranking import has_reduced_precision, is_lossy_all_over
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.references import Reference

_FOR_WHAT_IS_FROZEN = {
    Frozen.BRANCH: "choose with torch.where, or under dynamo with torch.cond, in place of Python",
    Frozen.BRANCH_ON_A_SIZE: "do without the test, or choose with torch.where or torch.cond",
    Frozen.NUMBER: "keep the value as a tensor, without item, tolist, int, float or torch.tensor",
    Frozen.SIZE: "keep the size as a tensor: use x.shape[n] without len, int, range or math",
    Frozen.RANK: "keep the number of axes the same at every size, which a bare squeeze() does not",
    Frozen.LOOP: "work on the whole axis at once, or keep its size as a tensor and index with that",
    Frozen.ARRAY: "compute it with torch's operators, without NumPy or torch.tensor",
    Frozen.STATE: "pass that state in as an input, and return the new state",
}
_BY_VERDICT = {
    Verdict.UNSUPPORTED: "write it with other operators, or try a newer opset or another exporter",
    Verdict.IGNORED_REQUEST: "ask for what the graph has, or try another opset or exporter",
    Verdict.NO_KERNEL: "cast to a dtype that the backend has a kernel for, or change the backend",
    Verdict.INCONCLUSIVE: "add an input that shows that output, or leave it out with outputs=[...]",
    Verdict.CRASH: "report it with its bundle, which artifacts=DIR writes",
    Verdict.TIMEOUT: "raise timeout, or look for an endless Loop",
}
_BY_BLAME = {
    Blame.MODEL: "pass random numbers and state in as inputs; training=False turns dropout off",
    Blame.RUNTIME: "the file is right; avoid that operator on this backend, and report it there",
    Blame.RUNTIME_OPTIMIZER: "the file is right; lower the runtime's level of optimization, "
    "in onnxruntime down to ORT_DISABLE_ALL",
    Blame.UNKNOWN: "read the evidence, and try another backend or exporter",
}
_OPTIMIZERS = {
    "dynamo": "optimize=False, which is do_constant_folding=False in a check",
    "torchscript": "do_constant_folding=False",
}
_LOSSY = "the graph has less precision, so judge it by a metric: accept=oc.Accuracy(cosine=0.99)"
_TOO_LOSSY = "keep the worst layers' nodes in float, with nodes_to_exclude or node_block_list"


def after_a_death(verdict: Verdict) -> tuple[str, ...]:
    return (_BY_VERDICT[verdict],)


def is_mendable(result: Result) -> bool:
    """Whether another graph of the same model might pass."""
    return result.blame is not Blame.MODEL and result.verdict is not Verdict.INCONCLUSIVE


def advice_for(result: Result, outcome: Outcome, guilty_pass: str) -> Iterator[str]:
    """How to mend the model or its export, and then how to ask less of it."""
    failure = outcome.failure
    assert failure is not None
    frozen = next((place.frozen for place in result.places if place.frozen), None)
    if frozen:
        yield _FOR_WHAT_IS_FROZEN[frozen]
    elif mask := next(_masks_that_hide(failure, outcome.check.reference), ""):
        yield f"only padding differs; if nobody reads it, pass where=lambda inputs: inputs{mask}"
    else:
        yield _for_lost_precision(result, outcome) or _remedy(result, outcome, guilty_pass)
    yield from filter(None, [failure.advice])


def _remedy(result: Result, outcome: Outcome, guilty_pass: str) -> str:
    failure, check = outcome.failure, outcome.check
    assert failure is not None
    exporter = check.source.family or check.target.get("exporter")
    if guilty_pass or failure.stage is Stage.PASS:
        return f"leave out the pass {guilty_pass}".strip() + ", or report it with its bundle"
    if result.blame is Blame.OPTIMIZER:
        return f"export with {_OPTIMIZERS.get(exporter or '', 'the optimizer off')}"
    if result.verdict in _BY_VERDICT:
        return _BY_VERDICT[result.verdict]
    if failure.blame is Blame.MODEL:
        return "give that axis of the output a name of its own in dynamic_axes"
    if failure.blame is Blame.UNKNOWN and failure.kind == "values":
        return "rounding alone is above your tolerance; loosen it, or leave it out"
    if result.blame is Blame.UNKNOWN and not result.evidence:
        return "check with diagnose=True, for the blame and the line"
    if result.blame in _BY_BLAME:
        return _BY_BLAME[result.blame]
    rewrite = "write that part with other operators, or " if result.places else ""
    if exporter is None:
        is_ours = any(place.site for place in result.places)
        return f"do not ship this file; {rewrite if is_ours else ''}make it in another way"
    other = {"dynamo": "exporter='torchscript'", "torchscript": "exporter='dynamo'"}
    return f"{rewrite}try {other.get(exporter, 'another exporter')}"


def _for_lost_precision(result: Result, outcome: Outcome) -> str:
    failure, model = outcome.failure, outcome.model
    assert failure is not None
    if failure.kind == "range":
        return "keep that node in float32, with node_block_list"
    if failure.kind != "values" or not (model and failure.sample) or result.blame is Blame.MODEL:
        return ""
    if not (has_reduced_precision(model, failure) or is_lossy_all_over(result.layers)):
        return ""
    if outcome.check.comparator.criteria:
        return _TOO_LOSSY if result.layers else ""
    return _LOSSY if result.layers or not result.evidence else ""


def _masks_that_hide(failure: Failure, reference: Reference) -> Iterator[str]:
    """Each input of zeros and ones that has the same value wherever an output differs."""
    if not (failure.misses and failure.sample):
        return
    for name, x in failure.sample.inputs.items():
        if not isinstance(x, np.ndarray) or not _is_a_mask(x):
            continue
        there: set[bool] = set()
        for miss in failure.misses:
            y = failure.sample.expected[miss.output_index].value
            fits = y.shape[: x.ndim] == x.shape
            there.update(
                np.unique(x.flat[miss.where // (y.size // x.size)] != 0) if fits else (False, True)
            )
        if len(there) == 1:
            yield reference.index_of(name) + (" == 0" if there.pop() else "")


def _is_a_mask(x: Array) -> bool:
    if x.ndim < 2 or x.dtype.kind not in "biuf":
        return False
    return bool(0 < np.count_nonzero(x == 1) == np.count_nonzero(x) < x.size)
