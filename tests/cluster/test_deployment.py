"""What ships for operators, run with the containers' paths and names mapped to this machine's."""

import os
import subprocess
import time

from harness import KILN, ROOT, free_port, wait_for

DOCKER = ROOT / "docker"


def test_the_containers_settings_and_credentials_work_together(cluster):
    credentials, port = cluster.folder / "credentials", free_port()
    make_credentials = [DOCKER / "make-credentials.sh", credentials]
    subprocess.run(make_credentials, check=True, capture_output=True)
    assert credentials.stat().st_mode & 0o077 == 0
    assert subprocess.run(make_credentials, capture_output=True).returncode != 0

    def localised(name):
        text = (DOCKER / "kubernetes" / name).read_text()
        for theirs, ours in {
            "/etc/kiln": credentials / "server",
            "/etc/valkey/credentials": credentials / "valkey",
            "kiln-valkey": "localhost",
            "6379": port,
        }.items():
            text = text.replace(theirs, str(ours))
        return text

    (cluster.folder / "valkey.conf").write_text(localised("valkey.conf"))
    valkey = cluster.start(["valkey-server", "valkey.conf", "--bind", "127.0.0.1"])
    assert any("Ready to accept" in line for line in valkey.stdout)

    env = dict(line.split("=") for line in localised("kiln.env").splitlines() if line[0] != "#")
    replicas = [cluster.serve(listen="127.0.0.1:0", env=env) for _ in range(2)]
    for replica in replicas:
        replica.address = replica.address.replace("127.0.0.1", "localhost")
    client = ["--tls-ca", credentials / "client/ca.pem"]
    assert "needs a token" in cluster.launch(replicas[0], 2, *client).failure()
    client += ["--token-file", credentials / "client/token"]
    assert [cluster.origin(replica, 2, *client) for replica in replicas] == ["compiled", "shared"]
    assert [replica.metric("kiln_store_errors_total") for replica in replicas] == [0, 0]

    expiry = 'kiln_certificate_expiry_timestamp_seconds{file="tls-cert"}'
    before = replicas[0].metric(expiry)
    wait_for(lambda: time.time() > before - 365 * 86400 + 1)
    for arguments in (["--renew", credentials], ["--team", credentials, "vision"]):
        subprocess.run([make_credentials[0], *arguments], check=True, capture_output=True)
    wait_for(lambda: replicas[0].metric(expiry) > before)
    client[-1] = credentials / "team-vision/token"
    wait_for(lambda: cluster.launch(replicas[0], 3, *client).process.wait(20) == 0)
    assert replicas[0].metric('kiln_team_requests_total{team="vision"}') == 1


def test_the_slurm_example_serves_its_tasks(cluster):
    """A stand-in for srun runs the task here."""
    tools = cluster.new_folder("bin")
    (tools / "srun").write_text('#!/bin/sh\nexec "$@"\n')
    (tools / "srun").chmod(0o700)
    env = {"PATH": f"{tools}:{KILN.parent}:{os.environ['PATH']}", "SLURM_JOB_ID": "1"}
    env |= {"SERVER_HOST": "localhost", "SERVER_BIND": "127.0.0.1"}
    script = [ROOT / "examples/slurm/job.sbatch", "kiln", "compile", cluster.graph(2)]
    job = cluster.start(["bash", *script], env, stderr=subprocess.STDOUT)
    output = job.communicate(timeout=30)[0]
    assert job.returncode == 0, output
    assert '"event":"compiled"' in (cluster.folder / "kiln-1.log").read_text()
    assert not list(cluster.folder.glob(".kiln-*"))
