import json

import pytest
from conftest import BUILD, REPLIQ, on_hosts, on_ranks, only_message, replicate, run, succeeded


def test_one_timeline_has_every_rank_on_one_clock(small_model, tmp_path):
    path = tmp_path / "a trace.json"
    # Only rank 0 has the variable.
    script = '[ "$OMPI_COMM_WORLD_RANK" != 0 ] || export REPLIQ_TRACE="$0"; exec "$@"'
    succeeded(on_hosts(2, 2, "sh", "-c", script, path, REPLIQ, "replicate", small_model, "--lazy"))
    events = json.loads(path.read_text())
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert list(names.values()) == [f"rank {rank} on host{rank // 2 + 1}" for rank in range(4)]

    slices = [event for event in events if event["ph"] == "X"]
    verifies = [event for event in slices if event["name"] == 'verify on store "checkpoint" (#1)']
    assert sorted(event["pid"] for event in verifies) == list(names)
    # No rank leaves a collective call before all have entered it, give or take the clocks.
    assert max(e["ts"] for e in verifies) < min(e["ts"] + e["dur"] for e in verifies) + 50_000

    # A viewer drops slices of one thread that do not nest, and transfers without an end.
    for thread in {event["tid"] for event in slices}:
        ends = []
        for event in sorted((e for e in slices if e["tid"] == thread), key=lambda e: e["ts"]):
            ends = [end for end in ends if end > event["ts"]] + [event["ts"] + event["dur"]]
            assert ends[-1] <= min(ends) + 0.01
    begun, ended = (
        sorted((e["pid"], e["id2"]["local"], e["name"]) for e in events if e["ph"] == phase)
        for phase in "be"
    )
    assert begun == ended
    assert {name for _, _, name in begun} == {"MPI", "shared memory"}


def test_a_trace_that_cannot_be_written_stops_the_job_at_its_start(small_model, tmp_path):
    result = replicate(small_model, env={"REPLIQ_TRACE": str(tmp_path / "no/trace.json")})
    assert "cannot write the trace" in only_message(result)


def test_counters_are_in_the_report(small_model):
    result = replicate(small_model, "--json", ranks=3, env={"REPLIQ_SHARED_MEMORY": "off"})
    report = json.loads(succeeded(result))
    mpi = report["counters"]["mpi"]
    assert mpi["bytes_sent"] > 0 and mpi["bytes_sent"] + mpi["bytes_received"] >= report["bytes"]
    assert 0 < mpi["seconds"] <= report["seconds"]
    assert set(report["counters"]["nccl"].values()) == {0}


def test_log_lines_carry_rank_and_device(small_model, simulator):
    result = on_ranks(
        2, REPLIQ, "replicate", small_model, env={**simulator, "REPLIQ_LOG_LEVEL": "debug"}
    )
    assert '[debug] [rank 1, cuda:2,3] call 3: load from rank 0 on store "' in result.stderr


def test_a_profiler_sees_nvtx_ranges(small_model):
    spy = BUILD / "lib/libnvtx_spy.so"
    if not spy.exists():
        pytest.skip("NVTX comes with the CUDA Toolkit")
    result = run(REPLIQ, "replicate", small_model, env={"NVTX_INJECTION64_PATH": str(spy)})
    assert 'start repliq: load from rank 0 on store "checkpoint"' in result.stderr
    assert result.stderr.count("start ") == result.stderr.count("end\n")
