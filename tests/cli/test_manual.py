"""The manual's links lead somewhere."""

import re

from support.sidecar import ROOT


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_has_its_file_and_heading_and_the_readme_lists_each_page():
    readme, pages = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
    broken = []
    for page in [readme, *pages]:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []
