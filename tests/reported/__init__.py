"""Each builder has one line that ends in `FAULT`. Those labels are model-made."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

FAULT = "# The fault."


@dataclass
class Pair:
    wrong: Callable  # module or function
    twin: Callable
    args: tuple  # the example
    witness: tuple  # arguments on which the wrong export differs (for state: the second call's)
    options: dict  # only exporter, dynamic_axes, dynamic_shapes and opset_version
    twin_args: tuple | None = None  # only where the twin needs other arguments


def builders():
    from . import operators, sizes, state, values

    return [
        build
        for module in (values, operators, sizes, state)
        for name, build in inspect.getmembers(module, inspect.isfunction)
        if build.__module__ == module.__name__ and not name.startswith("_")
    ]


def faulty_line(build):
    """As a location starts."""
    lines, first = inspect.getsourcelines(build)
    [number] = (n for n, line in enumerate(lines, first) if line.rstrip().endswith(FAULT))
    return f"{inspect.getsourcefile(build)}:{number}: "
