"""Real servers, Valkeys and clients on loopback, for the tests and the benchmarks."""

import contextlib
import itertools
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
KILN = BUILD / "bin/kiln"
# A sanitized build is checked for faults. Its speed and size are not the product's.
SANITIZED = "SANITIZED" in os.environ
INPUT = np.arange(8, dtype=np.float32)


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    taken = time.monotonic() - start
    assert SANITIZED or taken < seconds, f"it took {taken:.1f} s"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def memory_mib(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def children_of(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"PPid:\t{pid}\n" in status.read_text():
                found.append(int(status.parent.name))
    return found


def scale_graph(factor):
    return {
        "inputs": [{"name": "x", "dtype": "f32", "shape": ["n"]}],
        "nodes": [{"name": "y", "op": "mul_scalar", "inputs": ["x"], "value": factor}],
        "outputs": ["y"],
    }


class Authority:
    """A certificate authority, with a certificate that serves either end on loopback."""

    def __init__(self, folder):
        folder.mkdir()
        self.ca, self.cert, self.key = folder / "ca.pem", folder / "cert.pem", folder / "key.pem"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for arguments in (
            f"-subj /CN={folder.name} -keyout ca.key -out ca.pem",
            "-subj /CN=kiln -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
            " -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,IP:127.0.0.1",
        ):
            command = f"{request} {arguments}".split()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        self.identity = ["--tls-cert", self.cert, "--tls-key", self.key]


class Server:
    def __init__(self, cluster, *flags, listen=None, cache=None, program=(KILN,), env=None):
        folder = cluster.new_folder("server")
        self.cache = cache or folder / "cache"
        self.log = folder / "log"
        command = [*program, "serve", "--listen", listen or f"unix:{folder}/s", "--workers", 1]
        command += ["--cache-dir", self.cache, "--metrics", "127.0.0.1:0", *flags]
        with self.log.open("w") as log:
            self.process = cluster.start(command, env, stderr=log)
        banner = [self.process.stdout.readline().split() for _ in range(2)]
        assert all(banner), self.log.read_text()
        self.metrics_url, self.address = (line[-1] for line in banner)

    def metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.metrics_url, timeout=10) as response:
            return response.read().decode()

    def metric(self, prefix):
        """The sum of the series that begin so."""
        lines = [line for line in self.metrics().splitlines() if line.startswith(prefix)]
        assert lines, f"no metric {prefix}"
        return sum(float(line.split()[-1]) for line in lines)

    def events(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    @property
    def fingerprint(self):
        return next(e["fingerprint"] for e in self.events() if e["event"] == "listening")

    def workers(self):
        return children_of(self.process.pid)

    def freeze_worker(self):
        """Makes the next compile last until the worker is continued or killed, or for 5 s."""
        (worker,) = self.workers()
        os.kill(worker, signal.SIGSTOP)
        return worker

    def await_compile(self):
        wait_for(lambda: self.metric("kiln_compiles_in_flight") == 1)

    def entries(self):
        return sorted(p for p in self.cache.glob("artifacts/*/*") if not p.suffix)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(20) == 0, self.log.read_text()


class Valkey:
    """With TLS and a password. It starts when told to."""

    def __init__(self, cluster):
        self.cluster, self.port = cluster, free_port()
        self.authority = Authority(cluster.new_folder("valkey") / "pki")
        self.password_file = cluster.secret_file()
        self.password = self.password_file.read_text().strip()
        self.flags = ["--valkey", f"rediss://127.0.0.1:{self.port}", "--store-retry", 1]
        self.flags += ["--valkey-ca", self.authority.ca]
        self.flags += ["--valkey-password-file", self.password_file]

    def start(self):
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", 0, "--tls-port", self.port]
        command += ["--tls-cert-file", self.authority.cert, "--tls-key-file", self.authority.key]
        command += ["--tls-auth-clients", "no", "--requirepass", self.password, "--save", ""]
        self.process = self.cluster.start(command)
        wait_for(lambda: self.run("PING") == "PONG")
        return self

    def run(self, *words):
        command = ["valkey-cli", "--tls", "--cacert", self.authority.ca, "-p", self.port, *words]
        client = self.cluster.start(command, {"REDISCLI_AUTH": self.password})
        return client.communicate(timeout=10)[0].strip()


class Launch:
    """A `kiln run` of a graph that scales its input."""

    def __init__(self, cluster, factor, flags):
        self.factor, self.folder = factor, cluster.new_folder("run")
        np.save(self.folder / "x.npy", INPUT)
        command = [KILN, "run", cluster.graph(factor), "--input", f"x={self.folder}/x.npy"]
        self.process = cluster.start([*command, "--output-dir", self.folder, *flags])

    def check(self):
        error = self.process.communicate(timeout=40)[1]
        assert self.process.returncode == 0, error
        np.testing.assert_array_equal(np.load(self.folder / "y.npy"), INPUT * self.factor)

    def failure(self):
        return one_line_failure(self.process)


def one_line_failure(process, status=1):
    error = process.communicate(timeout=40)[1]
    assert (process.returncode, error.count("\n")) == (status, 1), error
    return error


class Cluster(contextlib.AbstractContextManager):
    """Owns a folder and every process started in it."""

    def __init__(self, folder):
        self.folder, self.processes, self.numbers = folder, [], itertools.count()
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("KILN_")}
        self.env |= {"XDG_CACHE_HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
        reports = f"log_path={folder}/sanitizer:verify_asan_link_order=0"
        self.env["ASAN_OPTIONS"] = f"{os.environ.get('ASAN_OPTIONS', '')}:{reports}"

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
        reports = "".join(report.read_text() for report in self.folder.glob("sanitizer.*"))
        assert not reports, reports

    def new_folder(self, name):
        folder = self.folder / f"{name}{next(self.numbers)}"
        folder.mkdir()
        return folder

    def secret_file(self):
        path = self.new_folder("secret") / "secret"
        path.write_text(secrets.token_hex(16) + "\n")
        return path

    def graph(self, factor):
        path = self.new_folder("graph") / f"scale{factor}.json"
        path.write_text(json.dumps(scale_graph(factor)))
        return path

    def start(self, command, env=None, stderr=subprocess.PIPE, stdin=None):
        words = [str(word) for word in command]
        options = {"cwd": self.folder, "env": self.env | (env or {}), "text": True, "stdin": stdin}
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=stderr, **options)
        self.processes.append(process)
        return process

    def kiln(self, *arguments, env=None):
        """The output of a command that must succeed."""
        process = self.start([KILN, *arguments], env)
        output, error = process.communicate(timeout=60)
        assert process.returncode == 0, error
        return output

    def refusal(self, *arguments, status=2):
        return one_line_failure(self.start([KILN, *arguments]), status)

    def serve(self, *flags, **options):
        return Server(self, *flags, **options)

    def launch(self, server, factor, *flags):
        return Launch(self, factor, ["--server", server.address, *flags] if server else flags)

    def origin(self, server, factor, *flags):
        """Where the artifact came from. The kernel is then run and checked."""
        where = ["--server", server.address] if server else []
        origin = self.kiln("compile", self.graph(factor), *where, *flags).split()[1]
        self.launch(server, factor, *flags).check()
        return origin
