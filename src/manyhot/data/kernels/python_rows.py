"""Copy the values of Python dicts into cells, through CPython's C interface.

In Python, this loop would take twice as long as all the rest of scoring a request. Objects are
passed by address, and the caller keeps them alive.
"""

import numpy as np
from numba import types

from manyhot.arrays import Array
from manyhot.data.kernels.values import write_integer
from manyhot.data.kernels.words import PADDING
from manyhot.kernels.compiler.jit import inline, kernel_holding_gil

_OBJECT = types.intp
_tuple_item = types.ExternalFunction("PyTuple_GetItem", _OBJECT(_OBJECT, types.intp))
_dict_item = types.ExternalFunction("PyDict_GetItemWithError", _OBJECT(_OBJECT, _OBJECT))
_new_type = types.ExternalFunction("PyObject_Type", _OBJECT(_OBJECT))
_new_result = types.ExternalFunction("PyObject_CallOneArg", _OBJECT(_OBJECT, _OBJECT))
_utf8 = types.ExternalFunction("PyUnicode_AsUTF8AndSize", types.intp(_OBJECT, types.uintp))
_int64 = types.ExternalFunction("PyLong_AsLongLongAndOverflow", types.int64(_OBJECT, types.uintp))
_release = types.ExternalFunction("Py_DecRef", types.void(_OBJECT))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())
_copy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.intp, types.intp))

# The first entries of `objects`. Each column's key and speller follow.
KNOWN_OBJECTS = (dict, str, int, None)
_DICT, _STR, _INT, _NONE, _COLUMNS = range(5)


@inline
def _type_of(value: int) -> int:
    kind: int = _new_type(value)
    _release(kind)
    return kind


@inline
def _write_text(value: int, text: Array, at: int, number: Array) -> int:
    content = _utf8(value, number.ctypes.data)
    if content == 0 or at + number[0] > len(text) - PADDING:
        return -1
    _copy(text.ctypes.data + np.uintp(at), content, number[0])
    return int(at + number[0])


@inline
def _write_value(
    value: int, speller: int, objects: Array, text: Array, at: int, number: Array
) -> int:
    """Returns the end of the text, or -1."""
    kind = _type_of(value)
    if kind == objects[_STR]:
        return _write_text(value, text, at, number)
    if value == objects[_NONE]:
        return at
    if kind == objects[_INT] and at < len(text) - 2 * PADDING:
        number[0] = 0
        integer = _int64(value, number.ctypes.data)
        if number[0] == 0:
            return write_integer(integer, text, at)
    spelled = _new_result(speller, value)
    if spelled == 0:
        return -1
    at = _write_text(spelled, text, at, number)
    _release(spelled)
    return at


@kernel_holding_gil
def copy_cells(
    rows: int, count: int, objects: Array, text: Array, spans: Array, number: Array
) -> bool:
    """`rows` is a tuple of `count` dicts. `speller(value)` gives the text of an unusual value.

    Returns False if a key is missing, a value cannot be spelled, or the text does not fit.
    """
    at = 0
    for place in range(count):
        row = _tuple_item(rows, place)
        if _type_of(row) != objects[_DICT]:
            return False
        for column in range(spans.shape[1]):
            key, speller = objects[_COLUMNS + 2 * column], objects[_COLUMNS + 2 * column + 1]
            spans[place, column, 0], value = at, _dict_item(row, key)
            at = _write_value(value, speller, objects, text, at, number) if value else -1
            if at < 0:
                _clear_error()
                return False
            spans[place, column, 1] = at
    return True
