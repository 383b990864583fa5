"""TestCase's other assertions, its timing mode and the package's import."""

import inspect
import os
import random
import subprocess
import sys
import time
import unittest
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch

from torch_npu.testing import common_utils, testcase

case = testcase.TestCase()
t = torch.tensor
NAN, INF = float("nan"), float("inf")


def passes(assertion, *args, **kwargs):
    try:
        assertion(*args, **kwargs)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    ("x", "y", "options", "verdict"),
    [
        (1.0, 1.000001, {}, True),
        (1.0, 1.001, {}, False),
        (1.0, 1.001, {"prec": 0.01}, True),
        (1, None, {}, False),
        (t(2.0), 2, {}, True),
        (t(True), np.True_, {}, True),
        (INF, INF, {}, False),
        (INF, INF, {"allow_inf": True}, True),
        (t([INF]), t([INF]), {}, False),
        (t([INF]), t([INF]), {"allow_inf": True}, True),
        (t([NAN, 1]), t([NAN, 1]), {}, True),
        (t([NAN, 1]), t([1, NAN]), {}, False),
        (t([1.0]), t([1]), {}, True),
        (t([1.0]), t([1]), {"exact_dtype": True}, False),
        (t([1.0]), t([[1.0]]), {}, False),
        (t([True]), t([False]), {}, False),
        (t([1j]), t([2j]), {}, False),
        (t([1]).to(torch.int8), t([5]).to(torch.int8), {}, True),
        (t([5]).to(torch.int8), t([1]).to(torch.int8), {}, False),
        (t([1.0, 2.0]), [1, 2], {}, True),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse(), {}, True),
        (torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse(), {}, False),
        (torch.eye(2).to_sparse(), torch.eye(2), {}, False),
        (np.eye(2), np.eye(2) + 1e-6, {}, True),
        (np.eye(2), np.eye(2) + 1e-3, {}, False),
        (np.array([INF]), np.array([INF]), {"allow_inf": True}, True),
        ({"a": [t(1.0)], "b": "x"}, {"b": "x", "a": (1.0,)}, {}, True),
        ({"a": 1}, {"b": 1}, {}, False),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {}, False),
        ([1], [1, 2], {}, False),
        ("ab", "ac", {}, False),
    ],
)
def test_assert_equal(x, y, options, verdict):
    assert passes(case.assertEqual, x, y, **options) is verdict


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantized_tensors_compare_their_scales():
    a, b = (torch.quantize_per_tensor(t([s]), s, 0, torch.qint8) for s in (0.5, 0.25))
    case.assertEqual(a, a.clone())
    with pytest.raises(AssertionError, match="scale"):
        case.assertEqual(a, b)


def test_a_string_tolerance_is_the_message():
    with pytest.raises(AssertionError, match=r"index \(1,\): 2.0 against 3.0.* : my note"):
        case.assertEqual(t([1.0, 2.0]), t([1.0, 3.0]), "my note")


@pytest.mark.parametrize(
    ("method", "arguments", "verdict"),
    [
        ("assertAlmostEqual", (1.0, 1.005, 2), True),
        ("assertAlmostEqual", (1.0, 1.005, 3), False),
        ("assertAlmostEqual", (1.0, 1.4, None, None, 0.5), True),
        ("assertNotEqual", (t([1.0]), t([1.000001])), False),
        ("assertNotEqual", (t([1.0]), t([1.1])), True),
        ("assertNotEqual", (t([1.0]), t([1.1]), 0.5), False),
        ("assertNotEqual", (t([1.0]), t([NAN])), True),
        ("assertNotEqual", (t([1.0]), t([1.0, 1.0])), True),
        ("assertNotEqual", ("a", "a"), False),
        ("assertTensorsSlowEqual", (t([1.0]), t([1.1]), 0.2), True),
        ("assertTensorsSlowEqual", (t([1.0]), t([1.1])), False),
        ("assertTensorsSlowEqual", (t([1.0]), t([1])), False),
        ("assertObjectIn", (case, [1, case]), True),
        ("assertObjectIn", ([], [[]]), False),
        ("assertWarns", (lambda: warnings.warn("x", stacklevel=1),), True),
        ("assertWarns", (list,), False),
        ("assertNotWarn", (lambda: warnings.warn("x", stacklevel=1),), False),
        ("assertNotWarn", (list,), True),
    ],
)
def test_other_assertions(method, arguments, verdict):
    assert passes(getattr(case, method), *arguments) is verdict


def test_maybe_warns_regex_reports_only_other_warnings():
    with pytest.raises(AssertionError) as caught, case.maybeWarnsRegex(UserWarning, "foreseen"):
        warnings.warn("foreseen", stacklevel=1)
        warnings.warn("surprise", stacklevel=1)
    assert "surprise" in str(caught.value)
    assert "foreseen" not in str(caught.value)


def test_expect_files(tmp_path, monkeypatch):
    monkeypatch.setattr(inspect, "getfile", lambda _: str(tmp_path / "suite.py"))
    assert not passes(case.assertExpectedStripMangled, "a b")
    with monkeypatch.context() as accepting:
        accepting.setenv("EXPECTTEST_ACCEPT", "1")
        case.assertExpectedStripMangled("a __torch__.M1 b")
        case.assertExpectedRaises(ValueError, int, "x", subname="int")
    assert (tmp_path / "expect/TestCase.runTest.expect").read_text() == "a  b"
    assert passes(case.assertExpectedRaises, ValueError, int, "x", subname="int")
    assert not passes(case.assertExpectedRaises, ValueError, int, "y", subname="int")
    assert not passes(case.assertExpectedRaises, ValueError, int, "1", subname="int")


@pytest.mark.parametrize("uncoalesced", [False, True])
def test_sparse_helpers(uncoalesced):
    sparse, indices, values = case.genSparseTensor((3, 4, 2), 2, 5, uncoalesced)
    assert sparse.is_coalesced() is not uncoalesced
    dense = torch.zeros(3, 4, 2).index_put(tuple(indices), values, accumulate=True)
    torch.testing.assert_close(case.safeToDense(sparse), dense)


def test_set_up_seeds_torch_and_random(monkeypatch):
    monkeypatch.setenv("SEED", "5")
    case.setUp()
    assert torch.initial_seed() == 5
    assert random.random() == random.Random(5).random()


@pytest.mark.parametrize(("before", "failures"), [(None, 0), (100.0, 0), (1e-6, 1)])
def test_timing_mode(before, failures, tmp_path, monkeypatch):
    class Timed(testcase.TestCase):
        def runTest(self):
            time.sleep(0.001)

    path, test, result = tmp_path / "times.json", Timed(), unittest.TestResult()
    record = common_utils.Baseline(path)
    record.set_baseline(test.id(), before)
    monkeypatch.setattr(testcase, "PERF_TEST_ENABLE", True)
    monkeypatch.setattr(testcase, "PerfBaseline", record)
    test.run(result)
    record.save_baseline()
    after = common_utils.Baseline(path).get_baseline(test.id())
    assert len(result.failures) == failures
    assert after == before if failures else 0.001 <= after < 100


def test_run_tests_in_a_fresh_interpreter():
    script = """
import os, sys, unittest
from torch_npu.testing.testcase import run_tests

class Suite(unittest.TestCase):
    def test_import(self):
        assert "torch.testing._internal.common_utils" not in sys.modules
        assert os.environ["PYTORCH_TESTING_DEVICE_FOR_CUSTOM"] == "privateuse1"
        assert os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] == "cuda,cpu"

run_tests()
"""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTORCH_TESTING", "IN_CI"))}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Ran 1 test" in done.stderr
