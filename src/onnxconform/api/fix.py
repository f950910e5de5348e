"""`fix`: from a failing export to a graph that is right."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, Unpack

from onnxconform.api.check import export_task
from onnxconform.api.torch_model import TorchModel
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.result import Result
from onnxconform.execution.progress import ProgressBar
from onnxconform.isolation.streams import Stream
from onnxconform.options.keywords import CheckOptions
from onnxconform.options.parsed import Options
from onnxconform.pytorch.calls.arguments import Call, is_scripted
from onnxconform.pytorch.calls.tree import cloned
from onnxconform.pytorch.wrappers import as_module
from onnxconform.repair.attempts import Workbench
from onnxconform.repair.calibration import repeatable
from onnxconform.repair.search import KINDS, search

Kind = Literal["settings", "runtime", "precision", "rewrite", "example", "opset", "exporter"]


def fix(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    remedies: Kind | Collection[Kind] | None = None,
    **options: Unpack[CheckOptions],
) -> Result:
    """Check an export and, if it fails, search for remedies with which the whole check passes.

    Returns the result of the first graph that is right, with its `fixes`; or else the failure,
    with what was tried. `remedies` limits the kinds that are tried. The model is never changed.
    """
    kinds = _kinds(remedies)
    subject = TorchModel.of(model, args, kwargs, _for_many_checks(Options.parse(options)))
    module, parsed = as_module(model), subject.options
    order = parsed.input_names if parsed.flatten and not is_scripted(module) else ()
    with ProgressBar() as bar:
        bench = Workbench(
            module,
            Call.of(module, subject.args, subject.kwargs, order),
            parsed,
            lambda call, chosen: export_task(model, call.args, call.kwargs, chosen),
            bar,
        )
        return search(bench, kinds)


def _kinds(remedies: object) -> Collection[str]:
    kinds = KINDS if remedies is None else [remedies] if isinstance(remedies, str) else remedies
    if not isinstance(kinds, Collection):
        raise UsageError(f"remedies must be a list of names, not a {type(kinds).__name__}")
    for kind in kinds:
        if kind not in KINDS:
            raise unknown_name("remedy", str(kind), KINDS)
    return kinds


def _for_many_checks(options: Options) -> Options:
    """Remedies follow from the diagnosis, and data that can be read only once is kept."""
    batches = options.test_with_inputs
    if isinstance(batches, Iterator):
        batches = list(map(cloned, Stream("test_with_inputs", batches)))
    passes = list(map(repeatable, options.passes))
    return options.but(diagnose=True, test_with_inputs=batches, passes=passes)
