"""A rank that the job has gone on without can harm neither its memory nor its checkpoint."""

import time

import pytest
from jobs import variables_of
from processes import Python, on_all

UNTIL_LOST = """
def until_lost(call):
    try:
        while True:
            call()
    except repliq.RankLostError as error:
        return error.ranks
"""
SAVE_IN_CHILD = """
def save_in_child(store, path, go):
    if (child := os.fork()) == 0:
        try:
            open(go).close()
            store.save(path)
            print("child: saved", flush=True)
        except repliq.Error as error:
            print("child:", error, flush=True)
        os._exit(0)
    return child
"""


@pytest.fixture
def ranks(start):
    variables = {**variables_of(3), "REPLIQ_HEARTBEAT_TIMEOUT": "1s"}
    processes = [start(Python, **variables, RANK=str(rank)) for rank in range(3)]
    on_all(processes, f"exec({UNTIL_LOST + SAVE_IN_CHILD!r}); c = repliq.Context(survive=True); 0")
    return processes


@pytest.mark.parametrize("frozen", range(3))
def test_the_write_that_it_finishes_on_waking_misses_their_memory(ranks, frozen):
    zombie, survivors = ranks[frozen], ranks[:frozen] + ranks[frozen + 1 :]
    allocate = "repliq.WorkingCopy.allocate(c, {'x': ('float32', 16 << 20)})"
    on_all(ranks, f"a = {allocate}; repliq.average(a); 0")
    # With so little between the averages, the rank is often frozen in the middle of a write.
    for rank in ranks:
        rank.ask("until_lost(lambda: repliq.average(a))")
    time.sleep(0.3)
    zombie.freeze()
    assert [rank.value() for rank in survivors] == [[frozen]] * 2
    on_all(survivors, f"c.regroup(); a.zero(); b = {allocate}; repliq.average(b); 0")
    on_all(survivors, "np.asarray(a['x'])[:] = 7; np.asarray(b['x'])[:] = 8; 0")
    zombie.thaw()
    assert zombie.value() == [frozen]
    assert on_all(survivors, "values(a['x']) + values(b['x'])") == [[7, 8], [7, 8]]


@pytest.mark.parametrize("fate", ["in the job", "closed", "killed", "frozen", "woken"])
def test_a_forked_child_saves_over_a_checkpoint_only_for_a_rank_that_is_in_the_job(
    ranks, tmp_path, fate
):
    *survivors, parent = ranks
    path, go = str(tmp_path / "model.safetensors"), str(tmp_path / "go")
    on_all(ranks, "s = repliq.Store(c, 's'); s.broadcast({'w': full(1, 9)}); 0")
    parent(f"s.save({path!r}); os.mkfifo({go!r}); save_in_child(s, {path!r}, {go!r})")
    if fate == "closed":
        on_all(ranks, "c.close()")
    elif fate != "in the job":
        parent._popen.kill() if fate == "killed" else parent.freeze()
        on_all(survivors, "until_lost(c.commit_step); c.regroup(); 0")
        on_all(survivors, f"s.broadcast({{'w': full(2, 9)}}); s.save_all({path!r})")
    if fate == "woken":
        parent.thaw()
    before = (tmp_path / "model.safetensors").stat().st_ino
    open(go, "w").close()
    may_save = fate in ("in the job", "closed")
    assert ("saved" if may_save else "no longer in its job") in parent.line_with("child:")
    assert ((tmp_path / "model.safetensors").stat().st_ino != before) == may_save


def test_inside_steps_it_cannot_give_out_its_state(ranks):
    *survivors, zombie = ranks
    on_all(
        ranks,
        "import torch, repliq.torch; m = repliq.torch.DataParallel(c, torch.nn.Linear(2, 2)); "
        "o = torch.optim.SGD(m.parameters()); loop = repliq.torch.steps(m, o, 9); "
        "next(loop).number",
    )
    assert zombie("len(m.state_dict())") == 2
    zombie.freeze()
    on_all(survivors, "until_lost(c.commit_step)")
    zombie.thaw()
    for owner in ("m", "m.module", "o"):
        assert "the job has gone on without rank 2" in zombie.error_of(f"{owner}.state_dict()")
