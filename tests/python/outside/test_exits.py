"""However a Python job ends, it does end."""

import sys
import textwrap

import pytest
from conftest import on_ranks, succeeded

START = """
import contextlib, os, signal, sys, threading, time
import numpy as np, repliq
context = repliq.Context()
store = repliq.Store(context, "test", lazy=True)
store.broadcast({"w": np.ones(100_000)})
copy = repliq.WorkingCopy.allocate(context, {"g": ("float32", 10)})
"""


def job(code, before="", ranks=2, **options):
    script = before + START + textwrap.dedent(code)
    return on_ranks(ranks, sys.executable, "-c", script, timeout=40, **options)


def test_live_objects_and_daemon_threads_let_the_interpreter_exit():
    result = job("""
        kept = [np.from_dlpack(store["w"]), store["w"].__dlpack__(), store.snapshot()]
        kept += [repliq.WorkingCopy.lend(context, {"a": np.ones(3)}), kept]
        kept += [repliq.Workspace(context, "open").open(), repliq.start_average(copy)]
        def read():
            while True:
                store["w"]
        def write():
            while context.rank == 0:
                with contextlib.suppress(repliq.ArgumentError):
                    store["other"] = np.ones(3)
        threading.Thread(target=read, daemon=True).start()
        threading.Thread(target=write, daemon=True).start()
        threading.Thread(target=lambda: store.wait_for(99, timeout=600), daemon=True).start()
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_forked_child_is_refused_and_does_not_close_its_parents_context():
    code = """
        if os.fork() == 0:
            for call in [store.sync, store.begin] + [lambda: store["w"]] * context.rank:
                try:
                    call()
                    os._exit(1)
                except repliq.ArgumentError as error:
                    assert "forked" in str(error)
            sys.exit()
        assert os.wait()[1] == 0
        print(store.verify().version)
    """
    assert succeeded(job(code)).split() == ["1", "1"]


@pytest.mark.parametrize("before", ["", "from mpi4py import MPI"], ids=["alone", "mpi4py"])
@pytest.mark.parametrize("others", ["store.sync()", "time.sleep(600)"])
def test_an_uncaught_exception_on_one_rank_ends_the_job(others, before):
    result = job(f"1 / (context.rank - 1); {others}", before)
    assert result.returncode != 0 and "ZeroDivisionError" in result.stderr


def test_so_does_one_beside_a_thread_that_waits_and_an_imported_pytest():
    wait = "threading.Thread(target=lambda: store.wait_for(99, timeout=600)).start()"
    result = job(f"{wait}; 1 / (context.rank - 1); time.sleep(600)", "import pytest")
    assert result.returncode != 0 and "ZeroDivisionError" in result.stderr


def test_so_does_one_that_leaves_a_with_block():
    result = job("with context: 1 / (context.rank - 1); time.sleep(600)")
    assert result.returncode != 0 and "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    "call, fatal",
    [
        ("store.wait_for(99, timeout=600)", False),
        ("store['w']", False),
        ("store.sync()", True),
        ("repliq.average(copy)", True),
        ("repliq.start_average(copy).wait()", True),
        ("context.close()", True),
    ],
)
def test_ctrl_c_interrupts_a_call_that_waits_for_a_frozen_rank(call, fatal):
    code = f"""
        store.sync()
        if context.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        time.sleep(0.3)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted", context.failed, flush=True)
        os._exit(1)
    """
    assert job(code, env={"REPLIQ_SHARED_MEMORY": "off"}).stdout == f"interrupted {fatal}\n"


@pytest.mark.parametrize("order", ["repliq, torch", "torch, repliq"])
def test_either_may_be_imported_first_though_both_bring_nccl(order):
    assert succeeded(on_ranks(1, sys.executable, "-c", f"import {order}; print('ok')")) == "ok\n"
