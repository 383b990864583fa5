"""The base class of tests written for Ascend, and their entry point."""

import contextlib
import importlib
import inspect
import os
import random
import re
import sys
import time
import unittest
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import expecttest
import torch

from torch_npu.testing._baseline import PERF_TEST_ENABLE, PerfBaseline
from torch_npu.testing._equal_rule import EqualRule
from torch_npu.testing._mismatch import describe_mismatch
from torch_npu.testing._rtol_rule import RtolRule
from torch_npu.testing.common_utils import set_npu_device

IS_IN_CI = os.getenv("IN_CI") == "1"
TEST_REPORT_PATH = os.getenv("TEST_REPORT_PATH", "test-reports")

# Against its baseline, a slower test fails and a faster one sets a new baseline.
_SLOWER, _FASTER = 1.2, 0.9


def run_tests() -> None:
    """Run the main module's tests. With ``IN_CI=1``, write XML reports too."""
    runner = None
    if IS_IN_CI:
        try:
            xmlrunner = importlib.import_module("xmlrunner")
        except ImportError as error:
            raise ImportError("IN_CI=1 needs: pip install unittest-xml-reporting") from error
        script = sys._getframe(1).f_code.co_filename
        folder = os.path.join(TEST_REPORT_PATH, script.removesuffix(".py").replace("/", "."))
        verbose = not {"-v", "--verbose"}.isdisjoint(sys.argv)
        runner = xmlrunner.XMLTestRunner(output=folder, verbosity=1 + verbose)
    unittest.main(testRunner=runner)


class TestCase(expecttest.TestCase):
    """Selects the device, seeds the generators and compares tensors as suites on Ascend expect."""

    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest") -> None:
        super().__init__(method_name)

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        """Seed torch and ``random`` from ``SEED``. As on Ascend, NumPy is not seeded."""
        seed = int(os.getenv("SEED", "666"))
        random.seed(seed)
        torch.manual_seed(seed)

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        """Run the test. With ``PERF_TEST_ENABLE``, run it again and time it."""
        result = super().run(result)
        if PERF_TEST_ENABLE and result is not None:
            try:
                self._check_speed()
            except self.failureException:
                result.addFailure(self, sys.exc_info())
        return result

    def _check_speed(self) -> None:
        outcome = unittest.TestResult()
        start = time.perf_counter()
        super().run(outcome)
        seconds = time.perf_counter() - start
        if outcome.skipped or not outcome.wasSuccessful():
            return
        baseline = PerfBaseline.get_baseline(self.id())
        if baseline is None or seconds < baseline * _FASTER:
            PerfBaseline.set_baseline(self.id(), seconds)
        elif baseline and seconds > baseline * _SLOWER:
            self.fail(f"Performance test failed: {seconds:.3g} s against {baseline:.3g} s")

    def _report(self, complaint: str | None, message: object) -> None:
        if complaint:
            self.fail(f"{complaint} : {message}" if message else complaint)

    def _tolerance(self, prec: Any, message: object) -> tuple[float, object]:
        """A string in the place of the tolerance is the message, as in unittest."""
        if isinstance(prec, str) and not message:
            return self.precision, prec
        return self.precision if prec is None else prec, message

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fail when more than a share ``prec`` of the elements is off by more than ``prec``.

        Half precision uses ``prec16``. ``torch_npu.emulator.testing.assert_close`` is stricter.
        """
        self._report(RtolRule(prec, prec16, auto_trans_dtype).complaint(x, y), message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str | None = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Compare numbers, tensors and containers of them within an absolute tolerance."""
        tolerance, note = self._tolerance(prec, message)
        exact = self.exact_dtype if exact_dtype is None else exact_dtype
        self._report(EqualRule(tolerance, bool(allow_inf), exact).complaint(x, y), note)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10.0**-places if places else delta, msg, allow_inf)

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        """Two tensors must differ by ``prec`` somewhere; anything else must differ at all."""
        tolerance, note = self._tolerance(prec, message)
        if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
            super().assertNotEqual(x, y, note or None)
            return
        self.assertGreater(x.numel(), 0, note or "an empty tensor has no element that could differ")
        if x.shape != y.shape:
            return
        a, b = _subtractable(x), _subtractable(y.cpu().to(x.dtype))
        if not (((a - b).abs() >= tolerance) | (a.isnan() ^ b.isnan())).any():
            self._report(f"no element differs by {tolerance} or more", note)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | None = None, message: str = ""
    ) -> None:
        """Equal shapes and dtypes, and no element further off than ``prec``; NaN is passed over."""
        tolerance, note = self._tolerance(None if x.dtype == torch.bool else prec, message)
        self.assertEqual((x.shape, x.dtype), (y.shape, y.dtype), message=message)
        found = describe_mismatch(
            _subtractable(x), _subtractable(y), lambda a, b: (a - b).abs() > tolerance
        )
        self._report(found, note)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        if not any(item is obj for item in iterable):
            self.fail(f"object not found: no item is {obj!r} itself")

    def assertExpectedRaises(
        self, exc_type: type[BaseException], call_fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        """The call must raise, with the text in this test's expect file (see ``subname``)."""
        subname = kwargs.pop("subname", None)
        with self.assertRaises(exc_type) as caught:
            call_fn(*args, **kwargs)
        self._match_expect_file(str(caught.exception), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        """Compare with this test's expect file, leaving out TorchScript's mangled names."""
        self._match_expect_file(re.sub("__torch__[^ ]+", "", s), subname)

    def _match_expect_file(self, text: str, subname: str | None) -> None:
        stem = f"{type(self).__name__}.{self._testMethodName}" + (f"-{subname}" if subname else "")
        path = Path(inspect.getfile(type(self))).parent / "expect" / f"{stem}.expect"
        if os.getenv("EXPECTTEST_ACCEPT"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        elif not path.exists():
            self.fail(f"{path} is missing; EXPECTTEST_ACCEPT=1 writes it with:\n{text}")
        self.assertMultiLineEqual(path.read_text(), text)

    def assertWarns(self, call_fn: Callable[[], Any], msg: str = "") -> None:  # type: ignore[override]
        """The call must warn. As on Ascend, this hides unittest's method of the same name."""
        with _recorded_warnings() as caught:
            call_fn()
        self._report(None if caught else "no warning was given", msg)

    def assertNotWarn(self, call_fn: Callable[[], Any], msg: str = "") -> None:
        with _recorded_warnings() as caught:
            call_fn()
        self._report(_list_warnings(caught), msg)

    @contextlib.contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """Silence the warnings that match, and fail on any other."""
        with _recorded_warnings() as caught:
            warnings.filterwarnings("ignore", regex, category)
            yield
        self._report(_list_warnings(caught), None)

    def genSparseTensor(
        self,
        size: Sequence[int],
        sparse_dim: int,
        nnz: int,
        is_uncoalesced: bool,
        device: str | torch.device = "cpu",
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A random COO tensor, with copies of its indices and values."""
        if nnz and 0 in size[:sparse_dim]:
            raise RuntimeError(f"invalid arguments: size {tuple(size)} cannot hold {nnz} entries")
        copies = 2 if is_uncoalesced else 1
        values = torch.randn(copies * nnz, *size[sparse_dim:], device=device)
        extents = torch.tensor(size[:sparse_dim], device=device)
        indices = (torch.rand(sparse_dim, nnz, device=device) * extents[:, None]).long()
        sparse = torch.sparse_coo_tensor(
            indices.repeat(1, copies), values, tuple(size), check_invariants=True
        )
        if not is_uncoalesced:
            sparse = sparse.coalesce()
        return sparse, sparse._indices().clone(), sparse._values().clone()

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        """Coalesce, and check that the values survive and the indices are sorted and unique."""
        coalesced = t.coalesce()
        self.assertTrue(coalesced.is_coalesced())
        self.assertEqual(coalesced.to_dense(), t.to_dense())
        positions = sorted(set(map(tuple, t._indices().t().tolist())))
        self.assertEqual(coalesced._indices().t().tolist(), positions)
        return coalesced

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        return self.safeCoalesce(t).to_dense()


def _subtractable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor.int() if tensor.dtype == torch.bool else tensor


@contextlib.contextmanager
def _recorded_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def _list_warnings(caught: list[warnings.WarningMessage]) -> str | None:
    lines = [f"{w.filename}:{w.lineno}: {w.category.__name__}: {w.message}" for w in caught]
    return "\n".join(["unexpected warnings:", *lines]) if lines else None
