"""The types of kernel parameters. Each is a pointer to global memory, annotated with the dtype of its elements."""

from typing import Annotated, Any

UInt8Pointer = Annotated[Any, "uint8"]
Int32Pointer = Annotated[Any, "int32"]
UInt32Pointer = Annotated[Any, "uint32"]
Int64Pointer = Annotated[Any, "int64"]
Float32Pointer = Annotated[Any, "float32"]
Float64Pointer = Annotated[Any, "float64"]
