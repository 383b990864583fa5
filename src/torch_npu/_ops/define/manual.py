"""What `help` shows for an operator. The reference pages in docs/ have the same text."""

import inspect
import textwrap
from collections.abc import Sequence

from torch_npu._ops.define.overload import Operator


def entry(overloads: Sequence[Operator]) -> str:
    """The schemas, the docstrings of their functions, and what the definitions declare."""
    schemas = [f"{op.full_name}{op.signature}" for op in overloads]
    docstrings = [inspect.cleandoc(op.function.__doc__ or "") for op in overloads]
    facts = {
        "Chips": [str(op.chips) for op in overloads],
        "Form": [f"{op.full_name} {op.form.note}" for op in overloads if op.form.note],
        "Accepted, with no effect here": [name for op in overloads for name in op.no_effect],
        "Not implemented": [op.missing for op in overloads if op.missing],
    }
    lines = [f"{title}: {', '.join(dict.fromkeys(of))}." for title, of in facts.items() if of]
    return "\n\n".join([_wrapped(schemas), *dict.fromkeys(docstrings), _wrapped(lines)])


def _wrapped(lines: Sequence[str]) -> str:
    return "\n".join(
        line if len(line) <= 96 else textwrap.fill(line, 96, subsequent_indent="    ")
        for line in lines
    )
