"""The service as a client in another language sees it, with only the .proto files."""

import asyncio
import hashlib
import json
import os
import resource
import signal
import subprocess
import threading

import grpclib.server
import pytest
from google.protobuf import descriptor_pb2, message_factory
from grpclib.client import Channel
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from harness import KILN, ROOT, SANITIZED, memory_mib, scale_graph, wait_for, within
from raw_grpc import Bytes

TARGET = "host:x86-64"


@pytest.fixture(scope="module")
def v1():
    """Gives a message's class from its name."""
    command = ["protoc", "-Iproto", "--include_imports", "-o/dev/stdout", "kiln/v1/compiler.proto"]
    files = descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(command, cwd=ROOT))
    classes = message_factory.GetMessages(files.file)
    return lambda name: classes[f"kiln.v1.{name}"]


def call(server, method, request, service="kiln.v1.Compiler"):
    """The bytes of each reply."""

    async def exchange():
        async with Channel(path=server.address.removeprefix("unix:"), codec=Bytes()) as channel:
            name = f"/{service}/{method}"
            async with channel.request(name, Cardinality.UNARY_STREAM, bytes, bytes) as stream:
                await stream.send_message(request, end=True)
                return [reply async for reply in stream]

    return asyncio.run(asyncio.wait_for(exchange(), 30))


def failure(server, request, method="Compile"):
    with pytest.raises(GRPCError) as caught:
        call(server, method, request)
    return caught.value.status, caught.value.message


def field(number, payload):
    """A length-delimited field, for messages that no library would write."""
    length, prefix = len(payload), bytearray([number << 3 | 2])
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return bytes([*prefix, length]) + payload


def request_for(v1, graph, **fields):
    program = {"json": json.dumps(graph).encode()}
    return v1("CompileRequest")(program=program, **{"target": TARGET} | fields)


def compile_one(server, v1, request):
    return v1("CompileResponse").FromString(call(server, "Compile", request)[0])


def test_a_wire_graph_and_its_json_share_a_key(cluster, v1):
    server = cluster.serve()
    extent = {"terms": [{"coefficient": 1, "symbols": [0]}]}
    blob = bytes.fromhex("0c000000010000000000000000000040")
    graph = {
        "symbols": ["rows"],
        "inputs": [{"type": {"dtype": "DTYPE_F32", "shape": [extent]}}],
        "nodes": [{"tag": "MulScalar", "operands": [0], "blob": blob}],
        "outputs": [1],
    }
    wire = compile_one(server, v1, v1("CompileRequest")(program={"graph": graph}, target=TARGET))
    plain = compile_one(server, v1, request_for(v1, scale_graph(2)))
    assert (wire.origin, plain.origin, wire.key) == (0, 2, plain.key)
    assert hashlib.sha256(wire.artifact).digest() == wire.artifact_sha256
    assert wire.fingerprint == server.fingerprint

    strided = {"input_strides": [{"extents": [{"constant": 2}]}]}
    assert compile_one(server, v1, request_for(v1, scale_graph(2), options=strided)).key != wire.key


def test_a_batch_streams_results_and_errors(cluster, v1):
    server = cluster.serve()
    graphs = [scale_graph(2 + i % 5) for i in range(700)]
    graphs[300] = {"inputs": [], "nodes": [{"name": "y", "op": "nope"}], "outputs": ["y"]}
    batch = v1("CompileBatchRequest")(requests=[request_for(v1, graph) for graph in graphs])
    replies = map(v1("CompileBatchResponse").FromString, call(server, "CompileBatch", batch))
    results = [result for reply in replies for result in reply.results]
    assert sorted(result.index for result in results) == list(range(700))
    (failed,) = (result for result in results if result.HasField("failure"))
    assert (failed.index, failed.failure.code) == (300, Status.INVALID_ARGUMENT.value)
    assert server.metric("kiln_compiles_total") == 5
    assert call(server, "CompileBatch", b"") == []


def test_a_batch_sends_a_hit_while_a_compile_is_under_way(cluster):
    server = cluster.serve()
    cluster.launch(server, 3).check()
    worker = server.freeze_worker()
    graphs = [cluster.graph(2), cluster.graph(3)]
    batch = cluster.start([KILN, "compile", *graphs, "--server", server.address])
    assert batch.stdout.readline().split()[1] == "memory"
    os.kill(worker, signal.SIGCONT)
    assert batch.stdout.readline().split()[1] == "compiled"


def test_ops_health_and_reflection(cluster, v1):
    server = cluster.serve()
    ops = v1("ListOpsResponse").FromString(call(server, "ListOps", b"")[0]).ops
    assert (len(ops), sum(bool(op.tag) for op in ops)) == (118, 80)
    serving = call(server, "Check", field(1, b"kiln.v1.Compiler"), "grpc.health.v1.Health")
    assert serving == [b"\x08\x01"]
    reflection = "grpc.reflection.v1.ServerReflection"
    assert b"kiln.v1.Compiler" in call(server, "ServerReflectionInfo", field(7, b""), reflection)[0]


def test_statuses_name_their_cause(cluster, v1):
    server, graph = cluster.serve(), scale_graph(2)
    unknown_option = request_for(v1, graph).SerializeToString() + field(3, field(9, b"fast"))
    for request, status, cause in (
        (request_for(v1, graph, target="riscv"), Status.INVALID_ARGUMENT, "unknown target"),
        (request_for(v1, graph, target="cuda"), Status.INVALID_ARGUMENT, "in full"),
        (request_for(v1, graph | {"outputs": ["z"]}), Status.INVALID_ARGUMENT, "z"),
        (unknown_option, Status.INVALID_ARGUMENT, "CompileOptions has no field 9"),
        (b"\x0a\xff", Status.INVALID_ARGUMENT, "well-formed"),
        (request_for(v1, graph, artifact_abi=999), Status.FAILED_PRECONDITION, "999"),
        (
            request_for(v1, graph, options={"fingerprint": "kiln-0"}),
            Status.FAILED_PRECONDITION,
            server.fingerprint,
        ),
    ):
        got, message = failure(server, request)
        assert got == status
        assert cause in message


@pytest.mark.skipif(SANITIZED, reason="it measures time and memory")
def test_input_past_each_limit_is_refused_at_once_in_little_memory(cluster, v1):
    server = cluster.serve()
    idle = memory_mib(server.process.pid, "VmHWM")
    cap = int(memory_mib(server.process.pid, "VmData") + 1024) << 20
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))

    def with_graph(graph):
        return field(1, field(1, graph)) + field(2, TARGET.encode())

    def with_json(text):
        return field(1, field(3, text)) + field(2, TARGET.encode())

    nodes = [{"name": f"v{i}", "op": "neg", "inputs": ["x"]} for i in range(100_001)]
    wide_node = field(3, field(6, field(13, field(2, b"") * 100_000)))
    high_rank = [{"name": "x", "dtype": "f32", "shape": [1] * 9}]
    too_large = [{"name": "x", "dtype": "f32", "shape": [2**24, 2**24]}]
    for method, request, cause in (
        ("Compile", with_graph(field(3, b"") * 8_000_000), "100000"),
        ("Compile", with_graph(wide_node * 80), "fields"),
        ("Explain", with_graph(field(3, b"") * 100_001), "100000"),
        ("CompileBatch", field(1, b"") * 8_000_000, "100000"),
        ("Compile", request_for(v1, scale_graph(2) | {"nodes": nodes}), "100"),
        ("Compile", request_for(v1, scale_graph(2) | {"inputs": high_rank}), "rank"),
        ("Compile", request_for(v1, scale_graph(2) | {"inputs": too_large}), "48"),
        ("Compile", with_json(b"[" * 16_000_000), ""),
        ("Compile", with_json(b'{"nodes":[' + b"{}," * 5_000_000 + b"{}]}"), "100000"),
    ):
        with within(1):
            status, message = failure(server, request, method)
        assert status == Status.INVALID_ARGUMENT
        assert cause in message
    with within(1):
        assert failure(server, with_json(b" " * (17 << 20)))[0] == Status.RESOURCE_EXHAUSTED
    assert memory_mib(server.process.pid, "VmHWM") < idle + 400
    cluster.launch(server, 2).check()


def test_a_client_loads_no_artifact_that_fails_its_digest(cluster, v1):
    response = compile_one(cluster.serve(), v1, request_for(v1, scale_graph(2)))
    response.artifact = response.artifact[:-1] + bytes([response.artifact[-1] ^ 1])
    path, done = cluster.folder / "faulty", threading.Event()

    class Faulty:
        async def compile(self, stream):
            await stream.send_message(response)

        def __mapping__(self):
            handler = Handler(self.compile, Cardinality.UNARY_UNARY, bytes, bytes)
            return {"/kiln.v1.Compiler/Compile": handler}

    async def serve():
        await grpclib.server.Server([Faulty()], codec=Bytes()).start(path=str(path))
        await asyncio.to_thread(done.wait, 20)

    threading.Thread(target=asyncio.run, args=[serve()]).start()
    wait_for(path.exists)
    error = cluster.launch(None, 2, "--server", f"unix:{path}", "--connect-timeout", 0.2).failure()
    done.set()
    assert "damaged" in error


def put_request(v1, key, trace):
    return v1("PutTraceRequest")(key=key, trace=trace, trace_sha256=hashlib.sha256(trace).digest())


def test_a_thousand_waiters_for_a_trace_take_no_threads_and_hold_up_no_compile(cluster, v1):
    server, key = cluster.serve(), "ab" * 32
    states = v1("ClaimTraceResponse")

    async def ask(channel, method, request):
        name = f"/kiln.v1.Compiler/{method}"
        async with channel.request(name, Cardinality.UNARY_UNARY, bytes, bytes) as stream:
            await stream.send_message(request, end=True)
            return v1(f"{method}Response").FromString(await stream.recv_message())

    async def claim(channel, claimant, renews=False):
        request = v1("ClaimTraceRequest")(key=key, claimant=claimant, renews=renews)
        while (answer := await ask(channel, "ClaimTrace", request)).state == states.STATE_ASK_AGAIN:
            request.round = answer.round
        return answer

    async def job():
        path = server.address.removeprefix("unix:")
        own, *others = channels = [Channel(path=path, codec=Bytes()) for _ in range(9)]
        assert (await claim(own, "holder")).state == states.STATE_LEASED
        renewal = asyncio.create_task(claim(own, "holder", renews=True))
        waiters = asyncio.gather(*(claim(others[i % 8], str(i)) for i in range(1024)))
        await asyncio.sleep(0.5)
        assert (await ask(own, "Compile", request_for(v1, scale_graph(2)))).artifact
        assert len(os.listdir(f"/proc/{server.process.pid}/task")) < 100
        assert (await ask(own, "PutTrace", put_request(v1, key, b"trace"))).stored
        assert {answer.trace for answer in await waiters} == {b"trace"}
        assert (await renewal).state == states.STATE_GO_AHEAD
        for channel in channels:
            channel.close()

    asyncio.run(asyncio.wait_for(job(), 60))
    assert server.metric("kiln_trace_claims_total") == 1025


def test_traces_and_kernels_with_one_key_stay_apart_and_bad_traces_are_refused(cluster, v1):
    server, request = cluster.serve(), request_for(v1, scale_graph(2))
    kernel = compile_one(server, v1, request)
    claim = v1("ClaimTraceRequest")(key=kernel.key, claimant="a")
    assert not v1("ClaimTraceResponse").FromString(call(server, "ClaimTrace", claim)[0]).trace
    call(server, "PutTrace", put_request(v1, kernel.key, b"trace"))

    for method, bad in [
        ("ClaimTrace", v1("ClaimTraceRequest")(key=kernel.key)),
        ("GiveUpTrace", v1("GiveUpTraceRequest")(key=kernel.key)),
        ("PutTrace", put_request(v1, "model", b"trace")),
        ("PutTrace", put_request(v1, kernel.key, bytes((8 << 20) + 1))),
        ("PutTrace", v1("PutTraceRequest")(key=kernel.key, trace=b"no digest")),
    ]:
        assert failure(server, bad, method)[0] == Status.INVALID_ARGUMENT
    server.stop()
    assert compile_one(cluster.serve(cache=server.cache), v1, request).artifact == kernel.artifact
