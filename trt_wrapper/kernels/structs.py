"""A kernel's arguments: a dataclass here, and a C structure with the same name and fields there.

A field is an `int`, a `float`, another such dataclass, or a tensor, which stands for its address. None is null.
"""

import ctypes
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_type_hints

from torch import Tensor


@cache
def c_type(kind: Any) -> Any:
    """The ctypes type of a field's annotation."""
    if isinstance(kind, type) and is_dataclass(kind):
        members = [(name, c_type(annotation)) for name, annotation in get_type_hints(kind).items()]
        return type(kind.__name__, (ctypes.Structure,), {"_fields_": members})
    return {int: ctypes.c_int, float: ctypes.c_float}.get(kind, ctypes.c_void_p)


def to_c(value: Any) -> Any:
    """The value as ctypes takes it."""
    if isinstance(value, Tensor):
        return value.data_ptr()
    if value is None or isinstance(value, int | float):
        return value
    structure = c_type(value.__class__)
    return structure(*(to_c(getattr(value, name)) for name, _ in structure._fields_))


def layout_checks(kind: type) -> Iterator[str]:
    """Lines of C++ that compile only if the structure has this dataclass's size, offsets and types."""
    name = kind.__name__
    structure = c_type(kind)
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(structure)}, "{name} has another size in Python");'
    for field, annotation in get_type_hints(kind).items():
        offset = getattr(structure, field).offset
        code = {ctypes.c_int: "i", ctypes.c_float: "f", ctypes.c_void_p: "p"}.get(c_type(annotation), "s")
        yield (
            f"static_assert(OFFSET_OF({name}, {field}) == {offset} && "
            f"KIND_OF<decltype({name}::{field})> == '{code}', \"{name}.{field} differs in Python\");"
        )
        if isinstance(annotation, type) and is_dataclass(annotation):
            yield from layout_checks(annotation)
