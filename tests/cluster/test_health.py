"""What a replica says of itself, in its health check, its metrics and its log."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from harness import KILN, ROOT, Authority, wait_for, within

EXPIRY = 'kiln_certificate_expiry_timestamp_seconds{file="tls-cert"}'


def is_ready(cluster, address):
    return cluster.start([KILN, "health", "--server", address]).wait(20) == 0


def logged(server, event):
    return [e for e in server.events() if e["event"] == event]


def sign_again(authority, seconds, name="cert.pem"):
    """Makes the certificate expire so many seconds from now."""
    now, folder = datetime.now(UTC), authority.ca.parent
    dates = [(now + timedelta(seconds=s)).strftime("%Y%m%d%H%M%SZ") for s in (-1000, seconds)]
    command = f"openssl x509 -in {name} -CA ca.pem -CAkey ca.key -out new.pem"
    command += " -not_before {} -not_after {}".format(*dates)
    subprocess.run(command.split(), cwd=folder, check=True)
    (folder / "new.pem").rename(folder / name)


def test_a_replica_whose_workers_cannot_start_is_not_ready_and_blames_no_graph(cluster):
    script, broken = cluster.folder / "worker", cluster.folder / "broken"
    script.write_text(f'#!/bin/sh\n[ -e {broken} ] && exit 1\nexec {KILN} "$@"\n')
    script.chmod(0o700)
    server = cluster.serve(env={"KILN_PROGRAM": str(script)})
    cluster.launch(server, 3).check()
    broken.touch()
    os.kill(server.workers()[0], signal.SIGKILL)
    assert "unavailable" in cluster.launch(server, 2, "--connect-timeout", 0).failure()
    wait_for(lambda: server.metric("kiln_ready") == 0)
    assert not is_ready(cluster, server.address)
    assert "exit status 1" in wait_for(lambda: logged(server, "not_ready"))[0]["message"]
    broken.unlink()
    wait_for(lambda: is_ready(cluster, server.address))
    cluster.launch(server, 2).check()


def test_a_certificate_expires_and_is_renewed_without_a_restart(cluster):
    ours, token = Authority(cluster.folder / "ours"), ["--token-file", cluster.secret_file()]
    sign_again(ours, -1)
    assert "expired" in cluster.refusal("serve", "--listen", "127.0.0.1:0", *ours.identity, *token)

    sign_again(ours, 1000)
    probe = f"unix:{cluster.folder}/probe"
    server = cluster.serve(*ours.identity, *token, "--listen", probe, listen="127.0.0.1:0")
    assert 900 < server.metric(EXPIRY) - time.time() < 1000
    sign_again(ours, 3)
    wait_for(lambda: not is_ready(cluster, probe))
    sign_again(ours, 2000)
    wait_for(lambda: is_ready(cluster, probe))
    assert server.metric(EXPIRY) - time.time() > 1900
    cluster.launch(server, 2, "--tls-ca", ours.ca, *token).check()


def test_a_certificate_expires_with_the_issuer_in_its_chain(cluster):
    ours, token = Authority(cluster.folder / "ours"), ["--token-file", cluster.secret_file()]
    own = ours.cert.read_text()
    sign_again(ours, 1000, "ca.pem")
    ours.cert.write_text(own + ours.ca.read_text())
    server = cluster.serve(*ours.identity, *token, listen="127.0.0.1:0")
    assert 900 < server.metric(EXPIRY) - time.time() < 1000
    sign_again(ours, -1, "ca.pem")
    ours.cert.write_text(own + ours.ca.read_text())
    assert "issuer" in cluster.refusal("serve", "--listen", "127.0.0.1:0", *ours.identity, *token)


def test_the_health_command_waits_for_a_server_and_needs_no_token(cluster):
    address, spoilt = f"unix:{cluster.folder}/s", cluster.folder / "spoilt"
    spoilt.touch()
    command = [KILN, "health", "--server", address, "--connect-timeout", 30]
    probes = [cluster.start(command, env) for env in ({}, {"KILN_TOKEN_FILE": str(spoilt)})]
    time.sleep(5.2)  # Longer than it waits for an answer.
    server = cluster.serve("--token-file", cluster.secret_file(), listen=address)
    assert [probe.communicate(timeout=20) for probe in probes] == [("serving\n", "")] * 2
    assert server.metric("kiln_request_errors_total") == 0


def test_a_botched_renewal_leaves_the_old_certificate_in_service(cluster):
    ours, token = Authority(cluster.folder / "ours"), ["--token-file", cluster.secret_file()]
    server = cluster.serve(*ours.identity, *token, listen="127.0.0.1:0")
    good = ours.cert.read_bytes()
    shutil.copy(Authority(cluster.folder / "theirs").cert, ours.cert)
    assert "its key" in wait_for(lambda: logged(server, "reload_failed"))[-1]["message"]
    assert server.metric('kiln_reload_failures_total{file="tls-cert"}') >= 1
    assert server.metric("kiln_reload_failing") == server.metric("kiln_ready") == 1
    cluster.launch(server, 2, "--tls-ca", ours.ca, *token).check()
    ours.cert.write_bytes(good)
    wait_for(lambda: server.metric("kiln_reload_failing") == 0)


def test_the_log_begins_with_the_settings_and_names_misspelt_variables(cluster):
    env = {"KILN_QUEUE": "7", "KILN_WORKER": "2", "KILN_VALKEY_URL": "x", "KILN_SERVER": "a:1"}
    env |= {"KILN_VALKEY": "redis://me:hunter2@127.0.0.1:1", "KILN_ZEBRA": "hunter2"}
    server = cluster.serve("--insecure", "--compile-timeout", 2.5, env=env)
    (settings,) = logged(server, "settings")
    wanted = {"queue": "7", "compile-timeout": "2.5", "memory-cache": "256MiB", "insecure": "1"}
    assert settings.items() >= (wanted | {"valkey": "redis://127.0.0.1:1"}).items()
    hints = {e["name"]: e["message"].split()[-1] for e in logged(server, "unknown_variable")}
    assert hints == {
        "KILN_WORKER": "KILN_WORKERS?",
        "KILN_VALKEY_URL": "KILN_VALKEY?",
        "KILN_ZEBRA": "it",
    }
    assert "hunter2" not in server.log.read_text()


def test_a_log_that_nobody_reads_holds_up_neither_compiles_nor_the_exit(cluster):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    server = cluster.start([KILN, "serve", "--listen", "unix:s", "--workers", 1], stderr=writer)
    assert server.stdout.readline()
    graphs = [cluster.graph(factor) for factor in range(2, 6)]
    assert cluster.kiln("compile", *graphs, "--server", "unix:s").count(" compiled ") == 4
    server.terminate()
    with within(3):
        assert server.wait(20) == 0
    os.close(reader)
    os.close(writer)


def test_connections_and_waits_are_measured(cluster):
    flags = ["--insecure", "--listen", "unix:s", "--metrics", "localhost:0"]
    server = cluster.serve(*flags, listen="localhost:0")
    host, port = server.address.split(":")
    with socket.create_connection((host, port)), socket.socket(socket.AF_UNIX) as local:
        local.connect(str(cluster.folder / "s"))
        wait_for(lambda: server.metric("kiln_connections") == 2)
    wait_for(lambda: server.metric("kiln_connections") == 0)
    cluster.launch(server, 2, "--insecure").check()
    assert server.metric('kiln_request_seconds_count{origin="compiled"}') == 1
    assert server.metric('kiln_request_seconds_sum{origin="compiled"}') >= server.metric(
        "kiln_compile_seconds_sum"
    )
    assert server.metric('kiln_store_seconds_count{store="disk"}') >= 2


@pytest.mark.parametrize(
    "name", ["docker/grafana-dashboard.json", "docker/prometheus-alerts.yaml", "docs/monitoring.md"]
)
def test_only_metrics_that_exist_are_named(cluster, name):
    ours, token = Authority(cluster.folder / "ours"), ["--token-file", cluster.secret_file()]
    server = cluster.serve(*ours.identity, *token, listen="127.0.0.1:0")
    cluster.launch(server, 2, "--tls-ca", ours.ca, *token).check()
    text = (ROOT / name).read_text()
    assert not name.endswith(".json") or json.loads(text)["panels"]
    metrics = set(re.findall(r"\b(?:kiln|process)_\w+", text))
    assert len(metrics) >= 7
    for metric in metrics:
        assert server.metric(metric) >= 0


def test_every_alert_is_in_the_runbook():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "docker/prometheus-alerts.yaml").read_text())
    assert set(alerts) == set(re.findall(r"Kiln\w+", (ROOT / "docs/monitoring.md").read_text()))
