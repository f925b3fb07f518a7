#!/usr/bin/env bash
# Starts Ray on every node of the allocation and trains on it. Before the time limit it saves, and queues itself again.
# Usage: sbatch [OPTION...] deploy/slurm.sh RECIPE DIR [KEY=VALUE...]
#SBATCH --job-name=counterturn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=48
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@1800
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 2)); then
    echo "Usage: sbatch deploy/slurm.sh RECIPE DIR [KEY=VALUE...]" >&2
    exit 2
fi
recipe=$1 out=$2
shift 2

warned='' trainer='' steps=()
# Only the trainer is told, since it needs Ray and its actors in order to save.
trap 'warned=$SECONDS; [[ -z $trainer ]] || kill -TERM "$trainer" 2>/dev/null || true' USR1
trap 'kill -TERM "${steps[@]}" 2>/dev/null || true' EXIT

# RDMA pins memory, and each step inherits this shell's limit on that, which may be the login node's.
ulimit -Sl "$(ulimit -Hl)"

# The token travels in the environment. Other users could read it on a command line.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1

# Slurm runs this script on the first node, so the trainer is beside the head.
names=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
mapfile -t nodes <<<"$names"
head_ip=${HEAD_IP:-$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}' || true)}
if [[ -z $head_ip ]] || [[ $head_ip == 127.* && ${#nodes[@]} -gt 1 ]]; then
    echo "${nodes[0]} has no address that other nodes can reach (found '$head_ip'). Set HEAD_IP." >&2
    exit 2
fi
port=${HEAD_PORT:-6379}

# Unless this file exists, a Ray head asks three cloud metadata addresses where it runs, even with statistics off.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml

start_ray() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
    steps+=($!)
}

start_ray "${nodes[0]}" --head --node-ip-address="$head_ip" --port="$port" --disable-usage-stats
until ray health-check --address="$head_ip:$port" &>/dev/null; do
    if ! kill -0 "${steps[0]}" 2>/dev/null || ((SECONDS > 300)); then
        echo "Ray's head did not start on ${nodes[0]}." >&2
        exit 1
    fi
    sleep 1
done
for node in "${nodes[@]:1}"; do
    [[ -n $warned ]] || start_ray "$node" --address="$head_ip:$port"
done

status=143
if [[ -z $warned ]]; then
    # cluster.wait gives the other nodes time to join.
    counterturn train "$recipe" --address "$head_ip:$port" --out "$out" cluster.wait=600 "$@" &
    trainer=$!
    # A trapped signal ends `wait` early.
    while kill -0 "$trainer" 2>/dev/null; do wait "$trainer" || true; done
    wait "$trainer" && status=0 || status=$?
    trainer=''
fi

if [[ -n $warned ]] && ((status != 0)); then
    limit=$((${SLURM_JOB_END_TIME:-86400} - ${SLURM_JOB_START_TIME:-0}))
    if ((warned < 180 && limit < 1980)); then # Every new start would be stopped at once too.
        echo "The time limit leaves no time to train. Raise --time, or lower --signal=B:USR1@1800." >&2
        exit 2
    fi
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
