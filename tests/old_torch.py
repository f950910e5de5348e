"""What the oldest torch that is supported cannot do."""

import pytest
import torch

ON_TORCH_29 = torch.__version__ < "2.10"


def fails_on_torch_29(reason):
    return pytest.mark.xfail(ON_TORCH_29, reason=reason, strict=True)
