"""A training loop whose steps are whole, whichever ranks are lost or join."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._backward import uncompiled
from ._briefing import Briefings, prepare_to_join
from ._catch_up import CatchUp
from ._context import Context
from ._data_parallel import DataParallel
from ._errors import ArgumentError, RankLostError
from ._optimizer_state import parameters_of
from ._save_guard import SaveGuard
from ._step_memory import Stateful
from ._training_state import TrainingState


def steps(
    model: DataParallel | Sequence[DataParallel],
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    count: int,
    *,
    start: int = 0,
    state: Iterable[Stateful] = (),
    undo: bool = False,
) -> Iterator["Step"]:
    """Collective, in a context with `survive`. Yields the steps from `start` to before `count`.

    Each is for a `with` block around the passes and the optimizer's step. If a rank is lost in it,
    the block is left and the step comes again, on the ranks that remain. A newcomer gets the model,
    the optimizer and `state` from the others, and starts at their step.

    `state` has whatever else a step changes and all ranks have alike, such as a scheduler or a
    gradient scaler. A block may make collective calls after an optimizer's step only with `undo`,
    for which every step copies the parameters and the optimizer's state.
    """
    models = list(model) if isinstance(model, Sequence) else [model]
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not models or not all(isinstance(each, DataParallel) for each in models):
        raise ArgumentError("steps takes a repliq.torch.DataParallel, or a list of them")
    training = TrainingState(models, optimizers, list(state), undo)
    if not training.context.survives:
        raise ArgumentError("steps needs a Context(survive=True)")
    return _Loop(training, start).run(count)


class Step:
    """One attempt at a step."""

    def __init__(self, loop: "_Loop") -> None:
        self.number = loop.number
        self._loop = loop
        self._was_entered = False
        self._is_done = False

    @property
    def is_done(self) -> bool:
        """Whether the block has run to its end. Code after the block runs either way."""
        if self._is_done:
            self._loop.note_check_of(self)
        return self._is_done

    def __enter__(self) -> "Step":
        if self._was_entered:
            raise ArgumentError("a step has one `with` block")
        self._was_entered = True
        self._loop.begin()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is not None and not self._loop.is_loss(error):
            self._loop.abandon()
            return False
        self._is_done = self._loop.end(was_cut_short=error is not None)
        return True


class _Loop:
    def __init__(self, training: TrainingState, start: int) -> None:
        self.number = start
        self._training = training
        self._context: Context = training.context
        ordinal = self._context._attached[_Loop] = self._context._attached.get(_Loop, 0) + 1
        self._catch_up = CatchUp(training, ordinal)
        self._transfer = self._catch_up.transfer
        # The last group in which the ranks have made sure that they have one state.
        self._group: int | None = None
        # Whether this rank has the job's state, as of the start of step `number`.
        self._is_whole = not self._context.is_newcomer
        self._is_in_step = False
        # Whether an exception has ended this rank's attempt, which the others are still in.
        self._must_abort = False
        # A rank that was voted out while it was frozen must not save its state on waking.
        self._guard = SaveGuard(self._context.confirm_membership)
        # Once the running step is committed: how many collective calls there had been by then.
        self._calls_at_commit: int | None = None

    def run(self, count: int) -> Iterator[Step]:
        if self._context.is_newcomer and self._context._group == 0:
            prepare_to_join(self._training, self._catch_up)
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._transfer.abandon)
            briefings = hooks.enter_context(contextlib.closing(Briefings(self._training)))
            hooks.enter_context(
                register_optimizer_step_pre_hook(
                    functools.partial(uncompiled(_Loop._before_any_optimizer), self)
                )
            )
            for optimizer in self._training.optimizers:
                hook = functools.partial(uncompiled(_Loop._before_optimizer), self)
                hooks.enter_context(optimizer.register_step_pre_hook(hook))
                hook = functools.partial(uncompiled(_Loop._after_optimizer), self)
                hooks.enter_context(optimizer.register_step_post_hook(hook))
                hooks.enter_context(optimizer.register_state_dict_pre_hook(self._guard))
            for module in self._training.submodules():
                hooks.enter_context(self._guard.watch(module))
            hooks.callback(self._training.gradients.close)
            hooks.callback(self._training.privacy.stop)
            # On a GPU a checksum is cheap, and a CUDA graph may replay an optimizer's step.
            if self._context.device().kind == "host" and not self._training.undo:
                self._training.privacy.start()
            while True:
                self._training.gradients.count_uses()
                self._settle()
                self._training.gradients.return_to_place()
                if self.number >= count:
                    # No rank leaves the loop while another still needs its state.
                    with contextlib.suppress(RankLostError):
                        self._transfer.finish()
                        self._context.commit_step()
                        return
                    continue
                try:
                    with self._guard.lifted():
                        briefings.attend()
                        self._catch_up.check()
                except RankLostError:
                    continue
                yield (step := Step(self))
                if not step._was_entered:
                    raise ArgumentError("the work of each step belongs in a `with step:` block")

    def _settle(self) -> None:
        """Until all ranks are in one group, and have one state."""
        context = self._context
        if not self._is_whole and not context.should_regroup and not context.is_newcomer:
            context._core.fail(f"an exception has left its step half done{self._training.spoiled}")
        if self._must_abort and not context.failed:
            context.abort_step()
        self._must_abort = False
        # If the loop has not seen the last group end, it assumes that a failure ended it.
        has_failed = self._group != context._group
        while context.should_regroup or self._group != context._group:
            has_failed |= context.failed
            self._is_whole &= not self._transfer.abandon()
            with contextlib.suppress(RankLostError):
                if context.should_regroup:
                    context.regroup()
                self._is_whole &= not context.is_newcomer
                self.number = self._catch_up.run(
                    self.number if self._is_whole else None, has_failed
                )
                self._is_whole, self._group = True, context._group

    def begin(self) -> None:
        # If the optimizers' state fails to arrive, the block gets that error at its commit.
        with self._guard.lifted(), contextlib.suppress(RankLostError):
            self._training.remember(self._transfer.is_arriving())
        self._is_in_step, self._calls_at_commit = True, None

    def _before_any_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._is_in_step:
            self._training.require_known(optimizer)

    def _before_optimizer(
        self, _: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        if not self._is_in_step:
            raise ArgumentError("an optimizer's step belongs in a `with step:` block")
        if not self._training.undo:
            self._commit()
        self._catch_up.note_update()
        self._training.privacy.pause()
        if any(closure is not None for closure in (*args[1:], *kwargs.values())):
            self._training.privacy.stop()

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._training.privacy.resume()
        self._training.gradients.note_optimizer_step(parameters_of(optimizer))

    def _commit(self) -> None:
        if self._calls_at_commit is None:
            self._transfer.finish()
            self._training.note_early_writes()
            self._context.commit_step()
            self._calls_at_commit = self._context._core.collective_calls
            self._training.forget()

    def note_check_of(self, step: Step) -> None:
        """The program has found that a step is done, and so guards what it does next."""
        if step.number + 1 == self.number and not self._is_in_step:
            self._training.gradients.ignore_uses()

    def is_loss(self, error: BaseException) -> bool:
        return isinstance(error, RankLostError) and self._context.failed

    def abandon(self) -> None:
        """For an exception that is not the loop's to catch. The program may go on all the same."""
        self._is_in_step = False
        if self._calls_at_commit is None:
            self._is_whole, self._must_abort = self._training.roll_back(), True
        else:
            self._is_whole = False

    def end(self, was_cut_short: bool) -> bool:
        """Says whether the step is done."""
        self._is_in_step = False
        try:
            if not was_cut_short:
                self._training.require_nothing_unaveraged()
                self._commit()
        except RankLostError:
            pass
        except BaseException:
            self._training.forget()
            raise
        if self._calls_at_commit is None:
            self._is_whole = self._training.roll_back()
            return False

        self.number += 1
        self._training.gradients.count_uses()
        if self._calls_at_commit != self._context._core.collective_calls:
            raise ArgumentError(
                "the step has made a collective call after the optimizer's step, and could not "
                "have been run again if a rank had been lost in that; make the call before "
                "optimizer.step(), or pass undo=True"
            )
        # A rank that was cut short takes the state of those that have run their blocks to the end.
        self._is_whole = not was_cut_short
        return not was_cut_short
