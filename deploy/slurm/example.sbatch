#!/usr/bin/env bash
# From the repository's root, with the unstick package on every node:
#   sbatch deploy/slurm/example.sbatch train.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

deploy/slurm/with-unstick \
  srun --overlap torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$(hostname):29400" "$@"
