"""Describe a public object or the command line in plain JSON, so that two releases can be compared."""

import dataclasses
import inspect

PLAIN = (bool, int, float, str, type(None))


def parameters(function):
    """[name, kind, default] for each parameter. A default that is no plain value is only said to exist."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, PLAIN) else "optional"

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()]


def members(cls):
    """The public attributes that the package gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("wide_stoch_pac")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_") or name == "__call__"}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    found = {name: getattr(cls, name, None) for name in sorted(names)}
    methods = {name for name, value in found.items() if inspect.isroutine(value) and callable(value)}
    return {name: parameters(value) if name in methods else None for name, value in found.items()}


def describe(thing):
    if inspect.isclass(thing):
        return {"parameters": None if issubclass(thing, Exception) else parameters(thing), "members": members(thing)}
    if inspect.isroutine(thing) or hasattr(thing, "__wrapped__"):
        return {"parameters": parameters(thing)}
    return {"value": thing} if isinstance(thing, PLAIN) else {}


def flags():
    """For each command, the default and the choices of each flag and positional argument."""
    from wide_stoch_pac.cli.flags import parsers

    return {
        command: {
            name: [repr(action.default), sorted(action.choices or ())]
            for action in parser._actions
            for name in action.option_strings or [action.dest]
        }
        for command, parser in parsers().items()
    }
