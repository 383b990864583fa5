"""Python in place of native modules and operators that cannot load without CANN."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from torch_npu._kernels.plan import Planner
from torch_npu._ops import define
from torch_npu._ops.library import never_traced

_F = TypeVar("_F", bound=Callable[..., Any])
_SCHEMA = re.compile(r"(\w+)::(\w+(?:\.\w+)?)\(.*\)\s*->.+", re.DOTALL)
_HOW = "torch_npu.emulator.stand_ins.{} adds one: see the emulator's docs/stand-ins.md."


class _Substitute(NamedTuple):
    source: str | None  # None stands for an empty package
    beside: str | None = None  # it is offered only where this package is installed


_substitutes = {
    "sgl_kernel_npu": _Substitute("torch_npu._stand_ins.sgl_kernel_npu", beside="sglang"),
    "vllm_ascend.vllm_ascend_C": _Substitute("torch_npu._stand_ins.vllm_ascend"),
    # Other libraries take a `fla_npu` that imports as a promise of all its kernels.
    "fla_npu": _Substitute(None, beside="vllm_ascend"),
    "fla_npu.ops": _Substitute(None),
    "fla_npu.ops.ascendc": _Substitute("torch_npu._stand_ins.fla_npu"),
}
_offered: dict[str, dict[str, Any]] = {}  # by module
_used: set[str] = set()
on_first_use: Callable[[], object] | None = None  # a running check


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def module(name: str, source: str) -> None:
    """If the module `name` is missing or cannot load, give it the names of the module `source`.

    Call this before `name` is imported. `source` is imported only if it is needed, so it is the
    place for the `operator`s that the native module would have registered.
    """
    for given in name, source:
        if not isinstance(given, str) or not all(map(str.isidentifier, given.split("."))):
            raise ValueError(f"{given!r} is not a module's full name, such as 'package._C'.")
    if name == source:
        raise ValueError(f"{name} cannot stand in for itself.")
    _substitutes[name] = _Substitute(source)


def offer(name: str, value: object) -> None:
    """Add a name to a package that has a stand-in, with the modules on the way to it.

    A user's own stand-in for such a module adds to what is offered here.
    """
    parent, _, last = name.rpartition(".")
    _offered.setdefault(parent, {})[last] = value
    while "." in parent:
        _substitutes.setdefault(parent, _Substitute(None))
        parent = parent.rpartition(".")[0]


def operator(
    schema: str, *, fake: Callable[..., Any] | None = None, on_host: bool = False
) -> Callable[[_F], _F]:
    """Make the decorated function the npu kernel of `schema`, as in `ns::f(Tensor x) -> Tensor`.

    It gets every argument, in the schema's order, and CPU tensors (CUDA's on that engine) that
    share the npu tensors' memory. An operator that exists already is left as it is.

    - `fake`: makes results of the right shapes, if the function itself needs the tensors' values.
    - `on_host`: it is host code, not a kernel. It gets the caller's own tensors, and a graph
      replays the operators that it calls.
    """
    return declare(schema, fake, on_host=on_host)


def declare(
    schema: str,
    fake: Callable[..., Any] | None = None,
    *,
    on_host: bool = False,
    planner: Planner | None = None,
) -> Callable[[_F], _F]:
    """`operator`, which may also have one of our own kernels."""
    if not (parts := _SCHEMA.fullmatch(schema := schema.strip())):
        raise ValueError(f"{schema!r} is not a schema such as 'ns::f(Tensor x) -> Tensor'.")
    namespace, name = parts.groups()
    qualified = f"{namespace}::{name}"

    def register(function: _F) -> _F:
        if _exists(qualified):
            return function

        define.operator(
            schema,
            define.ALL_CHIPS,
            fake=fake or function,
            planner=planner and noting(qualified, planner),
            composite=on_host,
        )(noting(qualified, function))
        getattr(torch.ops, namespace).__class__ = _Namespace
        return function

    return register


def noting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, whose calls count as uses of the stand-in `name`."""

    @functools.wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        _note(name)
        return function(*args, **kwargs)

    never_traced(noted)
    return noted


def used() -> list[str]:
    """The modules whose stand-ins this process has imported, and the operators it has called."""
    return sorted(_used)


def absent(name: str) -> Callable[..., NoReturn]:
    """A function that programs must be able to import, though we lack it."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_lacks(name, "module"))

    return refuse


def _lacks(name: str, remedy: str) -> str:
    return f"{name} is native code, and has no stand-in. {_HOW.format(remedy)}"


def _exists(qualified: str) -> bool:
    name, _, overload = qualified.partition(".")
    return any(s.overload_name == overload for s in torch._C._jit_get_schemas_for_operator(name))


def _note(name: str) -> None:
    if name not in _used:
        _used.add(name)
        if told := on_first_use:
            told()


class _Namespace(torch._ops._OpNamespace):
    """A missing operator stays an AttributeError, so that callers which probe take another road."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__"):
                raise
            raise AttributeError(_lacks(f"torch.ops.{self.name}.{name}", "operator")) from None


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if (substitute := _substitutes.get(name)) is None:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        real = next(filter(None, found), None)
        if real is None and substitute.beside and not _is_installed(substitute.beside):
            return None
        loader: Any = _Loader(real, substitute.source)
        spec = ModuleSpec(name, loader, origin=real.origin if real else "stand-in")
        spec.submodule_search_locations = real.submodule_search_locations if real else None
        return spec


def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


class _Loader(NamedTuple):
    real: ModuleSpec | None
    source: str | None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, made: ModuleType) -> None:
        """An import gives whatever this leaves in `sys.modules`."""
        name = made.__name__
        if self.real and _loads(self.real):
            return
        sys.modules[name], made.__path__ = made, []

        def missing(attribute: str) -> NoReturn:
            raise AttributeError(_lacks(f"{name}.{attribute}", "module"))

        vars(made).update(_offered.get(name, {}))
        if self.source is not None:
            source = importlib.import_module(self.source)
            names = getattr(source, "__all__", [n for n in vars(source) if not n.startswith("__")])
            vars(made).update({n: getattr(source, n) for n in names})
            _note(name)
        vars(made).update(__getattr__=missing)


def _loads(spec: ModuleSpec) -> bool:
    """A library that is not found raises ImportError, or OSError through ctypes and torch.ops."""
    try:
        real = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        assert spec.loader
        spec.loader.exec_module(real)
    except (ImportError, OSError):
        for part in [name for name in sys.modules if name.startswith(f"{spec.name}.")]:
            del sys.modules[part]
        return False
    return True
