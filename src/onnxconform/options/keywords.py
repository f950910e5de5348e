"""Each option of a check, described once: its type, its default and its flag. See docs/api.md.

Every pytest run in the environment loads this, so types from heavy packages are in quotes.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict

from onnxconform.options import flags
from onnxconform.options.flags import Flag

if TYPE_CHECKING:
    import numpy as np

    from onnxconform.backends.request import ProviderSpec
    from onnxconform.core.accuracy import Criterion
    from onnxconform.core.steps import Feedback
    from onnxconform.probes.domain import SizesSpec, ValuesSpec

    AcceptSpec = Criterion | Mapping[Any, Criterion]
    ProbeSpec = bool | Literal["shapes"] | Callable[[np.random.Generator], Any]

PassSpec = str | Callable[..., Any]


class Kind(NamedTuple):
    """The types that a value may have, and how an error names them."""

    words: str
    types: Any


_BOOL = Kind("True or False", bool)
_LIST = Kind("a list or a tuple", list | tuple)
_DICT = Kind("a dict", Mapping)


class Option(NamedTuple):
    default: Any = None
    """A keyword that is None has its default, as in `torch.onnx.export`."""
    kind: Kind = Kind("anything", object)
    flag: Flag | None = None


class CommonOptions(TypedDict, total=False):
    """What every check takes."""

    passes: Annotated[
        PassSpec | Sequence[PassSpec] | None,
        Option(
            (),
            _LIST,
            Flag.axis(
                "pass", "MODULE:ATTR", "a ModelProto-to-ModelProto function to apply after export"
            ),
        ),
    ]
    backend: Annotated[
        object,
        Option(
            "onnxruntime",
            flag=Flag.axis(
                "backend", "NAME", "onnxruntime, reference, openvino, an entry point or module:attr"
            ),
        ),
    ]
    providers: Annotated[
        "ProviderSpec",
        Option(
            flag=Flag.axis(
                "provider", "NAME", "cpu (the default), cuda, or a full onnxruntime name"
            )
        ),
    ]
    precision: Annotated[
        Literal["float32", "float16"] | None,
        Option(
            "float32",
            flag=Flag(
                "precision",
                "NAME",
                "what the backend computes float32 graphs in: float32 (the default) or float16",
                scope="run",
            ),
        ),
    ]
    rtol: Annotated[
        float | None, Option(flag=Flag("rtol", "R", "by default it follows from the dtype", float))
    ]
    atol: Annotated[
        float | None, Option(flag=Flag("atol", "A", "by default it follows from rtol", float))
    ]
    accept: Annotated[
        "AcceptSpec | None",
        Option(
            flag=Flag(
                "accept",
                "LIMITS",
                "in place of the element-wise test: cosine=0.99,sqnr_db=30,top1=0.98,max_abs=0.1",
                flags.read_accuracy,
            )
        ),
    ]
    probe: Annotated[
        "ProbeSpec | None", Option(True, flag=Flag("no-probe", "", "try no other values and sizes"))
    ]
    sizes: Annotated[
        "SizesSpec | None",
        Option(
            {},
            _DICT,
            Flag.repeated(
                "size",
                "AXIS=SIZES",
                "the sizes that the model is meant for: t=1:512, h=32:1024:32 or n=1,8",
                flags.read_sizes,
            ),
        ),
    ]
    values: Annotated[
        "ValuesSpec | None",
        Option(
            {},
            _DICT,
            Flag.repeated(
                "values",
                "INPUT=RANGE",
                "the values that it is meant for: pixels=0:1, or scales=fixed for the example's",
                flags.read_values,
            ),
        ),
    ]
    outputs: Annotated[
        Sequence[str | int] | None,
        Option(
            kind=Kind("a list of names or positions", list | tuple),
            flag=Flag.repeated(
                "outputs",
                "NAMES",
                "compare only these, by name or position: logits or 0,2",
                flags.read_outputs,
            ),
        ),
    ]
    postprocess: Annotated[
        Callable[[dict[str, Any], Any], Any] | None,
        Option(kind=Kind("a function of the inputs and outputs", Callable)),
    ]
    diagnose: Annotated[
        bool | None, Option(True, _BOOL, Flag("no-diagnose", "", "stop at the verdict"))
    ]
    isolate: Annotated[bool | None, Option(False, _BOOL)]
    timeout: Annotated[
        float | None,
        Option(
            flag=Flag(
                "timeout", "SECONDS", "the limit for one check", flags.read_seconds, scope="run"
            )
        ),
    ]
    artifacts: Annotated[
        str | os.PathLike[str] | None,
        Option(
            kind=Kind("the path of a folder", str | os.PathLike),
            flag=Flag("artifacts", "DIR", "write a bundle here for each new failure", scope="run"),
        ),
    ]


class CompareOptions(CommonOptions, total=False):
    """With those that `check_generation` sets itself."""

    where: Annotated[
        Callable[[dict[str, Any]], Any] | None,
        Option(
            kind=Kind("a function of the inputs", Callable),
            flag=Flag(
                "where",
                "INPUT",
                "count only the positions at which this input is not 0",
                flags.read_where,
            ),
        ),
    ]
    steps: Annotated[int | None, Option(1)]
    feedback: Annotated[
        "Feedback | None", Option(kind=Kind("a function of the inputs and outputs", Callable))
    ]


class VerifyOptions(CompareOptions, total=False):
    """With those for a PyTorch model."""

    test_with_inputs: Annotated[Iterable[Any] | None, Option(())]
    input_names: Annotated[Sequence[str] | None, Option((), _LIST)]
    output_names: Annotated[Sequence[str] | None, Option((), _LIST)]
    training: Annotated[bool | Enum | None, Option(False, _BOOL)]
    state_dict: Annotated[Mapping[str, Any] | None, Option()]


class GenerationOptions(CommonOptions, total=False):
    """With those that say how to export a model."""

    exporter: Annotated[
        object,
        Option(
            "dynamo",
            flag=Flag.axis(
                "exporter", "NAME", "torchscript, dynamo, an entry point or module:attr"
            ),
        ),
    ]
    opset_version: Annotated[
        int | None,
        Option(
            flag=Flag.axis(
                "opset", "OPSETS", "17, 9,11,17-20 or all; by default each exporter's own"
            )
        ),
    ]
    keep_initializers_as_inputs: Annotated[
        bool | None,
        Option(
            False,
            _BOOL,
            Flag(
                "initializers", "STYLE", "constants (the default), inputs or both", scope="matrix"
            ),
        ),
    ]
    do_constant_folding: Annotated[bool | None, Option(True, _BOOL)]
    export_options: Annotated[Mapping[str, Any] | None, Option({}, _DICT)]


class CheckOptions(VerifyOptions, GenerationOptions, total=False):
    """All of those, and the ones that shape the graph's inputs."""

    flatten: Annotated[bool | None, Option(True, _BOOL)]
    dynamic_axes: Annotated[Mapping[str, Sequence[int] | Mapping[int, str]] | None, Option()]
    dynamic_shapes: Annotated[Any, Option()]


OPTIONS: dict[str, Option] = {
    name: annotation.__metadata__[0] for name, annotation in CheckOptions.__annotations__.items()
}
EXPORT_ONLY = CheckOptions.__optional_keys__ - VerifyOptions.__optional_keys__


def flags_of(keywords: Any = CheckOptions, scope: str | None = None) -> dict[str, Flag]:
    """By keyword, the flags of one of the classes above."""
    own = {name: OPTIONS[name].flag for name in keywords.__annotations__}
    return {name: flag for name, flag in own.items() if flag and scope in (None, flag.scope)}


MATRIX_FLAGS = tuple(flags_of(scope="matrix").values())
PYTEST_FLAGS = (*MATRIX_FLAGS, *flags_of(scope="run").values(), *flags.OF_A_RUN)
