"""Reads the project's Markdown."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")])
_BLOCK = re.compile(r"^(`{3,})(\w*)\n(.*?)^\1$", re.DOTALL | re.MULTILINE)


def blocks(text):
    """The language and the text of each fenced block."""
    return [(language, code) for _, language, code in _BLOCK.findall(text)]


def prose(text):
    return _BLOCK.sub("", text)


def spans(text):
    """The code within lines."""
    return re.findall(r"`([^`]+)`", prose(text))


def links(text):
    return re.findall(r"\]\(([^)\s]+)\)", prose(text))


def headings(text):
    """The marks and the title of each."""
    return re.findall(r"^(#+) (.+)", prose(text), re.MULTILINE)
