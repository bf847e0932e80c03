import json
import os
import pty
import re

import pytest
from harness import KILN, scale_graph


def test_a_recording_warms_a_server_for_the_next_job(cluster):
    recorded = cluster.folder / "recorded"
    for factor in (2, 3, 2):
        cluster.launch(None, factor, "--record", recorded).check()
    server = cluster.serve()
    assert cluster.kiln("compile", recorded, "--server", server.address).count(" compiled ") == 2
    assert cluster.origin(server, 3) == "memory"


def test_a_recording_is_explained_for_its_own_target(cluster):
    recorded = cluster.folder / "recorded"
    cluster.kiln("compile", cluster.graph(2), "--target", "host:x86-64-v2", "--record", recorded)
    (recording,) = recorded.iterdir()
    assert "host:x86-64-v2" in cluster.kiln("explain", recording)
    assert "host:x86-64-v4" in cluster.kiln("explain", recording, "--target", "host:x86-64-v4")


def test_compile_goes_past_a_bad_file_and_shows_progress_only_on_a_terminal(cluster):
    bad = cluster.folder / "bad.json"
    bad.write_text("{")
    process = cluster.start([KILN, "compile", bad, cluster.graph(2)])
    output, error = process.communicate()
    assert re.fullmatch(r"[0-9a-f]{64} compiled +[\d.]+ \S+scale2.json\n", output)
    assert (process.returncode, error.count("\n"), "bad.json" in error) == (2, 1, True)

    screen, terminal = pty.openpty()
    cluster.start([KILN, "compile", cluster.graph(2), cluster.graph(3)], stderr=terminal).wait()
    assert b"] 1/2" in os.read(screen, 4096)


def test_the_version_shows_the_fingerprints(cluster):
    host = cluster.serve().fingerprint
    assert f"\nhost  {host}\ncuda  {host}/nvrtc-" in cluster.kiln("--version")
    without_nvrtc = cluster.kiln("--version", env={"KILN_NVRTC": str(cluster.folder / "none")})
    assert f"\nhost  {host}\ncuda  compiling for CUDA needs NVRTC" in without_nvrtc


def test_cache_shows_usage_and_purges(cluster):
    assert [cluster.origin(None, 2) for _ in range(2)] == ["compiled", "disk"]
    assert "entries  1\n" in cluster.kiln("cache")
    assert "removed 1 " in cluster.kiln("cache", "purge")
    assert cluster.origin(None, 2) == "compiled"


def test_an_unusable_cache_is_a_warning(cluster):
    shared = cluster.new_folder("shared")
    shared.chmod(0o777)
    process = cluster.start([KILN, "compile", cluster.graph(2)], {"KILN_CACHE_DIR": str(shared)})
    error = process.communicate()[1]
    assert (process.returncode, error.count("\n"), "--trust-cache-dir" in error) == (0, 1, True)
    assert not list(shared.iterdir())


@pytest.mark.parametrize("remote", [False, True])
def test_explain(cluster, remote):
    where = ["--server", cluster.serve().address] if remote else []
    two, three = cluster.graph(2), cluster.graph(3)
    key = cluster.kiln("compile", two, *where).split()[0]
    text = cluster.kiln("explain", two, *where)
    assert f"key {key}" in text
    assert cluster.kiln("hash", two).strip() in text
    assert re.search(r"kernel 0: .*\n  moves 8 ?\* ?s0 bytes", text)
    assert "__global__" in cluster.kiln("explain", two, "--code", "--target", "cuda:sm_90", *where)
    assert "/set312/1" in cluster.kiln("explain", two, "--picture", *where)

    assert re.search(r"\n- .*2\.0.*\n\+ .*3\.0", cluster.kiln("explain", two, three, *where))
    three.write_text(json.dumps(scale_graph(2)).replace('"x"', '"renamed"'))
    assert "one key" in cluster.kiln("explain", two, three, *where)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a command"),
        (["compil"], "unknown command 'compil'"),
        (["compile"], "GRAPH is required"),
        (["serve", "--workers", "many"], "--workers"),
        (["serve", "--listen", "8080"], "HOST:PORT"),
        (["serve", "--token-file", "missing"], "--token-file"),
        (["cache", "prge"], "usage or purge"),
    ],
)
def test_bad_usage_is_one_line(cluster, arguments, cause):
    assert cause in cluster.refusal(*arguments)
