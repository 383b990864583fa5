"""Decorators that expand one test method into a test for each dtype, format and operator."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

_Test = Callable[..., Any]


class Dtypes:
    """Mark a test to run once for each dtype."""

    def __init__(self, *args: torch.dtype) -> None:
        if not args:
            raise RuntimeError("No dtypes given")
        for arg in args:
            if not isinstance(arg, torch.dtype):
                raise RuntimeError(f"Unknown dtype {arg!r}: Dtypes takes torch.dtype values")
        self.args = args

    def __call__(self, fn: _Test) -> _Test:
        vars(fn)["dtypes"] = self.args
        return fn


class Formats:
    """Mark a test to run once for each storage format."""

    def __init__(self, *args: int) -> None:
        if not args:
            raise RuntimeError("No formats given")
        self.args = args

    def __call__(self, fn: _Test) -> _Test:
        vars(fn)["formats"] = self.args
        return fn


def feed_data(func: _Test, new_name: str, *args: Any, **kwargs: Any) -> _Test:
    """A test method called ``new_name`` that runs ``func`` with the given arguments."""

    def test(self: object) -> Any:
        return func(self, *args, **kwargs)

    functools.update_wrapper(test, func)
    test.__name__ = new_name
    return test


def instantiate_tests(arg: type | None = None, **kwargs: Any) -> Any:
    """Replace each marked test of a class with tests named ``<test>_<dtype>_<format>``.

    A value goes to the parameter whose name contains "dtype" or "format", and a parameter named
    ``device`` gets "npu".
    """
    if kwargs:
        warnings.warn(f"instantiate_tests has no use for {sorted(kwargs)}", stacklevel=2)
    if arg is None:
        return instantiate_tests
    for name, test in list(vars(arg).items()):
        axes = {w: getattr(test, f"{w}s") for w in ("dtype", "format") if hasattr(test, f"{w}s")}
        if not axes or not callable(test):
            continue
        parameters = list(inspect.signature(test).parameters)
        targets = [_parameter_for(word, parameters, name) for word in axes]
        fixed = {"device": "npu"} if "device" in parameters else {}
        delattr(arg, name)
        for values in itertools.product(*axes.values()):
            variant = _variant_name(name, values)
            chosen = dict(zip(targets, values, strict=True))
            setattr(arg, variant, feed_data(test, variant, **fixed, **chosen))
    return arg


def instantiate_ops_tests(op_db: Iterable[Any]) -> Callable[[type], type]:
    """Replace each test of a class with tests named ``<test>_<operator>_<dtype>_<format>``.

    An operator has ``name``, ``dtypesIfNPU``, ``formats`` and OpInfo's ``get_decorators``. A test
    takes ``dtype``, ``npu_format`` and ``op``.
    """
    operators = list(op_db)

    def expand(cls: type) -> type:
        for name, test in inspect.getmembers(cls, callable):
            if not name.startswith("test_"):
                continue
            for op in operators:
                axes = gen_op_input(name, test, op)
                for values in itertools.product(*axes.values()):
                    gen_ops_testcase(cls, test, op.name, axes, values, op)
            delattr(cls, name)
        return cls

    return expand


def gen_op_input(testcase: str, func: _Test, op_info: Any) -> dict[str, Any]:
    """The dtypes and formats for one test of one operator: the test's marks, or the operator's."""
    if "test_variant_consistency_eager" in testcase:
        supported = list(op_info.dtypesIfNPU)
        dtypes: Any = {torch.float32 if torch.float32 in supported else supported[-1]}
    else:
        dtypes = getattr(func, "dtypes", None) or op_info.dtypesIfNPU
    return {"dtype": dtypes, "npu_format": getattr(func, "formats", None) or op_info.formats}


def gen_ops_testcase(
    cls: type, func: _Test, name: str, keys: Iterable[str], value: Sequence[Any], op_info: Any
) -> None:
    """Add one variant of ``func`` to ``cls``, under the operator's own decorators."""
    chosen = dict(zip(keys, value, strict=True))
    named = [v for key, v in chosen.items() if key in ("dtype", "npu_format")]
    variant = _variant_name(f"{func.__name__}_{name}", named)
    test = feed_data(func, variant, op=op_info, **chosen)
    # Operator tables written for Ascend file their skips under "cpu".
    for decorate in op_info.get_decorators(cls.__name__, func.__name__, "cpu", value[0], {}):
        test = decorate(test)
    setattr(cls, variant, test)


def _variant_name(stem: str, values: Iterable[object]) -> str:
    return "_".join([stem, *(str(value).removeprefix("torch.") for value in values)])


def _parameter_for(word: str, parameters: list[str], test_name: str) -> str:
    matches = [parameter for parameter in parameters if word in parameter]
    if len(matches) != 1:
        raise RuntimeError(f"{test_name} needs one parameter with {word!r} in its name: {matches}")
    return matches[0]
