import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torchscript", "dynamo"])
def exporter(request):
    return request.param


@pytest.fixture
def project(pytester, monkeypatch):
    """A folder in which pytest runs in this process, which saves importing torch again."""
    folder = str(pytester.path)

    class ForgetsOnlyTheProject:
        # pytester would also drop torch's lazy imports, which cannot be imported twice.
        def __init__(self, preserve=None):
            pass

        def restore(self):
            for name, module in list(sys.modules.items()):
                if str(vars(module).get("__file__")).startswith(folder):
                    del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot", ForgetsOnlyTheProject)
    monkeypatch.setattr(pytester._sys_modules_snapshot, "restore", ForgetsOnlyTheProject().restore)
    return pytester
