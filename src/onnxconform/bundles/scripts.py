"""A bundle's `repro.py`, from the files in `templates/`. A user's text goes in by `repr`."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.backends.interface import BUILT_IN
from onnxconform.backends.onnx_api import OnnxApiBackend
from onnxconform.backends.request import CPU
from onnxconform.core.errors import UsageError
from onnxconform.core.introspection import is_users_code
from onnxconform.core.loading import load_object, name_of
from onnxconform.core.result import Result
from onnxconform.core.verdicts import DEATHS, Verdict
from onnxconform.execution.task import RunPolicy
from onnxconform.graph.storage import StoredModel
from onnxconform.isolation.pickling import Pickler
from onnxconform.options.parsed import Options
from onnxconform.verifier.source import Pass
from onnxconform.verifier.workspace import Reproducer

SECONDS_FOR_A_HANG = 60
BEFORE_PASSES = "before_passes"
"""A bundle's folder with the model that went into the passes, as test data of its own."""
# With any other of a reproducer's terms, it takes onnxconform to judge the outputs.
_PLAIN_TERMS = {"interface", "may_be_unsorted"}
# What a script imports for each name that it uses, in this order.
_STANDARD = "base64 contextlib copy functools graphlib inspect math multiprocessing pathlib pickle"
_STANDARD += " pkgutil runpy subprocess sys tempfile traceback types zlib"
_IMPORTS = {
    **{name: f"import {name}" for name in _STANDARD.split()},
    **{x: f"from typing import {x}" for x in ("Any", "Callable", "Iterator", "Sequence")},
    "mock": "from unittest import mock",
    "np": "import numpy as np",
    "onnx": "import onnx",
    "onnx_reference": "import onnx.reference as onnx_reference",
    "oc": "import onnxconform as oc",
    "onnxconform": "import onnxconform.cli",
    **{name: f"import {name}" for name in ("onnxruntime", "openvino", "torch")},
    "F": "import torch.nn.functional as F",
    "Tensor": "from torch import Tensor",
}


@dataclass(frozen=True)
class ReproScript:
    code: str
    """It exits with 1 while the fault shows, and with 0 once it is gone."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Those that it reads, by name."""
    test: str = ""
    """The same as a test, to paste into a project."""


ScriptWriter = Callable[[Result, Reproducer | None, RunPolicy], ReproScript | None]


@dataclass
class ScriptDraft:
    """A script in the making: the user's code that it names, and the files that it reads."""

    options: Options
    verdict: Verdict
    timeout: float | None
    folders: list[str | None] = field(default_factory=list)
    _variables: dict[str, str] = field(default_factory=dict)
    _files: dict[str, bytes] = field(default_factory=dict)

    def variable(self, name: str, spec: object, found: object) -> str:
        """For a user's exporter, pass or backend, which `spec` stands for.

        It is imported if it can be, so that the script sees it once it is mended.
        """
        if reference := _reference(spec, found):
            self.folders.append(search_folder(reference.rpartition(":")[0] or reference))
            self._variables[name] = _importing(reference)
        else:
            self._variables[name] = self.pickled(name, found, Pickler())
        return name

    def pickled(self, name: str, value: object, pickler: Pickler) -> str:
        """An expression that loads it from a file of the bundle."""
        self._files[f"{name}.pickle"] = pickler.dumps(value)
        self.folders += map(search_folder, pickler.module_files)
        return f'pickle.loads((HERE / "{name}.pickle").read_bytes())'

    def passes(self) -> dict[str, Pass]:
        """By their variables."""
        pairs = enumerate(zip(self.options.passes, self.options.resolved_passes(), strict=True), 1)
        return {self.variable(f"pass_{n}", spec, each.function): each for n, (spec, each) in pairs}

    def own_backend(self) -> str | None:
        """Its variable, unless it is built in."""
        spec, function = self.options.backend, self.options.resolved_backend().function
        if isinstance(spec, str) and spec in BUILT_IN:
            return None
        return self.variable("backend", spec, getattr(function, "api", function))

    def plain(
        self, template: str, bounds: Iterable[tuple[float, float]], **facts: Any
    ) -> ReproScript:
        """A script without onnxconform. `bounds` are each output's rtol and atol."""
        backend = self.options.resolved_backend()
        facts |= {"backend": backend, "own_backend": self.own_backend(), "bounds": list(bounds)}
        if isinstance(backend.function, OnnxApiBackend):
            facts["device"] = backend.function.device(backend.providers)
        elif (provider := backend.providers[0][0]) != CPU and not facts["own_backend"]:
            from onnxconform.backends.ort_providers import plugin_package  # It imports onnxruntime.

            facts |= {"provider": provider, "plugin": plugin_package(provider)}
        return self.render(template, **facts)

    def render(self, template: str, **facts: Any) -> ReproScript:
        may_die = self.verdict in DEATHS
        code = rendered(
            template,
            verdict=self.verdict,
            # The script has its imports to do within the limit.
            seconds=(self.timeout or 0) + SECONDS_FOR_A_HANG / 2 if may_die else None,
            folders=list(dict.fromkeys(filter(None, self.folders))),
            variables=self._variables,
            **facts,
        )
        purpose = '"""Exits with 1 while the fault shows, and with 0 once it is gone."""'
        return ReproScript(f"{purpose}\n\n{code}", self._files)


def rendered(template: str, **facts: Any) -> str:
    """With the imports that it needs."""
    body = _templates().get_template(f"{template}.py.jinja").render(facts).strip()
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    imports = (f"{statement}\n" for name, statement in _IMPORTS.items() if name in used)
    return f"{''.join(imports)}\n\n{body}\n"


@functools.cache
def _templates() -> Any:
    import jinja2  # Only a failure pays for it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["repr"] = repr
    return environment


def rerun_script(
    result: Result, reproducer: Reproducer | None, policy: RunPolicy
) -> ReproScript | None:
    """It runs the whole test again, for a failure that cannot be stored."""
    if policy.rerun is None:
        return None
    arguments, folder = policy.rerun
    return ReproScript(rendered("rerun", arguments=list(arguments), folder=str(folder)))


def graph_script(
    options: Options, result: Result, reproducer: Reproducer | None, policy: RunPolicy
) -> ReproScript | None:
    """It runs the bundle's ONNX model again, for a fault of a pass or of a backend."""
    if reproducer is None or reproducer.model is None:
        return rerun_script(result, reproducer, policy)
    draft = ScriptDraft(options, result.verdict, policy.timeout)
    given = reproducer.given_to_the_passes(result)
    passes = draft.passes() if given else {}
    if _is_plain_data(given or reproducer) and is_plain(result, reproducer):
        folder = BEFORE_PASSES if given else None
        return draft.plain("graph", bounds_in(reproducer), passes=passes, subfolder=folder)
    providers = [name for name, _ in options.resolved_backend().providers]
    return draft.render("replay", passes=passes, backend=draft.own_backend(), providers=providers)


def bounds_in(reproducer: Reproducer) -> list[tuple[float, float]]:
    return [output.bounds(reproducer.tolerance) for output in reproducer.expected]


def is_plain(result: Result, reproducer: Reproducer) -> bool:
    """Whether a few lines of NumPy can tell if the fault is there."""
    return (
        result.verdict is not Verdict.IGNORED_REQUEST
        and reproducer.terms.keys() <= _PLAIN_TERMS
        and all(
            out.mask is None and out.is_compared and not out.is_number and is_real_array(out.value)
            for out in reproducer.expected
        )
    )


def is_real_array(value: object) -> bool:
    """Of a dtype that NumPy has itself, which is all that a runtime's plain `run` takes."""
    is_numpys = isinstance(value, np.ndarray) and value.dtype.type.__module__ == "numpy"
    return is_numpys and np.asarray(value).dtype.kind in "biuf"


def from_anywhere(spec: str) -> str:
    source, _, attribute = spec.rpartition(":")
    return f"{Path(source).resolve()}:{attribute}" if source.endswith(".py") else spec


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


def _is_plain_data(reproducer: Reproducer) -> bool:
    assert reproducer.model is not None
    model = StoredModel.read(reproducer.model)
    are_tensors = all(value.type.HasField("tensor_type") for value in model.proto.graph.output)
    are_real = all(map(is_real_array, reproducer.inputs.values()))
    return are_tensors and are_real and not model.data_files


def import_reference(spec: object, found: object) -> str | None:
    """An expression for it, if it can be imported."""
    reference = _reference(spec, found)
    return reference and _importing(reference)


def _importing(spec: str) -> str:
    """An expression for `module:attr` or `file.py:attr`."""
    source, _, attribute = from_anywhere(spec).rpartition(":")
    if not source.endswith(".py"):
        return f"pkgutil.resolve_name({spec!r})"
    first, dot, rest = attribute.partition(".")
    return f"runpy.run_path({source!r})[{first!r}]{dot}{rest}"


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
