"""Measures the service: a job's start, the cost of a hit, and memory over many compiles.

./dev python -m bench.service.run [start] [hits] [memory] [kernels] [--recordings FOLDER]

bench/record_training.py makes such a folder. Without one, `start` asks for 200 small kernels.
"""

import argparse
import json
import resource
import statistics
import tempfile
from pathlib import Path
from typing import Any

from tests.cluster.harness import BUILD, KILN, Authority, Cluster, Valkey, is_running, memory_mib

LOAD = BUILD / "bin/service_bench"


def load(cluster: Cluster, *arguments: object, env: dict[str, str] | None = None) -> Any:
    process = cluster.start([LOAD, *arguments], env, stderr=None)
    return json.loads(process.communicate()[0])


def spread(values: list[float]) -> str:
    return f"median {statistics.median(values):.3g}, most {max(values):.3g}, all {sum(values):.4g}"


def kernels(cluster: Cluster, options: argparse.Namespace) -> None:
    """The sizes and compile times of a model's kernels, on one worker."""
    if not options.recordings:
        return print("kernels: skipped, since it needs --recordings")
    requests = [path.stat().st_size / 1000 for path in options.recordings.iterdir()]
    print(f"{len(requests)} graphs, KB: {spread(requests)}")
    for target in ("host", "cuda:sm_90"):
        server = cluster.serve()
        command = [KILN, "compile", options.recordings, "--target", target]
        cluster.start([*command, "--server", server.address], stderr=None).communicate()
        worker = max(memory_mib(pid, "VmHWM") for pid in server.workers())
        server.stop()
        seconds = [e["seconds"] for e in server.events() if e["event"] == "compiled"]
        sizes = [entry.stat().st_size / 1000 for entry in server.entries()]
        print(f"{target}: {len(sizes)} artifacts, KB: {spread(sizes)}")
        print(f"  seconds to compile: {spread(seconds)}; the worker's peak: {worker:.0f} MiB")


def start(cluster: Cluster, options: argparse.Namespace) -> None:
    """Ranks ask three cold replicas, over TLS with a token, for the same kernels."""
    env = {"RECORDINGS": str(options.recordings or "")}
    alone = load(cluster, "alone", env=env)
    print(
        f"one rank alone: {alone['seconds']:.2f} s, {alone['artifact_bytes']} bytes an artifact;"
        f" {options.ranks} ranks: {options.ranks * alone['seconds']:.0f} CPU seconds"
    )
    authority, token = Authority(cluster.folder / "pki"), cluster.secret_file()
    env |= {"KILN_TLS_CA": str(authority.ca), "KILN_TOKEN_FILE": str(token)}
    env["KILN_CONNECT_TIMEOUT"] = options.connect_timeout
    for mode in options.modes:
        flags = [*Valkey(cluster).start().flags, *authority.identity, "--token-file", token]
        replicas = [cluster.serve(*flags, listen="127.0.0.1:0") for _ in range(3)]
        idle = sum(memory_mib(r.process.pid) for r in replicas)
        result = load(cluster, mode, options.ranks, *(r.address for r in replicas), env=env)
        peak = sum(memory_mib(r.process.pid, "VmHWM") for r in replicas)
        stats = [Path(f"/proc/{r.process.pid}/stat").read_text().split() for r in replicas]
        cpu = sum(int(stat[13]) + int(stat[14]) for stat in stats) / 100
        print(
            f"{mode}: last rank ready after {result['seconds']:.1f} s, {result['errors']} errors,"
            f" compiles {[int(r.metric('kiln_compiles_total')) for r in replicas]},"
            f" {sum(r.metric('kiln_store_errors_total') for r in replicas):.0f} store errors;"
            f" servers took {cpu:.1f} CPU s and {(peak - idle) / options.ranks:.2f} MiB a rank"
        )
        for replica in replicas:
            replica.stop()


def hits(cluster: Cluster, _: argparse.Namespace) -> None:
    for name, listen in (("Unix socket", None), ("TCP", "127.0.0.1:0")):
        server = cluster.serve("--insecure", "--workers", 2, listen=listen)
        got = load(cluster, "hits", env={"KILN_SERVER": server.address, "KILN_INSECURE": "1"})
        print(f"{name}: empty call {got['empty_us']:.0f} us, {got['empty_per_s']:.0f} a second")
        for key in ("hit_us", "sdk_hit_us", "batched_us", "hits_per_s", "sdk_hits_per_s"):
            empty = got["empty_us" if key.endswith("_us") else "empty_per_s"]
            print(f"  {key}: {got[key]:.1f} ({got[key] / empty:.2f} of empty)")


def memory(cluster: Cluster, options: argparse.Namespace) -> None:
    idle = cluster.serve()
    sizes = [round(memory_mib(pid)) for pid in (idle.process.pid, *idle.workers())]
    print(f"idle server and its worker, MiB: {sizes}")
    server = cluster.serve("--memory-cache", "4MiB", "--disk-cache", "16MiB", "--workers", 2)
    env = {"KILN_SERVER": server.address}
    for line in cluster.start([LOAD, "churn", options.compiles], env, stderr=None).stdout:
        client = json.loads(line)
        print(
            f"{server.metric('kiln_compiles_total'):6.0f} compiles, MiB:"
            f" server {memory_mib(server.process.pid):.1f},"
            f" its cache {server.metric('kiln_memory_cache_bytes') / 2**20:.1f},"
            f" largest worker {max(map(memory_mib, filter(is_running, server.workers()))):.1f},"
            f" client after {client['done']} loads {client['mib']:.1f}",
            flush=True,
        )
    print(cluster.kiln("cache", "--cache-dir", server.cache, "--disk-cache", "16MiB"))


def main() -> None:
    benchmarks = {"start": start, "hits": hits, "memory": memory, "kernels": kernels}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=benchmarks)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--connect-timeout", default="60", help="the ranks', in seconds")
    modes = ["batched", "one-by-one"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--compiles", type=int, default=10_000)
    parser.add_argument("--recordings", type=lambda text: Path(text).resolve())
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in options.names or benchmarks:
        with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
            # The ranks here share a machine, but stand for ranks on many.
            cluster.env["KILN_ALWAYS_ASK"] = "1"
            benchmarks[name](cluster, options)


if __name__ == "__main__":
    main()
