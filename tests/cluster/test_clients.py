import itertools
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import KILN, free_port, wait_for, within


def test_a_silent_connection_is_noticed_and_a_slow_compile_is_not_abandoned(cluster, valkey):
    silent, slow, other = (
        cluster.serve(),
        cluster.serve(*valkey.flags),
        cluster.serve(*valkey.flags),
    )
    silent.freeze_worker()
    slow_worker = slow.freeze_worker()
    doomed, patient = cluster.launch(silent, 2), cluster.launch(slow, 2)
    silent.await_compile()
    slow.await_compile()
    behind_the_lease = cluster.launch(other, 2)

    start = time.monotonic()
    silent.process.send_signal(signal.SIGSTOP)
    with within(15):
        assert "unavailable" in doomed.failure()
    time.sleep(16 - (time.monotonic() - start))
    os.kill(slow_worker, signal.SIGCONT)
    patient.check()
    behind_the_lease.check()
    assert slow.metric("kiln_requests_total") == 1  # It was asked once, and the lease was kept.
    assert other.metric("kiln_compiles_total") == 0


def test_a_deadline_ends_the_wait(cluster):
    server = cluster.serve()
    server.freeze_worker()
    with within(3):
        assert "Deadline" in cluster.launch(server, 2, "--timeout", 1).failure()


def test_a_full_queue_is_waited_out(cluster):
    server = cluster.serve("--queue", 1)
    worker = server.freeze_worker()
    launches = [cluster.launch(server, factor) for factor in range(2, 6)]
    graphs = [cluster.graph(factor) for factor in range(6, 12)]
    batch = cluster.start([KILN, "compile", *graphs, "--server", server.address])
    wait_for(lambda: server.metric('kiln_request_errors_total{cause="busy"}') > 10)
    os.kill(worker, signal.SIGCONT)
    for launch in launches:
        launch.check()
    assert batch.communicate(timeout=30)[0].count("\n") == len(graphs)


def test_one_name_reaches_all_its_replicas(cluster):
    """`localhost` stands for two addresses, each with its own server."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6 loopback")
    port = free_port()
    replicas = [cluster.serve("--insecure", listen=f"{ip}:{port}") for ip in ("127.0.0.1", "[::1]")]
    flags = ["--server", f"localhost:{port}", "--insecure"]

    def all_were_asked():
        cluster.launch(None, 2, *flags).check()
        return all(replica.metric("kiln_requests_total") for replica in replicas)

    wait_for(all_were_asked)
    replicas[0].process.kill()
    cluster.launch(None, 3, *flags).check()


def test_a_drain_finishes_what_it_has_and_reports_not_ready(cluster):
    server = cluster.serve("--drain-delay", 1)
    assert cluster.kiln("health", "--server", server.address) == "serving\n"
    worker = server.freeze_worker()
    launch = cluster.launch(server, 2, "--connect-timeout", 0)
    server.await_compile()
    server.process.terminate()
    wait_for(lambda: "draining" in server.log.read_text())
    assert "shutting down" in cluster.refusal("health", "--server", server.address, status=1)
    time.sleep(1.5)
    os.kill(worker, signal.SIGCONT)
    launch.check()
    assert server.process.wait(5) == 0


def test_a_drain_has_a_limit(cluster):
    server = cluster.serve("--drain-timeout", 0.5)
    server.freeze_worker()
    launch = cluster.launch(server, 2, "--connect-timeout", 0)
    server.await_compile()
    with within(3):
        server.stop()
    launch.failure()


def other_build(cluster, fingerprint):
    """A copy of the program with another build id. Returns its path and that id."""
    old = fingerprint.split("/")[0].removeprefix("kiln-")
    new = old[::-1]
    path = cluster.new_folder("build") / "kiln"
    path.write_bytes(KILN.read_bytes().replace(old.encode(), new.encode()))
    path.chmod(0o700)
    return path, f"kiln-{new}"


def test_a_rolling_upgrade_under_load_fails_no_request(cluster, valkey):
    replicas = [cluster.serve(*valkey.flags) for _ in range(2)]
    old_build = replicas[0].fingerprint
    program, new_build = other_build(cluster, old_build)
    service = ["--server", ",".join(replica.address for replica in replicas)]
    factors, done = itertools.count(10), threading.Event()

    def load():
        while not done.is_set():
            cluster.launch(None, next(factors) // 2, *service).check()

    def keys(pin):
        graph = cluster.graph(2)
        lines = [cluster.kiln("compile", graph, *service, "--fingerprint", pin) for _ in range(5)]
        return {line.split()[0] for line in lines}

    def upgrade(i):
        replicas[i].stop()
        replicas[i] = cluster.serve(*valkey.flags, listen=replicas[i].address, program=[program])
        assert replicas[i].fingerprint.startswith(new_build)
        wait_for(lambda: replicas[i].metric("kiln_requests_total") > 2)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            old_keys = keys(old_build)
            upgrade(0)
            new_keys = keys(new_build)
            assert keys(old_build) == old_keys
            assert len(old_keys) == len(new_keys) == 1
            assert old_keys != new_keys
            upgrade(1)
        finally:
            done.set()
        for client in clients:
            client.result()

    pinned = cluster.launch(None, 2, *service, "--fingerprint", old_build, "--connect-timeout", 0.3)
    error = pinned.failure()
    assert old_build in error
    assert new_build in error
