#!/bin/bash

# Resources
#SBATCH --job-name=stepscope
#SBATCH --output=stepscope-%j.log
#SBATCH --open-mode=append
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --partition=gpu
#SBATCH --time=0:20:00
#SBATCH --exclusive
#SBATCH --account=ml

# Environment
set -eo pipefail
cd /shared/project
out=stepscope-runs/slurm-$SLURM_JOB_ID${SLURM_RESTART_COUNT:+-restart$SLURM_RESTART_COUNT}
if [[ -e $out && $(ls -A "$out") ]]; then echo "$out is not empty" >&2; exit 2; fi
source /shared/venv/bin/activate

# Versions
python -m stepscope.launch.manifest || true

# Network
export NCCL_DEBUG=WARN
export FI_PROVIDER=efa
export FI_LOG_LEVEL=warn
export FI_EFA_USE_HUGE_PAGE=0
export FI_EFA_USE_DEVICE_RDMA=1
export FI_EFA_FORK_SAFE=1

# Rendezvous
export MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# Launch: one task a node, which runs torchrun
trap : TERM  # at the time limit, stay for the report
export STEPSCOPE_SBATCH="$(<"$0")"
status=0
srun --kill-on-bad-exit=1 --cpu-bind=none \
    python -m stepscope run --out "$out" \
    --nproc 8 --profiler torch --ranks 0,8 \
    -- -m stepscope.recipes.llama --size 7b || status=$?

# Report, if the tasks were killed before they could
((status == 0)) || [[ -e $out/report.html ]] || python -m stepscope.launch.finish "$out" || true
exit "$status"
