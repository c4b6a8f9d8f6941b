"""The search, its pictures and traces, and descriptions of machines."""

import json
import xml.etree.ElementTree as ET
from itertools import pairwise
from pathlib import Path

import pytest
from harness import assert_mentions, column, saved_plan


def spans(trace, process, rank):
    events = json.loads(Path(trace).read_text())["traceEvents"]
    return [event for event in events if (event["ph"], event["pid"], event["tid"]) == ("X", process, rank)]


def test_a_plan_for_gpus_gives_its_reasons(cinch):
    text = cinch.run("plan 200m --gpu H100 --gpus-per-node 4 --ranks 8 parallel.pipeline=4").stdout
    assert_mentions(text, "simulated for the built-in h100, 4 to a node", "time/micro-batch", "% idle", "F forward")
    assert_mentions(text, "pipeline ranks 0 and 1", "between nodes", "8 replicas", "Plain data parallelism")


def test_the_runners_up_are_json_on_request(cinch):
    plan = cinch.plan("200m --gpu a100 --ranks 4 --candidates")
    best, *others = plan["candidates"]
    assert others
    assert {key: plan[key] for key in ("pipeline", "tensor", "schedule", "step_seconds")}.items() <= best.items()
    assert "candidates" not in cinch.plan("200m --gpu a100 --ranks 4")


def test_the_svg_and_the_trace_hold_every_pass(cinch):
    layout = "parallel.pipeline=2 parallel.schedule=v parallel.vocab=false train.micro_batch=1"
    plan = cinch.plan("tiny.yaml", layout, "--svg step.svg --trace step.json")
    titles = {title.text for title in ET.parse("step.svg").iter("{http://www.w3.org/2000/svg}title")}
    passes = {f"{part}{micro} stage {stage}" for part in "FBW" for micro in range(4) for stage in (0, 3)}
    assert passes <= titles
    first = spans("step.json", 0, 0)
    assert passes <= {span["name"] for span in first}
    assert max(span["ts"] + span["dur"] for span in first) <= 1e6 * plan["step_seconds"]


@pytest.mark.parametrize("flag", ["--svg", "--trace", "--measure"])
def test_no_output_replaces_another_file(cinch, flag):
    Path("mine.json").write_text("{}")
    assert_mentions(cinch.refuse(f"plan tiny.yaml {flag} mine.json"), flag, "mine.json", "something else")
    assert_mentions(cinch.refuse(f"plan tiny.yaml {flag} missing/out.json"), flag, "folder")


def test_a_run_traces_the_passes_that_it_predicted(cinch):
    cinch.train("parallel.pipeline=2 parallel.schedule=zero_bubble parallel.vocab=true log.trace=2", ranks=2)
    for rank in (0, 1):
        predicted, measured = (spans("run/trace.json", process, rank) for process in (0, 1))
        order = [[span["name"] for span in found if span["name"][0] in "FBW"] for found in (predicted, measured)]
        assert list(dict.fromkeys(order[1])) == order[0]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(measured))
        assert sum(span["tdur"] for span in measured) > 0


def test_a_run_allocates_what_its_plan_says(cinch):
    cinch.train("model.vocab=4000 parallel.pipeline=2 parallel.schedule=v", ranks=2)
    assert column("tensor_memory_bytes")[0] == pytest.approx(max(saved_plan()["rank_memory_bytes"]), rel=0.03)


def test_a_resumed_run_keeps_its_cuts_whatever_the_machine(cinch):
    cinch.train("parallel.pipeline=2 parallel.vocab=true train.stop_after=3", ranks=2)
    before = saved_plan()
    cinch.train(ranks=2)
    assert saved_plan() == before


def test_a_measured_machine_plans_and_trains(cinch):
    with cinch.start("plan --measure", ranks=2) as job:
        log = job.communicate(timeout=600)[1].decode()
    assert job.returncode == 0, log
    assert_mentions(log, "machine.json", "Links between nodes are assumed")
    machine = json.loads(Path("machine.json").read_text())
    # On a busy machine the fit may put a product's time down to any of its three terms, and leave a rate null.
    for product in (speed["ops"]["product"] for speed in machine["speeds"]):
        work = {"flops_per_second": 2 * 256**3, "bytes_per_second": 12 * 256**2}
        seconds = product["latency"] + sum(amount / product[rate] for rate, amount in work.items() if product[rate])
        assert 1e7 < work["flops_per_second"] / seconds < 1e15
    assert "as measured" in cinch.train("parallel.machine=machine.json")
    assert saved_plan()["machine"] == machine["name"]
    assert_mentions(cinch.refuse("plan tiny.yaml parallel.machine=machine.json device=cuda"), "describes CPUs")
    assert "unknown key" not in cinch.run("plan tiny.yaml parallel.machine=machine.json").stderr
    machine["memory"] = machine["speeds"][0]["ops"]["norm"]["flops"] = 1
    Path("machine.json").write_text(json.dumps(machine))
    log = cinch.train("parallel.machine=machine.json output=other", ranks=2)
    assert log.count("machine.json: ignoring the unknown keys memory, speeds[0].ops.norm.flops\n") == 1
    del machine["speeds"][0]["ops"]["norm"]
    Path("machine.json").write_text(json.dumps(machine))
    assert_mentions(cinch.refuse("plan tiny.yaml parallel.machine=machine.json"), "machine.json", "`norm` is missing")


def test_a_plan_says_what_a_run_costs(cinch):
    plan = cinch.plan("2b --gpu h100 --ranks 16")
    assert plan["mfu"] == pytest.approx(plan["flops_per_token"] * 1024 * 4096 / plan["step_seconds"] / (16 * 989e12))
    memory = plan["memory"]
    assert plan["fits"]
    assert memory["weights"] == pytest.approx(2 * plan["parameters"], rel=0.05)
    assert memory["gradients"] == pytest.approx(4 * plan["parameters"], rel=0.05)
    assert memory["optimizer"] == pytest.approx(12 * plan["parameters"] / 16, rel=0.05)
    tensors = sum(memory[key] for key in ("weights", "gradients", "optimizer", "activations"))
    assert tensors == max(plan["rank_memory_bytes"])
    hours = 25_000 * plan["step_seconds"] / 3600
    text = cinch.run("plan 2b --gpu h100 --ranks 16").stdout
    assert_mentions(
        text, f"{100 * plan['mfu']:.1f}% MFU", f"{hours:.3g} hours, {16 * hours:,.0f} GPU-hours", "libraries"
    )
    assert not cinch.plan("2b --gpu rtx4090")["fits"]
    assert cinch.plan("tiny.yaml")["mfu"] is None


@pytest.mark.parametrize("gpu", ["a100-40gb", "l40s", "rtx4090"])
def test_a_built_in_machine_is_written_as_a_file_to_edit(cinch, gpu):
    cinch.run(f"plan --gpu {gpu} --write-machine mine.json")
    assert_mentions(cinch.refuse(f"plan --gpu {gpu} --write-machine mine.json"), "mine.json exists")
    built_in = cinch.plan(f"200m --ranks 16 --gpu {gpu}")["step_seconds"]
    machine = json.loads(Path("mine.json").read_text())
    manual = (Path(__file__).parents[3] / "docs/reference/planning.md").read_text()
    speed = machine["speeds"][0]
    for key in (*machine, *machine["inside_a_node"], *speed, *speed["ops"], *speed["ops"]["norm"]):
        assert f"`{key}`" in manual
    del machine["kinds"]  # as 0.1.0 wrote it
    Path("mine.json").write_text(json.dumps(machine))
    assert cinch.plan("200m --ranks 16 parallel.machine=mine.json")["step_seconds"] == pytest.approx(built_in)


def test_a_list_of_gpus_sets_the_ranks_and_their_shares(cinch):
    plan = cinch.plan("200m --gpu H100:2,a100:2 parallel.pipeline=1 parallel.tensor=1")
    fast, _, slow, _ = plan["replica_micro_batches"]
    assert (plan["ranks"], plan["machine"]) == (4, "h100:2,a100:2")
    assert fast > 1.8 * slow
    assert_mentions(cinch.refuse("plan 200m --gpu h100:2,a100:2 --ranks 8"), "lists 4 GPUs", "8 ranks")
    for mistake in ("h100:0", "h100:2,", "h100:2,a100", "h100:2,cpu:2", "h100:65536,a100:1", "cpu"):
        assert_mentions(cinch.refuse(f"plan 200m --gpu {mistake}"), "h100:4,a100:12")


def test_an_unknown_machine_is_refused_with_the_known_ones(cinch):
    assert_mentions(cinch.refuse("plan tiny.yaml parallel.machine=v100"), "v100", "a100, h100", "--measure")
    assert_mentions(cinch.refuse("plan tiny.yaml --gpu v100"), "v100", "h100")


def test_a_runs_settings_leave_open_what_the_planner_chose(cinch):
    cinch.train("parallel.schedule=interleaved train.stop_after=2", ranks=2)
    cinch.train("parallel.schedule=interleaved train.stop_after=3", ranks=2)
    assert cinch.plan("run/config.yaml --ranks 3 train.batch=3 parallel.schedule=1f1b")["ranks"] == 3
    cinch.run("train run/config.yaml train.stop_after=null")
    settings = Path("run/config.yaml").read_text()
    Path("edited.yaml").write_text(settings.replace(" recompute: none", " recompute: full"))
    assert cinch.plan("edited.yaml")["stages"][0]["recompute"] == "full"


def test_more_cuts_than_ranks_put_several_stages_on_each(cinch):
    assert cinch.plan("tiny.yaml parallel.partition=[1,2,3] --ranks 2")["chunks"] == 2


def test_two_descriptions_of_the_machine_are_refused(cinch):
    cinch.run("plan --gpu l40s --gpus-per-node 4 --write-machine mine.json")
    assert json.loads(Path("mine.json").read_text())["ranks_per_node"] == 4
    for command in "plan", "job --scheduler slurm --gpus-per-node 1":
        error = cinch.refuse(command, "tiny.yaml --gpu h100 parallel.machine=mine.json")
        assert_mentions(error, "--gpu h100", "mine.json")


def test_the_fewest_nodes_must_fit_even_if_they_are_the_smallest(cinch):
    job = "job 2b data.train=/data/x model.width=4096 --scheduler slurm --gpus-per-node 4 --nodes 2 --min-nodes 1"
    layout = "train.batch=8 data.sequence=256"
    assert_mentions(cinch.refuse(job, layout, "--gpu b200:4,rtx4090:4"), "--min-nodes 1", "rtx4090")
