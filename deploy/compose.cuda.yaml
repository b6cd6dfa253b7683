# Turns compose.yaml's CPU sidecar into one for each GPU.
#
#   docker compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml up --build --wait
x-gpus: &gpus
  image: unstick:cuda
  shm_size: 1g # NCCL passes data through /dev/shm between GPUs that have no direct path.
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  sidecars:
    <<: *gpus
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    environment: {UNSTICK_DEVICES: all}
    ulimits: {memlock: -1}
  client: *gpus
