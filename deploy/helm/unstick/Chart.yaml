apiVersion: v2
name: unstick
description: Unstick's coordinator, and trainers and engines with a sidecar for each of their GPUs
version: 0.1.0
appVersion: "0.1.0"
# For sidecar containers. `gpuSharing: claim` needs 1.34.
kubeVersion: ">=1.29.0-0"
