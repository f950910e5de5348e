"""Scripts that run a bundle's ONNX model again: for a fault of a pass or of a backend."""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence

import numpy as np

from onnxconform.api.keywords import Options
from onnxconform.api.script import Script
from onnxconform.backends.interface import BUILT_IN, Backend
from onnxconform.backends.onnx_api import OnnxApiBackend
from onnxconform.core.compare import Output
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.task import CaseTask
from onnxconform.graph.storage import StoredModel
from onnxconform.results import scripts
from onnxconform.results.bundle import BEFORE_PASSES, Attachments, Reproducer

# With any other of a reproducer's terms, it takes onnxconform to judge the outputs.
_PLAIN_TERMS = {"interface", "may_be_unsorted"}
_TENSORS = """\
def tensors(folder, kind):
    files = sorted(folder.glob(f"{kind}_*.pb"), key=lambda file: int(file.stem[len(kind) + 1 :]))
    return [(x.name, onnx.numpy_helper.to_array(x)) for x in map(onnx.load_tensor, files)]"""
_AS_MODEL = """\
def as_model(returned):
    if isinstance(returned, tuple):
        returned, is_right = returned
        assert is_right, "the pass says that its own check failed"
    if isinstance(returned, onnx.ModelProto):
        return returned
    return (onnx.load_from_string if isinstance(returned, bytes) else onnx.load)(returned)"""
_COMPARING = """\
assert len(outputs) == len(expected), f"{{len(outputs)}} outputs, not {{len(expected)}}"
for got, wanted, (rtol, atol) in zip(map(np.asarray, outputs), expected, {bounds}):
    assert got.dtype == wanted.dtype, f"the dtype is {{got.dtype}}, not {{wanted.dtype}}"
    assert got.shape == wanted.shape, f"the shape is {{got.shape}}, not {{wanted.shape}}"
    if rtol or atol:
        np.testing.assert_allclose(got, wanted, rtol, atol)
    else:
        np.testing.assert_array_equal(got, wanted)"""
_DECLARED = """\
sizes = {}
fed = [(x, feeds[x.name]) for x in onnx_model.graph.input if x.name in feeds]
for value, array in [*fed, *zip(onnx_model.graph.output, outputs)]:
    axes = value.type.tensor_type.shape.dim
    wrong = f"{value.name} does not have its declared shape, but {array.shape}"
    assert len(axes) == array.ndim, wrong
    for axis, size in zip(axes, array.shape):
        if axis.HasField("dim_value"):
            assert axis.dim_value in (size, -1), wrong
        elif value in onnx_model.graph.input:
            sizes.setdefault(axis.dim_param, []).append(size)
        elif axis.dim_param not in ("", "?", "None"):
            assert size in sizes.get(axis.dim_param, [size]), wrong"""
_SCRATCH = 'scratch = tempfile.TemporaryDirectory()\npath = f"{scratch.name}/model.onnx"'


class CheckTask(CaseTask, ABC):
    """A task whose passes and backend are given by its options."""

    options: Options

    @property
    def packages(self) -> list[str]:
        return self.options.packages

    @property
    def tools(self) -> list[object]:
        return self.options.tools

    def attachments(
        self, result: Result, reproducer: Reproducer | None, policy: RunPolicy
    ) -> Attachments | None:
        if reproducer is None or reproducer.model is None:
            return policy.rerun
        options, script = self.options, Script()
        given = reproducer.given_to_the_passes(result)
        if _is_plain_data(given or reproducer) and is_plain(result, reproducer):
            _read_the_data(script, given is not None)
            if given:
                apply_passes(script, options)
            run_and_compare(script, options, result, reproducer)
        else:
            _replay(script, options, with_passes=given is not None)
        return script.finished(result.verdict, policy.timeout)


def is_plain(result: Result, reproducer: Reproducer) -> bool:
    """Whether a few lines of NumPy can tell if the fault is there."""
    return (
        result.verdict is not Verdict.IGNORED_REQUEST
        and reproducer.terms.keys() <= _PLAIN_TERMS
        and all(
            out.mask is None and out.is_compared and not out.is_number
            for out in reproducer.expected
        )
        and all(map(is_real_array, (out.value for out in reproducer.expected)))
    )


def is_real_array(value: object) -> bool:
    """Of a dtype that NumPy has itself, which is all that a runtime's plain `run` takes."""
    is_numpys = isinstance(value, np.ndarray) and value.dtype.type.__module__ == "numpy"
    return is_numpys and np.asarray(value).dtype.kind in "biuf"


def apply_passes(script: Script, options: Options) -> None:
    lines = []
    for variable, onnx_pass in zip(
        named_passes(script, options), options.resolved_passes(), strict=True
    ):
        if onnx_pass.goes_from_file_to_file:
            need_scratch(script)
            lines += ["onnx.save(onnx_model, path)", f'{variable}(path, f"{{path}}.after.onnx")']
            lines += ['onnx_model = onnx.load(f"{path}.after.onnx")']
        else:
            script.definitions += [_AS_MODEL] * (_AS_MODEL not in script.definitions)
            lines.append(f"onnx_model = as_model({variable}(onnx_model))")
    script.steps += ["\n".join(lines)] if lines else []


def run_and_compare(
    script: Script, options: Options, result: Result, reproducer: Reproducer
) -> None:
    """With `onnx_model`, `inputs` by name and the `expected` outputs."""
    script.imports += ["import numpy as np", "import onnx"]
    if result.verdict is Verdict.INVALID_MODEL:
        script.steps.append("onnx.checker.check_model(onnx_model)")
    running = _running(script, options.backend, options.resolved_backend())
    script.steps += [
        "weights = {weight.name for weight in onnx_model.graph.initializer}\n"
        "feeds = {x.name: inputs[x.name] for x in onnx_model.graph.input if x.name not in weights}",
        running,
        _COMPARING.format(bounds=_bounds(reproducer.expected, reproducer)),
    ]
    if result.verdict is Verdict.INVALID_MODEL:
        script.steps.append(_DECLARED)


def named_passes(script: Script, options: Options) -> list[str]:
    pairs = enumerate(zip(options.passes, options.resolved_passes(), strict=True), 1)
    return [script.name(f"pass_{n}", spec, onnx_pass.function) for n, (spec, onnx_pass) in pairs]


def named_backend(script: Script, spec: object, backend: Backend) -> str:
    function = backend.function
    return script.name("backend", spec, getattr(function, "api", function))


def need_scratch(script: Script) -> None:
    script.steps[:0] = [_SCRATCH] * (_SCRATCH not in script.steps)


def _is_plain_data(reproducer: Reproducer) -> bool:
    assert reproducer.model is not None
    model = StoredModel.read(reproducer.model)
    are_tensors = all(value.type.HasField("tensor_type") for value in model.proto.graph.output)
    are_real = all(map(is_real_array, reproducer.inputs.values()))
    return are_tensors and are_real and not model.data_files


def _read_the_data(script: Script, before_passes: bool) -> None:
    script.definitions.append(_TENSORS)
    script.steps.append(
        f"folder = HERE{f' / {BEFORE_PASSES!r}' * before_passes}\n"
        'onnx_model = onnx.load(folder / "model.onnx")\n'
        'inputs = dict(tensors(folder / "test_data_set_0", "input"))\n'
        'expected = [x for _, x in tensors(folder / "test_data_set_0", "output")]'
    )


def _running(script: Script, spec: object, backend: Backend) -> str:
    if isinstance(spec, str) and spec in BUILT_IN:
        importing, _, run = scripts.RUNTIMES[spec]
        script.imports.append(importing)
        return f"{scripts.loading(spec, backend.providers)}\noutputs = {run}"
    variable = named_backend(script, spec, backend)
    if isinstance(backend.function, OnnxApiBackend):
        prepared = f"{variable}.prepare(onnx_model, {backend.function.device(backend.providers)!r})"
        return f"outputs = {prepared}.run(list(feeds.values()))"
    need_scratch(script)
    fields = ["model=onnx_model", "path=pathlib.Path(path)", f"providers={backend.providers!r}"]
    request = scripts.call("request = types.SimpleNamespace", [*fields, "optimize=True"])
    return f"onnx.save(onnx_model, path)\n{request}\noutputs = {variable}(request)(feeds)"


def _bounds(expected: Sequence[Output], reproducer: Reproducer) -> str:
    pairs = (output.bounds(reproducer.tolerance) for output in expected)
    return f"[{', '.join(f'({rtol:g}, {atol:g})' for rtol, atol in pairs)}]"


def _replay(script: Script, options: Options, *, with_passes: bool) -> None:
    variables = named_passes(script, options) if with_passes else []
    flags = [f'f"--pass={{__name__}}:{variable}"' for variable in variables]
    if not (isinstance(options.backend, str) and options.backend in BUILT_IN):
        backend = options.resolved_backend()
        flags.append(f'f"--backend={{__name__}}:{named_backend(script, options.backend, backend)}"')
        flags += [repr(f"--provider={name}") for name, _ in backend.providers]
    script.imports.append("import onnxconform.cli")
    arguments = ", ".join(['"replay"', "str(HERE)", '"--no-isolation"', *flags])
    script.steps.append(f"sys.exit(onnxconform.cli.main([{arguments}]))")
