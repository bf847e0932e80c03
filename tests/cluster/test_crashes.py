import json
import os
import signal
import subprocess
import time

import pytest
from harness import BUILD, is_running, wait_for, within


def test_a_worker_killed_in_mid_compile_is_replaced(cluster):
    server = cluster.serve()
    worker = server.freeze_worker()
    launch = cluster.launch(server, 2)
    server.await_compile()
    os.kill(worker, signal.SIGKILL)
    launch.check()
    assert server.metric('kiln_worker_restarts_total{reason="died"}') == 1


def test_a_compile_outlives_its_first_caller(cluster):
    server = cluster.serve()
    worker = server.freeze_worker()
    first = cluster.launch(server, 2)
    server.await_compile()
    first.process.kill()
    os.kill(worker, signal.SIGCONT)
    wait_for(lambda: server.metric("kiln_memory_cache_bytes") > 0)
    assert cluster.origin(server, 2) == "memory"


def test_a_lease_and_a_worker_end_with_their_replica(cluster, valkey):
    holder, other = cluster.serve(*valkey.flags), cluster.serve(*valkey.flags)
    worker = holder.freeze_worker()
    first = cluster.launch(holder, 2, "--connect-timeout", 0)
    holder.await_compile()
    assert valkey.run("KEYS", "kiln:lease:*")
    second = cluster.launch(other, 2)
    with pytest.raises(subprocess.TimeoutExpired):
        second.process.wait(1)
    assert other.metric("kiln_compiles_total") == 0
    holder.process.kill()
    with within(8):
        second.check()
    assert other.metric("kiln_compiles_total") == 1
    assert "unavailable" in first.failure()
    wait_for(lambda: not is_running(worker))


def test_a_server_killed_in_mid_write_leaves_no_entry(cluster):
    server = cluster.serve(env={"LD_PRELOAD": str(BUILD / "lib/libdie_mid_write.so")})
    launch = cluster.launch(server, 2, "--connect-timeout", 15)
    assert server.process.wait(20) == -signal.SIGKILL
    assert list(server.cache.glob("artifacts/*/*.partial"))
    assert not server.entries()
    restarted = cluster.serve(listen=server.address, cache=server.cache)
    launch.check()
    assert restarted.metric("kiln_compiles_total") == 1


def test_a_suspended_worker_holds_up_no_hit_and_is_replaced(cluster):
    server = cluster.serve("--compile-timeout", 2)
    assert cluster.origin(server, 3) == "compiled"
    server.freeze_worker()
    held = cluster.launch(server, 2)
    server.await_compile()
    with within(1):
        cluster.launch(server, 3).check()
    held.check()
    assert server.metric('kiln_worker_restarts_total{reason="stalled"}') == 1


def test_a_server_that_is_suspended_with_its_worker_blames_nobody(cluster):
    server = cluster.serve("--compile-timeout", 1.5)
    worker = server.freeze_worker()
    launch = cluster.launch(server, 2)
    server.await_compile()
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    server.process.send_signal(signal.SIGCONT)
    time.sleep(0.1)
    os.kill(worker, signal.SIGCONT)
    launch.check()
    assert server.metric("kiln_worker_restarts_total") == 0


def test_a_compile_that_exhausts_its_memory_fails_its_key_alone(cluster):
    server = cluster.serve()
    with open(f"/proc/{server.workers()[0]}/statm") as statm:
        _, resident, from_files = map(int, statm.read().split()[:3])
    limit = 2 * (resident - from_files) * os.sysconf("SC_PAGESIZE") + (16 << 20)

    server = cluster.serve("--compile-memory", limit)
    nodes = [{"name": f"v{i + 1}", "op": "erf", "inputs": [f"v{i}"]} for i in range(90_000)]
    inputs = [{"name": "v0", "dtype": "f32", "shape": ["n"]}]
    graph = cluster.folder / "huge.json"
    graph.write_text(json.dumps({"inputs": inputs, "nodes": nodes, "outputs": ["v90000"]}))
    error = cluster.refusal("compile", graph, "--server", server.address, status=1)
    assert "--compile-memory" in error
    assert cluster.origin(server, 2) == "compiled"
