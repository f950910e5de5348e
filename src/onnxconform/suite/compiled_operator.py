"""An operator compiled from C++."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

_CPP_SOURCE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

at::Tensor doubled(const at::Tensor& x) { return x.mul(2); }

TORCH_LIBRARY(onnxconform_cpp, library) { library.def("doubled(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(onnxconform_cpp, CompositeExplicitAutograd, library) {
  library.impl("doubled", &doubled);
}
"""


@functools.cache
def library() -> Path | None:
    """Built once a process, by calling the compiler directly: torch's builder would need ninja."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None or sys.platform == "win32":
        return None
    folder = Path(tempfile.mkdtemp(prefix="onnxconform-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    source, built = folder / "doubled.cpp", folder / "doubled.so"
    source.write_text(_CPP_SOURCE)
    home = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    compiling = ["-std=c++20", "-shared", "-fPIC", abi, f"-I{home / 'include'}"]
    linking = [f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"]
    command = [compiler, *compiling, str(source), *linking, "-o", str(built)]
    return None if subprocess.run(command, capture_output=True).returncode else built


def doubled(library: Path, x: Tensor) -> Tensor:
    """Loads the library in whichever process the model runs."""
    if not hasattr(torch.ops.onnxconform_cpp, "doubled"):
        torch.ops.load_library(str(library))
    result: Tensor = torch.ops.onnxconform_cpp.doubled(x)
    return result
