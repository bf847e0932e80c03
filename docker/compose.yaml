# Two replicas and their Valkey, on one machine:
#
#   docker/make-credentials.sh docker/credentials
#   docker compose --file docker/compose.yaml up --build
name: kiln

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-replica: &replica
  <<: *confined
  build: {context: .., dockerfile: docker/Dockerfile}
  env_file: kubernetes/kiln.env
  volumes:
    - {type: bind, source: credentials/server, target: /etc/kiln, read_only: true}
  networks:
    default:
      aliases: [kiln]  # One name for both, to other containers.
  depends_on: [kiln-valkey]
  stop_grace_period: 130s

services:
  # Each has an image of its own, so one can be rebuilt while the other keeps its jobs' build.
  kiln-1:
    <<: *replica
    image: kiln:${BLUE_TAG:-blue}
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9091:9090"]

  kiln-2:
    <<: *replica
    image: kiln:${GREEN_TAG:-green}
    ports: ["127.0.0.1:50052:50051", "127.0.0.1:9092:9090"]

  kiln-valkey:
    <<: *confined
    image: valkey/valkey:9.1
    user: "65532:65532"
    command: [valkey-server, /etc/valkey/config/valkey.conf]
    volumes:
      - {type: bind, source: kubernetes/valkey.conf, target: /etc/valkey/config/valkey.conf, read_only: true}
      - {type: bind, source: credentials/valkey, target: /etc/valkey/credentials, read_only: true}
