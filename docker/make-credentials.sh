#!/usr/bin/env bash
# make-credentials.sh FOLDER [NAME...]
#   Fills a new FOLDER with server/, valkey/ and client/: the secrets that each of those may hold.
#   Clients may then reach the service as kiln, localhost, or any DNS NAME given.
# make-credentials.sh --renew FOLDER
#   Signs its certificates again for a year, under the same authority. Clients need no change.
# make-credentials.sh --team FOLDER TEAM
#   Gives TEAM a token of its own, in FOLDER/team-TEAM.
set -euo pipefail
usage="usage: make-credentials.sh FOLDER [NAME...] | --renew FOLDER | --team FOLDER TEAM"

renew() {
  for holder in server valkey; do
    # The key and the names stay, so one rename makes the change.
    openssl x509 -in $holder/cert.pem -CA ca.pem -CAkey ca.key -days 365 -out renewed.pem
    chmod a+r renewed.pem
    mv renewed.pem $holder/cert.pem
  done
}

add_team() {
  if [[ ! $1 =~ ^[A-Za-z0-9._-]{1,64}$ ]]; then
    echo "a team's name is up to 64 letters, digits, dots, dashes and underscores" >&2
    exit 2
  fi
  local token
  token=$(openssl rand -hex 32)
  mkdir "team-$1"
  cp ca.pem "team-$1"
  echo "$token" >"team-$1/token"
  chmod --recursive a+rX "team-$1"
  # The file may have been edited since, and have no newline at its end.
  printf '\n%s name=%s\n' "$token" "$1" >>server/token
}

case ${1:?$usage} in
  --renew) cd -- "${2:?$usage}"; renew; exit ;;
  --team) cd -- "${2:?$usage}"; add_team "${3:?$usage}"; exit ;;
  -*) echo "$usage" >&2; exit 2 ;;
esac
folder=$1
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
