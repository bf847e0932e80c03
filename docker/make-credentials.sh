#!/usr/bin/env bash
# Usage: make-credentials.sh FOLDER [NAME...]
# Fills a new FOLDER with server/, valkey/ and client/: the secrets that each of those may hold.
# Clients may then reach the service as kiln, localhost, or any DNS NAME given.
set -euo pipefail
folder=${1:?usage: make-credentials.sh FOLDER [NAME...]}
shift

# Containers run as other users, so the files are readable and this folder alone guards them.
mkdir --mode=700 -- "$folder"
cd -- "$folder"
mkdir server valkey client

new_certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@"
}

issue() {
  local holder=$1
  shift
  new_certificate -days 365 -subj "/CN=$1" -CA ca.pem -CAkey ca.key \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=$(printf 'DNS:%s,' "$@")DNS:localhost" \
    -keyout "$holder/key.pem" -out "$holder/cert.pem"
}

new_certificate -days 3650 -subj "/CN=kiln authority" -keyout ca.key -out ca.pem
issue server kiln "$@"
issue valkey kiln-valkey
cp ca.pem server
cp ca.pem client

openssl rand -hex 32 | tee client/token >server/token
password=$(openssl rand -hex 32)
echo "$password" >server/valkey-password
read -r digest _ < <(printf %s "$password" | sha256sum)
echo "user default on #$digest ~kiln:* +get +set +del +eval" >valkey/users.acl

chmod --recursive a+rX server valkey client
