"""The Chinese README keeps in step with the English one."""

import re

import pytest

from docs.pages import ROOT, blocks, headings, links, prose, spans

NAMES = ("README.md", "README.zh-CN.md")
ENGLISH, CHINESE = ((ROOT / name).read_text() for name in NAMES)


def figures(text):
    """Also those in names, such as A2."""
    return sorted(re.findall(r"[0-9]+(?:[.,][0-9]+)*", prose(text)))


def code(text):
    return sorted(spans(text))


def targets(text):
    return [link for link in links(text) if link not in NAMES]


def sections(text):
    return [marks for marks, _ in headings(text)]


def items_and_rows(text):
    return re.findall(r"^[-|]", prose(text), re.MULTILINE)


@pytest.mark.parametrize("part", [blocks, code, figures, targets, sections, items_and_rows])
def test_both_have_the_same(part):
    assert part(ENGLISH) and part(CHINESE) == part(ENGLISH)


def test_each_links_to_the_other():
    assert NAMES[1] in links(ENGLISH) and NAMES[0] in links(CHINESE)
