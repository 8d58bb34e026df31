"""Hashing of arbitrary Python objects by value, for the classes and objects that a trial receives from the caller."""

import hashlib
import os
from enum import Enum
from functools import _lru_cache_wrapper, cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from hwctl.core.support.file_access import get_module_key
from hwctl.core.support.user_modules import get_defining_namespace

_SCALAR_TYPES = (type(None), type(...), bool, int, float, complex, str, bytes)
_GENERATED_ATTRIBUTES = ("_abc_impl", "__annotate__", "__annotate_func__")
_PICKLE_PROTOCOL = 4


class ValueHasher:
    """A hasher whose digests are equal for equal values, also in different processes.

    The user's classes and functions are hashed by their loaded code and the globals that the code uses, because their
    files may have changed after the import. Installed ones are hashed by name, default arguments and closure.

    Args:
        ignore_absolute_paths: Whether all absolute paths hash to the same value, so that a copy of the code in another
            directory has the same digest.
        ignore_inaccessible_state: Whether an object that cannot be pickled is hashed by its type alone. If false,
            `compute_digest` returns None for a value that contains such an object.
    """

    def __init__(self, ignore_absolute_paths: bool = False, ignore_inaccessible_state: bool = False) -> None:
        self.user_definitions: list[Any] = []
        """The user's classes, functions and modules that the hashed values refer to."""
        self._ignore_absolute_paths = ignore_absolute_paths
        self._ignore_inaccessible_state = ignore_inaccessible_state
        self._digests_by_id: dict[int, tuple[Any, str]] = {}
        """The (object, digest) pair of each visited object, by id. Holding the object prevents the reuse of its id."""

    def compute_digest(self, value: Any) -> str | None:
        """Return the digest of `value`, or None if it contains an object whose state is inaccessible."""
        try:
            return self._hash_value(value)
        except Exception:  # The pickling methods of arbitrary objects raise arbitrary errors.
            return None

    def _hash_value(self, value: Any) -> str:
        if self._ignore_absolute_paths and isinstance(value, str | os.PathLike) and os.path.isabs(value):  # noqa: PTH117
            return "path"
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if id(value) not in self._digests_by_id:
            self._digests_by_id[id(value)] = (value, "cycle")
            part_digests = [self._hash_value(part) for part in self._list_parts(value)]
            if isinstance(value, set | frozenset):
                part_digests.sort()
            digest = hashlib.sha256(repr((type(value).__name__, part_digests)).encode()).hexdigest()
            self._digests_by_id[id(value)] = (value, digest)
        return self._digests_by_id[id(value)][1]

    def _list_parts(self, value: Any) -> list[Any]:
        """Return the components from which `value` is hashed, such as a list's items or an object's pickled state."""
        if type(value) in (list, tuple, set, frozenset):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return [part for item in value.items() for part in item]
        if isinstance(value, type | FunctionType | ModuleType):
            return self._list_definition_parts(value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, staticmethod | classmethod | _lru_cache_wrapper):
            return [value.__wrapped__]
        if type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__"):
            # The pickled form of a compiled function contains a random identifier.
            return [value.__wrapped__, getattr(value, "targetoptions", None)]
        if isinstance(value, Enum):
            return [type(value), value.name, value.value]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        if hasattr(value, "tolist"):  # The pickled form of a tensor contains its address.
            return [type(value), value.tolist()]
        if isinstance(value, np.ufunc):
            return [value.__name__]
        if isinstance(value, BuiltinFunctionType):
            return [value.__qualname__, value.__self__]
        try:
            reduce_result = value.__reduce_ex__(_PICKLE_PROTOCOL)
        except Exception:
            if self._ignore_inaccessible_state:
                return []
            raise
        if isinstance(reduce_result, str):
            return [type(value), reduce_result]
        return [*reduce_result[:3], *(list(items or ()) for items in reduce_result[3:5])]

    def _list_definition_parts(self, definition: Any) -> list[Any]:
        namespace = get_defining_namespace(definition)
        parts: list[Any] = [getattr(definition, "__qualname__", "")]
        if isinstance(definition, FunctionType):
            parts += [definition.__defaults__, definition.__kwdefaults__]
            parts += [cell.cell_contents for cell in definition.__closure__ or ()]
        if get_module_key(namespace) is None and not is_defined_in_main(definition):
            return [namespace.get("__name__"), *parts]
        self.user_definitions.append(definition)
        if isinstance(definition, FunctionType):
            global_names = sorted(_collect_names(definition.__code__) & namespace.keys())
            return [
                *parts,
                definition.__code__,
                {name: namespace[name] for name in global_names if not name.startswith("__")},
            ]
        attributes = {
            name: attribute
            for name, attribute in sorted(vars(definition).items())
            if name not in _GENERATED_ATTRIBUTES and (not name.startswith("__") or isinstance(attribute, FunctionType))
        }
        return [*parts, getattr(definition, "__bases__", ()), attributes]


def is_defined_in_main(definition: Any) -> bool:
    """Return whether `definition` is defined in `__main__` (a script or notebook), whose code is pickled by value."""
    return getattr(definition, "__module__", None) == "__main__"


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in the functions that it defines."""
    nested_code_objects = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested_code_objects))
