"""A job gets one build, and its nodes keep what they were served."""

import os
import signal
import time

import pytest
from harness import KILN, free_port, scale_graph, wait_for
from links import Link
from ranks import Rank, other_build

QUICK = {"connect_timeout": 0.3}


def build_of(server):
    return server.fingerprint.split("/")[0]


def serve_other(cluster, old, *flags, number=0, **options):
    program, _ = other_build(cluster, old.fingerprint, number)
    return cluster.serve(*flags, program=[program], **options)


def socket_in(cluster):
    return f"unix:{cluster.new_folder('socket')}/s"


@pytest.mark.parametrize(
    "launcher",
    [
        {"TORCHELASTIC_RUN_ID": "run"},
        {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "head", "MASTER_PORT": "29500"},
        {"SLURM_JOB_ID": "7"},
        {"PMIX_NAMESPACE": "prterun-7"},
        {"JOB_COMPLETION_INDEX": "{node}", "HOSTNAME": "train-{node}"},
    ],
    ids=lambda launcher: list(launcher)[-1],
)
def test_a_node_that_joins_in_a_rollout_gets_its_jobs_build(cluster, launcher):
    old, address = cluster.serve(), socket_in(cluster)

    def key(node, **more):
        env = {name: value.format(node=node) for name, value in launcher.items()} | more
        flags = ["--server", f"{old.address},{address}", "--cache-dir", cluster.new_folder("node")]
        return cluster.kiln("compile", cluster.graph(2), *flags, env=env).split()[0]

    first = key(0)
    new = serve_other(cluster, old, listen=address)
    assert {key(node) for node in range(1, 4)} == {first}
    assert new.metric("kiln_requests_total") == 0
    assert key(0, KILN_JOB="the next job") != first


def test_ranks_that_see_different_replicas_agree_or_are_told(cluster):
    old = cluster.serve()
    new = serve_other(cluster, old)
    graph = cluster.graph(2)
    for job in range(3):
        views = [old.address, f"{old.address},{new.address}"] * 3
        flags = ["--job", job, "--disk-cache", 0, "--connect-timeout", 0]
        ranks = [cluster.start([KILN, "compile", graph, "--server", v, *flags]) for v in views]
        results = [rank.communicate(timeout=30) for rank in ranks]
        # A rank that cannot reach the agreed build may move the job on, but never in silence.
        keys = {output.split()[0] for output, _ in results}
        assert len(keys) == 1 or any("moves on" in error for _, error in results)


def test_ranks_agree_through_a_load_balancer(cluster, valkey):
    flags = ["--insecure", *valkey.flags]
    old = cluster.serve(*flags, listen=f"127.0.0.1:{(first := free_port())}")
    serve_other(cluster, old, *flags, listen=f"127.0.0.1:{(second := free_port())}")
    balancer = Link(first, second)
    flags = ["--server", balancer.address, "--insecure", "--job", 7, "--disk-cache", 0]
    assert (
        len({cluster.kiln("compile", cluster.graph(2), *flags).split()[0] for _ in range(6)}) == 1
    )
    balancer.close()


def test_a_job_moves_on_when_its_build_is_gone_and_says_so(cluster):
    local = cluster.serve()
    old, address = serve_other(cluster, local, number=1), socket_in(cluster)
    ranks = [Rank(cluster, old, address, job=7, **QUICK) for _ in range(2)]
    assert {rank.compile(2)["build"] for rank in ranks} == {build_of(old)}
    new = serve_other(cluster, local, number=2, listen=address)
    assert {rank.compile(3)["build"] for rank in ranks} == {build_of(old)}
    assert ranks[0].warnings() == ""

    old.stop()
    for rank in ranks:
        assert rank.compile(2)["build"] == build_of(old)  # What it has is still good.
        moved = rank.compile(4)
        assert (moved["build"], moved["fallbacks"]) == (build_of(new), 0)
        (warning,) = rank.warnings().splitlines()
        assert build_of(old) in warning
        assert build_of(new) in warning


def test_a_job_whose_build_is_local_waits_for_it_and_then_moves_on(cluster):
    old, address = cluster.serve(), socket_in(cluster)
    rank = Rank(cluster, old, address, job=7, connect_timeout=0.1)
    rank.compile(2)
    new = serve_other(cluster, old, listen=address)
    old.stop()
    assert rank.compile(3) == {"build": build_of(old), "origin": "compiled", "fallbacks": 1}
    wait_for(lambda: "moves on" in rank.warnings())
    assert rank.compile(4)["build"] == build_of(new)


def test_a_process_with_no_job_id_keeps_its_build_across_children(cluster):
    old, address = cluster.serve(), socket_in(cluster)
    rank = Rank(cluster, old, address)
    rank.compile(2)
    new = serve_other(cluster, old, listen=address)
    assert rank.compile(3, env={"KILN_WORKERS": "1"})["build"] == build_of(old)
    assert Rank(cluster, old, address).compile(3)["build"] == build_of(new)


def test_the_ranks_of_a_node_fetch_a_kernel_once(cluster):
    server, node = cluster.serve(), cluster.new_folder("node")
    ranks = [Rank(cluster, server, node=node, job=7) for _ in range(4)]
    for rank in ranks:
        rank.compile(2)
    worker = server.freeze_worker()
    for rank in ranks:
        rank.ask(*range(3, 13))
    time.sleep(0.5)
    os.kill(worker, signal.SIGCONT)
    assert [len(rank.kernels()) for rank in ranks] == [10] * 4
    assert server.metric("kiln_requests_total") == 11


@pytest.mark.parametrize("job", ["", "7"])
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "silent"])
def test_hits_in_an_outage_need_no_compiler_and_no_retries(cluster, job, end):
    server, node = cluster.serve(), cluster.new_folder("node")
    settings = {"node": node, "job": job, "nvrtc": "/absent.so", "connect_timeout": 3600}
    first, later = (Rank(cluster, server, **settings) for _ in range(2))
    served = first.compile(2, target="cuda:sm_90")
    first.compile(2)
    server.process.send_signal(end)
    assert [rank.compile(2, target="cuda:sm_90") for rank in (first, later)] == [served, served]
    assert later.compile(2) == {"build": build_of(server), "origin": "disk", "fallbacks": 0}


def test_a_served_kernel_does_not_stand_in_for_a_local_one(cluster):
    node = cluster.new_folder("node")
    Rank(cluster, cluster.serve(), node=node).compile(2)
    assert Rank(cluster, node=node).compile(2)["origin"] == "compiled"


def test_a_bundle_needs_no_server_and_no_compiler(cluster):
    server, recorded, bundle = cluster.serve(), cluster.folder / "graphs", cluster.folder / "b"
    job = Rank(cluster, server, record=recorded)
    job.compile(2)
    served = job.compile(2, target="cuda:sm_90")
    cluster.kiln("compile", recorded, "--server", server.address, "--export", bundle)
    server.stop()

    # No worker may start: none stays within this limit.
    offline = Rank(cluster, bundle=bundle, nvrtc="/absent.so", compile_timeout=0)
    assert offline.compile(2)["origin"] == "disk"
    assert offline.compile(2, target="cuda:sm_90") == served
    assert offline.warnings() == ""
    assert "NVRTC" in offline.ask(3, target="cuda:sm_90").answer()["error"]
    assert "lacks a kernel" in offline.warnings()


def test_a_bundle_serves_newer_cpus_and_is_refused_if_damaged(cluster):
    bundle, graph = cluster.folder / "b", cluster.graph(2)
    key = cluster.kiln("compile", graph, "--target", "host:x86-64", "--export", bundle).split()[0]
    assert cluster.kiln("compile", graph, "--bundle", bundle).split()[0] == key
    cluster.launch(None, 2, "--bundle", bundle).check()

    whole = bundle.read_bytes()
    for damaged in (b"", whole[:-1], whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
        bundle.write_bytes(damaged)
        assert "damaged" in cluster.refusal("compile", graph, "--bundle", bundle)

    graph.write_text(str(scale_graph(2)))  # Not JSON.
    cluster.refusal("compile", graph, cluster.graph(3), "--export", cluster.folder / "partial")
    assert not (cluster.folder / "partial").exists()
