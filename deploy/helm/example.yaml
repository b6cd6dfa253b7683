# Two trainer pods and one vLLM server. Put your own images and commands here.
coordinator:
  engines:
    - url: http://unstick-engine-0.unstick-engine:8000

workloads:
  trainer:
    kind: Job
    replicas: 2
    gpus: 8
    container:
      image: my-trainer
      command: [torchrun]
      args:
        - --nnodes=2
        - --nproc-per-node=8
        - --rdzv-backend=c10d
        - --rdzv-endpoint=unstick-trainer-0.unstick-trainer:29400
        - train.py
  engine:
    kind: StatefulSet
    gpus: 1
    container:
      image: my-vllm
      command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
      env:
        - {name: VLLM_SERVER_DEV_MODE, value: "1"}
        - {name: HOME, value: /cache}
      ports: [{name: http, containerPort: 8000}]
      volumeMounts: [{name: cache, mountPath: /cache}]
    pod:
      volumes: [{name: cache, emptyDir: {}}]
    ingress:
      - from: [{podSelector: {matchLabels: {app: my-router}}}]
        ports: [{port: 8000}]

networkPolicy:
  monitoring:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
