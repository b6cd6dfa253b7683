# The image that you built from deploy/Dockerfile. Sidecar containers on GPUs need its cuda target.
image: unstick:cuda
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Secrets that exist already, so that no key or token passes through Helm's values or its history.
secrets:
  # With tls.crt, tls.key and ca.crt. The certificate must name the coordinator's service.
  tls: unstick
  # With tokens, and member.token: one of them, whose scopes are read,publish.
  tokens: unstick

coordinator:
  # Flags of `unstick coordinator`, such as {alarm-lag-versions: 8}.
  settings: {}
  # As [[engines]] in the config file, such as [{url: "http://unstick-engine-0.unstick-engine:8000"}].
  engines: []
  # A block volume, not NFS: it holds SQLite databases.
  storage: {size: 10Gi, className: ""}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # Such as for an engine's api-key-file.
  volumeMounts: []
  # More of the pod's spec, such as volumes, nodeSelector and tolerations.
  pod: {}

sidecars:
  # How they come to see their pod's GPUs.
  #   container: they run inside your container, since a device plugin gives a GPU to only one.
  #   claim:     they run in a container of their own, which shares a ResourceClaim with yours.
  gpuSharing: container
  resourceName: nvidia.com/gpu # For container.
  deviceClassName: gpu.nvidia.com # For claim.
  # Flags of `unstick host`, such as {hold: host, memory-budget: 48GiB}.
  settings: {}
  # These three are for their own container, where they have one.
  resources:
    requests: {cpu: "1", memory: 2Gi}
  env: []
  volumeMounts: []

# Your trainers and engines, by name. See ../example.yaml.
#   kind:      StatefulSet, or Job for an indexed one. Either gets a headless service.
#   replicas:  how many pods. Default 1.
#   gpus:      for each pod. With 0 it gets one sidecar on the CPU.
#   uid:       of your container and its sidecars alike. Default 10001.
#   container: your container's spec. Its image needs the unstick package.
#   pod:       more of the pod's spec, such as volumes and tolerations.
#   ingress:   network policy rules for its own ports. Each must list single ports.
workloads: {}

networkPolicy:
  enabled: true
  # Peers, as in a policy's `from`, that may reach the coordinator's gRPC and HTTP ports.
  clients: []
  monitoring: []
