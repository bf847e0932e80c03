"""Traces between real processes, servers and a Valkey, with no PyTorch."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kiln
from kiln import _trace_store

harness = pytest.importorskip("tests.cluster.harness")  # A pack for a GPU leaves it out.

KEY, OTHER_KEY = "ab" * 32, "cd" * 32
MISS = [None, "", ""]
UNREACHABLE = "the server is unreachable"


class Rank:
    """Ranks on one `node` share a cache folder. By default, a rank has a node to itself."""

    def __init__(self, cluster, server=None, node=None, **settings):
        self.env = {f"KILN_{name.upper()}": str(value) for name, value in settings.items()}
        self.env["KILN_SERVER"] = server.address if server else ""
        self.env["KILN_CACHE_DIR"] = str(node or cluster.new_folder("node"))
        self.env["PYTHONPATH"] = str(Path(kiln.__file__).parents[1])
        command = [sys.executable, Path(__file__).with_name("trace_claimant.py")]
        self.process = cluster.start(command, self.env, stderr=None, stdin=subprocess.PIPE)

    def begin(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def result(self):
        assert answered([self], 30), "it still waits"
        return json.loads(self.process.stdout.readline())

    def __call__(self, *call):
        self.begin(*call)
        return self.result()

    def look(self, key=KEY):
        found = self("claim", key)
        self("leave")
        return found

    def store(self, text, key=KEY):
        self("claim", key)
        return self("put", text)


def answered(ranks, seconds):
    ready = select.select([rank.process.stdout for rank in ranks], [], [], seconds)[0]
    return [rank for rank in ranks if rank.process.stdout in ready]


def start_waiting(ranks, key=KEY):
    for rank in ranks:
        rank.store("Its agent is running.", OTHER_KEY)
        rank.begin("claim", key)
    assert not answered(ranks, 0.5)


def stored(server):
    return [event for event in server.events() if event["event"] == "trace_stored"]


@pytest.fixture
def cluster():
    # pytest's own folders have paths too long for a socket.
    with tempfile.TemporaryDirectory() as folder, harness.Cluster(Path(folder)) as cluster:
        yield cluster
        for process in cluster.processes:
            process.stdout.close()


@pytest.fixture
def valkey(cluster):
    if not shutil.which("valkey-server"):
        pytest.skip("there is no valkey-server")
    return harness.Valkey(cluster).start()


@pytest.fixture(params=["disk", "server", "replicas"])
def job(request, cluster):
    """Makes ranks that share traces. With two replicas, they take turns."""
    if request.param == "disk":
        node = cluster.new_folder("node")
        return lambda count, **more: [Rank(cluster, node=node, **more) for _ in range(count)]
    if request.param == "server":
        servers = [cluster.serve()] * 2
    else:
        flags = request.getfixturevalue("valkey").flags
        servers = [cluster.serve(*flags) for _ in range(2)]
    return lambda count, **more: [Rank(cluster, servers[i % 2], **more) for i in range(count)]


@pytest.mark.parametrize("job", ["disk", "replicas"], indirect=True)
def test_of_sixteen_claimants_one_traces(job):
    ranks = job(16)
    for rank in ranks:
        rank.begin("claim", KEY)
    (holder,) = answered(ranks, 30)
    ranks.remove(holder)
    assert holder.result() == MISS
    assert holder("compile_kernel", harness.scale_graph(2)) == "compiled"
    assert not answered(ranks, 0.5)
    assert holder("put", "trace") == ""
    results = [rank.result() for rank in ranks]
    assert {(trace, trouble) for trace, _, trouble in results} == {("trace", "")}


def test_waiters_go_on_together_or_one_takes_over(job):
    holder, *waiters = job(4)
    assert holder("claim", KEY) == MISS
    start_waiting(waiters)
    holder("leave")
    assert [rank.result() for rank in waiters] == [MISS] * 3

    assert holder("claim", KEY) == MISS
    holder("fork")
    start_waiting(waiters)
    holder.process.kill()
    (heir,) = answered(waiters, 4)  # Sooner than a lease lapses.
    waiters.remove(heir)
    assert heir.result() == MISS
    assert not answered(waiters, 0.2)
    heir("put", "trace")
    assert [rank.result() for rank in waiters] == [["trace", "joined", ""]] * 2


def test_a_wait_can_be_interrupted_and_has_a_bound(cluster):
    server = cluster.serve()
    holder, patient = Rank(cluster, server), Rank(cluster, server)
    hasty = Rank(cluster, server, trace_wait=0.3)
    holder("claim", KEY)
    hasty.begin("claim", KEY)
    start_waiting([patient])
    patient.process.send_signal(signal.SIGINT)
    assert patient.result() == "interrupted"
    assert hasty.result() == [None, "", "another process took too long to trace"]

    holder("leave")
    assert hasty("claim", KEY) == MISS
    assert patient("claim", KEY) == MISS  # The holder gives up by itself.


def test_a_put_after_a_hit_replaces_the_trace_on_every_replica(cluster, valkey):
    first, second = (Rank(cluster, cluster.serve(*valkey.flags)) for _ in range(2))
    first.store("damaged")
    assert second("claim", KEY) == ["damaged", "shared", ""]
    second("put", "mended")
    harness.wait_for(lambda: first.look()[0] == "mended", 5)


def test_each_credential_has_its_own_traces(cluster):
    pki = harness.Authority(cluster.folder / "pki")
    tokens = cluster.folder / "tokens"
    tokens.write_text("AAAA name=vision\nBBBB name=vision\nCCCC name=admin\n")
    flags = [*pki.identity, "--tls-ca", pki.ca, "--token-file", tokens, "--operator", "admin"]
    server = cluster.serve(*flags, listen="127.0.0.1:0")
    node = cluster.new_folder("node")

    def holder_of(token):
        (path := cluster.folder / token).write_text(token)
        return Rank(cluster, server, node, tls_ca=pki.ca, token_file=path)

    a, b, admin, stranger = map(holder_of, ["AAAA", "BBBB", "CCCC", "DDDD"])
    certified = Rank(cluster, server, node, tls_ca=pki.ca, tls_cert=pki.cert, tls_key=pki.key)
    for name, rank in {"a": a, "b": b, "certified": certified}.items():
        assert rank("claim", KEY) == MISS
        assert rank("put", name) == ""
    assert [rank.look()[0] for rank in (a, b, certified)] == ["a", "b", "certified"]
    assert stranger.look() == [None, "", "the server refuses the credentials"]

    a.store("another", OTHER_KEY)
    owner = stored(server)[0]["owner"]
    assert cluster.start([kiln.PROGRAM, "cache", "purge", KEY], b.env).wait(20) == 1
    cluster.kiln("cache", "purge", "--trace-owner", owner, env=admin.env)
    assert [a.look(), a.look(OTHER_KEY), b.look()[0]] == [MISS, MISS, "b"]
    assert "removed from disk, memory" in cluster.kiln("cache", "purge", KEY, env=admin.env)
    assert b.look() == MISS

    server.stop()
    assert [a.look()[0], certified.look()] == [None, ["certified", "disk", UNREACHABLE]]


def test_an_open_port_keeps_traces_only_if_told_to(cluster):
    wary = cluster.serve("--insecure", listen="127.0.0.1:0")
    assert "no credential" in Rank(cluster, wary, insecure=1).store("trace")
    assert wary.entries() == []
    trusting = cluster.serve("--insecure", "--anonymous-traces", listen="127.0.0.1:0")
    rank = Rank(cluster, trusting, insecure=1, always_ask=1)
    assert rank.store("trace") == ""
    assert rank.look() == ["trace", "memory", ""]
    assert not os.listdir(rank.env["KILN_CACHE_DIR"])


def test_traces_outlive_the_server_and_a_node_outlasts_an_outage(cluster):
    server = cluster.serve()
    rank = Rank(cluster, server)
    rank.store("trace")
    assert server.metric('kiln_trace_claims_total{outcome="leased"}') == 1
    assert server.metric('kiln_traces_total{outcome="stored"}') == 1
    server.stop()
    with harness.within(2):
        assert rank.look() == ["trace", "disk", UNREACHABLE]
        assert rank.store("made in the outage", OTHER_KEY) == UNREACHABLE

    server = cluster.serve(listen=server.address, cache=server.cache)
    assert Rank(cluster, server).look() == ["trace", "disk", ""]
    # The node's own copy does not keep a run from filling the server.
    harness.wait_for(lambda: rank.look(OTHER_KEY) == MISS)

    server.stop()
    server = cluster.serve("--traces", "off", listen=server.address, cache=server.cache)
    rank = Rank(cluster, server, rank.env["KILN_CACHE_DIR"])
    assert rank.look() == [None, "", "the server keeps no traces"]
    rank.store("its own")
    assert rank.look() == ["its own", "disk", "the server keeps no traces"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    return tmp_path


def store_here(trace):
    with _trace_store.claim(KEY) as claim:
        claim.put(trace)
    return claim.trouble


def look_here():
    with _trace_store.claim(KEY) as claim:
        return claim.trace


def test_the_disk_cache_checks_counts_and_purges_traces(folder):
    def cache(*words):
        return subprocess.check_output([kiln.PROGRAM, "cache", *words], text=True)

    trace = os.urandom(50_000)
    assert store_here(trace) == ""
    assert look_here() == trace
    assert "entries  1\n" in cache("usage")
    (entry,) = (path for path in folder.glob("artifacts/*/*") if not path.suffix)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert look_here() is None
    store_here(b"")
    assert look_here() == b""
    assert "removed from disk" in cache("purge", KEY)
    assert look_here() is None


def test_the_largest_trace_passes_through_a_server(cluster, folder, monkeypatch):
    monkeypatch.setenv("KILN_SERVER", cluster.serve().address)
    trace = os.urandom(8 << 20)
    assert store_here(trace + b"x") == "the trace is larger than 8 MiB"
    assert store_here(trace) == ""
    assert look_here() == trace


@pytest.mark.parametrize(
    ("name", "value", "trouble"),
    [
        ("KILN_TRACES", "off", "traces are turned off"),
        ("KILN_NO_CACHE", "1", "traces are turned off"),
        ("KILN_DISK_CACHE", "0", "the disk cache is off"),
        ("KILN_CACHE_DIR", "/dev/null/cache", "the disk cache could not store the trace"),
        ("KILN_PROGRAM", "/dev/null/kiln", "cannot start"),
        ("KILN_SERVER", "no address", "is not an address"),
    ],
)
def test_switches_and_bad_settings_raise_nothing(folder, monkeypatch, name, value, trouble):
    monkeypatch.setenv(name, value)
    assert trouble in store_here(b"trace")
    assert _trace_store.is_enabled() == (trouble != "traces are turned off")
    assert not list(folder.iterdir())


def test_a_key_must_be_64_hex_digits():
    with pytest.raises(kiln.InvalidError, match="64 hex digits"):
        _trace_store.claim("model")
