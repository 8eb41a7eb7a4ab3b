"""The examples and the structure of the documentation.

Every block that is fenced as `python` is executed. A fragment that cannot run is fenced as `py`.
"""

import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from support.cli_runner import run_cli

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
DOCS_PAGE_PATHS = sorted(DOCS_DIRECTORY.rglob("*.md"))
CODE_BLOCK_PATTERN = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE_SPAN_PATTERN = re.compile(r"(`+).*?\1", re.DOTALL)
COMMAND_PATTERN = re.compile(r"^\$ mtl (.*)", re.MULTILINE)
# Captures the path of a Markdown link that has no URL scheme, without its anchor.
LOCAL_LINK_PATTERN = re.compile(r"\]\((?![a-z]+:)([^)#\s]+)")
PAGES_WITH_EXAMPLES = [
    path.relative_to(REPOSITORY_ROOT).as_posix()
    for path in [REPOSITORY_ROOT / "README.md", *DOCS_PAGE_PATHS]
    if "```python" in path.read_text(encoding="utf-8")
]
# The commands on all other pages use placeholder file names.
PAGES_WITH_RUNNABLE_COMMANDS = {"README.md", "docs/tutorial.md"}


def iter_navigation_pages(entry):
    """Yield the page paths under an `entry` of the `nav` setting."""
    if isinstance(entry, str):
        yield entry
    else:
        for child in entry.values() if isinstance(entry, dict) else entry:
            yield from iter_navigation_pages(child)


# The examples use real data with missing values, so they may warn.
@pytest.mark.filterwarnings("default::mtl.MtlWarning")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES)
def test_page_examples_run_in_order_in_empty_directory(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page_path = REPOSITORY_ROOT / page
    text = page_path.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for block in CODE_BLOCK_PATTERN.finditer(text):
        language, code = block.groups()
        if language == "python":
            # The padding makes the line numbers of a traceback match those of the page.
            padding = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(padding + code, page_path, "exec"), namespace)
        elif page in PAGES_WITH_RUNNABLE_COMMANDS:
            for command in COMMAND_PATTERN.findall(code.replace("\\\n", "")):
                result = run_cli(*shlex.split(command, comments=True))
                assert result.exit_code == 0, result.stderr


def test_wind_farm_example_regenerates_readme_figure(tmp_path, monkeypatch):
    figure_path = tmp_path / "overview.svg"
    monkeypatch.setattr(sys, "argv", ["wind_farm.py", str(figure_path)])
    runpy.run_path(str(REPOSITORY_ROOT / "examples/wind_farm.py"), run_name="__main__")
    assert "IF wind_speed is" in figure_path.read_text(encoding="utf-8")


def test_navigation_lists_every_page_once():
    config = tomllib.loads((REPOSITORY_ROOT / "zensical.toml").read_text(encoding="utf-8"))
    expected = [path.relative_to(DOCS_DIRECTORY).as_posix() for path in DOCS_PAGE_PATHS]
    assert sorted(iter_navigation_pages(config["project"]["nav"])) == sorted(expected)


def test_local_links_resolve_to_files_in_docs_directory():
    for page_path in DOCS_PAGE_PATHS:
        prose = CODE_SPAN_PATTERN.sub("", page_path.read_text(encoding="utf-8"))
        for link in LOCAL_LINK_PATTERN.findall(prose):
            target_path = (page_path.parent / link).resolve()
            assert target_path.is_relative_to(DOCS_DIRECTORY), f"{page_path} links to {link}"
            assert target_path.is_file(), f"{page_path} links to {link}"
