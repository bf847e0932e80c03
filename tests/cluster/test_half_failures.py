"""What a client does about replicas, links and proxies that are slow or half broken."""

import contextlib
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
from harness import KILN, Authority, children_of, free_port, scale_graph, wait_for, within
from links import Link
from ranks import Rank


@pytest.fixture
def linked(cluster):
    """A server, and a link to it."""
    server = cluster.serve("--insecure", listen=f"127.0.0.1:{(port := free_port())}")
    with contextlib.closing(Link(port)) as link:
        yield server, link


def padded_graph(unused_nodes):
    graph = scale_graph(2)
    unused = ({"name": f"v{i}", "op": "neg", "inputs": ["y"]} for i in range(unused_nodes))
    return graph | {"nodes": [*graph["nodes"], *unused]}


def home_and_other(rank, servers):
    rank.compile(2)
    return sorted(servers, key=lambda server: -server.metric("kiln_requests_total"))


def test_a_path_that_goes_silent_after_the_handshake_ends_in_a_fallback(cluster, linked):
    _, link = linked
    link.loses_full_packets = True
    rank = Rank(cluster, link, insecure=1, connect_timeout=1)
    with within(15):
        assert rank.compile(padded_graph(200))["fallbacks"] == 1
    assert "silent" in rank.warnings()


def test_a_slow_handshake_keeps_its_place_until_the_connect_timeout(cluster, linked):
    _, link = linked
    link.stalled = True
    threading.Timer(6.5, link.heal).start()
    flags = ["--insecure", "--connect-timeout", 20, "--server", link.address]
    client = cluster.start([KILN, "compile", cluster.graph(2), *flags])
    _, error = client.communicate(timeout=30)
    assert (client.returncode, link.connections) == (0, 1), error


def test_a_slow_link_that_moves_data_is_not_abandoned(cluster, linked):
    server, link = linked
    big = cluster.folder / "big.json"
    big.write_text(json.dumps(padded_graph(12_000)))
    small = [cluster.graph(factor) for factor in range(2, 12)]
    download = Link(link.ports[0])
    link.bytes_per_second, download.bytes_per_second = 25_000, 2_000
    flags = ["--insecure", "--connect-timeout", 0, "--server"]
    for client in (
        cluster.start([KILN, "compile", big, *flags, link.address]),
        cluster.start([KILN, "compile", *small, *flags, download.address]),
    ):
        output, error = client.communicate(timeout=60)
        assert client.returncode == 0, error
        assert float(output.split()[-2]) > 6000, "the link is too fast to show anything"
    assert server.metric("kiln_requests_total") == 11
    download.close()


def test_a_slow_replica_gets_company_and_loses_its_client(cluster):
    servers = [cluster.serve(), cluster.serve()]
    rank = Rank(cluster, *servers, no_fallback=1)
    home, other = home_and_other(rank, servers)
    home.freeze_worker()
    with within(10):
        rank.compile(3)
    with within(2):
        rank.compile(4)
    assert other.metric("kiln_requests_total") == 2


def test_a_silent_connection_that_lost_to_another_replica_is_not_kept(cluster, linked):
    server, link = linked
    address = f"unix:{cluster.folder}/other"
    rank = Rank(cluster, link, address, insecure=1, no_fallback=1)
    rank.compile(3)
    cluster.serve(listen=address)
    link.loses_full_packets = True
    rank.compile(padded_graph(200))
    wait_for(lambda: server.metric("kiln_connections") == 0, seconds=5)


@pytest.mark.parametrize("graphs", [[3], [3, 4, 5]], ids=["one", "batch"])
def test_dying_workers_send_a_request_to_another_replica_and_then_to_the_fallback(cluster, graphs):
    servers, sick, done = [cluster.serve(), cluster.serve()], [], threading.Event()
    rank = Rank(cluster, *servers, connect_timeout=0.3)

    def reap():
        while not done.wait(0.001):
            for worker in (worker for server in sick for worker in server.workers()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGKILL)

    threading.Thread(target=reap).start()
    try:
        for fallbacks, server in enumerate(home_and_other(rank, servers)):
            server.freeze_worker()
            sick.append(server)
            kernels = rank.ask(*(graph + 10 * fallbacks for graph in graphs)).kernels()
            assert max(kernel["fallbacks"] for kernel in kernels) <= fallbacks * len(graphs)
    finally:
        done.set()


def test_a_denial_is_final_only_if_no_replica_admits_the_token(cluster):
    token, files = cluster.secret_file(), {}
    for _ in range(2):
        copy = shutil.copy(token, cluster.new_folder("tokens"))
        files[cluster.serve("--token-file", copy)] = Path(copy)
    rank = Rank(cluster, *files, token_file=token)

    def spoil(server):
        files[server].write_text("")
        wait_for(lambda: server.metric("kiln_reload_failing"))

    home, other = home_and_other(rank, files)
    spoil(home)
    assert rank.compile(3)["fallbacks"] == 0
    spoil(other)
    with within(3):
        assert "the token is wrong" in rank.ask(4).answer()["error"]


def test_a_graph_that_beats_the_compiler_is_not_tried_again(cluster):
    server = cluster.serve("--compile-timeout", 1)
    nodes = [{"name": f"v{i + 1}", "op": "erf", "inputs": [f"v{i}"]} for i in range(90_000)]
    inputs = [{"name": "v0", "dtype": "f32", "shape": ["n"]}]
    rank = Rank(cluster, server)
    error = rank.ask({"inputs": inputs, "nodes": nodes, "outputs": ["v90000"]}).answer()["error"]
    assert error.startswith("InternalError")
    assert server.metric('kiln_request_errors_total{cause="internal"') == 1
    assert rank.warnings() == ""


def test_the_c_library_resolves_a_name_and_the_certificate_must_bear_it(cluster):
    ours, token = Authority(cluster.folder / "ours"), ["--token-file", cluster.secret_file()]
    port = cluster.serve(*ours.identity, *token, listen="127.0.0.1:0").address.split(":")[1]
    flags = ["--tls-ca", ours.ca, *token, "--connect-timeout", 0, "--server"]
    cluster.launch(None, 2, *flags, f"localhost:{port}").check()
    # Only the C library reads this as 127.0.0.1.
    assert "verification" in cluster.launch(None, 2, *flags, f"127.1:{port}").failure().lower()


def test_the_service_is_used_again_after_an_outage(cluster):
    address = f"unix:{cluster.folder}/s"
    rank, factors = Rank(cluster, address, connect_timeout=0.1), iter(range(3, 10_000))
    assert rank.compile(2)["fallbacks"] == 1
    server = cluster.serve(listen=address)
    wait_for(lambda: rank.compile(next(factors)) and server.metric("kiln_requests_total"))
    assert len(rank.warnings().splitlines()) == 1


def test_fallback_workers_are_bounded_for_the_node(cluster):
    settings = {"node": cluster.new_folder("node"), "workers": 2, "connect_timeout": 0}
    ranks = [Rank(cluster, f"unix:{cluster.folder}/none", **settings) for _ in range(5)]
    mark, counts, done = f"KILN_CACHE_DIR={settings['node']}\0".encode(), [], threading.Event()

    def is_our_worker(process):
        with contextlib.suppress(OSError):
            is_worker = (process / "cmdline").read_bytes().endswith(b"\0worker\0")
            return is_worker and mark in (process / "environ").read_bytes()

    def count():
        while not done.wait(0.01):
            found = list(filter(is_our_worker, Path("/proc").glob("[0-9]*")))
            counts.append(len(list(filter(is_our_worker, found))))  # Those that overlap.

    threading.Thread(target=count).start()
    try:
        for number, rank in enumerate(ranks, 1):
            rank.ask(*range(100 * number, 100 * number + 20))
        assert [len(rank.kernels()) for rank in ranks] == [20] * 5
    finally:
        done.set()
    assert 1 <= max(counts) <= 2


def test_a_frozen_rank_does_not_keep_the_nodes_fallback_workers(cluster):
    settings = {"workers": 1, "connect_timeout": 0}
    frozen, other = (Rank(cluster, f"unix:{cluster.folder}/none", **settings) for _ in range(2))
    frozen.compile(2)
    (agent,) = children_of(frozen.process.pid)
    os.kill(agent, signal.SIGSTOP)
    try:
        with within(15):
            assert other.compile(3)["fallbacks"] == 1
    finally:
        os.kill(agent, signal.SIGCONT)


# As root, nginx looks up a user, whose group not every system has. Others ignore that line.
NGINX = """user root;
daemon off; master_process off; pid {0}/pid; error_log {0}/log; events {{}}
http {{
  access_log off;
  client_body_temp_path {0}; proxy_temp_path {0}; fastcgi_temp_path {0};
  uwsgi_temp_path {0}; scgi_temp_path {0};
  server {{ listen unix:{0}/s http2; location / {{ grpc_pass {1}; }} }}
}}"""


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stalled"])
def test_a_replica_that_fails_behind_a_proxy_is_not_the_graphs_fault(cluster, end):
    server, folder = cluster.serve(), cluster.new_folder("nginx")
    (folder / "conf").write_text(NGINX.format(folder, server.address))
    cluster.start(["nginx", "-e", folder / "log", "-c", folder / "conf"])
    wait_for((folder / "s").exists)
    rank = Rank(cluster, f"unix:{folder}/s", always_ask=1, connect_timeout=0.3)
    rank.compile(2)
    server.freeze_worker()
    rank.ask(2, 3)
    wait_for(lambda: server.metric("kiln_requests_total") == 2)
    server.await_compile()
    server.process.send_signal(end)
    with within(15):
        assert [kernel["fallbacks"] for kernel in rank.kernels()] == [0, 1]
