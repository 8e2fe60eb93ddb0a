"""gRPC server reflection, in v1 and v1alpha, for every kind of symbol.

grpcio-reflection answers the questions, but it has two gaps. It serves v1alpha only. And it asks Python's descriptor
pool for a symbol's file, which the pool does not know for a method: the very name that ghz asks for.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection, reflection_pb2


def reflection_handlers(files: Iterable[Any]) -> list[grpc.GenericRpcHandler]:
    """Handlers that describe the services in these file descriptors, and reflection itself."""
    own = [_reflection_file(version) for version in ("v1", "v1alpha")]
    protos = [*(FileDescriptorProto.FromString(file.serialized_pb) for file in files), *own]
    pool: Any = _Pool(protos)
    servicer = reflection.aio.ReflectionServicer([name for proto in protos for name in _services(proto)], pool)
    method: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    names = (name for proto in own for name in _services(proto))
    return [grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": method}) for name in names]


class _Pool:
    """A descriptor pool of these files alone, which finds the file of any name that they declare."""

    def __init__(self, protos: Iterable[FileDescriptorProto]) -> None:
        self._pool = DescriptorPool()
        self._files: dict[str, FileDescriptor] = {}
        for proto in protos:
            file = self._pool.AddSerializedFile(proto.SerializeToString())
            self._files |= dict.fromkeys(_symbols(proto), file)

    def FindFileContainingSymbol(self, symbol: str) -> FileDescriptor:
        # Descriptors spell a type's name with a dot before it, and some clients pass that on.
        return self._files[symbol.removeprefix(".")]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)


def _reflection_file(version: str) -> FileDescriptorProto:
    """The two versions have the same messages, under another package's name."""
    proto = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    old, proto.package = proto.package, f"grpc.reflection.{version}"
    proto.name = f"grpc/reflection/{version}/reflection.proto"
    proto.ClearField("options")
    for message in proto.message_type:
        for field in message.field:
            if field.type_name:
                field.type_name = field.type_name.replace(old, proto.package)
    for method in proto.service[0].method:
        method.input_type = method.input_type.replace(old, proto.package)
        method.output_type = method.output_type.replace(old, proto.package)
    return proto


def _services(proto: FileDescriptorProto) -> list[str]:
    return [f"{proto.package}.{service.name}" for service in proto.service]


def _symbols(proto: FileDescriptorProto) -> Iterator[str]:
    for name, service in zip(_services(proto), proto.service, strict=True):
        yield name
        yield from (f"{name}.{method.name}" for method in service.method)
    yield from _declared(proto.package, proto, proto.message_type)


def _declared(
    scope: str, parent: FileDescriptorProto | DescriptorProto, messages: Iterable[DescriptorProto]
) -> Iterator[str]:
    yield from (f"{scope}.{extension.name}" for extension in parent.extension)
    for enum in parent.enum_type:
        yield f"{scope}.{enum.name}"
        # To protoc, a value's name is beside its enum's. To grpcurl, it is within it.
        yield from (f"{outer}.{value.name}" for value in enum.value for outer in (scope, f"{scope}.{enum.name}"))
    for message in messages:
        yield (name := f"{scope}.{message.name}")
        yield from (f"{name}.{field.name}" for field in message.field)
        yield from (f"{name}.{oneof.name}" for oneof in message.oneof_decl)
        yield from _declared(name, message, message.nested_type)
