"""This release's client against the last one's server, and the reverse.

The last release's .proto files stand in for it. If LAST_RELEASE names its `kiln` program, that is
run too.
"""

import asyncio
import json
import os
import socket
import struct
import subprocess
import sys
import threading

import grpclib.server
import pytest
from google.protobuf import descriptor_pb2, message_factory
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from harness import KILN, ROOT, scale_graph, wait_for, within
from ranks import Rank
from raw_grpc import Bytes
from test_protocol import TARGET, call, failure

COMMIT, ABI = "db674ce", 1
PROGRAM = os.environ.get("LAST_RELEASE")
needs_program = pytest.mark.skipif(not PROGRAM, reason="LAST_RELEASE is not set")

# A quotient travels in a field that the last release lacks.
NEW_GRAPH = {
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["n"]}],
    "nodes": [{"name": "y", "op": "reshape", "inputs": ["x"], "shape": [{"div": ["n", 2]}, 2]}],
    "outputs": ["y"],
}


def schema_in(folder):
    command = ["protoc", "-Iproto", "--include_imports", "-o/dev/stdout", "kiln/v1/compiler.proto"]
    return descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(command, cwd=folder))


@pytest.fixture(scope="module")
def old_schema():
    return schema_in(ROOT / "tests/compatibility" / COMMIT)


@pytest.fixture(scope="module")
def old(old_schema):
    classes = message_factory.GetMessages(old_schema.file)
    return lambda name: classes[f"kiln.v1.{name}"]


def promises_of(schema):
    """Each field, enum value and method, with all that decides its bytes."""

    def within(scope, messages, enums):
        for enum in enums:
            yield from ((scope, enum.name, value.name, value.number) for value in enum.value)
        for message in messages:
            name = f"{scope}.{message.name}"
            yield from (
                (name, f.name, f.number, f.type, f.type_name, f.label) for f in message.field
            )
            yield from within(name, message.nested_type, message.enum_type)

    for file in schema.file:
        yield from within(file.package, file.message_type, file.enum_type)
        yield from (str(method) for service in file.service for method in service.method)


def has_unknown_fields(message):
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return message.ByteSize() != size


class StandIn:
    """Has only the old calls, and refuses as the old server does: first a field, then the ABI."""

    def __init__(self, old):
        self.old = old

    def refusal(self, request):
        if has_unknown_fields(request):
            return Status.INVALID_ARGUMENT, "it has no such field"
        assert request.artifact_abi != ABI, "the releases share an ABI, so test that it is served"
        return Status.FAILED_PRECONDITION, f"this server makes ABI {ABI}"

    async def compile(self, stream):
        request = self.old("CompileRequest").FromString(await stream.recv_message())
        raise GRPCError(*self.refusal(request))

    async def compile_batch(self, stream):
        batch = self.old("CompileBatchRequest").FromString(await stream.recv_message())
        for index, (status, message) in enumerate(map(self.refusal, batch.requests)):
            result = {"index": index, "failure": {"code": status.value, "message": message}}
            await stream.send_message(self.old("CompileBatchResponse")(results=[result]))

    def __mapping__(self):
        return {
            f"/kiln.v1.Compiler/{name}": Handler(method, cardinality, bytes, bytes)
            for name, method, cardinality in (
                ("Compile", self.compile, Cardinality.UNARY_UNARY),
                ("CompileBatch", self.compile_batch, Cardinality.UNARY_STREAM),
            )
        }


@pytest.fixture(params=["stand-in", pytest.param("program", marks=needs_program)])
def old_server(request, cluster):
    if request.param == "program":
        yield cluster.serve(program=[PROGRAM]).address
        return
    path, done, service = cluster.folder / "old", threading.Event(), request.getfixturevalue("old")

    async def serve():
        await grpclib.server.Server([StandIn(service)], codec=Bytes()).start(path=str(path))
        await asyncio.to_thread(done.wait)

    threading.Thread(target=asyncio.run, args=[serve()]).start()
    wait_for(path.exists)
    yield f"unix:{path}"
    done.set()


def test_the_schema_only_grew(old_schema):
    assert set(promises_of(old_schema)) - set(promises_of(schema_in(ROOT))) == set()


@pytest.mark.parametrize(
    ("graphs", "cause"),
    [([2], "ABI 1"), ([NEW_GRAPH], "older release"), ([NEW_GRAPH, 2], "ABI 1")],
    ids=["old graph", "new graph", "batch"],
)
def test_our_sdk_falls_back_from_the_old_server_and_says_why(cluster, old_server, graphs, cause):
    rank = Rank(cluster, old_server, job=7, connect_timeout=0.1)
    assert max(kernel["fallbacks"] for kernel in rank.ask(*graphs).kernels()) == len(graphs)
    assert cause in rank.warnings()


def test_the_old_server_is_a_quick_miss_for_traces(cluster, old_server):
    script = "from kiln._trace_store import claim; print(claim('ab' * 32).trouble)"
    env = {"KILN_SERVER": old_server, "PYTHONPATH": str(ROOT / "build/python")}
    process = cluster.start([sys.executable, "-c", script], env | {"KILN_PROGRAM": str(KILN)})
    with within(4):
        assert process.communicate(timeout=30)[0] == "the server keeps no traces\n"


def test_our_client_passes_over_the_old_server(cluster, old_server):
    server, graph = cluster.serve(), cluster.folder / "new.json"
    graph.write_text(json.dumps(NEW_GRAPH))
    for _ in range(6):
        cluster.kiln("compile", graph, "--server", f"{old_server},{server.address}", "--job", 7)
    assert server.metric("kiln_requests_total") == 6


def test_our_server_understands_the_old_messages(cluster, old):
    server = cluster.serve()
    program = {"json": json.dumps(scale_graph(2)).encode()}
    request = old("CompileRequest")(program=program, target=TARGET)
    response = old("CompileResponse").FromString(call(server, "Compile", request)[0])
    assert response.fingerprint == server.fingerprint
    assert not has_unknown_fields(response)

    request.artifact_abi = ABI  # This is the status at which the old SDK falls back.
    status, message = failure(server, request)
    assert (status, f"ABI {ABI}" in message) == (Status.FAILED_PRECONDITION, True)
    batch = old("CompileBatchRequest")(requests=[request])
    (result,) = (
        old("CompileBatchResponse").FromString(call(server, "CompileBatch", batch)[0]).results
    )
    assert result.failure.code == Status.FAILED_PRECONDITION.value


@needs_program
def test_the_old_client_passes_over_our_server(cluster):
    ours, theirs = cluster.serve(), cluster.serve(program=[PROGRAM])
    command = [PROGRAM, "compile", cluster.graph(2), "--server", f"{ours.address},{theirs.address}"]
    assert [cluster.start(command).wait(30) for _ in range(6)] == [0] * 6


@needs_program
def test_the_old_sdk_falls_back_from_our_server_and_says_why(cluster):
    """We play the old Python package, to the child that holds its SDK."""
    graphs = [{"region": False, "examples": None, "bind": False}]
    header = {"abi": ABI, "verb": "compile", "graphs": graphs, "target": TARGET, "cache": True}
    parts = [json.dumps(header | {"server": cluster.serve().address}), json.dumps(scale_graph(2))]
    ours, theirs = socket.socketpair()
    agent = cluster.start([PROGRAM, "agent"], {"KILN_CONNECT_TIMEOUT": "0.1"}, stdin=theirs)
    with theirs, ours, ours.makefile("rb") as replies:
        ours.sendall(struct.pack("3I", 2, *map(len, parts)) + "".join(parts).encode())
        _, header_bytes, _ = struct.unpack("3I", replies.read(12))
        assert json.loads(replies.read(header_bytes))["fallbacks"] == 1
    assert f"ABI {ABI}" in agent.communicate(timeout=10)[1]
