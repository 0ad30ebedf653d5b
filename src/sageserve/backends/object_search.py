"""Finds objects of a class inside whatever a script has loaded, without running any of its code."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

# What model_fn returns may hold a large table, so the search is bounded.
_MAX_ITEMS_EACH, _MAX_OBJECTS = 200, 5000


def instances_in(root: Any, wanted: type) -> Iterator[Any]:
    """Yield the outermost instances in an object, its containers, attributes and functions."""
    waiting, seen = deque([root]), set[int]()
    while waiting and len(seen) < _MAX_OBJECTS:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        # Only the type is examined, since a lazy proxy would run code for `isinstance` or `vars`.
        kind = type(value)
        if issubclass(kind, wanted):
            yield value
        elif kind is MethodType:
            waiting.append(value.__self__)
        elif kind is FunctionType:
            waiting.extend(_variables_of(value))
        elif kind is functools.partial:
            waiting.extend((value.func, value.args, value.keywords))
        elif issubclass(kind, dict | list | tuple):
            items = dict.values(value) if issubclass(kind, dict) else value
            waiting.extend(islice(items, _MAX_ITEMS_EACH))
        elif kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
            with contextlib.suppress(AttributeError, TypeError):
                waiting.append(object.__getattribute__(value, "__dict__"))


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """Yield the globals that a function names, and the variables that it has captured."""
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
