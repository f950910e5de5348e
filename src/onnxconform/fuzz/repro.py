"""A finding as code: a script for an upstream report, and a test to paste into a project."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxconform.backends.interface import BUILT_IN as BUILT_IN_BACKENDS
from onnxconform.backends.request import parse_providers
from onnxconform.bundles import scripts
from onnxconform.core.target import Target
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Verdict
from onnxconform.exporters.interface import BUILT_IN as BUILT_IN_EXPORTERS
from onnxconform.fuzz.bench import Gross, Setup, options_of
from onnxconform.fuzz.listing import Listing, tensor_code
from onnxconform.fuzz.workers import Failing
from onnxconform.verifier.source import Pass
from onnxconform.verifier.workspace import ReproScript

_OUR_IMPORT = "import onnxconform as oc"


def attachments_for(listing: Listing, setup: Setup, failing: Failing) -> ReproScript:
    is_fatal = failing.verdict in (Verdict.CRASH, Verdict.TIMEOUT)
    isolation = {"timeout": scripts.SECONDS_FOR_A_HANG} if is_fatal else {}
    check = _check(listing, {**setup.options, **options_of(listing), **isolation})
    test = _module(listing, setup, [_OUR_IMPORT], f"def test_finding():\n{scripts.indented(check)}")
    options = setup.options
    if options["exporter"] not in BUILT_IN_EXPORTERS or options["backend"] not in BUILT_IN_BACKENDS:
        # Such an exporter or backend is called with a request of onnxconform's.
        return ReproScript(_module(listing, setup, [_OUR_IMPORT], check), test)
    imports = ["import onnx", scripts.RUNTIMES[options["backend"]][0]]
    steps = "\n\n".join(_steps(listing, setup, failing))
    if is_fatal:
        steps = scripts.in_a_process_of_its_own(steps)
    return ReproScript(_module(listing, setup, imports, steps), test)


def _module(listing: Listing, setup: Setup, imports: list[str], body: str) -> str:
    folders = dict.fromkeys(_folders_of_users_code(setup))
    body = "\n".join([*(f"sys.path.insert(0, {folder!r})" for folder in folders), body])
    imports = [
        *imports,
        "import torch",
        *["import torch.nn.functional as F"] * ("F." in listing.module),
    ]
    head = "\n\n".join(filter(None, [scripts.standard_imports(body), "\n".join(imports)]))
    return "\n\n\n".join([head, listing.module, body]) + "\n"


def _check(listing: Listing, options: dict[str, Any]) -> str:
    example, *others = map(_arguments, listing.calls)
    defaults: dict[str, Any] = {"passes": (), "backend": "onnxruntime", "providers": "cpu"}
    defaults |= {"keep_initializers_as_inputs": False}
    options |= {"passes": tuple(map(scripts.from_anywhere, options["passes"]))}
    options |= {name: scripts.from_anywhere(options[name]) for name in ("exporter", "backend")}
    arguments = [
        "Model()",
        example,
        *(f"test_with_inputs=[{other}]" for other in others),
        *(f"{name}={x!r}" for name, x in options.items() if x != defaults.get(name, ...)),
    ]
    return scripts.call("oc.run_model_test", arguments)


def _steps(listing: Listing, setup: Setup, failing: Failing) -> Iterator[str]:
    example, *others = map(_arguments, listing.calls)
    yield "\n".join(["model = Model().eval()", f"inputs = {example}", *_export(listing, setup)])
    if passes := [line for spec in setup.options["passes"] for line in _applying(spec)]:
        yield "\n".join(passes)
    if failing.verdict is Verdict.INVALID_MODEL:
        yield "onnx.checker.check_model(onnx_model, full_check=True)"
    if failing.verdict is Verdict.IGNORED_REQUEST:
        yield from _asserting(failing.signature.kind, setup.target)
    backend = setup.options["backend"]
    _, _, run = scripts.RUNTIMES[backend]
    lines = [
        scripts.loading(backend, parse_providers(setup.options["providers"])),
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
        lines += [f"for inputs in [inputs, {others[0]}]:", scripts.indented(comparing)]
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
    yield scripts.call("torch.onnx.export", ["model", "inputs", "path", *keywords])
    yield "onnx_model = onnx.load(path)"


def _comparing(dtypes: Sequence[str]) -> Iterator[str]:
    yield "expected = [model(*inputs)]" if len(dtypes) == 1 else "expected = model(*inputs)"
    yield 'print("eager:", *expected, "ONNX:", *outputs, sep="\\n")'
    for n, dtype in enumerate(dtypes):
        rtol, atol = Gross().bounds(np.ones(1, dtype))
        pair = f"torch.tensor(outputs[{n}]), expected[{n}]"
        yield f"torch.testing.assert_close({pair}, rtol={rtol:g}, atol={atol:.2g})"


def _applying(spec: str) -> Iterator[str]:
    function = scripts.importing(spec)
    if Pass.resolve(spec).goes_from_file_to_file:
        yield "onnx.save(onnx_model, path)"
        yield f'{function}(path, f"{{path}}.after.onnx")'
        yield 'onnx_model = onnx.load(f"{path}.after.onnx")'
    else:
        yield f"onnx_model = {function}(onnx_model)"
        yield "onnx_model = onnx_model[0] if isinstance(onnx_model, tuple) else onnx_model"


def _folders_of_users_code(setup: Setup) -> Iterator[str]:
    """Modules that are not installed were found by the current folder, which a script lacks."""
    options = setup.options
    specs = (options["exporter"], *options["passes"], options["backend"])
    return filter(None, (scripts.search_folder(spec.rpartition(":")[0]) for spec in specs))


def _arguments(arrays: list[Array]) -> str:
    return f"({', '.join(map(tensor_code, arrays))}{',' * (len(arrays) == 1)})"
