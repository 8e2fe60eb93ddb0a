"""gRPC reflection, asked as ghz and grpcurl ask it."""

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from tests.running import PATIENCE

SERVICE, PROTO = "stopline.v1.GenerationService", "stopline/v1/generation.proto"
SYMBOLS = {
    SERVICE: PROTO,
    f"{SERVICE}.Generate": PROTO,
    f"{SERVICE}.Tokenize": PROTO,
    ".stopline.v1.Start": PROTO,
    "stopline.v1.Start.prompt": PROTO,
    "stopline.v1.Start.input": PROTO,
    "stopline.v1.Sampling.LogitBiasEntry.key": PROTO,
    "stopline.v1.FinishReason": PROTO,
    "stopline.v1.FINISH_REASON_EOS": PROTO,
    "stopline.v1.FinishReason.FINISH_REASON_EOS": PROTO,
    "grpc.health.v1.Health.Check": "grpc_health/v1/health.proto",
    "grpc.health.v1.HealthCheckResponse.SERVING": "grpc_health/v1/health.proto",
    "grpc.reflection.v1.ServerReflection.ServerReflectionInfo": "grpc/reflection/v1/reflection.proto",
}


@pytest.fixture(params=["v1", "v1alpha"])
def ask(request, talker):
    method = talker.channel.stream_stream(
        f"/grpc.reflection.{request.param}.ServerReflection/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    return lambda **question: next(method(iter([ServerReflectionRequest(**question)]), timeout=PATIENCE))


def file_in(reply):
    return FileDescriptorProto.FromString(b"".join(reply.file_descriptor_response.file_descriptor_proto))


def test_every_kind_of_symbol_is_found(ask):
    assert {symbol: file_in(ask(file_containing_symbol=symbol)).name for symbol in SYMBOLS} == SYMBOLS


def test_each_listed_service_is_described_by_symbol_and_by_file(ask):
    listed = {service.name for service in ask(list_services="").list_services_response.service}
    versions = {f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha")}
    assert listed == {SERVICE, "grpc.health.v1.Health", *versions}
    for name in listed:
        file = file_in(ask(file_containing_symbol=name))
        assert f"{file.package}.{file.service[0].name}" == name
        assert file_in(ask(file_by_filename=file.name)) == file


def test_what_does_not_exist_is_not_found(ask):
    for symbol in ("", "stopline.v1", f"{SERVICE}.Absent", "stopline.v1.Start.absent"):
        assert ask(file_containing_symbol=symbol).error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]
