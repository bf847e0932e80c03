#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#
# sbatch job.sbatch COMMAND...
# Starts a kiln server for this job alone, on its first node, and runs COMMAND as every task.
set -euo pipefail

host=${SERVER_HOST:-$(hostname)}
bind=${SERVER_BIND:-0.0.0.0}

# In the submit folder, since every node must read them. Only this user can enter it.
credentials=$(mktemp -d "$PWD/.kiln-XXXXXX")
trap 'rm -rf "$credentials"' EXIT
openssl rand -hex 32 >"$credentials/token"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=kiln \
  -addext "subjectAltName=DNS:$host" -keyout "$credentials/key.pem" -out "$credentials/cert.pem"
export KILN_TOKEN_FILE=$credentials/token

# Port 0 takes any free port, and the server prints it once it is ready.
log=kiln-$SLURM_JOB_ID.log
coproc SERVER {
  exec kiln serve --listen "$bind:0" --tls-cert "$credentials/cert.pem" \
    --tls-key "$credentials/key.pem" 2>"$log"
}
server=$SERVER_PID
if ! read -r _ _ address <&"${SERVER[0]}"; then
  cat "$log" >&2
  exit 1
fi
trap 'rm -rf "$credentials"; kill "$server"; wait' EXIT

export KILN_SERVER=$host:${address##*:} KILN_TLS_CA=$credentials/cert.pem
srun "$@"
