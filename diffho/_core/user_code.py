"""Detecting user code, whose result may depend on globals and other state outside its arguments."""

import dataclasses
import enum
import functools
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_PACKAGES = ("diffho", "builtins", "equinox", "jax", "numpy")
_DATA_TYPES = (type(None), bool, int, float, complex, str, bytes)


def _is_library_definition(definition: type | FunctionType) -> bool:
    """Whether a class or function is the library object that its qualified name refers to.

    The name alone is not sufficient: `functools.wraps` copies it to user functions.
    """
    if definition in (*_DATA_TYPES, FunctionType):
        return True
    module_name = definition.__module__ or ""
    if module_name.partition(".")[0] not in _LIBRARY_PACKAGES:
        return False
    if isinstance(definition, FunctionType) and not _is_package_file(
        definition.__code__.co_filename
    ):
        return False
    named: Any = sys.modules.get(module_name)
    for name in definition.__qualname__.split("."):
        named = getattr(named, name, None)
    return named is definition or getattr(named, "__wrapped__", None) is definition


@functools.cache
def _is_package_file(filename: str) -> bool:
    return Path(filename).is_relative_to(_PACKAGE_DIRECTORY)


def contains_user_code(value: Any) -> bool:
    """Whether a static value or tree structure holds anything but data and library definitions."""
    if type(value) in _DATA_TYPES or isinstance(value, np.dtype | np.generic | Mesh):
        return False
    if isinstance(value, jax.tree_util.PyTreeDef):
        return contains_user_code((value.node_data(), value.children()))
    if isinstance(value, type | FunctionType):
        return not _is_library_definition(value)
    if type(value) not in (tuple, list) and not _is_library_definition(type(value)):
        return True
    if isinstance(value, tuple | list | frozenset):
        return any(map(contains_user_code, value))
    if dataclasses.is_dataclass(value):
        return contains_user_code([getattr(value, x.name) for x in dataclasses.fields(value)])
    return not (isinstance(value, enum.Enum) or is_equinox_marker(value))


def is_equinox_marker(value: object) -> bool:
    """Whether `value` is the sentinel that Equinox stores for an unset static field."""
    return type(value).__module__.startswith("equinox.") and not callable(value)
