# A coordinator and a CPU sidecar, with TLS and tokens. See docs/deploy.md.
#
#   deploy/make-secrets deploy/secrets coordinator
#   docker compose -f deploy/compose.yaml up --build --wait
name: unstick

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *confined
    image: unstick:cpu
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    command:
      - coordinator
      - --listen=unix:/run/unstick/sidecar.sock
      - --listen=0.0.0.0:7316
      - --http=0.0.0.0:7317
      - --state-dir=/var/lib/unstick
      - --tls-cert=/run/secrets/tls.crt
      - --tls-key=/run/secrets/tls.key
      - --tokens-file=/run/secrets/tokens
    environment: {TMPDIR: /run/unstick}
    secrets: [tls.crt, tls.key, tokens]
    volumes: ["state:/var/lib/unstick"]
    tmpfs: ["/run/unstick:uid=10001,gid=10001,mode=700"]
    networks: [default, links]
    ports: ["127.0.0.1:7316:7316", "127.0.0.1:7317:7317"]
    healthcheck: {test: [CMD, unstick, ping], interval: 5s}
    restart: unless-stopped

  sidecars:
    <<: *confined
    image: unstick:cpu
    # It prints its addresses once all its sidecars have joined.
    entrypoint: [sh, -c, 'exec unstick host "$$@" >/run/unstick/listening', unstick]
    command: ["--join=coordinator:7316"]
    environment:
      UNSTICK_DEVICES: cpu
      UNSTICK_TLS_CA: /run/secrets/ca.crt
      UNSTICK_TOKEN_FILE: /run/secrets/member.token
    hostname: sidecars # So that a new container takes the old one's place in `unstick status`.
    secrets: [ca.crt, member.token]
    volumes: ["sockets:/run/unstick"]
    networks: [links]
    depends_on: {coordinator: {condition: service_healthy}}
    healthcheck:
      test: [CMD, sh, -c, "test -s /run/unstick/listening && unstick status"]
      interval: 5s
      start_period: 60s
    stop_grace_period: 15s
    restart: unless-stopped

  # The pattern for your trainer or engine: the sidecars' user and sockets, and no token.
  client:
    profiles: [client]
    image: unstick:cpu
    entrypoint: [python]
    user: "10001:10001"
    environment:
      UNSTICK_RUNTIME_DIR: /run/unstick
      UNSTICK_ADDRESS: unix:/run/unstick/sidecar.sock
    volumes: ["sockets:/run/unstick"]
    depends_on: {sidecars: {condition: service_healthy}}

networks:
  # NCCL and Gloo have no authentication, so only Unstick is on this one.
  links: {internal: true}

volumes:
  state: {}
  sockets: {}

secrets:
  ca.crt: {file: "${SECRETS:-./secrets}/ca.crt"}
  tls.crt: {file: "${SECRETS:-./secrets}/tls.crt"}
  tls.key: {file: "${SECRETS:-./secrets}/tls.key"}
  tokens: {file: "${SECRETS:-./secrets}/tokens"}
  member.token: {file: "${SECRETS:-./secrets}/member.token"}
