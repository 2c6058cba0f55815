#!/bin/bash
# sbatch --account=... --partition=... deploy/slurm/serve.sbatch MODEL [flags]
# For more GPUs, add such as --nodes=2 --gpus-per-node=8 --cpus-per-task=56 --mem=480G.
#SBATCH --job-name=redshard
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=7
#SBATCH --mem=60G
#SBATCH --time=04:00:00
# SIGTERM comes a minute before the time limit, so that open requests can finish.
#SBATCH --signal=B:TERM@60
set -euo pipefail

image=${IMAGE:-$PWD/redshard.sif}
data=${DATA:-$PWD/data}
port=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
mkdir -p "$data"

# Every user of the cluster can reach a node's ports, so the server always has a key.
if [[ -z ${VLLM_API_KEY:-} ]]; then
  VLLM_API_KEY=$(head -c 24 /dev/urandom | base64)
  (umask 077 && echo "$VLLM_API_KEY" >"redshard-$SLURM_JOB_ID.key")
fi
export VLLM_API_KEY
echo "Redshard will serve on http://$(hostname):$port"

# There is no --rocm: it would put the host's ROCm libraries before those that torch was built with.
# The devices are visible without it, and Slurm's variables pass through to select them.
unset PYTHONPATH PYTHONHOME LD_LIBRARY_PATH CC
export HF_HOME=/data
container=(apptainer run --bind "$data:/data" "$image")
if ((SLURM_JOB_NUM_NODES == 1)); then
  exec "${container[@]}" "$@" --port "$port"
fi

# Each node has one torchrun, which starts a rank for each GPU. The first rank has the API.
# shellcheck disable=SC2016  # SLURM_NODEID differs on each node
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
  sh -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' sh "${container[@]}" \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
  --master-addr="$(hostname)" --master-port=$((10000 + SLURM_JOB_ID % 10000)) \
  --no-python redshard launch "$@" --port "$port"
