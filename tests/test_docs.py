"""The manual's examples run, its links lead somewhere, and the names that it gives exist."""

import functools
import re
import runpy
from pathlib import Path

import pytest

import plait as pt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}.py"
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for name in set(re.findall(r"`pt\.([A-Za-z_][\w.]*\w)", text)):
        functools.reduce(getattr, name.split("."), pt)


def test_the_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["page"]() == maker["PAGE"].read_text(encoding="utf-8"), "run python docs/make_reference.py"
