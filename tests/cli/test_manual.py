"""The manual's links and paths lead somewhere, and it stays short."""

import re

import pytest

from support.sidecar import ROOT

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))
MOST_WORDS = 29_000


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_has_its_file_and_heading():
    broken = []
    for page in [README, *PAGES]:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_each_page():
    names = [page.relative_to(ROOT) for page in PAGES]
    assert [name for name in names if f"({name})" not in README.read_text()] == []


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_paths_that_show_the_way_through_the_code_exist(page):
    words = " ".join(re.findall(r"`([^`]+)`", prose_of(ROOT / "docs" / page))).split()
    paths = [word for word in words if "/" in word or re.search(r"\.(cc|h|py|proto|toml)$", word)]
    assert paths
    # What `make` installs is no part of the repository.
    assert [p for p in paths if not p.startswith(".venv/") and not (ROOT / p).exists()] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in [README, *PAGES]) <= MOST_WORDS
