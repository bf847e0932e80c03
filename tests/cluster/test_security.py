import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from harness import KILN, Authority, wait_for

AT_ONCE = ["--connect-timeout", 0]


@pytest.fixture
def ours(cluster):
    return Authority(cluster.folder / "ours")


@pytest.fixture
def theirs(cluster):
    return Authority(cluster.folder / "theirs")


def accepts(cluster, server, *flags):
    return cluster.launch(server, 2, *flags, *AT_ONCE).process.wait(20) == 0


def test_a_wrong_token_a_wrong_authority_and_plaintext_are_refused(cluster, ours, theirs):
    token, wrong = ["--token-file", cluster.secret_file()], ["--token-file", cluster.secret_file()]
    server = cluster.serve(*ours.identity, *token, listen="127.0.0.1:0")
    cluster.launch(server, 2, "--tls-ca", ours.ca, *token).check()
    for flags, cause in (
        (["--tls-ca", ours.ca, *wrong], "token is wrong"),
        (["--tls-ca", ours.ca], "needs a token"),
        (["--tls-ca", ours.ca, *theirs.identity], "needs a token"),
        (["--tls-ca", theirs.ca, *token], "unavailable"),
        (["--insecure", *token], "unavailable"),
    ):
        assert cause in cluster.launch(server, 2, *flags, *AT_ONCE).failure()
    for command in ("compile", "explain"):
        flags = ["--server", server.address, "--tls-ca", ours.ca, *wrong]
        assert "token is wrong" in cluster.refusal(command, cluster.graph(2), *flags, status=1)
    assert server.metric("kiln_requests_total") == 1


@pytest.mark.parametrize("also_tokens", [False, True])
def test_a_client_certificate_must_come_from_the_authority(cluster, ours, theirs, also_tokens):
    token = ["--token-file", cluster.secret_file()] if also_tokens else []
    server = cluster.serve(*ours.identity, "--tls-ca", ours.ca, *token, listen="127.0.0.1:0")
    cluster.launch(server, 2, "--tls-ca", ours.ca, *ours.identity).check()
    assert not accepts(cluster, server, "--tls-ca", ours.ca, *theirs.identity)
    assert not accepts(cluster, server, "--tls-ca", ours.ca)
    assert accepts(cluster, server, "--tls-ca", ours.ca, *token) == also_tokens


def test_credentials_are_reloaded(cluster, ours, theirs):
    current, old, new = (cluster.secret_file() for _ in range(3))
    shutil.copy(old, current)
    server = cluster.serve(*ours.identity, "--token-file", current, listen="127.0.0.1:0")
    current.write_text(old.read_text() + new.read_text())
    wait_for(lambda: accepts(cluster, server, "--tls-ca", ours.ca, "--token-file", new))
    assert accepts(cluster, server, "--tls-ca", ours.ca, "--token-file", old)

    shutil.copy(new, current)
    shutil.copy(theirs.cert, ours.cert)
    shutil.copy(theirs.key, ours.key)
    wait_for(lambda: accepts(cluster, server, "--tls-ca", theirs.ca, "--token-file", new))
    wait_for(lambda: not accepts(cluster, server, "--tls-ca", theirs.ca, "--token-file", old))


def test_tcp_is_closed_by_default(cluster, ours, theirs):
    tcp = ["serve", "--listen", "127.0.0.1:0"]
    token = ["--token-file", cluster.secret_file()]
    for flags in ([], token, ours.identity):
        assert "--insecure" in cluster.refusal(*tcp, *flags)
    mismatched = ["--tls-cert", ours.cert, "--tls-key", theirs.key]
    assert "its key" in cluster.refusal(*tcp, *token, *mismatched)

    server = cluster.serve("--insecure", listen="127.0.0.1:0")
    assert accepts(cluster, server, "--insecure")
    assert not accepts(cluster, server)


def test_the_default_socket_is_private_and_is_not_taken_over(cluster):
    server = cluster.start([KILN, "serve", "--workers", 1], stderr=subprocess.DEVNULL)
    path = Path(server.stdout.readline().strip().removeprefix("listening on unix:"))
    for private in (path, path.parent):
        assert stat.S_IMODE(private.stat().st_mode) & 0o077 == 0
    assert "already listens" in cluster.refusal("serve", status=1)


def test_valkey_is_verified_and_no_secret_is_shown(cluster, valkey, theirs):
    url = f"rediss://:{valkey.password}@127.0.0.1:{valkey.port}"
    assert valkey.password not in cluster.refusal("serve", "--valkey", url)
    assert "--insecure" in cluster.refusal("serve", "--valkey", f"redis://127.0.0.1:{valkey.port}")

    token, wrong = cluster.secret_file(), cluster.secret_file()
    secrets = [valkey.password, token.read_text().strip(), wrong.read_text().strip()]
    for flags, complaint in (
        (["--valkey-ca", theirs.ca], "TLS to Valkey failed"),
        (["--valkey-password-file", wrong], "refused the password"),
    ):
        server = cluster.serve(*valkey.flags, *flags, "--token-file", token, "--log-level", "debug")
        cluster.launch(server, 2, "--token-file", token).check()
        shown = cluster.launch(server, 2, "--token-file", wrong).failure()
        shown += server.log.read_text() + server.metrics()
        for pid in (server.process.pid, *server.workers()):
            shown += Path(f"/proc/{pid}/cmdline").read_text()
        assert complaint in shown
        assert not [secret for secret in secrets if secret in shown]
    assert valkey.run("DBSIZE") == "0"

    server = cluster.serve("--valkey-ca", valkey.authority.ca, env={"KILN_VALKEY": url})
    cluster.launch(server, 2).check()
    assert valkey.run("DBSIZE") == "1"
