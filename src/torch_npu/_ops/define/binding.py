"""Hands an operator's arguments to a Python function."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typing_extensions import dataclass_transform

Function = Callable[..., Any]
Arguments = dict[str, Any]  # by their names in the schema, and in its order


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """The arguments of a long schema. Each subclass is a frozen dataclass of keyword fields."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class Binding:
    """How one function takes the arguments called `names`.

    A function whose only parameter is a `Record` gets them as that record's fields. Any other
    function's positional parameters are filled in order, under any names, and its keyword-only
    ones by name. `aliases` maps a name in the schema to that of a field or a keyword.
    """

    def __init__(
        self, function: Function, names: Sequence[str], aliases: Mapping[str, str]
    ) -> None:
        self._function = function
        parameters = list(inspect.signature(function).parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(f"{function.__name__} must name the arguments that it takes.")
        first = parameters[0].annotation if len(parameters) == 1 else None
        self.record: Any = first if dataclasses.is_dataclass(first) else None
        if self.record:
            count, keywords = 0, [f.name for f in dataclasses.fields(self.record) if f.init]
        else:
            count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
            keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self._positional = names[:count]
        rest = {name: aliases.get(name, name) for name in names[count:]}
        self._keywords = {name: alias for name, alias in rest.items() if alias in keywords}
        self.left_out = [name for name in rest if name not in self._keywords]

    def __call__(self, arguments: Arguments) -> Any:
        keywords = {alias: arguments[name] for name, alias in self._keywords.items()}
        if self.record:
            return self._function(self.record(**keywords))
        return self._function(*[arguments[name] for name in self._positional], **keywords)
