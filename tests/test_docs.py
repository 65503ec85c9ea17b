"""The Python in the README and the docs runs, and their links resolve."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_python_blocks(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", list(filter(extract_python_blocks, PAGES)), ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, server, remote):
    script = tmp_path / "page.py"
    source = extract_python_blocks(page).replace("localhost:50051", server.address)
    script.write_text(source.replace("http://localhost:50080", server.http_address))
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_links_resolve():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
