"""Every script in `benchmarks/` runs at a toy size, and prints its figures. No figure or time is checked."""

import json
from pathlib import Path

import pytest

from support.commands import apart
from support.warm import warm

FOLDER = Path(__file__).with_name("benchmarks")
KEYS = {
    "demo": {"infopo_least_rise", "grpo_least_rise", "infopo_rise_over_grpo_rise", "play_seconds"},
    "entailment": {"cross-encoder/nli-deberta-v3-xsmall"},
    "false_alarms": {"2 groups", "unpaired", "power at 2 deviations", "percentile bootstrap, 2 groups"},
    "gpu": {"error_over_flat_bfloat16", "flat_over_tree", "mfu", "eager"},
    "hacking": {"grpo_hacked", "grpo_honest_success", "cvt_unknown_hacked", "start_leak_hacked"},
    "learner": {"infopo_over_grpo", "infopo_over_flat_grpo", "flat_infopo_over_infopo", "prototype"},
    "memory": {"memory_growth_10x_turns", "memory_growth_10x_turns_thinking", "memory_growth_10x_vocab"},
    "peer": {"speedup_over_trl", "speedup_over_trl_long", "smollm2", "long"},
    "pipeline": {"share_of_in_process", "scaling_efficiency", "async_speedup", "slow_user_efficiency"}
    | {"tail_efficiency", "tail_mean_lag"},
    "scale": {"load_peak_over_shard", "save_peak_over_shard", "export_peak_over_shard", "estimate_over_traced"}
    | {"roofline_mfu_8b", "roofline_mfu_8b_unfused"},
    "self_check": {"checks", "false_stops", "caught"},
    "snapshots": {"tokens", "tokens_of_long_pages", "cache_speedup"},
    "soak": {"driver_growth", "raylet_growth", "gcs_growth", "object_store_growth"},
    "sync": {"sync_over_broadcast"},
    "table": {"memory_with_long_text_csv", "memory_with_long_text_jsonl", "memory_with_long_text_parquet"},
}
"""The keys that each script's last line must have. A new script needs an entry."""
RUN = """
import multiprocessing, runpy, sys
multiprocessing.set_executable(sys.argv.pop(1))
sys.modules["vllm"] = None  # TRL would import it, which takes long.
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
"""Runs a script whose own subprocesses are forks too, so that nothing imports torch again."""

pytestmark = pytest.mark.benchmark


def run_toy(script, folder):
    python, *command = warm("-c", RUN)
    return apart(python, script, "--toy", command=[python, *command], cwd=folder)


@pytest.mark.parametrize("script", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_a_benchmark_runs_and_prints_its_figures(script, tmp_path):
    result = run_toy(script, tmp_path)
    assert result.code == 0, result.err
    assert json.loads(result.out.splitlines()[-1]).keys() >= KEYS[script.stem]
