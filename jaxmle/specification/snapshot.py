"""Detect changes to the globals and closure variables that a model's functions read, and snapshot their values."""

import contextlib
import functools
import hashlib
import itertools
import marshal
import os
import sys
import sysconfig
from collections import UserDict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import jax
import numpy as np
import pandas as pd

from jaxmle.cache import Cache
from jaxmle.errors import ModelError
from jaxmle.specification.task import Task

#: The globals of functions in these directories are taken to be constant, unless the model is in the same package.
LIBRARY_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
#: Values that are more references than this away from a function are compared by identity, which keeps the traversal
#: within Python's recursion limit.
MAX_REFERENCE_DEPTH = 40
#: In entries. A longer container of plain data is hashed in one call, which is much faster than visiting each.
MAX_VISITED_LENGTH = 1000

#: JAX caches the trace of a `scan` body or a jitted function by its identity and by this.
_TRACE_GENERATION = jax.make_user_context(0)
_GENERATION_NUMBERS = itertools.count(1)


@dataclass
class _Snapshot:
    """A function and the copy made when a cache first saw it, each with a traversal of the values that it reads."""

    function: Any  # referenced, so that its id is not reused
    traversal: _Traversal
    copy: Any
    copy_traversal: _Traversal


class TraceCache(Cache):
    """Traces and compiled programs that are valid for one state of the values that a model's functions reach.

    Attributes:
        successor: The cache for the latest other state, if there has been one.
    """

    def __init__(self, parent: TraceCache | None = None) -> None:
        super().__init__()
        self.successor: TraceCache | None = None
        self._generation: int = next(_GENERATION_NUMBERS) if parent is None else parent._generation
        self._snapshots: dict[int, _Snapshot] = {} if parent is None else parent._snapshots

    def is_current(self, functions: Iterable[Any]) -> bool:
        """Return whether `functions` reach the same values as when this cache first saw each."""
        for function in functions:
            if id(function) not in self._snapshots:
                traversal = _Traversal(function, makes_copies=True)
                copy = traversal.copy
                self._snapshots[id(function)] = _Snapshot(function, traversal, copy, _Traversal(copy))
            elif self._snapshots[id(function)].traversal.fingerprint != _Traversal(function).fingerprint:
                return False
        return True

    def get_copy(self, function: Any) -> Any:
        """Return the copy of `function` that was made when this cache first saw it, or `function` if there is none.

        If a value that the copy shares with the original has changed, return a function that raises, or for a
        `Task` one whose functions raise.
        """
        if not (snapshot := self._snapshots.get(id(function))):
            return function
        if snapshot.copy_traversal.fingerprint == _Traversal(snapshot.copy).fingerprint:
            return snapshot.copy
        return snapshot.copy.replace_functions(_reject_call) if isinstance(function, Task) else _reject_call

    def get_trace[Trace](
        self, key: Hashable, list_functions: Callable[[], Iterable[Any]], trace: Callable[[], Trace]
    ) -> Trace:
        """Return the result of `trace()`, cached under `key`.

        Side effects of tracing on the values that `list_functions()` read, such as a call counter, do not invalidate
        the cache.
        """

        def build_trace() -> Trace:
            try:
                with _TRACE_GENERATION(self._generation):
                    return trace()
            finally:
                for snapshot in filter(None, map(self._snapshots.get, map(id, list_functions()))):
                    snapshot.traversal = _Traversal(snapshot.function)

        return self.get_or_build(key, build_trace)


def _reject_call(*_: Any) -> NoReturn:
    raise ModelError(
        "A value that the model reads has changed since this fit, and the fit has no copy of it (a class attribute, "
        "for example). Restore the value, or fit again."
    )


class _Traversal:
    """A traversal of the values that `root` reaches through closures, named globals, containers and attributes.

    Attributes:
        fingerprint: A list that is equal to another traversal's if those values are.
        copy: With `makes_copies`, the same as `root` but with its own functions, arrays, containers and objects. It
            shares classes, descriptors and subclasses of containers with `root`.
    """

    def __init__(self, root: Any, makes_copies: bool = False) -> None:
        self.fingerprint: list[Any] = []
        self._makes_copies, self._depth = makes_copies, 0
        self._package = str(getattr(root, "__module__", "")).partition(".")[0]
        self._ordinals: dict[int, tuple[int, Any]] = {}  # references each value, so that its id is not reused
        self._copies: dict[int, Any] = {}
        self._code_names: set[str] = set()  # every name in the user's code so far
        self._modules: list[tuple[ModuleType, ModuleType, set[str]]] = []  # with its copy and the names visited
        self.copy = self._visit_value(root)
        # Only those attributes of a module that the code names are visited, and they can lead to more code.
        while pending_modules := [entry for entry in self._modules if self._code_names - entry[2]]:
            for module, copy, visited_names in pending_modules:
                visited_names |= (new_names := self._code_names - visited_names)
                vars(copy).update(self._visit_items(_select_names(vars(module), new_names)))

    def _visit_value(self, value: Any) -> Any:
        """Add `value` to the fingerprint, and return its copy."""
        if value is None or isinstance(value, int | float | complex | str | bytes | np.generic | range):
            self.fingerprint.append(repr(value))
            return value
        if id(value) in self._ordinals:
            self.fingerprint.append(self._ordinals[id(value)][0])
            return self._copies.get(id(value), value)
        self._ordinals[id(value)] = len(self._ordinals), value
        self.fingerprint.append(type(value))
        self._depth += 1
        is_too_deep = self._depth > MAX_REFERENCE_DEPTH
        self._copies[id(value)] = self._share_value(value) if is_too_deep else self._copy_value(value)
        self._depth -= 1
        return self._copies[id(value)]

    def _share_value(self, value: Any, *members: Any) -> Any:
        """Share `value` with the copy. Its `members` still count in the fingerprint."""
        self.fingerprint.append(id(value))
        self._visit_sequence(members)
        return value

    def _visit_sequence(self, values: Iterable[Any]) -> list[Any]:
        copies = list(map(self._visit_value, list(values)))
        self.fingerprint.append(len(copies))
        return copies

    def _visit_items(self, items: Mapping[Any, Any]) -> dict[Any, Any]:
        self.fingerprint.append(list(items))
        return dict(zip(items, self._visit_sequence(items.values()), strict=True))

    def _copy_value(self, value: Any) -> Any:
        match value:
            case FunctionType():
                return self._copy_function(value)
            case TraceCache() | jax.Array() | Enum():
                return self._share_value(value)
            case np.ndarray() | pd.Series() | pd.DataFrame():
                self.fingerprint.append(_hash_array(value))
                return value.copy() if self._makes_copies else value
            case dict() | MappingProxyType() | list() | tuple() | set() | frozenset() | deque():
                return self._copy_container(value)
            case UserDict() | WeakKeyDictionary():
                return self._copy_container(value)
            case MethodType():
                return MethodType(self._visit_value(value.__func__), self._visit_value(value.__self__))
            case functools.partial():
                return functools.partial(
                    self._visit_value(value.func), *self._visit_value(value.args), **self._visit_value(value.keywords)
                )
            case ModuleType() if self._is_user_module(value.__name__):
                copy = ModuleType(value.__name__)
                vars(copy).update(vars(value))
                self._modules.append((value, copy, set()))
                return copy
            case type() if self._is_user_module(value.__module__):
                members = (member for name, member in vars(value).items() if name != "__slotnames__")
                return self._share_value(value, *value.__bases__, *members)
            case staticmethod() | classmethod() | property():
                return self._share_value(value, value.fget if isinstance(value, property) else value.__func__)
            case functools.cached_property():
                return self._share_value(value, value.func)
            case ModuleType() | type():
                return self._share_value(value)
            case _ if hasattr(type(value), "lower") and hasattr(value, "__wrapped__"):  # from `jax.jit`
                return self._visit_value(value.__wrapped__)
        return self._copy_object(value)

    def _copy_container(self, container: Any) -> Any:
        container_type, is_mapping = type(container), isinstance(container, Mapping)
        if len(container) > MAX_VISITED_LENGTH:
            with contextlib.suppress(ValueError):  # unless it holds more than plain data
                self.fingerprint.append(hashlib.sha256(marshal.dumps(container, 2)).digest())
                return deepcopy(container) if self._makes_copies else container
        keys, values = self._visit_sequence(container), self._visit_sequence(container.values() if is_mapping else ())
        if container_type in (dict, MappingProxyType):
            return container_type(dict(zip(keys, values, strict=True)))
        if container_type in (list, tuple, set, frozenset) or hasattr(container_type, "_make"):
            return getattr(container_type, "_make", container_type)(keys)
        return container

    def _copy_function(self, function: FunctionType) -> FunctionType:
        code, cells = function.__code__, function.__closure__ or ()
        is_user_code = self._is_user_module(function.__globals__.get("__name__"))
        namespace = (
            _select_names(function.__globals__, {"__name__", "__package__", "__spec__"})
            if is_user_code
            else function.__globals__
        )
        copy = FunctionType(code, namespace, function.__name__, None, tuple(CellType() for _ in cells))
        self._copies[id(function)] = copy
        self.fingerprint.append(code)
        if is_user_code:
            self._code_names |= _list_code_names(code)
            namespace |= self._visit_items(_select_names(function.__globals__, _list_code_names(code)))
        for cell, new_cell in zip(cells, copy.__closure__ or (), strict=True):
            if cell != CellType():  # an empty cell is a variable that has no value yet
                new_cell.cell_contents = self._visit_value(cell.cell_contents)
        copy.__defaults__ = self._visit_value(function.__defaults__)
        copy.__kwdefaults__ = self._visit_value(function.__kwdefaults__)
        vars(copy).update(self._visit_items(vars(function)))
        return copy

    def _copy_object(self, value: Any) -> Any:
        """Copy `value` by its attributes. Share it if it holds a resource or its state is not in its attributes."""
        value_type = self._visit_value(type(value))
        is_stdlib_type = value_type.__module__.partition(".")[0] in sys.stdlib_module_names
        if (is_stdlib_type and not value_type.__name__.endswith("Namespace")) or hasattr(value_type, "__del__"):
            return self._share_value(value)
        try:
            state: Any = object.__getstate__(value)
            copy = self._copies[id(value)] = (
                value_type() if value_type is SimpleNamespace else object.__new__(value_type)
            )
        except TypeError, LookupError:  # an extension type, or a `__getattr__` that looks up every name
            return self._share_value(value)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(copy).update(self._visit_items(attributes))
        for name, member in self._visit_items(slots).items():
            object.__setattr__(copy, name, member)
        return copy

    def _is_user_module(self, name: Any) -> bool:
        package = str(name).partition(".")[0]
        if package in ("jax", "jaxmle") or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(name), "__file__", None) or ""
        return package == self._package or not path.startswith(LIBRARY_DIRECTORIES)


def _hash_array(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        content = repr(array.tolist()).encode() if array.dtype.kind in "OT" else array.tobytes()
        return array.shape, array.dtype, hashlib.sha256(content).digest()
    columns = array.items() if isinstance(array, pd.DataFrame) else [(array.name, array)]
    return [(name, _hash_array(column.to_numpy())) for name, column in [(None, array.index), *columns]]


def _select_names(namespace: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}


@functools.lru_cache(maxsize=1024)
def _list_code_names(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that `code`, and the functions defined within it, name."""
    return frozenset(code.co_names).union(
        *(_list_code_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    )
