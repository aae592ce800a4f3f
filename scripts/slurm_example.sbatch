#!/bin/bash
# Trains on a SLURM cluster, across as many time limits and preemptions as it takes.
# usage: sbatch scripts/slurm_example.sbatch DATA SAVE_DIR [more flags for seqtrain train]
# Submit it with seqtrain on the PATH. Every node must be able to read DATA and SAVE_DIR.
#
#SBATCH --job-name=seqtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

data=${1:?give the data directory}
save_dir=${2:?give the save directory}
shift 2

# Each task starts one worker for each of its node's GPUs, and they find each other through
# SLURM's variables. Keep --gpus-per-node: --gpus-per-task can hide from NCCL the other GPUs of a
# node. No task may be killed for another's exit: rank 0 may still be saving.
srun --kill-on-bad-exit=0 --wait=0 seqtrain train "$data" --save-dir "$save_dir" \
  --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings \
  --criterion label_smoothed_cross_entropy --label-smoothing 0.1 \
  --optimizer adam --adam-betas '(0.9, 0.98)' \
  --lr 0.001 --lr-scheduler inverse_sqrt --warmup-updates 4000 --max-update 30000 \
  --pack --max-tokens 8192 --bf16 --save-interval-minutes 20 "$@"
status=$?

# Five minutes before the time limit, SIGUSR1 makes the workers save and exit. The requeued job
# runs this script again and resumes. A preemption sends SIGTERM, which saves too, and SLURM
# requeues the job by itself where the cluster has PreemptMode=REQUEUE.
if ((status == 128 + $(kill -l USR1))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
