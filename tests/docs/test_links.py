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


def test_the_index_lists_every_page():
    pages = {page.removeprefix("docs/") for page in PAGES if page.startswith("docs/")}
    assert pages - {"README.md"} <= set(links("docs/README.md"))


def test_the_source_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    source = ROOT / "src/sageserve"
    folders = [ROOT, source, source / "backends/huggingface"]
    names = re.findall(r"`([\w/]+(?:/|\.py))`", text)
    assert names
    assert [name for name in names if not any((each / name).exists() for each in folders)] == []
