"""The generated pages."""

import pydoc
import runpy
from types import SimpleNamespace

import pytest

import torch_npu
from docs.pages import ROOT, blocks


@pytest.fixture(scope="module")
def tool():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "tools/write_reference.py")))


def test_the_pages_are_current(tool):
    wanted = tool.pages()
    stale = [
        str(path.relative_to(ROOT))
        for path in sorted({*wanted, *tool.REFERENCE.iterdir()})
        if not path.exists() or path.read_text() != wanted.get(path)
    ]
    assert not stale, "run python tools/write_reference.py"


def test_an_entry_is_what_help_shows(tool):
    page = tool.pages()[tool.REFERENCE / "layers.md"]
    assert ("text", pydoc.getdoc(torch_npu.npu_rms_norm) + "\n") in blocks(page)


def test_absent_means_that_a_call_raises(tool):
    listed = {name for names in tool.vendor_operators().values() for name in names}
    for name in listed - tool.entries().keys():
        with pytest.raises(NotImplementedError, match=name):
            getattr(torch_npu, name)()


def test_markdown_in_a_docstring_stays_text(tool):
    text = "y = a * b * c <b>\n```\n# no heading"
    assert blocks(tool.fenced(text)) == [("text", text + "\n")]


def test_differences_and_knobs_are_listed(tool):
    entries = [
        tool.Entry("atb.npu_Guess", "moe", "Guesses.\n\nDifferences: a guess."),
        tool.Entry("npu_tuned", "moe", "Sums differences.", no_effect=["tiles", "cores"]),
    ]
    text = "".join(tool.differences({"moe": entries}))
    assert "| moe | [`atb.npu_Guess`](reference/moe.md#atbnpu_guess) |" in text
    assert "| `tiles`, `cores` | [`npu_tuned`](reference/moe.md#npu_tuned) |" in text
