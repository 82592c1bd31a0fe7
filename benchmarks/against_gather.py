"""SmolLM2-135M from 2 ranks of FSDP2 to readers in bf16, against the usual export over Gloo.

Ranks 0 and 1 train, and the others read. The first argument is a path at which Gloo's ranks meet.
The second is "export" for 3 ranks on one host, or "hosts" for 2 ranks on each of two.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import repliq
import repliq.torch
import torch
import torch.distributed as dist
import transformers
from mpi4py import MPI
from results import CHECK_ONLY, report
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

NAME, TOKEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "a benchmark"
WARM_UP, ROUNDS = (1, 1) if CHECK_ONLY else (4, 5)
TOKENS_PER_STEP = 64
READER = 2

rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
trains = rank < READER
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=ranks)
mesh = DeviceMesh("cpu", [0, 1])
to_reader = dist.new_group([0, READER])
trainers = MPI.COMM_WORLD.Split(0 if trains else rank)

transformers.logging.disable_progress_bar()
torch.manual_seed(0)
if CHECK_ONLY:
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "vocab_size": 512,
        "num_hidden_layers": 1,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    text = torch.randint(512, (1, 4096))
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    words = " ".join(topics["objects"].split() + topics["types"].split())[:8000]
    text = transformers.AutoTokenizer.from_pretrained(NAME)(words, return_tensors="pt").input_ids
if trains:
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
else:
    # As `from_pretrained` gives it in bf16, with its rotary cache in fp32.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
parameters = dict(model.named_parameters())
exported = {} if trains else {name: torch.zeros_like(p) for name, p in parameters.items()}

context = repliq.Context(comm=trainers, devices="host", token=TOKEN)
store = repliq.Store(context, "weights", lazy=True)
addresses = [
    store.serve("host1:0" if sys.argv[2] == "hosts" else "127.0.0.1:0") if rank == 0 else ""
]
dist.broadcast_object_list(addresses)


@torch.no_grad()
def export() -> None:
    for name, parameter in parameters.items():
        values = parameter.full_tensor() if trains else exported[name]
        if rank in (0, READER):
            dist.broadcast(values.bfloat16(), 0, group=to_reader)


def race(change: Callable[[], object], ours: Callable[[], object]) -> list[dict[str, float]]:
    """Returns the medians until the reader has the values, and of the slower trainer's part."""
    times: dict[str, list[list[float]]] = {"repliq": [], "full_tensor, cast and Gloo": []}
    for _ in range(WARM_UP + ROUNDS):
        if trains:
            change()
        for samples, work in zip(times.values(), [ours, export], strict=True):
            dist.barrier()
            start = time.perf_counter()
            work()
            own = 1e3 * (time.perf_counter() - start)
            dist.barrier()
            each = torch.tensor([1e3 * (time.perf_counter() - start), own if trains else 0])
            dist.all_reduce(each, dist.ReduceOp.MAX)
            samples.append(each.tolist())
        if rank == READER and not all(torch.equal(exported[n], p) for n, p in parameters.items()):
            sys.exit("repliq and the export gave the reader different values")
    return [
        {
            name: statistics.median(each[part] for each in samples[WARM_UP:])
            for name, samples in times.items()
        }
        for part in range(2)
    ]


def through_a_follower() -> Callable[[], object]:
    if trains:
        weights = repliq.torch.lend(context, model)
        return lambda: weights.commit(store, dtype=torch.bfloat16)
    if rank != READER:
        return lambda: None
    follower = repliq.follow(addresses[0], devices="host", token=TOKEN)
    weights, versions = repliq.torch.lend(follower.context, model), iter(range(1, 1000))
    return lambda: follower.wait_for(next(versions), timeout=60) and weights.pull(follower)


def through_a_rank() -> Callable[[], object]:
    """The reader takes part in the commit, with no shards, and borrows the trainers' memory."""
    everyone = repliq.Context(devices="host")
    shared, weights = (
        repliq.Store(everyone, "weights", lazy=True),
        repliq.torch.lend(everyone, model),
    )
    if trains:
        return lambda: weights.commit(shared, dtype=torch.bfloat16)
    return lambda: shared.commit_shards() and weights.pull(shared)


@torch.no_grad()
def change_everything() -> None:
    for parameter in parameters.values():
        parameter.mul_(-1.01)


def shared_megabytes() -> float:
    with open("/proc/self/status") as status:
        return (
            sum(int(line.split()[1]) for line in status if line.startswith("RssShmem")) * 1.024e-3
        )


def on_one_host() -> None:
    before = shared_megabytes()
    until_read, stall = race(change_everything, through_a_follower())
    extra = shared_megabytes() - before
    as_rank = race(change_everything, through_a_rank())[0]
    if rank == 0:
        own = sum(2 * parameter.to_local().numel() for parameter in parameters.values()) / 1e6
        report("shards.export", until_read, "to a follower, over TLS")
        report("shards.export.rank", as_rank, "to a rank of the trainers' job")
        report("shards.stall", stall, "the slower trainer")
        report("shards.memory", {"repliq": extra, "its own shard in bf16": own}, "a trainer", "MB")


def bytes_for_own_slices() -> tuple[float, float]:
    """What one of two tensor-parallel readers receives, uncoded, and what its slices have."""
    shards = []
    for name, parameter in parameters.items():
        dim = 1 if "o_proj" in name or "down_proj" in name else 0
        halves = [parameter] * 2 if parameter.ndim == 1 else parameter.chunk(2, dim)
        start = [0] * parameter.ndim
        start[dim] = (rank - READER) * (parameter.shape[dim] - halves[1].shape[dim])
        shards.append(
            repliq.Shard(name, torch.zeros_like(halves[rank - READER]), parameter.shape, start)
        )
    options = {"devices": "host", "token": TOKEN, "deltas": "off", "relay": False}
    with repliq.follow(addresses[0], **options) as follower:
        repliq.WorkingCopy.lend_shards(follower.context, shards).pull(follower)
        for shard in shards:
            box = tuple(
                slice(at, at + count)
                for at, count in zip(shard.start, shard.value.shape, strict=True)
            )
            if not torch.equal(shard.value, exported[shard.name][box]):
                sys.exit(f"reader {rank} has the wrong slice of {shard.name}")
        received = follower.context.counters()["tcp"]["bytes_received"]
    return received / 1e6, sum(shard.value.nbytes for shard in shards) / 1e6


def on_two_hosts() -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-6, weight_decay=0)
    batches = iter(text.split(TOKENS_PER_STEP // 2, dim=1)[rank::2])

    def step() -> None:
        optimizer.zero_grad()
        model(batch := next(batches), labels=batch).loss.backward()
        optimizer.step()

    until_read = race(step, through_a_follower())[0]
    if not trains:
        readers = dist.new_group([READER, READER + 1], use_local_synchronization=True)
        for values in exported.values():
            dist.broadcast(values, READER, group=readers)
    sizes = [None] * ranks
    dist.all_gather_object(sizes, None if trains else bytes_for_own_slices())
    if rank == 0:
        report("shards.step.2hosts", until_read, "AdamW at 3e-6")
        received, own = max(sizes[READER:])
        report("shards.sliced.bytes", {"repliq": received, "its own slices": own}, "a reader", "MB")


on_one_host() if sys.argv[2] == "export" else on_two_hosts()
dist.destroy_process_group()
