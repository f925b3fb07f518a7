"""`compare`: its tests over seeds, its grouping of runs, its notes and its plots."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from counterturn.cluster.experiments.compare import compare
from counterturn.cluster.experiments.comparison_plot import draw_comparison, draw_groups
from counterturn.cluster.experiments.grouping import choose_baseline, group_runs, short_names
from counterturn.cluster.experiments.stats import Sample, difference, holm, mean

from support.commands import apart, here
from support.made_up_runs import alarms, write_run

GRPO, INFOPO = "credit.method=grpo", "credit.method=infopo"


def write_group(root, curve, *settings, seeds=(1, 2, 3), **costs):
    """Each seed shifts the curve a little, and those of 1, 2 and 3 cancel."""
    name = "-".join(settings).replace("/", "")
    return [
        write_run(
            root / f"{name}-{seed}",
            [None if value is None else value + (seed - 2) / 100 for value in curve],
            *settings,
            f"seed={seed}",
            **costs,
        )
        for seed in seeds
    ]


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.parametrize("shared", [0, 2])
def test_one_study_in_twenty_raises_a_false_alarm(seeds, groups, shared):
    assert 0.04 < alarms(seeds, groups, shared=shared) < 0.06
    assert 0.02 < alarms(seeds, groups, shared=shared, skewed=True) < 0.06


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("design", [{"strata": 3, "shared": 2}, {"paired": False}, {"paired": False, "skewed": True}])
def test_strata_and_unpaired_seeds_err_on_the_safe_side(seeds, design):
    assert 0.01 < alarms(seeds, **design) < 0.06


def test_a_real_difference_is_found_whatever_the_seeds_share():
    assert alarms(3, effect=4, shared=5) > 0.65 and alarms(10, effect=2) > 0.95
    assert alarms(3, effect=2, strata=3) > 0.8


def test_seeds_that_agree_by_the_coarseness_of_an_evaluation_raise_no_alarm():
    wins = np.random.default_rng(0).binomial(16, 0.8, (2, 2, 10_000)) / 16
    coarse, exact = (difference(*([Sample(side, (1, 2), step)] for side in wins)).p for step in (1 / 16, 0))
    assert np.mean(coarse < 0.05) < 0.05 < np.mean(exact < 0.05)


@pytest.mark.slow
def test_false_alarms_from_run_folders(tmp_path):
    """Each metric is a study of its own."""
    rng, studies, groups = np.random.default_rng(0), 200, {"a": [], "b": []}
    luck = rng.normal(size=(3, studies))
    for label, runs in groups.items():
        for seed in range(3):
            runs.append(write_run(tmp_path / f"{label}{seed}", [0, 0], f"seed={seed}", every=1))
            values = {f"m{index}": value for index, value in enumerate(luck[seed] + rng.normal(size=studies))}
            (runs[-1] / "metrics.jsonl").write_text(json.dumps({"step": 1, "sampled_tokens": 9} | values) + "\n")
    found = [compare(groups, f"m{index}")["groups"]["b"]["by_steps"]["significant"] for index in range(studies)]
    assert 0.02 < np.mean(found) < 0.08


def test_one_stratum_gives_scipys_t_paired_t_and_welch_tests():
    a, b = np.random.default_rng(0).normal(size=(2, 5)) * [[1], [3]]
    seeds = (1, 2, 3, 4, 5)
    for estimate, reference in (
        (mean([Sample(a, seeds)]), stats.ttest_1samp(a, 0)),
        (difference([Sample(a, seeds)], [Sample(b, seeds)]), stats.ttest_rel(a, b)),
        (difference([Sample(a, seeds)], [Sample(b[:3], seeds[:3])]), stats.ttest_ind(a, b[:3], equal_var=False)),
    ):
        expected = (*reference.confidence_interval(), reference.pvalue)
        assert (estimate.low, estimate.high, estimate.p) == pytest.approx(expected, rel=1e-9)


def test_holm_steps_down():
    assert holm(np.array([0.04, 0.01, 0.6, 0.03])) == pytest.approx([0.09, 0.04, 0.6, 0.09])


def test_a_method_that_wins_by_steps_may_lose_by_tokens(tmp_path):
    write_group(tmp_path, [0.2, 0.3, 0.4, 0.5, 0.6], GRPO)
    write_group(tmp_path, [0.2, 0.4, 0.6, 0.7, 0.8], "credit.method=cvt", "credit.cvt.branches=4", branch_tokens=300)
    write_group(tmp_path, [0.2, 0.2, 0.2, 0.2, 0.2], INFOPO)
    result = here("compare", tmp_path, "--json", "--plot", tmp_path / "curves.svg").json()
    assert (result["baseline"], result["budgets"], result["notes"]) == (
        GRPO,
        {"steps": {"": 8}, "tokens": {"": 800}},
        [],
    )
    cvt = result["groups"]["credit.method=cvt"]
    assert [cvt[view]["difference"] for view in ("by_steps", "by_tokens")] == pytest.approx([0.2, -0.2])
    assert cvt["by_steps"]["significant"] and cvt["by_steps"]["p_holm"] >= cvt["by_steps"]["p"]
    reach = cvt["to_reach"]
    assert (reach["episodes"], reach["share"], reach["baseline_episodes"]) == (40, 0.5, 80)
    assert reach["share_interval"] == pytest.approx([0.5, 0.5], abs=0.01)
    assert result["groups"][INFOPO]["to_reach"]["episodes"] is None
    assert "<svg" in (tmp_path / "curves.svg").read_text()
    words = here("compare", tmp_path, "--baseline", "cvt").out
    assert "-0.200 (" in words and "lower" in words and "not reached" in words and "is credit.method=cvt." in words


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (
            [f"{GRPO} loss.kl=0", f"{INFOPO} credit.infopo.weight=1 loss.kl=1", f"{INFOPO} credit.infopo.weight=2"],
            ["grpo", "infopo weight=1", "infopo weight=2"],
        ),
        (["a.lr=1 b.lr=1", "a.lr=1 b.lr=2", "a.lr=2 b.lr=1"], ["a.lr=1 b.lr=1", "a.lr=1 b.lr=2", "a.lr=2"]),
        (["model.path=/runs/a/model", "model.path=/runs/b/model"], ["model.path=a", "model.path=b"]),
        ([f"env.text={'x' * 20}{mark}{'x' * 20}" for mark in "ab"], None),
        (["all runs"], None),
        (["", "my own"], None),
    ],
)
def test_a_short_name_has_only_what_tells_its_group_apart(labels, names):
    assert list(short_names(labels).values()) == (names or labels)


def test_the_legend_of_groups_that_differ_in_many_keys_is_one_line_below_tall_plots(tmp_path, monkeypatch):
    for number, method in enumerate(("grpo", "infopo", "cvt", "rloo")):
        keys = [f"learner.a_long_key_{key}={number}" for key in range(20)]
        write_run(tmp_path / method, [0, number / 4], f"credit.method={method}", *keys)
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    draw_comparison(compare(group_runs(sorted(tmp_path.iterdir()))), tmp_path / "curves.png")
    (figure,) = drawn
    figure.draw_without_rendering()
    texts = figure.legends[0].get_texts()
    assert [text.get_text() for text in texts] == ["grpo (baseline)", "cvt", "infopo", "rloo"]
    assert figure.legends[0].get_window_extent().height < 0.6 * figure.dpi
    assert all(axes.get_window_extent().height > 3 * figure.dpi for axes in figure.axes)


def test_the_area_tells_apart_curves_that_end_alike_however_often_they_are_evaluated(tmp_path):
    slow = write_group(tmp_path, [0.2, None, 0.5, None, 0.8], GRPO)
    fast = write_group(tmp_path, [0.2, 0.8, 0.8, 0.8, 0.8, 0.1], INFOPO, tokens=300)
    base, row = compare({"slow": slow, "fast": fast})["groups"].values()
    assert [base["by_area"]["mean"], row["by_area"]["difference"]] == pytest.approx([0.5, 0.225])
    assert row["by_area"]["significant"] and not row["by_steps"]["significant"]
    assert [row["to_reach"][key] for key in ("share", "tokens_share")] == pytest.approx([0.25, 0.75])
    assert "+0.225 (" in here("compare", tmp_path).out


def test_a_falling_metric_is_reached_from_above(tmp_path):
    groups = {"a": write_group(tmp_path, [0.9, 0.7, 0.5], GRPO), "b": write_group(tmp_path, [0.9, 0.1, 0.1], INFOPO)}
    assert compare(groups, lower_is_better=True)["groups"]["b"]["to_reach"]["episodes"] == 10


def test_environments_are_strata_with_their_own_budgets_and_equal_weights(tmp_path):
    hard = ("env.name=longqa", "env.hops=2", "learner.lr=0.1")
    write_group(tmp_path, [0, 0.8], GRPO)
    write_group(tmp_path, [0, 0.9], INFOPO)
    write_group(tmp_path, [0, 0.1, 0.1], GRPO, *hard, seeds=(1, 3))
    write_group(tmp_path, [0, 0.1, 0.4], INFOPO, *hard, seeds=(1, 3))
    result = here("compare", tmp_path, "--json").json()
    assert result["budgets"]["steps"] == {"env.name=akinator": 2, "env.name=longqa": 4}
    view = result["groups"][INFOPO]["by_steps"]
    assert (view["mean"], view["difference"]) == pytest.approx((0.65, 0.2)) and view["significant"]
    assert (
        len(here("compare", tmp_path, "--strata", "none", "--baseline", "grpo,longqa", "--json").json()["groups"]) == 4
    )


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([["env.cost=0"], ["env.cost=1"]], ["env.cost=0", "env.cost=1"]),
        ([["seed=1", "steps=4"], ["seed=2", "metrics.port=9"]], ["all runs"]),
        ([["steps=4"], ["steps=8"]], ["steps=4", "steps=8"]),
        ([[], ["rollout.max_context=64"]], ["rollout.max_context=unset", "rollout.max_context=64"]),
        ([["learner.lr=1"], [INFOPO, "learner.lr=2"]], [f"{GRPO} learner.lr=1", f"{INFOPO} learner.lr=2"]),
        (
            [[], [INFOPO, "credit.infopo.beta=1"], [INFOPO, "credit.infopo.beta=2"]],
            [GRPO, f"{INFOPO} credit.infopo.beta=1", f"{INFOPO} credit.infopo.beta=2"],
        ),
        ([["seed=1", "env.name=RUN/code/my.py:Own"], ["seed=2", "env.name=RUN/code/my.py:Own"]], ["all runs"]),
    ],
)
def test_groups_are_named_by_what_differs(runs, labels, tmp_path):
    folders = [tmp_path / str(index) for index in range(len(runs))]
    for folder, settings in zip(folders, runs, strict=True):
        write_run(folder, [0, 1], *(key.replace("RUN", str(folder)) for key in settings))
    assert list(group_runs(folders)) == labels


def test_the_baseline_is_plain_grpo_where_there_is_one():
    assert choose_baseline([f"{GRPO},ica", INFOPO, GRPO], None) == GRPO
    assert choose_baseline([GRPO, f"{GRPO},ica"], "grpo,ica") == f"{GRPO},ica"


def test_one_seed_gives_no_interval_and_says_so(tmp_path):
    write_group(tmp_path, [0, 0.5], GRPO)
    write_group(tmp_path, [0, 0.9], INFOPO, seeds=(2,))
    result = here("compare", tmp_path, "--json", "--plot", tmp_path / "curves").json()
    view = result["groups"][INFOPO]["by_steps"]
    assert view["difference"] == pytest.approx(0.4)
    assert [view[key] for key in ("interval", "difference_interval", "p_holm", "significant")] == [None] * 4
    assert result["notes"] == [f"{INFOPO} has one seed, which gives no interval and no test."]
    assert "NaN" not in json.dumps(result) and (tmp_path / "curves").exists()


def test_unfinished_runs_gaps_and_copies_are_named(tmp_path):
    write_group(tmp_path, [0, 0.2, 0.4, 0.6], GRPO)
    write_run(tmp_path / "gap", [0, None, 0.6, 0.9], INFOPO, "seed=1")
    write_run(tmp_path / "short", [0, 0.5], INFOPO, "seed=2", "steps=6")
    write_run(tmp_path / "new", [0], INFOPO, "seed=3", "steps=6")
    write_run(tmp_path / "twin", [0, 1, 1, 1], INFOPO, "seed=1")
    result = here("compare", tmp_path, tmp_path / "gap", "--json").json()
    assert result["budgets"]["steps"] == {"": 2} and result["groups"][INFOPO]["by_steps"]["mean"] == pytest.approx(0.4)
    named = (
        *("short is unfinished, at step 2 of 6", "cut at step 2", "gap has no eval_success at step 2"),
        *("after step 0, so it is left out", "twin repeats the seed", "not paired"),
    )
    assert [sum(words in note for note in result["notes"]) for words in named] == [1] * len(result["notes"])
    assert here("compare", tmp_path, "--finished", "--json").json()["budgets"]["steps"] == {"": 6}


def test_a_view_that_the_runs_do_not_support_is_left_out(tmp_path):
    groups = {"a": write_group(tmp_path, [0, 0.5], GRPO), "b": write_group(tmp_path, [None, 0.5], INFOPO, tokens=900)}
    result = compare(groups)
    assert result["groups"]["b"]["by_tokens"] is None and "no comparison by tokens" in result["notes"][-1]


def test_curves_are_drawn_onto_given_axes(tmp_path):
    result = compare({"$a": write_group(tmp_path, [0, 0.5], GRPO), "b": write_group(tmp_path, [0, 0.7], INFOPO)})
    draw_groups(axes := Figure().subplots(), result, "episodes", colours={"b": "red"})
    assert axes.lines[1].get_xydata() == pytest.approx(np.array([[0, 0], [20, 0.7]]))
    assert axes.lines[1].get_color() == "red" and len(axes.collections) == 2


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--metric", "eval_sucess"], "Did you mean eval_success?"),
        (["--baseline", "ica"], "Choose from"),
        (["--strata", "env.nme"], "Did you mean env.name?"),
        (["--plot", "/nowhere/curves.png"], "Cannot draw"),
        (["/nowhere"], "holds none"),
    ],
)
def test_a_mistake_is_refused(more, words, tmp_path):
    result = here("compare", *write_group(tmp_path, [0, 0.5], GRPO), *more)
    assert (result.code, result.out) == (2, "") and words in result.err


@pytest.mark.parametrize("text", ['{"step": 2}\n{"step": 1}\n', "[]\n", "{\n"])
def test_damaged_metrics_are_refused(text, tmp_path):
    (write_run(tmp_path, [0, 1]) / "metrics.jsonl").write_text(text)
    result = here("compare", tmp_path)
    assert result.code == 2 and "metrics.jsonl" in result.err


@pytest.mark.parametrize("command", ["status", "view", "compare"])
def test_each_reader_of_a_run_names_a_line_of_metrics_that_has_no_step(command, tmp_path):
    ((run := write_run(tmp_path, [0, 1])) / "metrics.jsonl").write_text('{"step": 1}\n{"reward": 1}\n')
    result = here(command, run)
    assert result.code == 2 and "metrics.jsonl, line 2" in result.err


def test_stored_runs_are_compared_without_torch_or_ray():
    # scipy.stats fails on a None in `sys.modules`, which is how other tests hide a package.
    script = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in ("torch", "ray"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
from counterturn.cluster.cli.main import main
main()
"""
    stored = Path(__file__).parents[2] / "stored"
    result = apart("compare", stored, "--metric", "reward", "--json", command=[sys.executable, "-c", script])
    assert all(group["by_steps"]["mean"] is not None for group in result.json()["groups"].values())
