"""Fingerprints of reward functions: equal in every process, and different after a change of code or data."""

import copyreg
import logging
import random
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from cutline.errors import CutlineError

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
# Their state differs between processes, and does not define a reward.
_VOLATILE_TYPES = (random.Random, np.random.Generator, np.random.RandomState, logging.Handler)

_initial_fingerprints: dict[str, str] = {}
"""Maps a function's fingerprint at the end of a run in this process to the one at its start."""


def compute_fingerprint(function: object) -> str:
    """Hash a callable's `reward_version` attribute, or else its code and the values that it uses."""
    version = getattr(function, "reward_version", None)
    try:
        fingerprint = _Hasher().hash_value(function if version is None else version).hex()[:16]
    except RecursionError:
        raise CutlineError(
            f"the reward {function!r:.80} refers to data that is nested too deeply to fingerprint. "
            "Set its attribute reward_version to a string, and change that whenever the reward changes."
        ) from None
    return _initial_fingerprints.get(fingerprint, fingerprint) if version is None else fingerprint


@contextmanager
def preserve_fingerprints(functions: Mapping[str, object]) -> Iterator[dict[str, str]]:
    """Yield the fingerprints by name. State that a function changes within the block does not alter them.

    Without this, a function with a cache or a counter could not resume in the process that was interrupted.
    """
    fingerprints = {name: compute_fingerprint(function) for name, function in functions.items()}
    try:
        yield fingerprints
    finally:
        for name, function in functions.items():
            with suppress(CutlineError):
                _initial_fingerprints[compute_fingerprint(function)] = fingerprints[name]


class _Hasher:
    """Hashes an object graph by content, without addresses, file names, line numbers or the order of sets."""

    def __init__(self) -> None:
        # Each entry keeps its object alive, so that no other object can take its id.
        self._digests: dict[int, tuple[object, bytes]] = {}

    def hash_value(self, value: Any) -> bytes:
        if type(value) in _SCALAR_TYPES:
            return sha256(ascii(value).encode()).digest()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            content = type(value).__name__.encode() + self._serialize_value(value)
            self._digests[id(value)] = value, sha256(content).digest()
        return self._digests[id(value)][1]

    def _serialize_value(self, value: Any) -> bytes:
        if type(value) in (list, tuple):
            return b"".join(map(self.hash_value, value))
        if isinstance(value, set | frozenset):
            return b"".join(sorted(map(self.hash_value, value)))
        if type(value) in (dict, MappingProxyType):
            return b"".join(sorted(map(self.hash_value, value.items())))
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense()
            if dense.is_quantized:
                dense = dense.dequantize()
            content = dense.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            return f"{dense.dtype}{dense.shape}".encode() + content
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}".encode() + value.tobytes()
        return self.hash_value(_get_components(value))


def _get_components(value: Any) -> object:
    """Return the values that determine how `value` behaves."""
    if isinstance(value, FunctionType):
        return _get_function_components(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type):
        return _get_class_components(value)
    if isinstance(value, property):
        return value.fget
    if isinstance(value, _VOLATILE_TYPES):
        return None
    return type(value), _get_state(value)


def _get_function_components(function: FunctionType) -> object:
    names = sorted(set(_find_names(function.__code__)))
    variables = {}
    if not _is_installed(function.__code__.co_filename):
        variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
        variables.pop("__file__", None)
        variables.pop("__name__", None)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    attributes = list(_find_module_attributes(variables.values(), names, set()))
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, defaults, vars(function), variables, attributes


def _find_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_names(constant)


def _find_module_attributes(
    values: Iterable[object], names: list[str], visited: set[str]
) -> Iterator[object]:
    """Yield the attributes with these `names` of the user's own modules among `values`, recursively."""
    for module in values:
        if isinstance(module, ModuleType) and _is_user_module(module) and module.__name__ not in visited:
            visited.add(module.__name__)
            attributes = [vars(module)[name] for name in names if name in vars(module)]
            yield from attributes
            yield from _find_module_attributes(attributes, names, visited)


def _get_class_components(cls: type) -> object:
    module = sys.modules.get(cls.__module__)
    if module is not None and not _is_user_module(module):
        return cls.__module__, cls.__qualname__
    # The interpreter keeps its own records, such as __module__ and __slotnames__, under dunder names.
    members = {
        name: value for name, value in vars(cls).items() if callable(value) or not name.startswith("__")
    }
    return cls.__bases__, members


def _get_state(value: Any) -> object:
    """Return what `copy.copy` would rebuild `value` from, or its attributes if it cannot be copied."""
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")  # Set by functools.cache, for example.
    if wrapped is not None:
        return wrapped
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # Locks, files and clients raise any kind of error.
        return getattr(value, "__dict__", None)
    if isinstance(reduction, str):
        return reduction
    list_items, dict_items = (*reduction, None, None, None)[3:5]
    return reduction[:3], list(list_items or ()), dict(dict_items or ())


def _is_user_module(module: ModuleType) -> bool:
    if file := vars(module).get("__file__"):
        return not _is_installed(file)
    search_paths = list(vars(module).get("__path__", ()))  # A namespace package has these, and no file.
    return module.__name__ == "__main__" or not all(map(_is_installed, search_paths))


@cache
def _is_installed(file: str) -> bool:
    """Whether `file` belongs to the standard library, an installed package or Cutline."""
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    roots.append(str(Path(__file__).parents[1]))
    return file.startswith("<frozen ") or any(Path(file).is_relative_to(root) for root in roots)
