"""Flags: `--NAME` to the command, `--onnx-NAME` to pytest, and `onnx_NAME` in its ini file.

One that stands for a check's option is described with that, in `keywords`. The rest are here.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onnxconform.core.errors import UsageError, unknown_name


@dataclass(frozen=True)
class Flag:
    name: str
    metavar: str
    """Empty for a switch."""
    help: str
    """Unless it takes a number, an error shows the examples that follow a colon here."""
    read: Callable[[str], Any] = str
    is_repeated: bool = False
    scope: Literal["matrix", "run", "check"] = "check"
    """Each value of the first is a target. pytest has all but the last."""

    @classmethod
    def repeated(cls, name: str, metavar: str, help: str, read: Callable[[str], Any] = str) -> Flag:
        return cls(name, metavar, help, read, is_repeated=True)

    @classmethod
    def axis(cls, name: str, metavar: str, help: str) -> Flag:
        return cls(name, metavar, help, is_repeated=True, scope="matrix")

    @property
    def key(self) -> str:
        return f"onnx_{self.name.replace('-', '_')}"

    @property
    def argparse_settings(self) -> dict[str, Any]:
        if not self.metavar:
            return {"dest": self.key, "action": "store_true", "help": self.help}
        action = "append" if self.is_repeated else "store"
        return {"dest": self.key, "action": action, "metavar": self.metavar, "help": self.help}

    def texts(self, arguments: argparse.Namespace) -> list[str]:
        """What was written after it, each time that it was given."""
        given = getattr(arguments, self.key, None)
        if not self.metavar:
            return [""] if given else []
        return [] if given is None else given if self.is_repeated else [given]

    def as_given(self, arguments: argparse.Namespace, prefix: str = "--") -> list[str]:
        ending = "=" if self.metavar else ""
        return [f"{prefix}{self.name}{ending}{text}" for text in self.texts(arguments)]

    def value_of(self, text: str) -> Any:
        """A switch turns its option off."""
        try:
            return self.read(text) if self.metavar else False
        except UsageError:
            raise
        except ValueError:
            examples = self.help.partition(": ")[2] or "a number"
            raise UsageError(
                f"cannot read --{self.name} {text!r}; write it as {examples}"
            ) from None


NO_ISOLATION = Flag("no-isolation", "", "run checks in this process, for print and breakpoint")
COLD = Flag("cold", "", "do not reuse the dynamo exporter's set-up between exports")
SHARD = Flag("shard", "I/N", "run only the Ith of N even shares")
SELECTING = (
    Flag.repeated("uses", "OP", "only the cases that use this operator: aten.where or Resize"),
    Flag.repeated("cases", "FILE", "only the cases whose ids are in this file, one a line"),
    Flag("sweep", "", "run every PyTorch operator on its sample inputs"),
    Flag.repeated("dtype", "NAME", "the sweep's dtypes; by default float32"),
    Flag("samples", "N", "the sweep's samples of each operator, or all; by default 3"),
    Flag("nodes", "", "run ONNX's own cases of single nodes"),
    Flag("architectures", "", "run tiny models of the architectures in transformers"),
    SHARD,
)
CORPUS = Flag("corpus", "DIR", "run this folder of ONNX test data in place of the tests")
RECORDING = (
    Flag.repeated("baseline", "FILE", "read known failures from this file"),
    Flag("record", "FILE", "bring this baseline into line with the run"),
    Flag("no-baseline", "", "ignore all known failures, even the shipped ones"),
    Flag("results", "FILE", "write a line of JSON for each case and target"),
)
STRICT = Flag("strict", "", "fail on a shipped known failure that passes, as on your own")
RESUME = Flag("resume", "", "go on from the results that are in that file already")
# The command has a subcommand for each of these.
_MODES = (
    Flag("list", "", "print the ids of the selected cases, and nothing else"),
    Flag("write-corpus", "DIR", "write the cases whose export is right as test data"),
)
OF_A_RUN = (NO_ISOLATION, COLD, *SELECTING, CORPUS, *RECORDING, STRICT, RESUME, *_MODES)


def comma_separated(written: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for names in written or () for name in names.split(","))


def require_seconds(timeout: object) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return timeout


def read_seconds(text: str) -> float:
    try:
        return require_seconds(float(text))
    except ValueError:
        return require_seconds(text)


def read_accuracy(text: str) -> object:
    from onnxconform.core.accuracy import Accuracy  # It imports NumPy.

    return Accuracy.parse(text)


def read_where(text: str) -> object:
    return functools.partial(_input_named, text)


def read_outputs(text: str) -> list[str | int]:
    return [int(name) if name.isdecimal() else name for name in comma_separated([text])]


def read_sizes(text: str) -> dict[str, Sequence[int]]:
    name, sizes = _assignment(text)
    if ":" not in sizes:
        return {name: [int(size) for size in sizes.split(",")]}
    least, most, *steps = map(int, sizes.split(":"))
    [step] = steps or [1]
    return {name: range(least, most + 1, step)}


def read_values(text: str) -> dict[str, object]:
    name, values = _assignment(text)
    if values == "fixed":
        return {name: values}
    low, high = map(float, values.split(":"))
    return {name: (low, high)}


def _input_named(name: str, inputs: Mapping[str, Any]) -> Any:
    if name not in inputs:
        raise unknown_name("input", name, inputs)
    return inputs[name]


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = map(str.strip, text.rpartition("="))
    if not name:
        raise ValueError(text)
    return name, value
