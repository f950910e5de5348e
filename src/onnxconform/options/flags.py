"""The options: `--onnx-NAME` to pytest, `onnx_NAME` in its ini file, `--NAME` to the command."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import pytest


class Option(NamedTuple):
    name: str
    kind: Literal["list", "text", "flag"]
    metavar: str
    help: str

    @property
    def key(self) -> str:
        return f"onnx_{self.name.replace('-', '_')}"

    @property
    def argparse_settings(self) -> dict[str, Any]:
        if self.kind == "flag":
            return {"dest": self.key, "action": "store_true", "help": self.help}
        action = "append" if self.kind == "list" else "store"
        return {"dest": self.key, "action": action, "metavar": self.metavar, "help": self.help}


MATRIX_OPTIONS = (
    Option("exporter", "list", "NAME", "torchscript, dynamo, an entry point or module:attr"),
    Option("opset", "list", "OPSETS", "17, 9,11,17-20 or all; by default each exporter's own"),
    Option("initializers", "text", "STYLE", "constants (the default), inputs or both"),
    Option(
        "pass", "list", "MODULE:ATTR", "a ModelProto-to-ModelProto function to apply after export"
    ),
    Option(
        "backend", "list", "NAME", "onnxruntime, reference, openvino, an entry point or module:attr"
    ),
    Option("provider", "list", "NAME", "cpu (the default), cuda, or a full onnxruntime name"),
)
CHECK_OPTIONS = (
    Option("artifacts", "text", "DIR", "write a bundle here for each new failure"),
    Option("timeout", "text", "SECONDS", "the limit for one check"),
    Option("no-isolation", "flag", "", "run checks in this process, for print and breakpoint"),
    Option("cold", "flag", "", "do not reuse the dynamo exporter's set-up between exports"),
)
SELECTING_OPTIONS = (
    Option("uses", "list", "OP", "only the cases that use this operator: aten.where or Resize"),
    Option("cases", "list", "FILE", "only the cases whose ids are in this file, one a line"),
    Option("sweep", "flag", "", "run every PyTorch operator on its sample inputs"),
    Option("dtype", "list", "NAME", "the sweep's dtypes; by default float32"),
    Option("samples", "text", "N", "the sweep's samples of each operator, or all; by default 3"),
    Option("architectures", "flag", "", "run tiny models of the architectures in transformers"),
    Option("shard", "text", "I/N", "run only the Ith of N even shares"),
)
CORPUS = Option("corpus", "text", "DIR", "run this folder of ONNX test data in place of the tests")
RUN_OPTIONS = (
    Option("baseline", "list", "FILE", "read known failures from this file"),
    Option("record", "text", "FILE", "bring this baseline into line with the run"),
    Option("no-baseline", "flag", "", "ignore all known failures, even the shipped ones"),
    Option("strict", "flag", "", "fail on a shipped known failure that passes, as on your own"),
    Option("results", "text", "FILE", "write a line of JSON for each case and target"),
    Option("resume", "flag", "", "go on from the results that are in that file already"),
)
# The command has a subcommand for each of these.
_MODES = (
    Option("list", "flag", "", "print the ids of the selected cases, and nothing else"),
    Option("write-corpus", "text", "DIR", "write the cases whose export is right as test data"),
)
OPTIONS = (*MATRIX_OPTIONS, *CHECK_OPTIONS, *SELECTING_OPTIONS, CORPUS, *RUN_OPTIONS, *_MODES)
STORED_CASES = "onnxconform.plugin.stored_cases"
"""The module that is collected for a corpus."""
_INI_TYPES: dict[str, Literal["linelist", "string", "bool"]] = {
    "list": "linelist",
    "text": "string",
    "flag": "bool",
}


def register(parser: pytest.Parser) -> None:
    group = parser.getgroup("onnxconform", "ONNX conformance")
    for option in OPTIONS:
        group.addoption(f"--onnx-{option.name}", **option.argparse_settings)
        parser.addini(option.key, option.help, type=_INI_TYPES[option.kind])


def comma_separated(written: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for names in written or () for name in names.split(","))


def any_given(config: pytest.Config) -> bool:
    return any(is_given(config, option) for option in OPTIONS)


def is_given(config: pytest.Config, option: Option) -> bool:
    return bool(config.getoption(option.key) or config.getini(option.key))


def names_the_suite(config: pytest.Config) -> bool:
    """Or a corpus."""
    return any("onnxconform.suite" in each or STORED_CASES in each for each in config.args)
