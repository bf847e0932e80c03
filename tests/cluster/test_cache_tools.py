import pytest
from harness import wait_for
from ranks import Rank


def test_warming_again_refills_a_valkey_that_lost_its_contents(cluster, valkey):
    first, second = cluster.serve(*valkey.flags), cluster.serve(*valkey.flags)
    graphs = [cluster.graph(2), cluster.graph(3)]
    for some in (graphs[:1], graphs):
        cluster.kiln("compile", *some, "--server", first.address)
        valkey.run("FLUSHALL")
        cluster.kiln("compile", *some, "--server", first.address)
        assert valkey.run("KEYS", "kiln:artifact:*").count("kiln:") == len(some)
    assert cluster.origin(second, 2) == "shared"


def test_warming_fills_a_valkey_that_has_just_come_back(cluster, valkey):
    server = cluster.serve(*valkey.flags, "--store-retry", 600)
    valkey.process.kill()
    valkey.process.wait()
    graphs = [cluster.graph(2), cluster.graph(3)]
    cluster.kiln("compile", graphs[0], "--server", server.address)
    valkey.start()
    for count, graph in enumerate(reversed(graphs), 1):  # A miss, and then a hit.
        cluster.kiln("compile", graph, "--server", server.address)
        assert valkey.run("KEYS", "kiln:artifact:*").count("kiln:") == count


def test_warming_takes_every_target_that_is_named(cluster):
    targets = ["host:x86-64", "host:x86-64-v3", "host:x86-64"]
    flags = [word for target in targets for word in ("--target", target)]
    lines = cluster.kiln("compile", cluster.graph(2), *flags).splitlines()
    alone = [cluster.kiln("compile", cluster.graph(2), "--target", t).split() for t in targets[:2]]
    assert sorted(line.split()[0] for line in lines) == sorted(words[0] for words in alone)
    assert [words[1] for words in alone] == ["disk", "disk"]


def test_an_entry_of_another_type_in_valkey_costs_one_compile(cluster, valkey):
    first, second, third = (cluster.serve(*valkey.flags) for _ in range(3))
    graphs = [cluster.graph(factor) for factor in range(2, 8)]
    key = cluster.kiln("compile", *graphs, "--server", first.address).split()[0]
    valkey.run("DEL", f"kiln:artifact:{key}")
    valkey.run("LPUSH", f"kiln:artifact:{key}", "other")
    outputs = [cluster.kiln("compile", *graphs, "--server", s.address) for s in (second, third)]
    assert [output.count(" compiled ") for output in outputs] == [1, 0]


def test_an_operator_purges_one_key_from_every_replica(cluster, valkey):
    tokens, team, admin = cluster.folder / "tokens", cluster.secret_file(), cluster.secret_file()
    tokens.write_text(f"{team.read_text()}{admin.read_text().strip()} name=admin")
    flags = [*valkey.flags, "--insecure", "--token-file", tokens, "--operator", "admin"]
    replicas = [cluster.serve(*flags, listen="127.0.0.1:0") for _ in range(2)]

    def compile_on(replica, factor):
        where = ["--server", replica.address, "--insecure", "--token-file", team]
        return cluster.kiln("compile", cluster.graph(factor), *where).split()[:2]

    (key, _), *_ = (compile_on(replica, factor) for factor in (2, 3) for replica in replicas)
    service = ",".join(replica.address for replica in replicas)
    purge = ["cache", "purge", key, "--server", service, "--insecure", "--token-file"]
    assert "--operator" in cluster.refusal(*purge, team, status=1)
    assert cluster.kiln(*purge, admin).count("disk, memory") == 2
    assert [compile_on(replica, 2)[1] for replica in replicas] == ["compiled", "shared"]
    assert [compile_on(replica, 3)[1] for replica in replicas] == ["memory", "memory"]
    wait_for(lambda: any(e["event"] == "purge" for e in replicas[0].events()))

    replicas[1].stop()
    assert replicas[1].address in cluster.refusal(*purge, admin, status=1)
    assert compile_on(replicas[0], 2)[1] == "compiled"


def test_one_key_is_purged_from_what_this_node_was_served(cluster):
    server, node = cluster.serve(), cluster.new_folder("node")
    Rank(cluster, server, node=node).ask(2, 3).kernels()
    where = ["--server", server.address, "--cache-dir", node]
    key = cluster.kiln("compile", cluster.graph(2), *where).split()[0]
    assert f"{node}: removed" in cluster.kiln("cache", "purge", key, *where)
    kernels = Rank(cluster, server, node=node).ask(2, 3).kernels()
    assert [kernel["origin"] for kernel in kernels] == ["compiled", "disk"]


def test_one_key_is_purged_from_the_local_cache(cluster):
    key = cluster.kiln("compile", cluster.graph(2)).split()[0]
    cluster.kiln("compile", cluster.graph(3))
    assert "removed" in cluster.kiln("cache", "purge", key)
    assert [cluster.origin(None, factor) for factor in (2, 3)] == ["compiled", "disk"]


@pytest.mark.parametrize("key", ["", "abc", "g" * 64, "../" * 21 + "a"])
def test_a_malformed_key_purges_nothing(cluster, key):
    cluster.kiln("compile", cluster.graph(2))
    assert "is not a key" in cluster.refusal("cache", "purge", key)
    assert cluster.origin(None, 2) == "disk"
