"""A bundle's `repro.py`. Every name that comes from a user goes in by `repr`."""

from __future__ import annotations

import re
import sys
import textwrap
from abc import ABC
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.backends.interface import BUILT_IN, Backend
from onnxconform.backends.onnx_api import OnnxApiBackend
from onnxconform.backends.request import CPU, Provider
from onnxconform.bundles import scripts
from onnxconform.bundles.writing import BEFORE_PASSES
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.introspection import is_users_code
from onnxconform.core.loading import load_object, name_of
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.task import CaseTask
from onnxconform.graph.storage import StoredModel
from onnxconform.isolation.pickling import Pickler
from onnxconform.options.keywords import Options
from onnxconform.verifier.workspace import Reproducer, ReproScript

SECONDS_FOR_A_HANG = 60
_STANDARD_MODULES = (
    *("multiprocessing", "pathlib", "pickle", "pkgutil", "runpy", "subprocess", "sys"),
    *("tempfile", "types"),
)
# For each backend: what to import, how to load `onnx_model`, and how to run it on `feeds`.
RUNTIMES = {
    "onnxruntime": (
        "import onnxruntime",
        "onnxruntime.InferenceSession(onnx_model.SerializeToString(), providers={providers})",
        "session.run(None, feeds)",
    ),
    "reference": (
        "import onnx.reference",
        "onnx.reference.ReferenceEvaluator(onnx_model)",
        "session.run(None, feeds)",
    ),
    "openvino": (
        "import openvino",
        "openvino.Core().compile_model(\n"
        "    openvino.Core().read_model(onnx_model.SerializeToString()),\n"
        '    "CPU",\n'
        '    {{"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}},\n'
        ")",
        "session({n: x for n, x in feeds.items() if any(n in p.names for p in session.inputs)})"
        ".to_tuple()",
    ),
}
_PURPOSE = '"""Exits with 1 while the fault shows, and with 0 once it is gone."""'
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


def loading(backend: str, providers: Sequence[Provider]) -> str:
    listed = [(name, options) if options else name for name, options in providers]
    session = f"session = {RUNTIMES[backend][1].format(providers=listed)}"
    name, options = providers[0]
    if name == CPU:
        return session
    from onnxconform.backends.ort_providers import plugin_package  # Only onnxruntime has others.

    if package := plugin_package(name):
        session = _on_a_plugin(package, name, options)
    started = f'assert {name!r} in session.get_providers(), "the provider did not start"'
    return "\n".join(["onnxruntime.preload_dlls()", session, started])


def _on_a_plugin(package: str, name: str, options: Mapping[str, Any]) -> str:
    settings = {key: str(value) for key, value in options.items()}
    kind, number = settings.pop("device_type", "").upper(), int(settings.pop("device_id", 0))
    fits = f"x.ep_name == {name!r}" + f" and x.device.type.name == {kind!r}" * bool(kind)
    return f"""\
library = pkgutil.resolve_name({package!r}).get_library_path()
onnxruntime.register_execution_provider_library({name!r}, library)
devices = [x for x in onnxruntime.get_ep_devices() if {fits}]
options = onnxruntime.SessionOptions()
options.add_provider_for_devices([devices[{number}]], {settings!r})
session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)"""


def standard_imports(code: str) -> str:
    used = (name for name in _STANDARD_MODULES if re.search(rf"\b{name}\.", code))
    return "\n".join(f"import {name}" for name in used)


def indented(code: str) -> str:
    return textwrap.indent(code, " " * 4)


def call(function: str, arguments: Iterable[str]) -> str:
    return "\n".join([f"{function}(", *(indented(f"{each},") for each in arguments), ")"])


def in_a_process_of_its_own(steps: str, seconds: float = SECONDS_FOR_A_HANG) -> str:
    """So that the script can end with status 1 after a crash or a hang."""
    return f"""\
def main():
{indented(steps)}


if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=main, daemon=True)
    process.start()
    process.join({seconds:g})
    sys.exit(0 if process.exitcode == 0 else f"exit code of the process: {{process.exitcode}}")"""


def from_anywhere(spec: str) -> str:
    source, _, attribute = spec.rpartition(":")
    return f"{Path(source).resolve()}:{attribute}" if source.endswith(".py") else spec


def importing(spec: str) -> str:
    """An expression for `module:attr` or `file.py:attr`."""
    source, _, attribute = from_anywhere(spec).rpartition(":")
    if not source.endswith(".py"):
        return f"pkgutil.resolve_name({spec!r})"
    first, dot, rest = attribute.partition(".")
    return f"runpy.run_path({source!r})[{first!r}]{dot}{rest}"


def search_folder(source: str) -> str | None:
    """What a script needs on its path to import this module or file, unless it is installed."""
    if source.endswith(".py"):
        return str(Path(source).resolve().parent)
    file = getattr(sys.modules.get(source), "__file__", None)
    if not file or not is_users_code(file):
        return None
    path = Path(file).resolve()
    depth = source.count(".") + (path.stem == "__init__")
    return str(path.parents[min(depth, len(path.parents) - 1)])


def running_pytest(arguments: Sequence[str], folder: Path) -> str:
    """A whole script."""
    command = f'[sys.executable, "-m", "pytest", *{list(arguments)!r}]'
    code = f"sys.exit(subprocess.run({command}, cwd={str(folder)!r}).returncode)"
    return f'"""Runs the test again."""\n\n{standard_imports(code)}\n\n{code}\n'


@dataclass
class Script:
    imports: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    _folders: list[str | None] = field(default_factory=list)
    _names: list[str] = field(default_factory=list)
    _files: dict[str, bytes] = field(default_factory=dict)

    def name(self, variable: str, spec: object, found: object) -> str:
        """Define a variable for a user's exporter, pass or backend, which `spec` stands for.

        It is imported if it can be, so that the script sees it once it is mended.
        """
        if reference := _reference(spec, found):
            self._folders.append(scripts.search_folder(reference.rpartition(":")[0] or reference))
            value = scripts.importing(reference)
        else:
            value = self.pickled(variable, found, Pickler())
        self._names.append(f"{variable} = {value}")
        return variable

    def pickled(self, name: str, value: object, pickler: Pickler) -> str:
        """An expression that loads it from a file of the bundle."""
        self._files[f"{name}.pickle"] = pickler.dumps(value)
        self._folders += map(scripts.search_folder, pickler.module_files)
        return f'pickle.loads((HERE / "{name}.pickle").read_bytes())'

    def finished(self, verdict: Verdict, timeout: float | None) -> ReproScript:
        steps = "\n\n".join(self.steps)
        if verdict in (Verdict.CRASH, Verdict.TIMEOUT):
            # The script has its imports to do within the limit.
            limit = (timeout or 0) + scripts.SECONDS_FOR_A_HANG / 2
            steps = scripts.in_a_process_of_its_own(steps, limit)
        paths = (f"sys.path.append({each!r})" for each in dict.fromkeys(self._folders) if each)
        settings = ["HERE = pathlib.Path(__file__).resolve().parent", *paths, *self._names]
        body = "\n\n\n".join(["\n".join(settings), *self.definitions, steps])
        imports = "\n".join(sorted(set(self.imports)))
        parts = (_PURPOSE, scripts.standard_imports(body), imports, body)
        return ReproScript("\n\n".join(filter(None, parts)) + "\n", files=self._files)


def _reference(spec: object, found: object) -> str | None:
    """As `module:attr`, if importing that gives this very object."""
    for reference in (name_of(spec), name_of(found)):
        source = reference.rpartition(":")[0] or reference
        if source.endswith(".py") or (source in sys.modules and source != "__main__"):
            try:
                if load_object(reference) is found:
                    return reference
            except UsageError:  # A lambda or a nested function, which is pickled instead.
                continue
    return None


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
    ) -> ReproScript | None:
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
