"""An isolated check is of the caller's code as it is now, or else is refused."""

import contextlib
import functools
import importlib
import math
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from commands import onnxconform
from torch import nn

import onnxconform as oc
from onnxconform.cli import main
from onnxconform.core import introspection
from onnxconform.isolation import variables

X = torch.tensor([0.5, -1.5, 2.0])
HELPER = "FACTOR = 1\nUNSET = object()\n"
MODELS = """
import contextvars, enum, functools, math, threading, types
import torch
import helper
from helper import UNSET

SCALE, LOCK = 1, threading.Lock()
TABLE = {"scale": [1]}
CONFIG = types.SimpleNamespace(scale=1, FACTOR=2)
WEIGHT = torch.ones(3)
SOURCE = None

MODE = contextvars.ContextVar("mode", default=1)

def by_mode(x):
    return x * MODE.get()

def scaled(x, by=1):
    return x * by

@functools.cache
def cached():
    return SCALE

@functools.cache
def settings():
    return types.SimpleNamespace(scale=1)

@functools.lru_cache(maxsize=8, typed=True)
def profile(name, *, size):
    return {"scale": 1}

@functools.cache
def register():
    torch.library.define("on_first_use::op", "(Tensor x) -> Tensor")
    return True

@functools.cache
def lock():
    return threading.Lock()

def registering(x):
    with lock():
        return x * 2 if register() and hasattr(torch.ops.on_first_use, "op") else x

@functools.singledispatch
def doubled(x):
    return x * 2

@doubled.register(list)
def _(items):
    return sum(map(doubled, items))

def dispatching(x):
    return doubled([x, x])

class Size(enum.Enum):
    SMALL = 1

    @functools.cached_property
    def twice(self):
        return 2 * self.value

def by_size(x):
    return x * Size.SMALL.twice * getattr(Size.SMALL, "extra", 1)

class Meta(type):
    level = 1

class Base(torch.nn.Module, metaclass=Meta):
    scale = 1

    @classmethod
    @functools.cache
    def defaults(cls):
        return {"scale": 1}

    @staticmethod
    def static():
        return 1

    @property
    def inherited(self):
        return 1

class Model(Base):
    def __init__(self, option=UNSET):
        super().__init__()
        self.option, self.act = option, torch.nn.Softsign()

    def forward(self, x):
        import lazy
        assert self.option is UNSET
        factors = [SCALE, TABLE["scale"][0], CONFIG.scale, helper.FACTOR, lazy.FACTOR, self.scale]
        factors += [self.static(), self.inherited, getattr(self, "extra", 1), math.cos(0)]
        factors += [settings().scale, profile("small", size=2)["scale"]]
        factors += [type(self).level, self.defaults()["scale"]]
        factors += [next(SOURCE)] if SOURCE else []
        return self.act(torch.nn.functional.softplus(scaled(x))) * WEIGHT * math.prod(factors)

    def log(self):
        return LOCK.locked()

class Cached(torch.nn.Module):
    def forward(self, x):
        return x * cached()

def negate(model):
    if SCALE != 1:
        model.graph.node[-1].op_type = "Sub"
    return model

def build():
    Model.scale = 3
    return Model(), torch.ones(3)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, source in (("models_now", MODELS), ("helper", HELPER), ("lazy", HELPER)):
        (folder / f"{name}.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        patch.setattr(sys, "dont_write_bytecode", True)
        yield folder
    for name in ("models_now", "helper", "lazy", "edited"):
        sys.modules.pop(name, None)


@pytest.fixture
def models(folder):
    importlib.import_module("lazy")
    return importlib.import_module("models_now")


def isolated(model, **options):
    options = {"exporter": "torchscript", "probe": False, "isolate": True} | options
    return oc.check(model, X, **options)


def assert_is_checked_as_it_is(model):
    result = isolated(model)
    assert result.ok, str(result)
    torch.testing.assert_close(torch.tensor(result.outputs[0]), model(X))
    return result.outputs[0].tolist()


def doubled(function):
    return functools.wraps(function)(lambda *args: 2 * function(*args))


@contextlib.contextmanager
def standing_in(name, module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, module)
        yield


def twice(x):
    return x * 2


def shifting(module, args, out):
    return out + 1 if isinstance(module, nn.Softsign) else None


CHANGES = {
    "global": lambda m: mock.patch.object(m, "SCALE", 2),
    "inside a dict": lambda m: mock.patch.dict(m.TABLE, scale=[2]),
    "inside an object": lambda m: mock.patch.object(m.CONFIG, "scale", 2),
    "inside a cached object": lambda m: mock.patch.object(m.settings(), "scale", 2),
    "cached by arguments": lambda m: mock.patch.dict(m.profile("small", size=2), scale=2),
    "tensor": lambda m: mock.patch.object(m, "WEIGHT", torch.rand(3)),
    "another module": lambda m: mock.patch("helper.FACTOR", 2),
    "a module imported late": lambda m: mock.patch("lazy.FACTOR", 2),
    "a stand-in for a module": lambda m: standing_in("lazy", m.CONFIG),
    "class attribute": lambda m: mock.patch.object(m.Base, "scale", 2),
    "new class attribute": lambda m: mock.patch.object(m.Model, "extra", 2, create=True),
    "metaclass": lambda m: mock.patch.object(m.Meta, "level", 2),
    "cached class method": lambda m: mock.patch.dict(m.Model.defaults(), scale=2),
    "static method": lambda m: mock.patch.object(m.Base, "static", staticmethod(lambda: 2)),
    "property": lambda m: mock.patch.object(m.Base, "inherited", property(lambda _: 2)),
    "wrapped method": lambda m: mock.patch.object(m.Model, "forward", doubled(m.Model.forward)),
    "wrapped function": lambda m: mock.patch.object(m, "scaled", doubled(m.scaled)),
    "default argument": lambda m: mock.patch.object(m.scaled, "__defaults__", (2,)),
    "Python's function": lambda m: mock.patch.object(math, "cos", math.sinh),
    "torch's function": lambda m: mock.patch("torch.nn.functional.softplus", torch.tanh),
    "torch's function in a layer": lambda m: mock.patch.object(
        nn.functional, "softsign", doubled(nn.functional.softsign)
    ),
    "torch's method": lambda m: mock.patch.object(nn.Softsign, "forward", lambda _, x: -x),
    "torch's class attribute": lambda m: mock.patch.object(nn.Module, "extra", 2, create=True),
    "global hook": lambda m: nn.modules.module.register_module_forward_hook(shifting),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_counts_until_it_is_undone(models, change):
    model = models.Model()
    before = assert_is_checked_as_it_is(model)
    with change(models):
        assert assert_is_checked_as_it_is(model) != before
    assert assert_is_checked_as_it_is(model) == before


def test_an_installed_package_is_treated_alike(models, folder, monkeypatch):
    monkeypatch.setattr(introspection, "_INSTALLED", (*introspection._INSTALLED, str(folder)))
    monkeypatch.setattr("helper.FACTOR", 2)
    monkeypatch.setattr(models.Base, "scale", 3)
    assert_is_checked_as_it_is(models.Model())
    monkeypatch.setitem(models.TABLE, "scale", [5])
    assert_is_checked_as_it_is(models.Model())


def test_the_worker_keeps_nothing_that_it_derived_from_an_old_value(models, monkeypatch):
    assert_is_checked_as_it_is(models.Cached())
    monkeypatch.setattr(models, "SCALE", 2)
    models.cached.cache_clear()
    assert_is_checked_as_it_is(models.Cached())
    models.cached.cache_clear()


def test_a_cache_that_is_stale_for_the_caller_is_stale_for_the_check(models, monkeypatch):
    models.cached()
    monkeypatch.setattr(models, "SCALE", 2)
    assert assert_is_checked_as_it_is(models.Cached()) == X.tolist()
    models.cached.cache_clear()


def test_a_cached_call_still_has_its_effects(models):
    models.registering(X)
    assert_is_checked_as_it_is(models.registering)


def test_functools_in_a_script():
    program = """
import functools, torch, onnxconform as oc
@functools.cache
def settings():
    return {"scale": 1}
settings()["scale"] = 3
@functools.singledispatch
def scaled(x):
    return x * settings()["scale"]
scaled.register(list, lambda items: scaled(items[0]))
model = lambda x: scaled([x])
print(oc.check(model, torch.ones(1), exporter="torchscript", isolate=True).outputs[0])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[3.]", done.stderr


def test_a_function_that_dispatches_on_a_type(models):
    assert assert_is_checked_as_it_is(models.dispatching)[0] == 2
    assert assert_is_checked_as_it_is(models.dispatching)[0] == 2  # It has now been called here.
    models.doubled.register(torch.Tensor, torch.neg)
    assert assert_is_checked_as_it_is(models.dispatching)[0] == -1


def test_a_changed_member_of_an_enum_is_named(models, monkeypatch):
    models.by_size(X)
    assert_is_checked_as_it_is(models.by_size)
    monkeypatch.setattr(models.Size.SMALL, "extra", 2, raising=False)
    with pytest.raises(oc.UsageError, match=r"models_now\.Size\.SMALL has changed"):
        isolated(models.by_size)


def test_an_attribute_that_a_local_class_has_lost():
    class Local(nn.Module):
        scale = 2

        def forward(self, x):
            return x * getattr(self, "scale", 3)

    assert_is_checked_as_it_is(Local())
    del Local.scale
    assert_is_checked_as_it_is(Local())


def test_a_file_that_is_edited_counts_once_it_is_reloaded(folder):
    source = "import torch\nclass {}(torch.nn.Module):\n def forward(self, x): return x * {}\n"
    (folder / "edited.py").write_text(source.format("Model", 2))
    importlib.invalidate_caches()
    edited = importlib.import_module("edited")
    (folder / "edited.py").write_text(source.format("Model", 3))
    assert assert_is_checked_as_it_is(old := edited.Model())[0] == 1
    importlib.reload(edited)
    assert assert_is_checked_as_it_is(edited.Model())[0] == 1.5
    assert assert_is_checked_as_it_is(old)[0] == 1
    (folder / "edited.py").write_text(source.format("Another", 4))
    assert_is_checked_as_it_is(importlib.reload(edited).Another())


def test_a_pass_that_is_given_by_its_name(models, monkeypatch):
    assert isolated(lambda x: x + 1, passes="models_now:negate").ok
    monkeypatch.setattr(models, "SCALE", 2)
    assert isolated(lambda x: x + 1, passes="models_now:negate").verdict == "mismatch"


def test_what_cannot_be_sent_is_named_if_it_is_used(models, monkeypatch):
    monkeypatch.setattr(models, "LOCK", threading.RLock())
    assert_is_checked_as_it_is(models.Model())
    monkeypatch.setattr(models, "SOURCE", (2 for _ in range(99)))
    with pytest.raises(oc.UsageError, match=r"models_now\.SOURCE has changed .* isolate=False"):
        isolated(models.Model())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs scripting")
def test_a_scripted_function_stays_a_function(models, monkeypatch):
    scripted = torch.jit.script(twice)
    assert_is_checked_as_it_is(lambda x: scripted(x) + 1)
    monkeypatch.setattr(models, "scaled", scripted)
    assert_is_checked_as_it_is(models.Model())


def test_a_context_variable_is_named(models):
    token = models.MODE.set(2)
    with pytest.raises(oc.UsageError, match=r"models_now\.MODE has changed"):
        isolated(models.by_mode)
    models.MODE.reset(token)
    assert_is_checked_as_it_is(models.by_mode)


def test_a_patch_of_the_exporter(monkeypatch):
    export, lock = torch.onnx.export, threading.Lock()
    monkeypatch.setattr(torch.onnx, "export", mock.Mock(side_effect=KeyError))
    assert isolated(nn.Tanh()).verdict == "export_error"
    monkeypatch.setattr(
        torch.onnx, "export", lambda *args, **kwargs: lock and export(*args, **kwargs)
    )
    with pytest.raises(oc.UsageError, match=r"torch\.onnx\.export has changed"):
        isolated(nn.Tanh())


def test_a_search_for_patches_follows_one_that_moves_and_looks_only_at_new_values(monkeypatch):
    search, patch = variables.Patches(), lambda x: x
    before = set(search())
    judged = mock.Mock(wraps=variables._is_the_users)
    monkeypatch.setattr(variables, "_is_the_users", judged)
    for name in ("tanh", "cosh"):
        with mock.patch.object(torch, name, patch):
            assert set(search()) - before == {variables.GlobalVariable("torch", "", name)}
    assert set(search()) == before
    assert judged.call_count < 1000  # The stack has about a hundred times as many variables.


def test_a_mock_of_a_module_is_a_patch_once_torch_refers_to_it(monkeypatch):
    search, module = variables.Patches(), mock.Mock()
    monkeypatch.setitem(sys.modules, "mocked", module)
    search()
    monkeypatch.setattr(torch, "special", module)
    assert variables.GlobalVariable("torch", "", "special") in search()


def test_a_mode_is_named():
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with Counting(), pytest.raises(oc.UsageError, match="the mode Counting is active"):
        isolated(nn.Tanh())


def test_a_symbolic_function_that_a_test_registers():
    torch.onnx.register_custom_op_symbolic("aten::tanh", lambda g, x: g.op("Sin", x), 20)
    try:
        assert isolated(nn.Tanh()).verdict == "mismatch"
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::tanh", 20)
    assert isolated(nn.Tanh()).ok


def test_the_default_dtype_and_autocast():
    torch.set_default_dtype(torch.float64)
    try:
        assert isolated(lambda x: x + torch.ones(3)).outputs[0].dtype == "float64"
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.autocast("cpu"):
        assert (
            isolated(lambda x: x * 2 if torch.is_autocast_enabled("cpu") else x).outputs[0][0] == 1
        )


@pytest.mark.parametrize("isolate", [False, True])
def test_the_export_has_the_callers_grad_mode(isolate):
    def model(x):
        return x * 2 if torch.is_grad_enabled() else x

    assert isolated(model, isolate=isolate).verdict == "mismatch"
    with torch.no_grad():
        assert isolated(model, isolate=isolate).ok


def test_what_a_builder_sets_is_checked_by_the_commands(models, folder, tmp_path, monkeypatch):
    isolated(models.Model(), dynamic_axes={"x": [0]}).save(tmp_path / "unscaled.onnx")
    done = onnxconform("verify", tmp_path / "unscaled.onnx", "models_now.py:build", cwd=folder)
    assert done.returncode == 1, done.stderr
    monkeypatch.setattr(models.Model, "scale", 3, raising=False)
    isolated(models.Model()).save(tmp_path / "scaled.onnx")
    assert main(["verify", str(tmp_path / "scaled.onnx"), "models_now:build"]) == 0


PATCHING = """
import sys, pytest, torch, onnxconform as oc

def helper(x):
    return x

class Model(torch.nn.Module):
    def forward(self, x):
        return helper(x) + 1

def test_twice(conform, monkeypatch):
    conform(Model(), torch.ones(3))
    wrong_when_traced = lambda x: -x if torch.jit.is_tracing() else x
    monkeypatch.setattr(sys.modules[__name__], "helper", wrong_when_traced)
    with pytest.raises(oc.ConformanceError):
        conform(Model(), torch.ones(3), diagnose=False)
"""


@pytest.mark.parametrize("isolation", [[], ["--onnx-no-isolation"]])
def test_an_export_is_not_shared_across_a_patch(project, isolation):
    project.makepyfile(test_mine=PATCHING)
    options = ("--onnx-exporter=torchscript", "--onnx-backend=onnxruntime,reference", *isolation)
    project.runpytest_inprocess(*options).assert_outcomes(passed=2)
