import itertools
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import KILN, free_port, wait_for, within
from ranks import other_build


def test_a_silent_connection_is_noticed_and_a_slow_compile_is_not_abandoned(cluster, valkey):
    # While `hold` exists, a new worker keeps using a little CPU, as in a long compile.
    hold, program = cluster.folder / "hold", cluster.folder / "slow-kiln"
    spin = "i=0; while [ $i -lt 5000 ]; do i=$((i+1)); done"
    program.write_text(
        f'#!/bin/sh\nwhile [ -e {hold} ]; do {spin}; sleep 0.2; done\nexec {KILN} "$@"'
    )
    program.chmod(0o700)
    silent, slow, other = (
        cluster.serve(),
        cluster.serve(*valkey.flags, env={"KILN_PROGRAM": str(program)}),
        cluster.serve(*valkey.flags),
    )
    silent.freeze_worker()
    hold.touch()
    os.kill(slow.freeze_worker(), signal.SIGKILL)
    doomed, patient = cluster.launch(silent, 2), cluster.launch(slow, 2)
    silent.await_compile()
    slow.await_compile()
    behind_the_lease = cluster.launch(other, 2)

    silent.process.send_signal(signal.SIGSTOP)
    with within(15):
        assert "unavailable" in doomed.failure()
    assert patient.process.poll() is None
    hold.unlink()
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


def behind_one_name(cluster, second_program=KILN):
    """Returns a server on each of a name's two addresses, and a way to compile through it."""
    hosts = cluster.folder / "hosts"
    hosts.write_text("127.0.0.1 replicas.test\n127.0.0.2 replicas.test\n")
    (conf := cluster.folder / "host.conf").write_text("multi on\n")
    script = f'mount --bind {hosts} /etc/hosts && RESOLV_HOST_CONF={conf} exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*inside, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a file of its own")
    port = free_port()
    replicas = [
        cluster.serve("--insecure", listen=f"127.0.0.1:{port}"),
        cluster.serve("--insecure", listen=f"127.0.0.2:{port}", program=[second_program]),
    ]

    def compile(*arguments):
        flags = ["--server", f"replicas.test:{port}", "--insecure"]
        client = cluster.start([*inside, KILN, "compile", *arguments, *flags])
        error = client.communicate(timeout=30)[1]
        assert client.returncode == 0, error

    return replicas, compile


def test_clients_spread_over_a_names_replicas_and_each_keeps_to_one(cluster):
    replicas, compile = behind_one_name(cluster)
    recorded = cluster.folder / "recorded"
    for target in ("host:x86-64", "host:x86-64-v3", "host:x86-64-v4"):
        cluster.kiln("compile", cluster.graph(2), "--target", target, "--record", recorded)

    def all_were_asked():
        compile(recorded)  # A call for each target.
        counts = [replica.metric("kiln_requests_total") for replica in replicas]
        assert [count % 3 for count in counts] == [0, 0]
        return all(counts)

    wait_for(all_were_asked)
    replicas[0].process.kill()
    for _ in range(4):
        compile(cluster.graph(3))


def test_a_pinned_client_finds_its_build_among_a_names_replicas(cluster):
    own = cluster.serve().fingerprint
    program, other = other_build(cluster, own)
    replicas, compile = behind_one_name(cluster, program)
    for pin in (own, other, other):
        compile(cluster.graph(2), "--fingerprint", pin)
    assert [replica.metric("kiln_requests_total") for replica in replicas] == [1, 2]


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
