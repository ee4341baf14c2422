"""These run apart from the other tests, since importing PyTorch's test helpers changes its settings."""

from pathlib import Path

from tests.conformance import op_table


def pytest_addoption(parser):
    parser.addoption("--every-op", action="store_true", help="run all of the OpInfo database")
    parser.addoption("--op-table", type=Path, help="write the results to this Markdown file")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--op-table"):
        kinds = ("passed", "failed", "skipped")
        path.write_text(op_table.page([each for kind in kinds for each in terminalreporter.stats.get(kind, [])]))
