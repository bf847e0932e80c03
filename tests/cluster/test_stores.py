import fcntl
import itertools
import signal
import subprocess

import pytest
from harness import KILN, Valkey, wait_for, within

ERRORS = "kiln_store_errors_total"


def await_sharing(cluster, valkey, server):
    """Once the store is tried again, a new compile reaches it."""
    factors = itertools.count(100)
    before = valkey.run("KEYS", "kiln:artifact:*").count("kiln:")

    def shares():
        cluster.launch(server, next(factors)).check()
        return valkey.run("KEYS", "kiln:artifact:*").count("kiln:") > before

    wait_for(shares)


def test_replicas_compile_each_key_once(cluster, valkey):
    replicas = [cluster.serve(*valkey.flags) for _ in range(3)]
    graphs = [cluster.graph(factor) for factor in range(2, 22)]
    clients = [cluster.start([KILN, "compile", *graphs, "--server", r.address]) for r in replicas]
    assert [client.wait(30) for client in clients] == [0, 0, 0]
    assert sum(r.metric("kiln_compiles_total") for r in replicas) == len(graphs)
    first, *others = ([entry.read_bytes() for entry in r.entries()] for r in replicas)
    assert len(first) == len(graphs)
    assert others == [first, first]
    assert cluster.origin(cluster.serve(*valkey.flags), 2) == "shared"


def test_a_frozen_valkey_costs_a_second_once(cluster, valkey):
    server = cluster.serve(*valkey.flags, "--store-retry", 3)
    cluster.launch(server, 2).check()
    valkey.process.send_signal(signal.SIGSTOP)
    waits = [
        float(cluster.kiln("compile", cluster.graph(f), "--server", server.address).split()[2])
        for f in (3, 4)
    ]
    assert 800 < waits[0] < 1400
    assert waits[1] < 500
    assert server.metric(ERRORS) == 1
    cluster.launch(server, 3).check()
    valkey.process.send_signal(signal.SIGCONT)
    await_sharing(cluster, valkey, server)


def test_a_valkey_restarted_empty_is_used_at_once(cluster, valkey):
    first, second = cluster.serve(*valkey.flags), cluster.serve(*valkey.flags)
    assert [cluster.origin(s, 2) for s in (first, second)] == ["compiled", "shared"]
    valkey.process.kill()
    valkey.process.wait()
    valkey.start()
    assert [cluster.origin(s, 3) for s in (first, second)] == ["compiled", "shared"]


def test_a_full_valkey_is_still_read(cluster, valkey):
    first, second = cluster.serve(*valkey.flags), cluster.serve(*valkey.flags)
    cluster.launch(first, 2).check()
    valkey.run("CONFIG", "SET", "maxmemory", 1, "maxmemory-policy", "noeviction")
    assert [cluster.origin(second, factor) for factor in (3, 2)] == ["compiled", "shared"]
    assert second.metric(ERRORS) >= 1
    valkey.run("CONFIG", "SET", "maxmemory", 0)
    await_sharing(cluster, valkey, second)


def test_a_valkey_that_is_down_at_start_is_found_later(cluster):
    valkey = Valkey(cluster)
    server = cluster.serve(*valkey.flags)
    assert cluster.origin(server, 2) == "compiled"
    assert server.metric(ERRORS) >= 1
    await_sharing(cluster, valkey.start(), server)


def test_damaged_entries_in_valkey_are_compiled_again(cluster, valkey):
    factors = range(2, 6)
    first = cluster.serve(*valkey.flags)
    for factor in factors:
        cluster.launch(first, factor).check()
    flipped, truncated, a, b = valkey.run("KEYS", "kiln:artifact:*").split()
    valkey.run("BITFIELD", flipped, "INCRBY", "u1", 1000, 1)
    valkey.run("SET", truncated, "kiln-e1")
    for old, new in ((a, "spare"), (b, a), ("spare", b)):
        valkey.run("RENAME", old, new)
    second, third = cluster.serve(*valkey.flags), cluster.serve(*valkey.flags)
    assert {cluster.origin(second, factor) for factor in factors} == {"compiled"}
    assert second.metric(ERRORS) == 4
    assert {cluster.origin(third, factor) for factor in factors} == {"shared"}


def test_damaged_entries_on_disk_are_compiled_again(cluster):
    factors = range(2, 6)
    server = cluster.serve("--memory-cache", 0)
    for factor in factors:
        cluster.launch(server, factor).check()
    contents = [entry.read_bytes() for entry in server.entries()]
    flipped = contents[0][:-9] + bytes([contents[0][-9] ^ 1]) + contents[0][-8:]
    damaged = [flipped, contents[1][:-1], contents[3], contents[2]]
    for entry, content in zip(server.entries(), damaged, strict=True):
        entry.write_bytes(content)
    assert {cluster.origin(server, factor) for factor in factors} == {"compiled"}
    assert server.metric(ERRORS) == 4
    assert [entry.read_bytes() for entry in server.entries()] == contents


@pytest.mark.parametrize(("mount", "cause"), [("size=4k", "No space"), ("ro", "Read-only")])
def test_a_full_or_read_only_disk_costs_nothing_more(cluster, mount, cause):
    disk = cluster.new_folder("disk")
    script = f'mount -t tmpfs -o mode=700,{mount} none {disk} && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*inside, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a file system of its own")
    server = cluster.serve(cache=disk, program=[*inside, KILN])
    assert [cluster.origin(server, factor) for factor in (2, 2)] == ["compiled", "memory"]
    assert server.metric(ERRORS) >= 1
    assert cause in server.log.read_text()


def test_a_stuck_disk_costs_a_second(cluster):
    server = cluster.serve()
    cluster.launch(server, 2).check()
    with open(server.cache / "artifacts/total") as total:
        fcntl.flock(total, fcntl.LOCK_EX)
        with within(2):
            cluster.launch(server, 3).check()
        assert server.metric(ERRORS) == 1
        server.stop()


def test_processes_without_a_server_compile_each_key_once(cluster):
    graphs = [cluster.graph(factor) for factor in range(2, 12)]
    clients = [cluster.start([KILN, "compile", *graphs]) for _ in range(4)]
    output = "".join(client.communicate(timeout=30)[0] for client in clients)
    assert (output.count(" compiled "), output.count(" disk ")) == (10, 30)
