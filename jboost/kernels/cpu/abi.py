"""Byte offsets in the structs of XLA's `xla/ffi/api/c_api.h`, on a 64-bit machine.

Each name is a struct and one of its fields. A test compares them with the installed header.
"""

CallFrame__extension_start = 8
CallFrame__api = 16
CallFrame__ctx = 24
CallFrame__stage = 32
CallFrame__args = 40
CallFrame__rets = 80
CallFrame__attrs = 120
Args__args = 32
Rets__rets = 32
Attrs__attrs = 40
Scalar__value = 8
Buffer__data = 24
Buffer__rank = 32
Buffer__dims = 40
Metadata_Extension__metadata = 24
Metadata__api_version = 8
Api_Version__major_version = 16
Api_Version__minor_version = 20
Api__XLA_FFI_Error_Create = 48
Api__XLA_FFI_Stream_Get = 80
Api__XLA_FFI_ThreadPool_Schedule = 136
Api__XLA_FFI_DeviceOrdinal_Get = 184
Error_Create_Args__errc = 24
Stream_Get_Args__stream = 24
DeviceOrdinal_Get_Args__device_ordinal = 24
ThreadPool_Schedule_Args__ctx = 16
ThreadPool_Schedule_Args__task = 24
ThreadPool_Schedule_Args__data = 32

EXTENSION_TYPE = 8  # in the struct that starts every extension; its name varies with the version
SCHEDULE_ARGS_SIZE = 40
TWO_WORD_ARGS_SIZE = 32  # of the three structs above that end at offset 24
INTERNAL_ERROR = 13
METADATA_EXTENSION = 1
EXECUTE_STAGE = 3
API_VERSION = (0, 1)  # the oldest that has all of the above
