"""Encodes what processes send each other as JSON and raw arrays. Unlike unpickling, decoding runs no code that a peer names."""

import dataclasses
import datetime
import decimal
import enum
import json
import math
import sys
from typing import Any

import jax
import numpy as np

_LENGTH_BYTES = 8
_SEQUENCE_TYPES = {"list": list, "tuple": tuple}
# For each tag: the type, and the conversions to JSON and back. datetime precedes its base class date.
_SCALAR_TYPES: dict[str, tuple[type, Any, Any]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda duration: [duration.days, duration.seconds, duration.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "dtype": (np.dtype, lambda dtype: dtype.str, np.dtype),
}


def _is_record_type(cls: Any) -> bool:
    """Whether `cls` is one of jboost's own dataclasses, named tuples or enums."""
    return (
        isinstance(cls, type)
        and cls.__module__.startswith("jboost.")
        and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields") or issubclass(cls, enum.Enum))
    )


def _get_record_fields(record: Any) -> dict[str, Any]:
    if isinstance(record, enum.Enum):
        return {"value": record.value}
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


class MessageCodec:
    """Serves one exchange. A user's pytree node is rebuilt only if this process has encoded one of the same structure."""

    def __init__(self) -> None:
        self._node_structures: dict[str, Any] = {}

    def encode(self, value: Any) -> bytes:
        buffer = bytearray()
        header = json.dumps(self._encode_node(value, buffer)).encode()
        return len(header).to_bytes(_LENGTH_BYTES, "little") + header + buffer

    def decode(self, message: bytes) -> Any:
        """Bytes after the end of the message are ignored."""
        header_end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
        return self._decode_node(json.loads(message[_LENGTH_BYTES:header_end]), memoryview(message)[header_end:])

    def _encode_node(self, value: Any, buffer: bytearray) -> Any:
        """Return a JSON scalar, or a list that starts with a tag. The contents of arrays are appended to `buffer`."""

        def encode_all(items: Any) -> list[Any]:
            return [self._encode_node(item, buffer) for item in items]

        cls = type(value)
        if isinstance(value, np.generic):
            return ["numpy_scalar", self._encode_node(np.asarray(value), buffer)]
        if isinstance(value, np.ndarray | jax.Array):
            array = np.asarray(value)
            if array.dtype.hasobject:
                return ["object_array", array.shape, encode_all(array.ravel().tolist())]
            offset = len(buffer)
            buffer += array.tobytes()
            return ["array", array.shape, array.dtype.str, offset]
        if _is_record_type(cls):
            return ["record", cls.__module__, cls.__name__, self._encode_node(_get_record_fields(value), buffer)]
        if value is None or isinstance(value, int | float | str):
            return value
        if cls in _SEQUENCE_TYPES.values():
            return [cls.__name__, encode_all(value)]
        if cls is dict:
            return ["dict", encode_all(value.items())]
        for tag, (scalar_type, to_json, _) in _SCALAR_TYPES.items():
            if isinstance(value, scalar_type):
                return [tag, to_json(value)]
        children, structure = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
        if children and children[0] is value:
            raise TypeError(f"A {cls.__name__} cannot be sent to other processes. Convert it to a number or a string.")
        self._node_structures[str(structure)] = structure
        return ["pytree", str(structure), encode_all(children)]

    def _decode_node(self, node: Any, buffer: memoryview) -> Any:
        def decode_all(items: list[Any]) -> list[Any]:
            return [self._decode_node(item, buffer) for item in items]

        match node:
            case None | int() | float() | str():
                return node
            case ["numpy_scalar", array]:
                return self._decode_node(array, buffer)[()]
            case ["object_array", shape, items]:
                return np.fromiter(decode_all(items), object).reshape(shape)
            case ["array", shape, dtype, offset]:
                return np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape).copy()
            case ["record", module, name, fields] if _is_record_type(cls := getattr(sys.modules.get(module), name, None)):
                return cls(**self._decode_node(fields, buffer))  # type: ignore[misc]
            case ["dict", items]:
                return dict(decode_all(items))
            case ["pytree", key, children] if key in self._node_structures:
                return self._node_structures[key].unflatten(decode_all(children))
            case [tag, items] if tag in _SEQUENCE_TYPES:
                return _SEQUENCE_TYPES[tag](decode_all(items))
            case [tag, content] if tag in _SCALAR_TYPES:
                return _SCALAR_TYPES[tag][2](content)
        raise ValueError(f"Another process sent an unknown type: {str(node)[:100]}. Run the same program in every process.")
