"""The examples in the README, the manual and the docstrings run, links resolve, and the API reference is current."""

import doctest
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import jaxmle as mle

ROOT = Path(__file__).resolve().parent.parent
PAGE_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES_BY_PAGE = {
    path.name: examples
    for path in PAGE_PATHS
    if (examples := re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
}


@pytest.fixture(scope="module")
def api_generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "api.py")))


def find_anchors(path):
    """Return the anchors that GitHub generates for the headings of the Markdown file at `path`."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page_name", EXAMPLES_BY_PAGE)
def test_examples_run_and_converge(page_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(EXAMPLES_BY_PAGE[page_name]), namespace)  # pytest turns a non-convergence warning into an error
    assert isinstance(namespace["model"], mle.Model)


@pytest.mark.slow
def test_box_bfgs_doctest_passes():
    results = doctest.testmod(inspect.getmodule(mle.optimizers.box_bfgs))
    assert results.attempted and not results.failed


def test_api_reference_is_current(api_generator):
    assert api_generator.OUTPUT_PATH.read_text() == api_generator.render_page(), "run python docs/api.py"


def test_api_reference_keeps_every_docstring_word(api_generator):
    """Griffe skips a malformed entry, such as a line under "Args:" that has no colon."""
    for module in api_generator.PUBLIC_MODULES:
        for name, member in api_generator.iterate_public_members(module):
            expected_words = set(re.findall(r"\w+", inspect.getdoc(member)))
            actual_words = set(re.findall(r"\w+", api_generator.format_docstring(member)))
            assert not expected_words - actual_words, name


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(page_path):
    prose = re.sub(r"```.*?```|`.*?`", "", page_path.read_text(), flags=re.DOTALL)
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists(), relative_path
        assert not anchor or anchor in find_anchors(target_path), f"{relative_path}#{anchor}"
