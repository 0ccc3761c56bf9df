"""The C structures of XLA's foreign function interface."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p

VERSION = (0, 3)
INTERNAL_ERROR = 13
METADATA_EXTENSION = 1
_HEAD = (("struct_size", c_size_t), ("extension", c_void_p))


# The structures of xla/ffi/api/c_api.h, each as far as its last field that is used.
class Version(ctypes.Structure):
    _fields_ = (*_HEAD, ("major", c_int), ("minor", c_int))


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", Version))


class Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(Metadata)),
    )


class Buffer(ctypes.Structure):
    _fields_ = (*_HEAD, ("type", c_int), ("data", c_size_t))


class Buffers(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", c_void_p),
        ("items", POINTER(POINTER(Buffer))),
    )


class Scalar(ctypes.Structure):
    _fields_ = (("type", c_int), ("value", POINTER(c_int64)))


class Text(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


class Attributes(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("items", POINTER(c_void_p)),
    )


class StreamQuery(ctypes.Structure):
    _fields_ = (*_HEAD, ("context", c_void_p), ("answer", c_size_t))


class DeviceQuery(ctypes.Structure):
    _fields_ = (*_HEAD, ("context", c_void_p), ("answer", c_int))


class NewError(ctypes.Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("code", c_int))


_Call = ctypes.CFUNCTYPE(c_void_p, c_void_p)


class Api(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("version", Version),
        ("internal", c_void_p),
        ("create_error", _Call),
        ("unused", c_void_p * 3),
        ("get_stream", _Call),
        ("also_unused", c_void_p * 12),
        ("get_device", _Call),
    )


class Frame(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("extension", POINTER(Extension)),
        ("api", POINTER(Api)),
        ("context", c_void_p),
        ("stage", c_int),
        ("operands", Buffers),
        ("results", Buffers),
        ("attributes", Attributes),
    )
