"""repliq.torch.steps, in processes that a test tells where to die."""

import json
import sys
from pathlib import Path

import pytest
import repliq
import repliq.torch
import torch
import torch_trainer
from conftest import ROOT, on_request, run, succeeded
from jobs import DEVICES, variables_of
from processes import Process, Python, on_all


@pytest.fixture
def launch(start, tmp_path):
    variables = variables_of(3)

    def one(rank, **settings):
        command = [sys.executable, torch_trainer.__file__, tmp_path, json.dumps(settings)]
        return start(Process, *command, **variables, RANK=str(rank))

    return one


def require_replay(processes, folder, passes=1):
    """Returns the number of ranks in each step."""
    for process in processes:
        assert process.end(None) == 0, "".join(process.log)
    first, *others = (torch.load(Path(folder, f"{each.pid}.pt"), "cpu") for each in processes)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, torch_trainer.replay(first["ranks"], passes))
    return first["ranks"]


@pytest.mark.parametrize(
    ("victim", "moment", "undo"),
    [(0, "backward", False), (1, "before the commit", False), (2, "after the optimizer", True)],
)
def test_a_step_in_which_a_rank_dies_is_run_again_and_a_newcomer_takes_over(
    launch, tmp_path, victim, moment, undo
):
    ranks = [
        launch(rank, undo=undo, dies=[3, moment] if rank == victim else None) for rank in range(3)
    ]
    ranks[victim].line_with("dying")
    ranks[victim] = launch(victim, undo=undo)
    sizes = require_replay(ranks, tmp_path)
    assert sizes[:4] == [3, 3, 3, 2] and sizes[-3:] == [3, 3, 3]


def test_gradients_that_wait_for_a_later_block_outlive_a_loss_and_reach_a_newcomer(
    launch, tmp_path
):
    ranks = [
        launch(rank, passes=7, dies=[10, "backward"] if rank == 0 else None) for rank in range(3)
    ]
    ranks[0].line_with("dying")
    ranks[0] = launch(0, passes=7)
    assert require_replay(ranks, tmp_path, passes=7)[9:11] == [3, 2]


def test_the_next_first_rank_finds_the_gradients_that_only_the_first_has_read(launch, tmp_path):
    deaths = [[3, "backward"], None, None]
    ranks = [launch(rank, logs_gradient=True, dies=deaths[rank]) for rank in range(3)]
    logged = ranks[0].line_with("gradient before step 3")
    ranks[0].line_with("dying")
    ranks[0] = launch(0, logs_gradient=True)
    assert ranks[1].line_with("gradient before step 3") == logged
    require_replay(ranks, tmp_path)


def test_a_newcomer_takes_what_is_frozen_while_the_others_train(launch, tmp_path):
    ranks = [launch(rank, dies=[3, "backward"] if rank == 2 else None) for rank in range(3)]
    ranks[2].line_with("dying")
    ranks[2] = launch(2, is_slow=True)
    assert require_replay(ranks, tmp_path).count(2) > 6
    *lists, counters = (json.loads(line) for line in ranks[2].log if line.startswith(('["', "{")))
    served = {name.removeprefix("model 0: ") for names in lists for name in names}
    assert {"left", "right"} <= served and "same" not in served
    assert counters["shared_memory"]["bytes_received"] < torch_trainer.FROZEN_BYTES


def test_a_source_may_die_while_a_newcomer_fetches_the_optimizers_state(launch, tmp_path):
    deaths = [["a join", "the start"], None, [3, "backward"]]
    ranks = [launch(rank, dies=deaths[rank]) for rank in range(3)]
    for victim in (2, 0):
        ranks[victim].line_with("dying")
        ranks[victim] = launch(victim)
    require_replay(ranks, tmp_path)


def test_a_rank_whose_block_is_cut_short_after_the_commit_takes_the_others_state(launch, tmp_path):
    ranks = [launch(0, stumbles=3), launch(1), launch(2, dies=[3, "after the optimizer"])]
    ranks[2].line_with("dying")
    ranks[2] = launch(2)
    assert require_replay(ranks, tmp_path)[:5] == [3, 3, 3, 3, 2]


def test_a_rank_that_catches_an_exception_from_half_a_step_comes_back_as_a_newcomer(
    launch, tmp_path
):
    ranks = [launch(rank, raises=3 if rank == 0 else None) for rank in range(3)]
    assert require_replay(ranks, tmp_path)[:4] == [3, 3, 3, 3]


@pytest.mark.skipif(DEVICES == "host", reason="needs a real GPU, on which gpu-check.sh runs it")
def test_a_graph_can_be_captured_again_right_after_a_regroup(start):
    variables = variables_of(2)
    ranks = [start(Python, **variables, RANK=rank) for rank in "01"]
    capture = "x.add_(1), time.sleep(0.8), x.add_(1)"
    capture = f"exec('with torch.cuda.graph(g := torch.cuda.CUDAGraph()): {capture}')"
    setup = (
        "import time, torch; c = repliq.Context(survive=True); x = torch.zeros(1).cuda().add_(0)"
    )
    on_all(ranks, f"{setup}; {capture}; 0")
    ranks[1].end()
    assert "RankLostError" in ranks[0].error_of("c.commit_step()")
    assert ranks[0](f"c.regroup(); {capture}; g.replay(); x.item()") == 2


@pytest.fixture
def alone():
    with repliq.Context(alone=True, survive=True, devices="host") as context:
        model = repliq.torch.DataParallel(context, torch.nn.Linear(2, 2))
        yield context, model, torch.optim.SGD(model.parameters(), lr=0.1)


def test_what_could_not_be_run_again_is_refused(alone):
    context, model, optimizer = alone

    def late_call():
        optimizer.step()
        context.all_gather(b"")

    def accumulate():
        with model.no_sync():
            model(torch.ones(2)).sum().backward()

    for work, cause in [(late_call, "or pass undo=True"), (accumulate, "gradients from no_sync")]:
        with pytest.raises(repliq.ArgumentError, match=cause):
            for step in repliq.torch.steps(model, optimizer, 2):
                with step:
                    work()
    for work in (optimizer.step, lambda: None):
        with pytest.raises(repliq.ArgumentError, match="belongs in a `with step:` block"):
            for _ in repliq.torch.steps(model, optimizer, 2):
                work()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"WORLD_SIZE": "2", "RANK": "0"}, "needs ranks that meet at an address"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "needs ranks that meet at an address"),
        ({**variables_of(2), "RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "mpirun ends all ranks"),
        ({**variables_of(2), "RANK": "0", "TORCHELASTIC_RUN_ID": "x"}, "torchrun ends or restarts"),
    ],
)
def test_a_launcher_under_which_it_cannot_hold_is_named(monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(repliq.ArgumentError, match=cause):
        repliq.Context(survive=True, token="t")


@on_request
def test_the_benchmark_runs():
    result = run(sys.executable, ROOT / "benchmarks/survive.py", env={"BENCH_CHECK_ONLY": "1"})
    assert succeeded(result).count(": checked") == 6
