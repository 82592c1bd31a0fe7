"""What a step depends on besides the state dicts must be put back, and must reach a newcomer."""

import collections
import contextlib
import ctypes
import functools
import gc
import mmap
import sys
import warnings
import weakref

import pytest
import quirky_trainer
import repliq
import repliq._step_memory
import repliq.torch
import torch
from jobs import DEVICES, variables_of
from one_rank import PLACE, plain_step, require_repeatable, train
from processes import Process
from torch import nn
from torch.nn.utils import prune


def with_a_scaler(model, optimizer, may_fail):
    scaler = torch.amp.GradScaler(PLACE, init_scale=8.0)
    optimizer.register_step_pre_hook(may_fail)

    def work(_):
        optimizer.zero_grad()
        scaler.scale(model()).backward()
        scaler.step(optimizer)
        scaler.update()

    return work, [scaler]


def with_an_average_in_a_skipped_step(model, optimizer, may_fail):
    average = nn.Linear(2, 2, device=PLACE).requires_grad_(False)

    def work(_):
        average.weight.lerp_(model.module.used.weight.detach(), 0.5)
        may_fail()

    return work, [average, torch.amp.GradScaler(PLACE)]


def with_a_kept_group(model, optimizer, may_fail):
    group, state = optimizer.param_groups[0], optimizer.state

    def work(number):
        group["lr"] = 0.1 / (1 + number + len(state))
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        may_fail()

    return work, []


def with_early(write, since=0, period=1):
    """`write` is given a parameter and its optimizer's state, before the passes."""

    def block(model, optimizer, may_fail):
        def work(number):
            if number in range(since, 12, period):
                weight = model.module.used.weight
                write(weight, optimizer.state[weight])
            plain_step(model, optimizer, may_fail)

        return work, []

    return block


def with_a_loss_before(write, since):
    """Only the attempt that follows the lost one comes as far as the write."""

    def block(model, optimizer, may_fail):
        work, state = with_early(write, since)(model, optimizer, may_fail)
        return lambda number: (may_fail(), work(number)), state

    return block


def write_through_data(weight, _):
    weight.data.mul_(0.5)


def write_through_dlpack(weight, _):
    torch.from_dlpack(weight.detach())[1, 1] += 1


def rebind(weight, _):
    weight.data = weight.data * 0.5


@torch.no_grad()
def clamp_to_no_effect(weight, _):
    weight.clamp_(-100, 100)


def decay_momentum(_, state):
    state["exp_avg"].mul_(0.5)


def decay_momentum_through_data(_, state):
    state["exp_avg"].data.mul_(0.5)


def decay_momentum_through_dlpack(_, state):
    torch.from_dlpack(state["exp_avg"])[1, 1] += 1


def decay_momentum_as_a_weight(weight, state):
    own, weight.data = weight.data, state["exp_avg"]
    weight.data.mul_(0.5)
    weight.data = own


def append_to_a_window(_, state):
    if state:
        state.setdefault("window", collections.deque(maxlen=20)).append(1.0)


def replace_momentum(_, state):
    state["exp_avg"] = state["exp_avg"] * 0.5


def with_kept_momentum(keep, write):
    """From step 9 on, `write` is given what `keep` has made of the momentum in step 1."""

    def block(model, optimizer, may_fail):
        kept = []

        def work(number):
            if number == 1:
                kept.append(keep(optimizer.state[model.module.used.weight]["exp_avg"]))
            if number >= 9:
                write(kept[0], None)
            plain_step(model, optimizer, may_fail)

        return work, []

    return block


def with_a_compiled_step(model, optimizer, may_fail):
    @torch.compile(backend="eager")
    def decay():
        for state in optimizer.state.values():
            state["exp_avg"].data.mul_(0.5)

    def work(number):
        if number >= 9:
            decay()
        optimizer.zero_grad()
        model().backward()
        may_fail()
        torch.compile(optimizer.step, backend="eager")()

    return work, []


def with_a_kept_rate(model, optimizer, may_fail):
    rate = optimizer.param_groups[0]["lr"] = torch.tensor(0.1)

    def work(_):
        rate.mul_(0.5)
        plain_step(model, optimizer, may_fail)

    return work, []


def with_a_module_that_changes_itself(model, optimizer, may_fail):
    used = model.module.used
    used.register_buffer("first", None)
    used.register_buffer("mean", torch.zeros_like(used.bias), persistent=False)
    used.calls = 0

    def work(number):
        used.calls += 1
        used.mean = 0.9 * used.mean + used.calls
        used.first = used.mean.clone() if used.first is None else used.first + used.mean
        if number == 9:
            prune.l1_unstructured(model.module.idle, "bias", 0.5)
        plain_step(model, optimizer, may_fail)

    return work, []


def with_attributes(since):
    def block(model, optimizer, may_fail):
        used = model.module.used
        used.scale, used.table = torch.ones((), device=PLACE), torch.ones(1 << 20, device=PLACE)
        used.history = {"losses": [], "window": collections.deque([used.scale.clone()], 3)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it cannot be written.
            used.mapped = torch.frombuffer(mmap.mmap(-1, 8, prot=mmap.PROT_READ), dtype=torch.int32)
        used.history["itself"], used.seen = used.history, (set(), collections.Counter())

        def work(number):
            used.scale.mul_(0.9)
            if number >= since:
                used.table.add_(1)
            used.history["losses"].append(number)
            used.history["window"].append(used.history["window"][-1].add_(1) * 2)
            used.seen[0].add(len(used.seen[0]))
            used.seen[1]["calls"] += 1
            counts = len(used.history["losses"]) + len(used.seen[0]) + used.seen[1]["calls"]
            rate = used.scale / (counts + used.table[-1] + sum(used.history["window"]))
            optimizer.param_groups[0]["lr"] = rate.item()
            plain_step(model, optimizer, may_fail)

        return work, []

    return block


def with_unusual_attributes(model, optimizer, may_fail):
    used, batches, loaded = model.module.used, torch.zeros(2, 2, device=PLACE), set()
    used.halves = used.weight.chunk(2)  # PyTorch soon refuses to tell their grad_fn.
    used.mean, used.delta = (
        torch.zeros(2, device=PLACE),
        torch.ones(2, device=PLACE).requires_grad_(),
    )
    used.by_parameter, optimizer.passes = {used.bias: torch.ones(1 << 20, device=PLACE)}, 0
    torch.vmap(lambda row: setattr(used, "escaped", row) or row)(batches)
    with torch.inference_mode():
        used.statistic = torch.ones(2, device=PLACE)

    def work(number):
        # A loader fills one of its buffers while the other is in use, and only once.
        used.last_batch = batches[number % 2]
        if number not in loaded:
            loaded.add(number)
            batches[1 - number % 2] = number
        optimizer.passes += 1
        used.mean.mul_(0.9).add_(used.bias)
        used.by_parameter[used.bias].add_(1)
        used.delta.square().sum().backward()
        with torch.inference_mode():
            used.statistic.add_(1)
        parts = used.mean, used.delta.grad, used.statistic, used.by_parameter[used.bias], batches
        total = optimizer.passes + sum(each.detach().mean().item() for each in parts)
        optimizer.param_groups[0]["lr"] = 1 / total
        plain_step(model, optimizer, may_fail)

    return work, []


Pair = collections.namedtuple("Pair", "first second")


def with_attributes_that_are_written_and_replaced(size):
    def block(model, optimizer, may_fail):
        used, ones = model.module.used, functools.partial(torch.ones, size, device=PLACE)
        used.detached, used.replaced, used.nested = ones(), ones(), [Pair(ones(), {ones()})]
        used.column = torch.ones(1, 3, device=PLACE)[:, 0]

        def work(_):
            used.detached = used.detached.detach().add_(1)
            used.replaced = used.replaced.mul_(0.9) + 1
            first, (second,) = used.nested[0].first, used.nested[0].second
            used.nested[0] = Pair(first.mul_(0.9) + 1, {second.mul_(0.9) + 1})
            parts = used.detached, used.replaced, first, second, used.column
            optimizer.param_groups[0]["lr"] = 1 / sum(each[0].item() for each in parts)
            plain_step(model, optimizer, may_fail)

        return work, []

    return block


def with_auxiliary_losses(model, optimizer, may_fail):
    used = model.module.used
    used.register_buffer("in_buffer", None, persistent=False)

    def reset():
        used.plain, used.in_buffer = torch.zeros((), device=PLACE), torch.zeros((), device=PLACE)
        used.in_view = torch.zeros(2, device=PLACE)[0]

    def work(_):
        for total in (used.plain, used.in_buffer, used.in_view):
            total += used.weight.mean()
        may_fail()
        optimizer.zero_grad()
        (model() + used.plain + used.in_buffer + used.in_view).backward()
        optimizer.step()
        reset()

    reset()
    return work, []


def with_a_state_kept_after_the_loss(model, optimizer, may_fail):
    """Before the attempt that follows the lost one, a script takes the state to save it."""
    kept = []

    class Saver:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            kept.append(optimizer.state)

    return with_a_loss_before(decay_momentum, since=9)(model, optimizer, may_fail)[0], [Saver()]


def with_a_wrapper_that_shares_its_fields(model, optimizer, may_fail):
    wrapper = object.__new__(type(optimizer))
    wrapper.__dict__ = vars(optimizer)

    def work(_):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + len(wrapper.state))
        plain_step(model, optimizer, may_fail)

    return work, []


def with_a_bare_address(since, most_writes=99):
    """A CUDA graph or a C++ extension has the momentum's address, and no reference to it."""

    def block(model, optimizer, may_fail):
        writes, counts = [], iter(range(99))

        def work(number):
            if number == 1:
                momentum = optimizer.state[model.module.used.weight]["exp_avg"]
                if momentum.is_cuda:
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                        momentum.data.mul_(0.5)
                    writes.append(graph.replay)
                else:
                    first = ctypes.c_float.from_address(momentum.data_ptr())
                    writes.append(lambda: setattr(first, "value", first.value / 2))
            if number >= since and next(counts) < most_writes:
                writes[0]()
            plain_step(model, optimizer, may_fail)

        return work, []

    return block


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(1, 1, device=PLACE)
        self.register_buffer("count", torch.zeros((), device=PLACE))

    def forward(self):
        self.count = self.count + 1


def with_a_scripted_module(model, optimizer, may_fail):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Only older releases have it in public.
        counter = torch.jit._script.script(Counter())

    def work(_):
        counter()
        plain_step(model, optimizer, may_fail)

    return work, [counter]


def with_a_growing_optimizer(model, optimizer, may_fail):
    late = optimizer.param_groups[0]["params"].pop(1)

    def work(number):
        if number == 9:
            optimizer.add_param_group({"params": [late]})
            group = optimizer.param_groups[0]
            group["cuts"] = group.get("cuts", 0) + 1
            group["lr"] = 0.1 ** (1 + group["cuts"])
        plain_step(model, optimizer, may_fail)

    return work, []


def with_a_late_optimizer_in_state(model, optimizer, may_fail):
    scale = nn.Parameter(torch.ones((), device=PLACE))
    other = torch.optim.SGD([scale], lr=0.1)

    def work(number):
        if number >= 9:
            other.zero_grad()
            scale.square().backward()
            other.step()
        optimizer.param_groups[0]["lr"] = 0.1 * scale.item()
        plain_step(model, optimizer, may_fail)

    return work, [other]


@pytest.mark.parametrize(
    ("block", "fails_in", "undo"),
    [
        (with_a_scaler, 2, False),
        (with_an_average_in_a_skipped_step, 0, False),
        (with_a_kept_group, 1, True),
        (with_early(write_through_data), 2, False),
        (with_early(write_through_data, since=9), 9, True),
        (with_early(write_through_data), 0, False),
        (with_early(write_through_data, since=2, period=3), 11, False),
        (with_early(rebind, since=9), 9, False),
        (with_early(append_to_a_window), 9, False),
        (with_early(append_to_a_window), 9, True),
        (with_a_kept_rate, 2, False),
        (with_a_kept_rate, 2, True),
        (with_a_module_that_changes_itself, 0, False),
        (with_a_module_that_changes_itself, 9, False),
        (with_a_scripted_module, 2, False),
        (with_a_growing_optimizer, 9, False),
        (with_early(clamp_to_no_effect, since=9), 9, False),
        (with_early(decay_momentum, since=8), 9, False),
        (with_early(decay_momentum_through_data, since=1), 2, False),
        pytest.param(
            *(with_early(decay_momentum_through_data, since=9), 10, False),
            marks=pytest.mark.skipif(PLACE != "cpu", reason="only a host has a tripwire to tell"),
        ),
        (with_early(replace_momentum, since=9), 9, False),
        (with_a_loss_before(decay_momentum, since=9), 9, False),
        (with_a_loss_before(decay_momentum_through_data, since=9), 9, False),
        (with_a_late_optimizer_in_state, 9, False),
        (with_attributes(since=0), 9, False),
        (with_attributes(since=12), 0, False),
        (with_unusual_attributes, 9, False),
        (with_unusual_attributes, 9, True),
        (with_attributes_that_are_written_and_replaced(size=2), 0, False),
        (with_attributes_that_are_written_and_replaced(size=1 << 20), 9, False),
        (with_auxiliary_losses, 9, False),
        (with_auxiliary_losses, 9, True),
        (with_a_state_kept_after_the_loss, 9, False),
        (with_a_wrapper_that_shares_its_fields, 9, False),
        (with_a_bare_address(since=2), 10, False),
    ],
)
def test_a_step_that_is_run_again_gives_what_one_run_does(block, fails_in, undo):
    require_repeatable(block, fails_in, undo=undo)


MOMENTUM = r"optimizer 0's state\[0\]\['exp_avg'\]"


@pytest.mark.parametrize(
    ("block", "tensor"),
    [
        (with_early(write_through_data, since=9), "module.used.weight"),
        (with_early(write_through_dlpack, since=9), "module.used.weight"),
        (with_early(decay_momentum, since=9), MOMENTUM),
        (with_early(decay_momentum_through_data, since=9), MOMENTUM),
        (with_early(decay_momentum_through_dlpack, since=9), MOMENTUM),
        (with_a_compiled_step, MOMENTUM),
        (with_early(decay_momentum_as_a_weight, since=9), MOMENTUM),
        (with_kept_momentum(lambda tensor: tensor, write_through_data), MOMENTUM),
        (with_kept_momentum(weakref.ref, lambda ref, _: ref().data.mul_(0.5)), MOMENTUM),
        (with_kept_momentum(torch.Tensor.untyped_storage, lambda s, _: s.fill_(0)), MOMENTUM),
        (with_kept_momentum(lambda tensor: tensor.data, write_through_data), MOMENTUM),
        (with_kept_momentum(torch.from_dlpack, write_through_data), MOMENTUM),
        (with_attributes(since=9), r"Linear \d.table"),
        (with_a_bare_address(since=9), MOMENTUM),
        (with_a_bare_address(since=9, most_writes=1), MOMENTUM),
    ],
)
def test_a_first_write_that_cannot_be_put_back_is_named_and_not_made_twice(block, tensor):
    with pytest.raises(repliq.Error, match=f"had changed {tensor} before any step"):
        train(block, fails_in=9)


def test_a_write_through_a_raw_pointer_is_named_if_a_later_step_with_it_is_lost():
    with pytest.raises(repliq.Error, match=f"had changed {MOMENTUM} before any step"):
        train(with_a_bare_address(since=9), fails_in=11)


@pytest.fixture
def alone():
    with repliq.Context(alone=True, survive=True, devices=DEVICES) as context:
        yield context


def take_an_address(optimizer, *_):
    for state in optimizer.state.values():
        state["exp_avg"].data_ptr()


def load_another_state(optimizer):
    optimizer.load_state_dict(
        {"state": {}, "param_groups": [{**optimizer.defaults, "params": [0]}]}
    )


@pytest.mark.parametrize(
    ("touch", "closure", "last_private_step"),
    [
        (lambda _: None, None, 5),
        (take_an_address, None, 2),
        (torch.optim.AdamW.state_dict, None, 2),
        (load_another_state, None, 2),
        (lambda optimizer: optimizer.register_step_pre_hook(take_an_address), None, 3),
        (lambda optimizer: optimizer.register_step_post_hook(take_an_address), None, 3),
        (lambda _: None, lambda: None, 0),
    ],
)
def test_only_a_state_that_the_program_has_never_had_goes_unread(
    alone, monkeypatch, touch, closure, last_private_step
):
    model = repliq.torch.DataParallel(alone, nn.Linear(2, 2, bias=False, device=PLACE))
    optimizer, watches, unread = torch.optim.AdamW(model.parameters()), [], []
    start_watch = repliq._step_memory.StepMemory._watch_states
    monkeypatch.setattr(
        repliq._step_memory.StepMemory, "_watch_states", lambda m: watches.append(start_watch(m))
    )
    for step in repliq.torch.steps(model, optimizer, 6):
        watches.clear()
        with step:
            model(torch.ones(2, device=PLACE)).sum().backward()
            optimizer.step(closure)
        unread += [] if watches else [step.number]
        if step.number == 2:
            touch(optimizer)
    assert unread == (list(range(last_private_step + 1)) if PLACE == "cpu" else [])
    assert type(vars(optimizer)["state"]) is collections.defaultdict


def test_a_step_leaves_nothing_for_the_garbage_collector(alone, request):
    model = repliq.torch.DataParallel(alone, nn.Linear(2, 2, device=PLACE))
    optimizer, outputs = torch.optim.AdamW(model.parameters()), []
    request.addfinalizer(gc.enable)
    gc.disable()
    for step in repliq.torch.steps(model, optimizer, 12):
        with contextlib.suppress(OSError), step:
            model.module.last = model(torch.ones(2, device=PLACE))
            outputs.append(weakref.ref(model.module.last))
            model.module.last.sum().backward()
            if len(outputs) in (3, 11):
                raise OSError
            optimizer.step()
    assert [output() is not None for output in outputs] == [False] * 13 + [True]


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_buffer_that_cannot_be_written_is_left_as_it_is(alone):
    module = nn.Linear(2, 2, device=PLACE)
    pages = mmap.mmap(-1, 8, prot=mmap.PROT_READ)
    module.register_buffer("table", torch.frombuffer(pages, dtype=torch.int32))
    model, attempts = repliq.torch.DataParallel(alone, module, ignore=["table"]), []
    for step in repliq.torch.steps(model, torch.optim.SGD(model.parameters()), 1):
        with contextlib.suppress(OSError), step:
            attempts.append(module.table.tolist())
            if len(attempts) == 1:
                raise OSError
    assert attempts == [[0, 0]] * 2


def test_an_error_at_the_end_of_a_block_leaves_the_state_in_its_place(alone):
    model = repliq.torch.DataParallel(alone, nn.Linear(2, 2, device=PLACE))
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(repliq.ArgumentError, match="gradients from no_sync"):
        for step in repliq.torch.steps(model, optimizer, 10):
            with step, model.no_sync() if step.number == 9 else contextlib.nullcontext():
                model(torch.ones(2, device=PLACE)).sum().backward()
    assert "state" in vars(optimizer)


def test_a_write_to_an_ignored_tensor_that_cannot_be_put_back_ends_the_rank(alone):
    module = nn.Linear(2, 2, device=PLACE)
    module.lazy, module.meta = nn.LazyLinear(2), nn.Linear(2, 2, device="meta")
    model = repliq.torch.DataParallel(alone, module, ignore=["bias", "lazy", "meta"])
    optimizer = torch.optim.SGD([module.weight, module.bias])
    with pytest.raises(repliq.MismatchError, match=r"ignored\. The block had changed module.bias"):
        for step in repliq.torch.steps(model, optimizer, 3):
            with step:
                if step.number == 1:
                    module.bias.data.add_(1)
                    raise OSError


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)


def test_an_optimizer_inside_another_is_put_back_and_an_unknown_one_is_refused(alone):
    model = repliq.torch.DataParallel(alone, nn.Linear(1, 1, device=PLACE))
    wrapper, failures = Wrapper(model.parameters()), [OSError]
    for step in repliq.torch.steps(model, wrapper, 2, undo=True):
        with contextlib.suppress(OSError), step:
            wrapper.zero_grad()
            model(torch.ones(1, device=PLACE)).backward()
            wrapper.inner.step()
            if step.number == 1 and failures:
                raise failures.pop()
    assert wrapper.inner.state[model.module.bias]["momentum_buffer"].item() == pytest.approx(1.9)

    with pytest.raises(repliq.ArgumentError, match="a Wrapper trains the model, but"):
        for step in repliq.torch.steps(model, wrapper.inner, 1):
            with step:
                wrapper.step()


@pytest.fixture
def job_with_a_newcomer(start, tmp_path):
    def make(quirk):
        variables = variables_of(3)
        command = [sys.executable, quirky_trainer.__file__, tmp_path, quirk]

        def launch(rank):
            return start(Process, *command, **variables, RANK=rank)

        ranks = [launch(rank) for rank in "012"]
        ranks[2].line_with("dying")
        return [*ranks[:2], launch("2")]

    return make


def test_replicas_stay_alike_through_a_loss_a_join_and_one_ranks_exception(
    job_with_a_newcomer, tmp_path
):
    ranks = job_with_a_newcomer("none")
    for process in ranks:
        assert process.end(None) == 0, "".join(process.log)
    assert ranks[0].has_logged("cannot be briefed") and not ranks[0].has_logged("has come to")
    first, *others = (torch.load(tmp_path / f"{each.pid}.pt") for each in ranks)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_newcomer_that_has_missed_state_that_shows_late_leaves_the_job(job_with_a_newcomer):
    *members, newcomer = job_with_a_newcomer("a private counter")
    assert newcomer.end(None) == 1
    assert newcomer.has_logged("used.bias has come to differ from the job's")
    assert all(member.is_running() for member in members)


def test_a_newcomer_with_another_model_leaves_and_the_members_go_on(job_with_a_newcomer):
    *members, newcomer = job_with_a_newcomer("a wider layer")
    assert newcomer.end(None) == 1
    assert newcomer.has_logged("idle.weight is torch.float32[1001, 2000] with strides")
    assert all(member.is_running() for member in members)
