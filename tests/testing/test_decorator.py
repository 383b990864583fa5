"""Expanding a test over dtypes, formats and operators."""

import unittest
from types import SimpleNamespace

import pytest
import torch

from torch_npu.testing.decorator import Dtypes, Formats, instantiate_ops_tests, instantiate_tests


def names(cls):
    return unittest.TestLoader().getTestCaseNames(cls)


def test_one_test_for_each_combination():
    @instantiate_tests
    class Suite(unittest.TestCase):
        @Dtypes(torch.float, torch.half)
        @Formats(0, 29)
        def test_a(self, device, npu_format, dtype):
            return device, dtype, npu_format

        def test_plain(self):
            return "kept"

    variants = [f"test_a_{dtype}_{fmt}" for dtype in ("float16", "float32") for fmt in (0, 29)]
    assert names(Suite) == [*variants, "test_plain"]
    assert Suite().test_a_float16_29() == ("npu", torch.half, 29)


def test_operator_tests_take_marks_and_every_decorator():
    op = SimpleNamespace(
        name="abs",
        dtypesIfNPU=[torch.half, torch.float],
        formats=[2],
        get_decorators=lambda _, test, *rest: (
            [unittest.skip("no"), unittest.expectedFailure] if test == "test_marked" else []
        ),
    )

    @instantiate_ops_tests([op])
    class Suite(unittest.TestCase):
        @Dtypes(torch.int8)
        def test_marked(self, dtype, op, npu_format):
            raise RuntimeError("should have been skipped")

        def test_variant_consistency_eager(self, dtype, op, npu_format):
            return dtype, op, npu_format

    marked, eager = "test_marked_abs_int8_2", "test_variant_consistency_eager_abs_float32_2"
    assert names(Suite) == [marked, eager]
    assert getattr(Suite(), eager)() == (torch.float, op, 2)
    assert len(Suite(marked).run(unittest.TestResult()).skipped) == 1


@pytest.mark.parametrize(
    ("mistake", "fragment"),
    [
        (Dtypes, "No dtypes"),
        (Formats, "No formats"),
        (lambda: Dtypes("float"), "Unknown dtype"),
        (lambda: instantiate_tests(type("S", (), {"t": Formats(0)(lambda self: 0)})), "'format'"),
    ],
)
def test_mistakes_are_named(mistake, fragment):
    with pytest.raises(RuntimeError, match=fragment):
        mistake()


def test_unused_options_warn():
    with pytest.warns(UserWarning, match="only_for"):
        instantiate_tests(only_for="npu")
