"""The samples of a corpus's case: data sets for any runner, and a file for the rest.

A runner knows nothing of ties, rounding and undefined values, and would fail a right backend.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.core.compare import Output, in_expected_form
from onnxconform.core.sample import Observation, Sample, under_padding
from onnxconform.core.tolerance import Array
from onnxconform.graph.values import flat_arrays
from onnxconform.testdata.layout import DataSet, read_arrays, write_arrays

FURTHER_FILE = "further_samples.pb"
_FIELDS = ("label", "generated", "caveat", "magnification")
_OUTPUT_FIELDS = ("path", "is_number", "usual_magnitude")
_TRAITS = ("has_data_dependent_shapes", "finds_positions", "is_quantized")
_STEPS = "quantization_steps"


def traits_of(seen: Observation) -> dict[str, Any]:
    """What the allowances ask of a run of the reference, and no graph tells."""
    traits = {name: True for name in _TRAITS if getattr(seen, name)}
    return traits | ({_STEPS: sorted(seen.quantization_steps)} if seen.quantization_steps else {})


def read_traits(written: Mapping[str, Any]) -> dict[str, Any]:
    traits = {name: bool(written.get(name)) for name in _TRAITS}
    return traits | {_STEPS: set(map(float, written.get(_STEPS, ())))}


def is_for_any_runner(sample: Sample) -> bool:
    return not (sample.also_right or sample.other_orders or sample.undefined or sample.caveat)


def write_samples(folder: Path, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Write those that are no data sets, and return what `meta.json` is to say of each sample."""
    further = {
        f"{number}/{name}": array
        for number, sample in enumerate(samples)
        if not is_for_any_runner(sample)
        for name, array in _arrays(sample)
    }
    if further:
        write_arrays(folder / FURTHER_FILE, further)
    return [
        {
            **{name: getattr(sample, name) for name in _FIELDS},
            "is_data_set": is_for_any_runner(sample),
            "outputs": list(map(_description, sample.expected)),
        }
        for sample in samples
    ]


def read_samples(
    folder: Path, descriptions: Sequence[Mapping[str, Any]], data_sets: Sequence[DataSet]
) -> list[Sample]:
    """Data sets that somebody has added come last."""
    are_all_data_sets = all(about["is_data_set"] for about in descriptions)
    further = {} if are_all_data_sets else read_arrays(folder / FURTHER_FILE)
    remaining, samples = list(data_sets), []

    def arrays(prefix: str) -> dict[str, Array]:
        return {n.removeprefix(prefix): x for n, x in further.items() if n.startswith(prefix)}

    for number, about in enumerate(descriptions):
        if about["is_data_set"]:
            data = remaining.pop(0)
        else:
            data = DataSet(arrays(f"{number}/input/"), list(arrays(f"{number}/output/").values()))
        pairs = zip(about["outputs"], flat_arrays(data.outputs), strict=True)
        expected = [_as_eager_gave(*pair) for pair in pairs]
        undefined = {int(n): mask for n, mask in arrays(f"{number}/undefined/").items()}
        if padding := arrays(f"{number}/padding/").values():  # As release 0.2 stored it.
            undefined = {n: under_padding(padding, x.value.shape) for n, x in enumerate(expected)}
        orders = (list(arrays(f"{number}/order {n}/").values()) for n in itertools.count())
        sample = Sample(
            inputs=data.inputs,
            expected=expected,
            undefined=undefined,
            also_right=list(arrays(f"{number}/also_right/").values()),
            other_orders=list(itertools.takewhile(bool, orders)),
            **{name: about[name] for name in _FIELDS},
        )
        samples.append(sample)
    for data in remaining:
        outputs = [Output(f"output {n}", x) for n, x in enumerate(flat_arrays(data.outputs))]
        samples.append(Sample(data.name, data.inputs, outputs))
    return samples


def _arrays(sample: Sample) -> Iterator[tuple[str, Array]]:
    yield from ((f"input/{name}", x) for name, x in sample.inputs.items())
    yield from ((f"output/{n}", output.value) for n, output in enumerate(sample.expected))
    yield from ((f"undefined/{n}", mask) for n, mask in sample.undefined.items())
    yield from ((f"also_right/{n}", x) for n, x in enumerate(sample.also_right))
    for order, outputs in enumerate(sample.other_orders):
        yield from ((f"order {order}/{n}", x) for n, x in enumerate(outputs))


def _description(output: Output) -> dict[str, Any]:
    """A data set has a Python number in the graph's dtype, and a complex one as a pair."""
    about = {name: getattr(output, name) for name in _OUTPUT_FIELDS}
    about |= {} if output.is_compared else {"is_compared": False}
    is_converted = output.is_number or output.value.dtype.kind == "c"
    return about | ({"dtype": output.value.dtype.name} if is_converted else {})


def _as_eager_gave(about: Mapping[str, Any], stored: Array) -> Output:
    if "dtype" in about:
        [stored] = in_expected_form([Output("", np.empty(0, about["dtype"]))], [stored])
        stored = stored.astype(about["dtype"])
    fields = {name: about[name] for name in _OUTPUT_FIELDS}
    return Output(value=stored, is_compared=about.get("is_compared", True), **fields)
