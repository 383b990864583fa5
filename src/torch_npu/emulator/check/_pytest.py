"""What `pytest --npu-check` adds: a test fails if it has findings."""

import threading
from collections.abc import Generator

import pytest

from torch_npu._chips.settings import settings
from torch_npu.emulator.check import _report
from torch_npu.emulator.check._endings import watch_threads
from torch_npu.emulator.check._findings import merged
from torch_npu.emulator.check._session import Session


class CheckEachTest:
    def __init__(self) -> None:
        self._session = Session(counts_errors=False)  # a test may expect one, or else it fails

    def pytest_sessionstart(self) -> None:
        self._session.start()

    def pytest_sessionfinish(self) -> None:
        self._session.stop()

    def pytest_collection_finish(self) -> None:
        self._session.forget_findings()  # no test is to blame for what importing does

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """A refusal that ends another thread would fail no test."""
        previous = watch_threads(self._session.ended_by)
        try:
            return (yield)
        finally:
            threading.excepthook = previous

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "setup" and report.passed:  # its fixtures' findings count for the test
            return report
        findings = merged(self._session.findings())
        self._session.forget_findings()
        if findings:
            text = (
                f"{_report.headline(settings().chip.name, findings)}\n\n{_report.table(findings)}"
            )
            if report.passed and not hasattr(report, "wasxfail"):
                report.outcome, report.longrepr = "failed", text
            else:
                report.sections.append(("npu-emulator check", text))
        return report
