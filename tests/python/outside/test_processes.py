"""Forked children, foreign launchers, and what one process can bear."""

import sys
import textwrap

import pytest
from conftest import REPLIQ, on_ranks, only_message, run, succeeded

START = """
import os, sys, numpy as np, repliq
full = lambda value: np.full(1 << 20, value, np.float32)
values = lambda array: set(np.unique(np.asarray(array)).tolist())

def fork(action):
    "Forks now. The result runs the action in the child, which then exits as a program does."
    waiting, go = os.pipe()
    if (child := os.fork()) == 0:
        os.read(waiting, 1)
        action()
        sys.exit()
    def finish():
        os.write(go, b".")
        assert os.waitpid(child, 0)[1] == 0
    return finish
"""


def passes(code, ranks=1, **options):
    script = START + textwrap.dedent(code) + "\nprint('passed')"
    assert (
        succeeded(on_ranks(ranks, sys.executable, "-c", script, **options)).count("passed") == ranks
    )


@pytest.mark.parametrize("lazy", [False, True])
def test_a_child_keeps_reading_what_its_parent_has_replaced(lazy):
    code = f"""
        context = repliq.Context()
        store = repliq.Store(context, "test", lazy={lazy})
        store.broadcast({{"w": full(1)}})
        copy = store.checkout()
        def read():
            assert values(store["w"]) == values(copy["w"]) == {{1}}
        finish = fork(read)
        del copy
        for step in range(2, 8):
            store.broadcast({{"w": full(step)}})
            assert values(store.checkout()["w"]) == {{step}}
            store.sync()
        finish()

        def held():
            links = [f"/proc/self/fd/{{name}}" for name in os.listdir("/proc/self/fd")]
            shared = [link for link in links if "memfd:repliq" in os.path.realpath(link)]
            return sum(os.stat(link).st_blocks * 512 for link in shared)
        for _ in range(200):  # Only the newest version is left, once all ranks have let go.
            context.reclaim()
            store.sync()
        assert held() <= 8 << 20, held()
    """
    passes(code, ranks=2)


def test_nothing_that_a_child_does_reaches_its_parent():
    code = """
        context = repliq.Context()
        store = repliq.Store(context, "test")
        store.broadcast({"w": full(1)})
        copy = store.checkout()
        def meddle():
            global copy
            np.from_dlpack(copy["w"])[:9] = 5
            copy.zero()
            own = store.checkout()
            assert values(own["w"]) == {1}
            own.zero()
            del copy
            context.reclaim()
        finish = fork(meddle)
        store.broadcast({"later": full(7)})
        finish()
        assert values(copy["w"]) == values(store["w"]) == {1} and values(store["later"]) == {7}
        assert store.verify().mismatches == ()
    """
    passes(code, ranks=2)


def test_a_child_may_exit_with_all_that_it_inherited():
    code = """
        def read():
            with repliq.Context() as context:
                store = repliq.Store(context, "test")
                store.broadcast({"w": full(3)})
                return np.from_dlpack(store["w"])
        held = read()
        context = repliq.Context()
        store = repliq.Store(context, "lazy", lazy=True)
        store.broadcast({"w": full(4)})
        copy = repliq.WorkingCopy.allocate(context, {"w": ("float32", 1 << 20)})
        staged = copy.stage(store)
        pending = repliq.start_sum(copy)
        fork(lambda: None)()
        pending.wait()
        staged.apply()
        assert values(held) == {3} and values(copy["w"]) == {4}
    """
    passes(code, ranks=2)


def test_what_cannot_work_in_a_child_is_refused():
    code = """
        import pytest
        context = repliq.Context()
        store = repliq.Store(context, "test", lazy=True)
        pending = repliq.start_sum(repliq.WorkingCopy.lend(context, {"g": full(1)}))
        def attempt():
            for call in [repliq.Context, pending.wait, lambda: store.wait_for(1, timeout=600)]:
                with pytest.raises(repliq.ArgumentError, match="forked"):
                    call()
            own = repliq.Store(repliq.Context(alone=True), "own", lazy=True)
            own["w"] = full(3)
            follower = repliq.follow(own.serve("127.0.0.1:0", token="t"), token="t")
            assert np.array_equal(follower["w"], full(3))
        fork(attempt)()
        pending.wait()
    """
    passes(code, ranks=2)


@pytest.mark.parametrize(
    "variables, remedy",
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "mpirun or repliq-run"),
        ({"LOCAL_RANK": "1"}, "mpirun or repliq-run"),
        ({"JOB_COMPLETION_INDEX": "3"}, "mpirun or repliq-run"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}, "srun --mpi=pmix"),
        ({"PMI_SIZE": "2"}, "that repliq was built with"),
    ],
)
def test_one_of_several_processes_is_not_silently_alone(small_model, variables, remedy):
    message = only_message(run(REPLIQ, "replicate", small_model, env=variables), status=2)
    assert remedy in message and "REPLIQ_ALONE=1" in message
    succeeded(run(REPLIQ, "replicate", small_model, env={**variables, "REPLIQ_ALONE": "1"}))


def test_one_rank_can_be_asked_for_under_any_launcher():
    code = """
        import pytest
        from mpi4py import MPI
        if MPI.COMM_WORLD.size == 1:
            with pytest.raises(repliq.ArgumentError, match="WORLD_SIZE is 2"):
                repliq.Context()
        else:
            assert repliq.Context().ranks == 2
        assert repliq.Context(alone=True).ranks == repliq.Context(MPI.COMM_SELF).ranks == 1
        assert repliq.Context(MPI.COMM_WORLD).ranks == MPI.COMM_WORLD.size
        with pytest.raises(repliq.ArgumentError, match="not both"):
            repliq.Context(MPI.COMM_SELF, alone=True)
    """
    for ranks in [1, 2]:
        passes(code, ranks, env={"WORLD_SIZE": "2"})


def test_the_one_process_of_a_batch_script_or_of_torchrun_runs(small_model):
    variables = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "WORLD_SIZE": "1", "RANK": "0"}
    succeeded(run(REPLIQ, "replicate", small_model, env=variables))


def test_more_exports_than_mappings_take_neither_all_mappings_nor_all_memory():
    with open("/proc/sys/vm/max_map_count") as file:
        if (most := int(file.read())) > 100_000:
            pytest.skip("this machine allows too many mappings to use up")
    code = f"""
        import mmap
        store = repliq.Store(repliq.Context(), "test")
        store.update(large=full(1), small=full(2)[:16384])
        held = [np.from_dlpack(store["large"]) for _ in range({most} + 100)]
        held += [np.from_dlpack(store["small"]), np.from_dlpack(store["small"], copy=False)]
        store.clear()
        store["other"] = full(9)
        assert [values(array) for array in held[-3:]] == [{{1}}, {{2}}, {{2}}]
        assert len([mmap.mmap(-1, 4096) for _ in range(1000)]) == 1000
    """
    passes(code)


FAKE_TORCH = """
import types
cuda = types.SimpleNamespace(is_initialized=lambda: True, current_device=lambda: chosen)
chosen = {}[int(os.environ["PMIX_RANK"])]
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
"""


@pytest.mark.parametrize(
    "chosen, devices, expected",
    [
        (None, None, [[0], [1]]),
        ([5, 0], None, [[5], [0]]),
        ([0, 0], None, [[0], [1]]),
        ([5, 0], "cuda", [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
    ids=["by local rank", "as PyTorch was told", "PyTorch was not told", "shared out"],
)
def test_a_rank_takes_one_gpu_by_default(simulator, chosen, devices, expected):
    code = FAKE_TORCH.format(chosen) if chosen else ""
    code += f"context = repliq.Context(devices={devices!r})\n"
    code += f"assert [device.ordinal for device in context.devices] == {expected}[context.rank]"
    passes(code, ranks=2, env={**simulator, "SIM_GPUS": "8", "REPLIQ_DEVICES": ""})
