#!/bin/bash
# From the checkout, with its environment active:
#
#     sbatch --nodes=8 scripts/train.sbatch +model=13b data.path=/data/web
#
# Ten minutes before the time limit the run saves, and the job goes back in the queue to resume from there.
# run.dir, by default under the checkout, must be on a file system that all nodes share.
#
#SBATCH --job-name=megapack
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
run_dir=${RUN_DIR:-runs/slurm-$SLURM_JOB_ID}

# One torchrun on each node. It numbers a node's ranks consecutively, which keeps tensor parallelism inside the node.
srun --cpu-bind=none --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-8}" \
    --master-addr "$first_node" --master-port "${MASTER_PORT:-29500}" \
    scripts/pretrain.py "$@" "run.dir=$run_dir" &
job=$!

# Signal rank 0, whose process id is in the lock file, and not torchrun, which would give the ranks only 30 seconds.
# This script runs on the first node, as rank 0 does. One rank that is told to stop tells the others.
out_of_time=false
trap 'out_of_time=true; kill -TERM "$(cut -d " " -f 2 "$run_dir/.lock")"' USR1
wait "$job"
status=$?
if $out_of_time; then
    wait "$job" || exec scontrol requeue "$SLURM_JOB_ID"
    status=0
fi
exit "$status"
