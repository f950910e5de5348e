"""The dynamo exporter's optimizer on its own, with one of its rules or passes left out."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from onnxconform.core.errors import describe
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.source import Optimized


def optimized(model: StoredModel, scratch: Path, without: str) -> Optimized:
    import onnx_ir as ir  # These are slow to import.
    from onnxscript.rewriter import RewritePass
    from onnxscript.rewriter.pattern import RewriteRule

    rules: dict[str, None] = {}
    passes: dict[str, None] = {}
    rewrite, run = RewriteRule.try_rewrite, ir.passes.PassBase.__call__

    name_of = functools.cache(_name_of)

    def try_rewrite(rule: Any, *args: Any, **kwargs: Any) -> Any:
        name = name_of(rule)
        if name == without or (replacement := rewrite(rule, *args, **kwargs)) is None:
            return None
        rules[name] = None
        return replacement

    def run_pass(onnx_pass: Any, given: Any) -> Any:
        if isinstance(onnx_pass, ir.passes.Sequential | RewritePass):
            return run(onnx_pass, given)
        if (name := f"the pass {type(onnx_pass).__name__}") == without:
            return ir.passes.PassResult(getattr(given, "model", given), modified=False)
        passes[name] = None
        return run(onnx_pass, given)

    optimize = importlib.import_module("torch.onnx._internal._lazy_import").onnxscript_apis.optimize
    outcome: StoredModel | Failure
    with (
        mock.patch.object(RewriteRule, "try_rewrite", try_rewrite),
        mock.patch.object(ir.passes.PassBase, "__call__", run_pass),
    ):
        try:
            editable = ir.from_proto(copy.deepcopy(model.proto))
            ir.external_data.set_base_dir(editable.graph, model.path.parent)
            outcome = model.variant(ir.to_proto(optimize(editable)), scratch)
        except Exception as error:
            outcome = Failure.of_error(Verdict.EXPORT_ERROR, Stage.EXPORT, describe(error), error)
    return Optimized(outcome, [*rules, *passes])


def switch_of(step: str) -> str | None:
    """The path of the method that gives a rule's replacement. With None, the rule does nothing."""
    paths = (path for path, rule in _variables().items() if step == _name_of(rule))
    return next((f"{path}._replacement_pattern.get_replacement" for path in paths), None)


def function_of(step: str) -> str | None:
    """The function that gives a rule's replacement, which several rules may share."""
    rules = (rule for rule in _variables().values() if step == _name_of(rule))
    functions = (rule._replacement_pattern._function for rule in rules)
    return next((f"{each.__module__}.{each.__qualname__}" for each in functions), None)


def _name_of(rule: Any) -> str:
    """Many a rule has no name of its own. A commuted copy shares its original's replacement."""
    pattern = rule._replacement_pattern
    paths = (path for path, each in _variables().items() if each._replacement_pattern is pattern)
    return f"the rule {rule.name or next(paths, 'without a name').rpartition('.')[2]}"


@functools.cache
def _variables() -> dict[str, Any]:
    """The rules by their paths, the shortest first."""
    from onnxscript.rewriter.pattern import RewriteRule

    rules = {
        f"{home}.{name}": rule
        for home, module in list(sys.modules.items())
        if home.startswith("onnxscript.rewriter")
        for name, rule in vars(module).items()
        if isinstance(rule, RewriteRule)
    }
    return dict(sorted(rules.items(), key=lambda item: len(item[0])))
