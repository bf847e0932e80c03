"""Runs train.py on four ranks against one server, which it kills in the middle of training."""

import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import kiln


def metric(url: str, name: str) -> int:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        lines = response.read().decode().splitlines()
    return sum(int(line.split()[-1]) for line in lines if line.startswith(name))


def train(folder: str, server: subprocess.Popen[str]) -> int:
    assert server.stdout is not None
    metrics, address = (server.stdout.readline().split()[-1] for _ in range(2))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    command += [f"--master-port={port}", str(Path(__file__).with_name("train.py"))]
    environment = os.environ | {
        "KILN_SERVER": address,
        "KILN_DISK_CACHE": "0",  # The ranks share nothing else, as if on four machines.
        "KILN_CONNECT_TIMEOUT": "1",
        "TORCHINDUCTOR_CACHE_DIR": folder,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout or ():
            print(line, end="", flush=True)
            if line.startswith("halfway"):
                compiles = metric(metrics, "kiln_compiles_total")
                requests = metric(metrics, "kiln_requests_total")
                server.kill()
                print(f"killed the server after {compiles} compiles for {requests} requests")
    return job.returncode


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        command = [kiln.PROGRAM, "serve", "--listen", f"unix:{folder}/socket", "--log-level=error"]
        command += ["--cache-dir", f"{folder}/cache", "--metrics", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                return train(folder, server)
            finally:
                server.kill()


if __name__ == "__main__":
    sys.exit(main())
