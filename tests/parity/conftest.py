import json

import pytest


def _is_real_size(case):
    return case.get("transformer", "").startswith("infinity") or (
        case["settings"].get("hidden_size", 0) > 1024
    )


def pytest_generate_tests(metafunc):
    """Give `infinity_case` and `pixelponder_case` each case's folder and name."""
    for family in ("infinity", "pixelponder"):
        if f"{family}_case" in metafunc.fixturenames:
            folder = metafunc.config.getoption("--cases").resolve() / family
            index = folder / "cases.json"
            cases = json.loads(index.read_text())["cases"] if index.exists() else {}
            metafunc.parametrize(
                f"{family}_case",
                [
                    pytest.param(
                        (folder, name),
                        id=f"{family}-{name}",
                        marks=[pytest.mark.slow] if _is_real_size(case) else [],
                    )
                    for name, case in cases.items()
                ],
            )


def pytest_sessionfinish(session):
    """A run in which every test was skipped has compared nothing, and must not pass."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.exitstatus == 0 and not session.config.option.collectonly:
        session.exitstatus = (
            0 if reporter.stats.get("passed") else pytest.ExitCode.NO_TESTS_COLLECTED
        )
