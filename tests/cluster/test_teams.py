"""Who gets in, under which name, and what each may do."""

import os
import signal

import pytest
from harness import KILN, Authority, wait_for


def as_holder_of(cluster, token):
    path = cluster.new_folder("token") / "token"
    path.write_text(token)
    return ["--token-file", path, "--connect-timeout", 0]


def admits(cluster, server, token, *flags):
    command = [KILN, "compile", cluster.graph(2), "--server", server.address, *flags]
    return cluster.start([*command, *as_holder_of(cluster, token)]).wait(20) == 0


@pytest.fixture
def tokens(cluster):
    path = cluster.folder / "tokens"
    path.write_text("# Teams\nAAAA name=vision\nBBBB name=speech # until May\nCCCC\n")
    return path


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text(""), "none"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a plain file"),
        (lambda path: path.write_bytes(b"BBBB\xc2\xa0\n"), "line 1"),
    ],
)
def test_a_spoilt_token_file_admits_nobody_until_it_is_mended(
    cluster, tokens, spoil, cause, listen
):
    server = cluster.serve("--token-file", tokens, "--insecure", listen=listen)
    assert admits(cluster, server, "BBBB", "--insecure")
    spoil(tokens)
    wait_for(lambda: cause in server.log.read_text())
    assert server.metric('kiln_reload_failing{file="token-file"}') == 1
    assert not admits(cluster, server, "BBBB", "--insecure")
    tokens.unlink(missing_ok=True)
    tokens.write_text("# Rotated \u2013 twice\r\nDDDD\r\n", encoding="utf-16")
    wait_for(lambda: admits(cluster, server, "DDDD", "--insecure"))


def test_tokens_may_come_from_a_pipe(cluster):
    server = cluster.serve(program=["bash", "-c", f'exec {KILN} "$@" --token-file <(echo A)', "-"])
    assert [admits(cluster, server, token) for token in "AB"] == [True, False]


def test_names_reach_the_log_and_the_metrics(cluster, tokens):
    ours = Authority(cluster.folder / "ours")  # Its certificate is named "kiln".
    trust = ["--tls-ca", ours.ca]
    server = cluster.serve(*ours.identity, *trust, "--token-file", tokens, listen="127.0.0.1:0")
    for factor, token in enumerate(["AAAA", "BBBB name=vision", "CCCC"], 2):
        cluster.launch(server, factor, *trust, *as_holder_of(cluster, token)).check()
    cluster.launch(server, 5, *trust, *ours.identity).check()
    teams = ["vision", "speech", "default", "kiln"]
    wait_for(lambda: [e["team"] for e in server.events() if e["event"] == "compiled"] == teams)
    for team in teams:
        assert server.metric(f'kiln_team_requests_total{{team="{team}"}}') == 1
        assert server.metric(f'kiln_team_compile_seconds_total{{team="{team}"}}') > 0

    ours.ca.with_name("trusted.pem").write_bytes(ours.ca.read_bytes())
    ours.ca.write_text("")
    wait_for(lambda: server.metric('kiln_reload_failing{file="tls-ca"}') == 1)
    flags = ["--tls-ca", ours.ca.with_name("trusted.pem"), *ours.identity, "--connect-timeout", 0]
    assert "--tls-ca" in cluster.launch(server, 6, *flags).failure()


def test_a_team_with_many_clients_gets_one_turn_and_keeps_to_its_quota(cluster, tokens):
    server = cluster.serve("--token-file", tokens, "--quota", "vision=4")
    worker = server.freeze_worker()
    launches = [cluster.launch(server, f, *as_holder_of(cluster, "AAAA")) for f in range(2, 7)]
    wait_for(lambda: server.metric('kiln_request_errors_total{cause="busy"}'))
    launches.append(cluster.launch(server, 7, *as_holder_of(cluster, "BBBB")))
    wait_for(lambda: server.metric("kiln_queue_depth") >= 4)
    os.kill(worker, signal.SIGCONT)
    for launch in launches:
        launch.check()
    teams = [e["team"] for e in server.events() if e["event"] == "compiled"]
    assert teams.index("speech") <= 2

    busy = server.metric('kiln_request_errors_total{cause="busy"}')
    graphs = [cluster.graph(factor) for factor in range(10, 30)]
    cluster.kiln("compile", *graphs, "--server", server.address, *as_holder_of(cluster, "AAAA"))
    assert server.metric('kiln_request_errors_total{cause="busy"}') == busy
