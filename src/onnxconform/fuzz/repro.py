"""A finding as code: a script for an upstream report, and a test to paste into a project."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.backends.interface import BUILT_IN as BUILT_IN_BACKENDS
from onnxconform.backends.providers import parse_providers
from onnxconform.core.frames import is_users_code
from onnxconform.core.target import Target
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Verdict
from onnxconform.exporters.interface import BUILT_IN as BUILT_IN_EXPORTERS
from onnxconform.fuzz.bench import Gross, Setup, options_of
from onnxconform.fuzz.jobs import Failing
from onnxconform.fuzz.listing import Listing, tensor_code
from onnxconform.results.bundle import Attachments
from onnxconform.verifier.passes import Pass

_INDENT = " " * 4
_SECONDS_FOR_A_HANG = 60
_OUR_IMPORT = "import onnxconform as oc"
_STANDARD_MODULES = ("multiprocessing", "pkgutil", "runpy", "sys", "tempfile")
# For each backend: what to import, how to load `onnx_model`, and how to run it on `feeds`.
_RUNTIMES = {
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


def attachments_for(listing: Listing, setup: Setup, failing: Failing) -> Attachments:
    is_fatal = failing.verdict in (Verdict.CRASH, Verdict.TIMEOUT)
    isolation = {"timeout": _SECONDS_FOR_A_HANG} if is_fatal else {}
    check = _check(listing, {**setup.options, **options_of(listing), **isolation})
    test = _module(
        listing, setup, [_OUR_IMPORT], f"def test_finding():\n{textwrap.indent(check, _INDENT)}"
    )
    options = setup.options
    if options["exporter"] not in BUILT_IN_EXPORTERS or options["backend"] not in BUILT_IN_BACKENDS:
        # Such an exporter or backend is called with a request of onnxconform's.
        return Attachments(_module(listing, setup, [_OUR_IMPORT], check), test)
    imports = ["import onnx", _RUNTIMES[options["backend"]][0]]
    steps = "\n\n".join(_steps(listing, setup, failing))
    if is_fatal:
        steps = _in_a_process_of_its_own(steps)
    return Attachments(_module(listing, setup, imports, steps), test)


def _module(listing: Listing, setup: Setup, imports: list[str], body: str) -> str:
    folders = dict.fromkeys(_folders_of_users_code(setup))
    body = "\n".join([*(f"sys.path.insert(0, {folder!r})" for folder in folders), body])
    standard = [f"import {name}" for name in _STANDARD_MODULES if f"{name}." in body]
    imports = [
        *imports,
        "import torch",
        *["import torch.nn.functional as F"] * ("F." in listing.module),
    ]
    head = "\n\n".join(filter(None, ["\n".join(standard), "\n".join(imports)]))
    return "\n\n\n".join([head, listing.module, body]) + "\n"


def _check(listing: Listing, options: dict[str, Any]) -> str:
    example, *others = map(_arguments, listing.calls)
    defaults: dict[str, Any] = {"passes": (), "backend": "onnxruntime", "providers": "cpu"}
    defaults |= {"keep_initializers_as_inputs": False}
    options |= {"passes": tuple(map(_from_anywhere, options["passes"]))}
    options |= {name: _from_anywhere(options[name]) for name in ("exporter", "backend")}
    arguments = [
        "Model()",
        example,
        *(f"test_with_inputs=[{other}]" for other in others),
        *(f"{name}={x!r}" for name, x in options.items() if x != defaults.get(name, ...)),
    ]
    return _call("oc.run_model_test", arguments)


def _steps(listing: Listing, setup: Setup, failing: Failing) -> Iterator[str]:
    example, *others = map(_arguments, listing.calls)
    yield "\n".join(["model = Model().eval()", f"inputs = {example}", *_export(listing, setup)])
    if passes := [line for spec in setup.options["passes"] for line in _applying(spec)]:
        yield "\n".join(passes)
    if failing.verdict is Verdict.INVALID_MODEL:
        yield "onnx.checker.check_model(onnx_model, full_check=True)"
    if failing.verdict is Verdict.IGNORED_REQUEST:
        yield from _asserting(failing.signature.kind, setup.target)
    _, load, run = _RUNTIMES[setup.options["backend"]]
    providers = [(n, o) if o else n for n, o in parse_providers(setup.options["providers"])]
    lines = [
        f"session = {load.format(providers=providers)}",
        "used = {value.name for value in onnx_model.graph.input}",
    ]
    comparing = "\n".join(
        [
            f"feeds = {{n: x.numpy() for n, x in zip({listing.input_names}, inputs) if n in used}}",
            f"outputs = {run}",
            *_comparing(failing.output_dtypes),
        ]
    )
    if others:
        lines += [f"for inputs in [inputs, {others[0]}]:", textwrap.indent(comparing, _INDENT)]
    yield "\n".join(lines if others else [*lines, comparing])


def _asserting(clause: str, target: Target) -> Iterator[str]:
    """A breach of any other clause of the contract keeps the model from taking its inputs."""
    if clause == "opset":
        opsets = "[(each.domain, each.version) for each in onnx_model.opset_import]"
        yield f'assert ("", {target.opset}) in {opsets}'
    elif clause == "initializers":
        among = "in" if target.initializers == "inputs" else "not in"
        yield (
            "declared = [value.name for value in onnx_model.graph.input]\n"
            f"assert all(weight.name {among} declared for weight in onnx_model.graph.initializer)"
        )


def _export(listing: Listing, setup: Setup) -> Iterator[str]:
    is_dynamo = setup.options["exporter"] == "dynamo"
    options: dict[str, Any] = {
        "dynamo": is_dynamo,
        "opset_version": setup.target.opset,
        "input_names": listing.input_names,
        "output_names": [f"output_{n}" for n in range(len(listing.program.outputs))],
    }
    if (axes := listing.dynamic_axes) and is_dynamo:
        options["dynamic_shapes"] = tuple(map(axes.get, listing.input_names))
    elif axes:
        options["dynamic_axes"] = axes
    if setup.options["keep_initializers_as_inputs"]:
        options["keep_initializers_as_inputs"] = True
    keywords = (f"{name}={value!r}" for name, value in options.items())
    yield "folder = tempfile.TemporaryDirectory()"
    yield 'path = f"{folder.name}/model.onnx"'
    yield _call("torch.onnx.export", ["model", "inputs", "path", *keywords])
    yield "onnx_model = onnx.load(path)"


def _comparing(dtypes: Sequence[str]) -> Iterator[str]:
    yield "expected = [model(*inputs)]" if len(dtypes) == 1 else "expected = model(*inputs)"
    yield 'print("eager:", *expected, "ONNX:", *outputs, sep="\\n")'
    for n, dtype in enumerate(dtypes):
        rtol, atol = Gross().bounds(np.ones(1, dtype))
        pair = f"torch.tensor(outputs[{n}]), expected[{n}]"
        yield f"torch.testing.assert_close({pair}, rtol={rtol:g}, atol={atol:.2g})"


def _applying(spec: str) -> Iterator[str]:
    source, _, attribute = _from_anywhere(spec).rpartition(":")
    function = f"pkgutil.resolve_name({spec!r})"
    if source.endswith(".py"):
        first, dot, rest = attribute.partition(".")
        function = f"runpy.run_path({source!r})[{first!r}]{dot}{rest}"
    if Pass.resolve(spec).goes_from_file_to_file:
        yield "onnx.save(onnx_model, path)"
        yield f'{function}(path, f"{{path}}.after.onnx")'
        yield 'onnx_model = onnx.load(f"{path}.after.onnx")'
    else:
        yield f"onnx_model = {function}(onnx_model)"


def _in_a_process_of_its_own(steps: str) -> str:
    """So that the script can end with status 1 after a crash or a hang."""
    return f"""\
def main():
{textwrap.indent(steps, _INDENT)}


if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=main, daemon=True)
    process.start()
    process.join({_SECONDS_FOR_A_HANG})
    sys.exit(0 if process.exitcode == 0 else f"exit code of the process: {{process.exitcode}}")"""


def _from_anywhere(spec: str) -> str:
    source, _, attribute = spec.rpartition(":")
    return f"{Path(source).resolve()}:{attribute}" if source.endswith(".py") else spec


def _folders_of_users_code(setup: Setup) -> Iterator[str]:
    """Modules that are not installed were found by the current folder, which a script lacks."""
    options = setup.options
    for spec in (options["exporter"], *options["passes"], options["backend"]):
        source = spec.rpartition(":")[0]
        file = getattr(sys.modules.get(source.partition(".")[0]), "__file__", None)
        if source.endswith(".py"):
            yield str(Path(source).resolve().parent)
        elif file and is_users_code(file):
            yield str(Path(file).parents[Path(file).stem == "__init__"])


def _arguments(arrays: list[Array]) -> str:
    return f"({', '.join(map(tensor_code, arrays))}{',' * (len(arrays) == 1)})"


def _call(function: str, arguments: list[str]) -> str:
    return "\n".join([f"{function}(", *(f"{_INDENT}{each}," for each in arguments), ")"])
