"""A pytest plugin that appends each event to a file as a line of JSON, so that a killed run leaves its results."""

import json
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path, help="append test outcomes and measurements to this file")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--record") and not hasattr(config, "workerinput"):  # xdist's workers report to their parent
        config.pluginmanager.register(Recorder(config.getoption("--record")))


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._append_report(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._append(test=nodeid, outcome="unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._append_report(report)

    def _append_report(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        message = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext  # a skip's reason
        self._append(
            test=report.nodeid,
            outcome=report.outcome,
            message=message,
            properties=getattr(report, "user_properties", []) if report.when == "call" else [],
        )

    def _append(self, **event: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(event) + "\n")
