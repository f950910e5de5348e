"""`--size`, `--values` and `--outputs`, as the options that they stand for."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from onnxconform.core.errors import UsageError

FLAGS: dict[str, dict[str, Any]] = {
    "size": {
        "action": "append",
        "metavar": "AXIS=SIZES",
        "help": "the sizes that the model is meant for: t=1:512, h=32:1024:32 or n=1,8",
    },
    "values": {
        "action": "append",
        "metavar": "INPUT=RANGE",
        "help": "the values that it is meant for: pixels=0:1, or scales=fixed for the example's",
    },
    "outputs": {
        "action": "append",
        "metavar": "NAMES",
        "help": "compare only these, by name or position: logits or 0,2",
    },
}


def options_from(arguments: argparse.Namespace, built: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that are given. They add to the builder's sizes and values."""
    options: dict[str, Any] = {}
    for option, flag, read in (("sizes", "size", _sizes), ("values", "values", _values)):
        if given := dict(_pairs(flag, getattr(arguments, flag) or (), read)):
            options[option] = {**(built.get(option) or {}), **given}
    if arguments.outputs:
        names = (name.strip() for listed in arguments.outputs for name in listed.split(","))
        options["outputs"] = [int(name) if name.isdecimal() else name for name in names]
    return options


def as_flags(arguments: argparse.Namespace) -> list[str]:
    return [f"--{flag}={text}" for flag in FLAGS for text in getattr(arguments, flag) or ()]


def _pairs(
    flag: str, written: Sequence[str], read: Callable[[str], object]
) -> Iterator[tuple[str, object]]:
    for text in written:
        name, _, value = map(str.strip, text.rpartition("="))
        try:
            yield name, read(value if name else "")
        except ValueError:
            examples = FLAGS[flag]["help"].partition(": ")[2]
            raise UsageError(f"cannot read --{flag} {text!r}; write it as {examples}") from None


def _sizes(text: str) -> object:
    if ":" not in text:
        return [int(size) for size in text.split(",")]
    least, most, *steps = map(int, text.split(":"))
    [step] = steps or [1]
    return range(least, most + 1, step)


def _values(text: str) -> object:
    if text == "fixed":
        return text
    low, high = map(float, text.split(":"))
    return low, high
