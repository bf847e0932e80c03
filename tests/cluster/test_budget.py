"""The server's own process stays within its means, whatever it is asked and by whom."""

import asyncio
import contextlib
import json
import os
import re
import signal
import ssl
import subprocess
from pathlib import Path

import pytest
from grpclib.client import Channel
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError, StreamTerminatedError
from h2.exceptions import StreamClosedError
from harness import KILN, SANITIZED, Authority, memory_mib, wait_for, within
from links import Link
from raw_grpc import Bytes

measures_memory = pytest.mark.skipif(SANITIZED, reason="it measures memory")


def chain(cluster, length, symbols=1):
    """A graph of negations. Each node's type has a term for each symbol."""
    inputs = [{"name": f"x{i}", "dtype": "f32", "shape": [f"n{i}"]} for i in range(symbols)]
    nodes = [{"name": "v0", "op": "concat", "inputs": [x["name"] for x in inputs], "axis": 0}]
    nodes += [{"name": f"v{i + 1}", "op": "neg", "inputs": [f"v{i}"]} for i in range(length)]
    path = cluster.new_folder("graph") / "chain.json"
    path.write_text(json.dumps({"inputs": inputs, "nodes": nodes, "outputs": [f"v{length}"]}))
    return path


def thread_count(pid):
    return int(re.search(r"Threads:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def with_streams(server, method, count, use, tls=None):
    """Makes calls with no token, all at once, and gives the status of each."""

    async def one(channel):
        try:
            async with channel.request(method, Cardinality.STREAM_STREAM, bytes, bytes) as stream:
                await use(stream)
                await stream.recv_message()
        except GRPCError as error:
            return error.status
        except (StreamTerminatedError, StreamClosedError):
            return None
        return Status.OK

    async def all_at_once():
        host, port = server.address.split(":")
        async with Channel(host, int(port), codec=Bytes(), ssl=tls) as channel:
            return await asyncio.gather(*(one(channel) for _ in range(count)))

    return asyncio.run(asyncio.wait_for(all_at_once(), 30))


@measures_memory
def test_a_graph_that_swells_when_it_is_read_does_so_in_a_reader(cluster):
    server = cluster.serve("--compile-memory", "64MiB")
    idle = memory_mib(server.process.pid, "VmHWM")
    swelling = ["compile", chain(cluster, 8000, symbols=200), "--server", server.address]
    for _ in range(2):
        assert "--compile-memory" in cluster.refusal(*swelling, status=1)
    assert server.metric('kiln_worker_restarts_total{reason="memory"}') == 1
    assert memory_mib(server.process.pid, "VmHWM") < idle + 32
    cluster.launch(server, 2).check()


def test_a_long_request_has_its_local_key_and_its_hit_waits_for_no_compile(cluster):
    graph = chain(cluster, 1000)
    key = cluster.kiln("compile", graph).split()[0]
    server = cluster.serve(cache=cluster.folder / "kiln")
    worker = server.freeze_worker()
    blocked = cluster.launch(server, 2)
    server.await_compile()
    with within(2):
        line = cluster.kiln("compile", graph, "--server", server.address)
    assert line.split()[:2] == [key, "disk"]
    os.kill(worker, signal.SIGCONT)
    blocked.check()


@pytest.fixture
def distant_valkey(valkey):
    """The flags of a store so far off that a worker's next compiles take their leases early."""
    with contextlib.closing(Link(valkey.port)) as link:
        link.delay = 0.01
        yield [*valkey.flags, "--valkey", f"rediss://{link.address}"]


def test_compiles_that_nobody_waits_for_are_dropped(cluster, distant_valkey):
    server = cluster.serve(*distant_valkey)
    worker = server.freeze_worker()
    graphs = [cluster.graph(factor) for factor in range(2, 12)]
    batch = cluster.start([KILN, "compile", *graphs, "--server", server.address])
    lone = cluster.launch(server, 12)
    server.await_compile()
    wait_for(lambda: server.metric("kiln_queue_depth") == 10)
    batch.kill()
    lone.process.kill()
    wait_for(lambda: server.metric("kiln_abandoned_total") == 10)
    os.kill(worker, signal.SIGCONT)
    cluster.launch(server, 13).check()
    assert server.metric("kiln_compiles_total") == 2
    assert server.metric("kiln_request_errors_total") == 0


def test_a_stranger_is_refused_before_it_sends_its_request(cluster):
    ours, token = Authority(cluster.folder / "ours"), ["--token-file", cluster.secret_file()]
    server = cluster.serve(*ours.identity, *token, listen="127.0.0.1:0")
    tls = ssl.create_default_context(cafile=ours.ca)
    tls.set_alpn_protocols(["h2"])
    statuses = with_streams(server, "/kiln.v1.Compiler/Compile", 8, lambda s: s.send_request(), tls)
    assert statuses == [Status.UNAUTHENTICATED] * 8
    assert server.metric('kiln_request_errors_total{cause="denied"}') == 8


@measures_memory
def test_the_calls_that_need_no_token_have_a_budget_too(cluster):
    token = ["--insecure", "--token-file", cluster.secret_file()]
    server = cluster.serve(*token, "--network-memory", "32MiB", listen="127.0.0.1:0")
    pid, peak = server.process.pid, 0
    idle_threads, idle_memory = thread_count(pid), memory_mib(pid, "VmHWM")

    async def linger(stream):
        nonlocal peak
        await stream.send_request()
        await asyncio.sleep(0.5)
        peak = max(peak, thread_count(pid))
        await stream.end()

    with_streams(server, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", 100, linger)
    assert peak < idle_threads + 20

    async def send_much(stream):
        await stream.send_message(bytes(8 << 20), end=True)

    with contextlib.suppress(OSError):  # The server may close the connection.
        with_streams(server, "/grpc.health.v1.Health/Check", 40, send_much)
    assert memory_mib(pid, "VmHWM") < idle_memory + 160
    # gRPC takes no new connection for about 5 s after it ran out.
    cluster.launch(server, 2, *token, "--connect-timeout", 20).check()


@pytest.mark.skipif(SANITIZED, reason="a sanitizer needs threads of its own")
def test_a_server_that_can_start_no_more_threads_goes_on(cluster):
    # The limit does not bind root, and counts all of a user's processes.
    user = 50_000 + os.getpid() % 10_000
    become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    cluster.folder.chmod(0o755)
    if subprocess.run([*become, KILN, "--version"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot run kiln as another")
    home = cluster.new_folder("home")
    os.chown(home, user, user)
    server = cluster.serve(listen=f"unix:{home}/s", cache=home, program=[*become, KILN])
    limit = [*become, "prlimit", f"--pid={server.process.pid}", "--nproc=1"]
    subprocess.run(limit, check=True)
    graphs = [cluster.graph(factor) for factor in range(2, 42)]
    output = cluster.kiln("compile", *graphs, "--server", server.address, "--insecure")
    assert output.count(" compiled ") == 40
    assert server.metric("kiln_store_errors_total") == 0
    server.stop()
