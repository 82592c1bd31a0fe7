"""What a newcomer takes from a job before it joins, while the members keep training.

It tells them which frozen tensors it has. Each member serves its part of the others, and says what
memory the rest of the state needs. Nothing here needs to be complete or of one step, since the
catch-up compares digests again.
"""

import contextlib
import io
import json
import logging
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ._catch_up import CatchUp
from ._context import Context
from ._core import Question
from ._errors import Error
from ._follower import Follower, follow
from ._loan import device
from ._parts import as_real, fingerprints, frozen_among, part_of
from ._store import Store
from ._tensor_multicast import Form, forms_of
from ._training_state import Tensors, TrainingState

# Less than this is left to the catch-up.
_LEAST_SERVED_BYTES = 1 << 20
# For the contexts that carry the tensors, which must leave the job's GPUs and its trace alone.
_ASIDE: dict[str, Any] = {"devices": "host", "trace": "", "log_level": "error"}


class Briefings:
    """A member's side. Its training waits for none of the work."""

    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self._worker = ThreadPoolExecutor(1, "repliq briefing")
        self._open: dict[int, _Briefing] = {}

    def attend(self) -> None:
        """Between two steps."""
        core = self._training.context._core
        # A rank that was voted out has come back as another member, which has yet to answer.
        asked = [] if self._training.context.is_newcomer else core.questions()
        questions = {question.newcomer: question for question in asked}
        for newcomer in self._open.keys() - questions:
            self._worker.submit(self._open.pop(newcomer).close)
        for newcomer, question in questions.items():
            if newcomer not in self._open:
                self._open[newcomer] = _Briefing(self._training, question, self._worker)
            elif (answer := self._open[newcomer].take_answer()) is not None:
                core.answer(question, json.dumps(answer))

    def close(self) -> None:
        self._worker.shutdown()
        while self._open:
            self._open.popitem()[1].close()


class _Briefing:
    def __init__(
        self, training: TrainingState, question: Question, worker: ThreadPoolExecutor
    ) -> None:
        self._context = context = training.context
        self._store: Store | None = None
        model, share = training.model_tensors(), (context.rank, context.ranks)
        of_optimizers = forms_of(part_of(training.optimizer_states()[1], *share))
        self._answer: dict[str, Any] = {
            "room": {
                name: (str(dtype).removeprefix("torch."), shape, strides)
                for name, (dtype, shape, strides, first_name) in of_optimizers.items()
                if first_name == name
            },
            "orders": [replica.gradient_order for replica in training.replicas],
        }
        self._work: Future[None] | None = worker.submit(
            self._prepare, question, part_of(frozen_among(model), *share)
        )

    def take_answer(self) -> dict[str, Any] | None:
        """Once, when it is ready. If the work has failed, the catch-up will bring everything."""
        if self._work is None or not self._work.done():
            return None
        work, self._work = self._work, None
        if (error := work.exception()) is not None:
            logging.getLogger("repliq").warning("a newcomer cannot be briefed: %s", error)
        return self._answer

    def close(self) -> None:
        if self._store is not None:
            self._store.context.close()

    def _prepare(self, question: Question, frozen: Tensors) -> None:
        held = json.loads(question.text)
        own = fingerprints(self._context, {name: frozen[name] for name in frozen.keys() & held})
        lacking = {n: each for n, each in frozen.items() if n not in own or own[n] != held[n]}
        if sum(tensor.nbytes for tensor in lacking.values()) < _LEAST_SERVED_BYTES:
            return
        self._store = Store(Context(alone=True, survive=False, **_ASIDE), "frozen", lazy=True)
        with self._store.begin() as change:
            for name, tensor in lacking.items():
                change[name] = as_real(tensor).cpu()
        host = f"[{question.own_host}]" if ":" in question.own_host else question.own_host
        token = secrets.token_hex()
        self._answer["server"] = self._store.serve(f"{host}:0", token=token), token


def prepare_to_join(training: TrainingState, catch_up: CatchUp) -> None:
    """A newcomer's side, before its first regroup."""
    context, model = training.context, training.model_tensors()
    held = fingerprints(context, frozen_among(model))
    answers = [json.loads(each) for each in context._core.ask_members(json.dumps(held))]
    if fetched := _fetch([each["server"] for each in answers if "server" in each], model):
        held = fingerprints(context, frozen_among(model) | fetched)
    catch_up.fingerprints = held

    # To write memory for the first time takes longer than the catch-up's copy into it.
    own = training.reusable_optimizer_tensors()
    for answer in answers:
        for name, (dtype, shape, strides) in answer["room"].items():
            form = Form(getattr(torch, dtype), tuple(shape), strides, name)
            if name not in own or not form.fits(own[name]):
                catch_up.transfer.room[name] = form.allocate(device(context)).zero_()
    # PyTorch's first load imports modules, for which the members should not wait.
    torch.save(torch.empty(0), pickled := io.BytesIO())
    torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    for answer in answers[:1]:
        for replica, order in zip(training.replicas, answer["orders"], strict=False):
            replica.enter_group(order)


def _fetch(servers: list[tuple[str, str]], model: Tensors) -> Tensors:
    """From all servers at once, passing over any that goes. Returns the tensors that it wrote."""
    fetched = Tensors()
    with contextlib.ExitStack() as closing:
        followers: list[Follower] = []
        for address, token in servers:
            with contextlib.suppress(Error):
                follower = follow(address, relay=False, token=token, start_timeout=10, **_ASIDE)
                followers.append(closing.enter_context(follower))
        versions = [follower.snapshot() for follower in followers]
        fetches = [version.prefetch() for version in versions]
        for follower, version, fetch in zip(followers, versions, fetches, strict=True):
            with contextlib.suppress(Error):
                while follower.connected and not fetch.done():
                    time.sleep(0.01)
                for name in filter(version.is_resident, model.keys() & version):
                    values, target = from_dlpack(version[name]), as_real(model[name])
                    if (values.dtype, values.shape) == (target.dtype, target.shape):
                        with torch.inference_mode(target.is_inference()):
                            target.copy_(values)
                        fetched[name] = model[name]
    return fetched
