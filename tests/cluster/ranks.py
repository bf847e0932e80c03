"""A job's ranks: processes that use the Python SDK. As a script, this file is one of them."""

import json
import os
import subprocess
import sys
import time

import numpy as np
from harness import BUILD, INPUT, KILN, ROOT, SANITIZED, scale_graph


def other_build(cluster, fingerprint, number=0):
    """A copy of the program with another build id. Returns its path and that id."""
    old = fingerprint.split("/")[0].removeprefix("kiln-")
    new = f"{number:0{len(old)}x}"
    path = cluster.new_folder("build") / "kiln"
    path.write_bytes(KILN.read_bytes().replace(old.encode(), new.encode()))
    path.chmod(0o700)
    return path, f"kiln-{new}"


class Rank:
    """Ranks on one `node` share a cache folder. By default, a rank has a node to itself."""

    def __init__(self, cluster, *servers, node=None, program=(), **settings):
        env = {f"KILN_{name.upper()}": str(value) for name, value in settings.items()}
        env["KILN_SERVER"] = ",".join(getattr(server, "address", server) for server in servers)
        env["KILN_CACHE_DIR"] = str(node or cluster.new_folder("node"))
        env |= {"PYTHONPATH": str(BUILD / "python"), "OMP_NUM_THREADS": "1"}
        if SANITIZED:  # Such a build has no package, so the default one runs its program.
            env |= {"PYTHONPATH": str(ROOT / "build/python"), "KILN_PROGRAM": str(KILN)}
        self.log = cluster.new_folder("rank") / "log"
        with self.log.open("w") as log:
            command = [*program, sys.executable, __file__]
            self.process = cluster.start(command, env, stderr=log, stdin=subprocess.PIPE)

    def ask(self, *graphs, **options):
        """A graph may be given as the factor that it scales by. Its kernel is then checked."""
        print(json.dumps({"graphs": graphs, **options}), file=self.process.stdin, flush=True)
        return self

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self.warnings()
        return json.loads(line)

    def kernels(self):
        answer = self.answer()
        assert "error" not in answer, answer["error"]
        return answer["kernels"]

    def compile(self, graph, **options):
        return self.ask(graph, **options).kernels()[0]

    def warnings(self):
        return self.log.read_text()


def compile_and_check(kiln, graphs, target):
    sources = [graph if isinstance(graph, dict) else scale_graph(graph) for graph in graphs]
    if target != "host":
        return [{"bytes": len(kiln.compile_artifact(source, target))} for source in sources]
    kernels = kiln.compile_batch(sources)
    for graph, kernel in zip(graphs, kernels, strict=True):
        assert isinstance(graph, dict) or np.array_equal(kernel(INPUT)[0], INPUT * graph)
    return [
        {"build": k.fingerprint.split("/")[0], "origin": k.origin, "fallbacks": k.fallbacks}
        for k in kernels
    ]


def main():
    import kiln

    for line in sys.stdin:
        request = json.loads(line)
        os.environ.update(request.get("env", {}))
        start = time.monotonic()
        try:
            target = request.get("target", "host")
            answer = {"kernels": compile_and_check(kiln, request["graphs"], target)}
        except kiln.Error as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer | {"start": start, "end": time.monotonic()}), flush=True)


if __name__ == "__main__":
    main()
