import re

import pytest
from support.pages import PAGES, ROOT, tokens


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = [each.attrGet("href") or each.attrGet("src") for each in inline]
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    found = tokens(page)
    titles = [found[at + 1].content for at, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, "benchmarks/README.md", "CHANGELOG.md"])
def test_every_link_leads_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {page for page in PAGES if page.startswith("docs/")} <= set(links("README.md"))
