"""A case as a check."""

from __future__ import annotations

from functools import partial

from onnxconform.bundles.writing import Bundler
from onnxconform.comparison.comparators import Allclose
from onnxconform.core.compare import Output
from onnxconform.core.sample import Sample
from onnxconform.execution.task import Task
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays
from onnxconform.nodes.cases import NodeCase
from onnxconform.nodes.open_results import AnyDropout, dropped_share, with_settled_results
from onnxconform.options.parsed import Options
from onnxconform.verifier.check import Check
from onnxconform.verifier.contract import Contract
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.onnx_reference import StoredWithItsGraph
from onnxconform.verifier.references import Stored
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Workspace


class _Specified(Stored):
    is_specification = True


def node_task(case: NodeCase, options: Options) -> Task:
    return Task(
        partial(_build, with_settled_results(case), options),
        requirements=options.requirements,
        leave_bundle=Bundler.for_a_graph(options),
        is_plain=not dropped_share(case),
    )


def _build(case: NodeCase, options: Options, workspace: Workspace) -> Check:
    passes, backend = options.resolved_passes(), options.resolved_backend()
    model = StoredModel.of(case.model, workspace.scratch)
    expected = [
        Output(f"{declared.name}[{number}]" if isinstance(value, list) else declared.name, array)
        for declared, value in zip(case.model.graph.output, case.outputs, strict=True)
        for number, array in enumerate(flat_arrays([value]))
    ]
    sample, ratio = Sample("ONNX's inputs", case.inputs, expected), dropped_share(case)
    with_its_graph = StoredWithItsGraph([sample], model, backend, workspace.scratch)
    return Check(
        source=OnnxFile(model),
        passes=passes,
        backend=backend,
        contract=Contract(sequences=[isinstance(value, list) for value in case.outputs]),
        reference=with_its_graph if passes else _Specified([sample]),
        example=sample,
        inputs=[Given([sample])],
        comparator=AnyDropout(case.tolerance, ratio=ratio) if ratio else Allclose(case.tolerance),
        is_straight_line=True,
    )
