"""Every link in the manual leads somewhere, and so does every mention of a page elsewhere."""

import re

import pytest

from tools import host

ROOT = host.CHECKOUT
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
MENTIONING = (
    "benchmarks",
    "bpf",
    "charts",
    "cli",
    "client",
    "common",
    "examples",
    "node_agent",
    "operator",
    "tools",
)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def is_dead(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    if not (anchor and target.exists()):
        return not target.exists()
    titles = re.findall(r"(?m)^#+ (.*)", prose(target).lower())
    return anchor not in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if is_dead(link, page.parent, page)] == []


def test_every_page_that_the_code_mentions_exists():
    files = [ROOT / "Makefile", *(f for name in MENTIONING for f in (ROOT / name).rglob("*"))]
    mentions = {
        (link, str(file.relative_to(ROOT)))
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="ignore"))
    }
    assert mentions
    assert {mention for mention in mentions if is_dead(mention[0], ROOT)} == set()


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+\.md)", prose(ROOT / "README.md")))
    assert linked == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}


@pytest.mark.parametrize(
    ("link", "dead"), [("a.md#set-up", False), ("a.md#comment", True), ("b.md", True)]
)
def test_a_dead_link_is_told_from_a_live_one(tmp_path, link, dead):
    (tmp_path / "a.md").write_text("## Set `up`\n```sh\n# comment\n```\n")
    assert is_dead(link, tmp_path) == dead
