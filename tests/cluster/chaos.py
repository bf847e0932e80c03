"""Jobs against replicas, a store and links that turn slow, stall, half break and are upgraded.

    ./dev python tests/cluster/chaos.py --seconds 1800 --jobs 8

It passes if no request fails or waits too long, and no job sees a second build while its own is
served. The seed fixes the faults and the requests, though not how they interleave.
"""

import argparse
import collections
import contextlib
import math
import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import KILN, Authority, Cluster, Valkey, free_port
from links import Link
from ranks import Rank, other_build

LONGEST_WAIT = 20
NODES_PER_JOB, RANKS_PER_NODE = 2, 4
THINK_SECONDS = 4
STEP_SECONDS = 5  # A job needs new kernels this often.


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Replica:
    """An address, behind a link, at which servers come and go."""

    def __init__(self, cluster, flags):
        self.cluster, self.flags, self.server = cluster, flags, None
        self.listen = f"127.0.0.1:{(port := free_port())}"
        self.link = Link(port)

    def start(self, program):
        self.program = program
        self.server = self.cluster.serve(*self.flags, listen=self.listen, program=[program])

    def kill(self):
        self.server.process.kill()
        self.server.process.wait()


def link_fault(**attributes):
    def fault(holder, wait):
        vars(holder.link).update(attributes)
        wait()
        holder.link.heal()

    return fault


def repeated(action, period):
    def fault(holder, wait):
        while not wait(period):
            action(holder)

    return fault


def suspended(pids_of):
    def fault(holder, wait):
        send(pids := pids_of(holder), signal.SIGSTOP)
        wait()
        send(pids, signal.SIGCONT)

    return fault


def crash(replica, wait):
    replica.kill()
    wait()
    replica.start(replica.program)


def crash_store(valkey, wait):
    valkey.process.kill()
    wait()
    valkey.start()


REPLICA_FAULTS = {
    "slow link": link_fault(delay=0.7),
    "narrow link": link_fault(bytes_per_second=2000),
    "stalled link": link_fault(stalled=True),
    "link that loses full packets": link_fault(loses_full_packets=True),
    "link that resets": repeated(lambda replica: replica.link.reset(), 0.3),
    "stalled replica": suspended(lambda replica: [replica.server.process.pid]),
    "stalled workers": suspended(lambda replica: replica.server.workers()),
    "dying workers": repeated(lambda replica: send(replica.server.workers(), signal.SIGKILL), 0.1),
    "crashed replica": crash,
}
STORE_FAULTS = {
    "slow store": link_fault(delay=0.25),
    "stalled store": link_fault(stalled=True),
    "flushed store": repeated(lambda valkey: valkey.run("FLUSHALL"), 1),
    "crashed store": crash_store,
}
OUTAGES = {"silent outage": link_fault(stalled=True), "outage": link_fault(refuses=True)}


class Service:
    """Two pairs of replicas. A rollout starts the next build on one, then empties the other."""

    def __init__(self, cluster, random):
        self.random, self.faults = random, collections.Counter()
        self.valkey = Valkey(cluster).start()
        self.valkey.link = Link(self.valkey.port)
        self.authority, self.token = Authority(cluster.folder / "pki"), cluster.secret_file()
        flags = [*self.valkey.flags, "--valkey", f"rediss://{self.valkey.link.address}"]
        flags += [*self.authority.identity, "--token-file", self.token]
        flags += ["--drain-timeout", 10]  # No other fault begins while a replica drains.
        self.pairs = [[Replica(cluster, flags) for _ in range(2)] for _ in range(2)]
        self.replicas = [replica for pair in self.pairs for replica in pair]

        own = cluster.kiln("--version").split()[3].split("/")[0]
        self.builds = [(KILN, own), *(other_build(cluster, own, n) for n in (1, 2))]
        self.live = {}  # The pair of each build that is deployed, oldest first.
        self.unserved = {build: [[-math.inf, math.inf]] for _, build in self.builds}
        self.outages, self.rollouts = [], 0
        self.deploy()

    def deploy(self):
        program, build = self.builds[self.rollouts % len(self.builds)]
        pair = self.live[build] = self.pairs[self.rollouts % 2]
        self.rollouts += 1
        for replica in pair:
            replica.start(program)
        self.unserved[build][-1][1] = time.monotonic()

    def retire(self):
        build = next(iter(self.live))
        self.unserved[build].append([time.monotonic(), math.inf])
        for replica in self.live.pop(build):
            replica.server.process.terminate()
            replica.server.process.wait(150)

    def suffer(self, seconds, outage):
        """A fault in the store, and in one replica of each build or in the links of them all."""
        choose, start = self.random.choice, time.monotonic()
        if outage:
            name = choose(list(OUTAGES))
            victims = [(name, replica) for replica in self.replicas]
        else:
            victims = [(choose(list(REPLICA_FAULTS)), choose(pair)) for pair in self.live.values()]
        if self.random.random() < 0.5:
            victims.append((choose(list(STORE_FAULTS)), self.valkey))
        names = [name for name, _ in victims]
        self.faults.update(set(names) if outage else names)
        print(f"{start:.0f} s, for {seconds:.0f} s:", ", ".join(dict.fromkeys(names)), flush=True)

        over, faults = threading.Event(), REPLICA_FAULTS | STORE_FAULTS | OUTAGES
        with ThreadPoolExecutor(len(victims)) as pool:
            running = [pool.submit(faults[name], victim, over.wait) for name, victim in victims]
            for replica in self.replicas if "outage" in names else ():
                replica.link.reset()
            time.sleep(seconds)
            over.set()
            for fault in running:
                fault.result()
        if outage:
            self.outages.append((start, time.monotonic()))

    def run(self, end, stage_seconds):
        while time.monotonic() < end:
            stage_end = min(end, time.monotonic() + stage_seconds)
            while (left := stage_end - time.monotonic()) > 1:
                self.suffer(min(left, self.random.uniform(3, 25)), self.random.random() < 0.08)
                time.sleep(self.random.uniform(0, 3))
            if len(self.live) == 1:
                self.deploy()
            else:
                self.retire()

    def close(self):
        for holder in (self.valkey, *self.replicas):
            holder.link.close()


def run_rank(rank, series, random, start, end, job_seconds):
    """One rank of a series of jobs, each of which follows the last. Returns its answers."""
    answers = []
    while (now := time.monotonic() + random.expovariate(1 / THINK_SECONDS)) < end:
        time.sleep(max(0, now - time.monotonic()))
        job = f"{series}.{int((now - start) / job_seconds + series / 7)}"
        newest = 2 + series * 10_000 + int((now - start) / STEP_SECONDS) * 4
        if random.random() < 0.3:
            factors = range(newest, newest + 4)
        else:
            factors = [max(2, newest - int(random.expovariate(0.2)))]
        answers.append(rank.ask(*factors, env={"KILN_JOB": job}).answer() | {"job": job})
    return answers


def overlaps(intervals, start, end):
    return any(first <= end and start <= last for first, last in intervals)


def builds_seen(answers):
    """How many jobs saw one build, how many two, and so on."""
    builds = collections.defaultdict(set)
    for answer in answers:
        builds[answer["job"]].update(kernel["build"] for kernel in answer.get("kernels", ()))
    return dict(sorted(collections.Counter(map(len, builds.values())).items()))


def second_builds(answers, service):
    """Describes each time that a job saw a new build while all those that it had were served."""
    builds, starts, excused = collections.defaultdict(list), {}, collections.Counter()
    for answer in sorted(answers, key=lambda answer: answer["end"]):
        job, start, end = answer["job"], answer["start"], answer["end"]
        # A node that starts in an outage cannot learn what the others use.
        first = starts.setdefault(job, start)
        began_in_outage = overlaps(service.outages, first - LONGEST_WAIT, first + LONGEST_WAIT)
        for build in (kernel["build"] for kernel in answer.get("kernels", ())):
            if build in builds[job]:
                continue
            gaps = [gap for own in builds[job] for gap in service.unserved[own]]
            if overlaps(gaps, start, end):
                excused["its own had left"] += 1
            elif builds[job] and overlaps(service.outages, start, end):
                excused["in an outage"] += 1
            elif builds[job] and began_in_outage:
                excused["it began in an outage"] += 1
            elif builds[job]:
                yield f"job {job} had {builds[job]}, and saw {build} at {start:.0f} to {end:.0f} s"
            builds[job].append(build)
    print(f"why a job saw a further build: {dict(excused)}")


def run(cluster, seed, seconds, jobs):
    """Prints a summary, and returns what went wrong."""
    service = Service(cluster, random.Random(seed))
    links = [replica.link for replica in service.replicas]
    credentials = {"tls_ca": service.authority.ca, "token_file": service.token}
    ranks = [
        (series, Rank(cluster, *links, node=node, **credentials))
        for series in range(jobs)
        for node in [cluster.new_folder("node") for _ in range(NODES_PER_JOB)]
        for _ in range(RANKS_PER_NODE)
    ]
    for _, rank in ranks:
        rank.ask().kernels()  # It has started.

    start = time.monotonic()
    end, stage_seconds = start + seconds, min(90, seconds / 3.5)
    with contextlib.closing(service), ThreadPoolExecutor(len(ranks)) as pool:
        running = [
            pool.submit(
                run_rank, rank, series, random.Random(f"{seed} {i}"), start, end, 2 * stage_seconds
            )
            for i, (series, rank) in enumerate(ranks)
        ]
        try:
            service.run(end, stage_seconds)
            answers = [answer for rank in running for answer in rank.result(3 * LONGEST_WAIT)]
        finally:
            for _, rank in ranks:
                rank.process.kill()

    waits = sorted(answer["end"] - answer["start"] for answer in answers)
    origins = collections.Counter(k["origin"] for a in answers for k in a.get("kernels", ()))
    warnings = "".join(rank.warnings() for _, rank in ranks)
    print(f"{len(ranks)} clients, {len({a['job'] for a in answers})} jobs, {len(waits)} requests")
    print(f"{service.rollouts - 1} rollouts; faults: {dict(service.faults)}")
    print(f"origins: {dict(origins)}")
    print(f"jobs by the number of builds that they saw: {builds_seen(answers)}")
    print(*(f"{warnings.count(text)} said '{text}';" for text in ("moves on", "compiling locally")))
    for share in (0.5, 0.99, 1):
        print(f"{share:.0%} waited at most {waits[int(share * (len(waits) - 1))]:.3f} s")
    for answer in sorted(answers, key=lambda answer: answer["start"] - answer["end"])[:5]:
        print("job {job} waited from {start:.1f} to {end:.1f} s:".format(**answer), end=" ")
        print(answer.get("error") or [tuple(kernel.values()) for kernel in answer["kernels"]])
    return [
        *(f"failed: {answer}" for answer in answers if "error" in answer),
        *(f"waited: {a}" for a in answers if a["end"] - a["start"] > LONGEST_WAIT),
        *second_builds(answers, service),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--jobs", type=int, default=8, help="at a time, each of 8 ranks")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        problems = run(cluster, options.seed, options.seconds, options.jobs)
    print(*problems, f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
