"""Stops a run whose gradients are not finite. Such updates are skipped, so it would go on and learn nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

from skerry.errors import RunError
from skerry.storage.events import Event, StepTrained
from skerry.storage.reports import UpdateReport

MOST_FAILED_STEPS = 3  # in a row


@dataclass
class _Learner:
    """How the updates of the policy, or of the critic, have gone."""

    name: str
    rate_setting: str
    suspects: str  # for gradients that were never finite
    has_learned: bool = False
    failed_steps: int = 0  # in a row. A step with nothing to learn from neither counts nor ends the row

    def note(self, report: UpdateReport) -> None:
        if report.grad_norms:
            self.has_learned = True
            self.failed_steps = 0
        elif report.skipped_updates:
            self.failed_steps += 1

    def error(self) -> RunError:
        if self.has_learned:
            return RunError(
                f"The {self.name}'s gradient was not finite in {self.failed_steps} steps in a row, so their updates "
                f"were skipped. Training has probably diverged. Lower {self.rate_setting} and resume. If that does "
                "not help, delete the newest checkpoints, to resume from an earlier one."
            )
        return RunError(
            f"The {self.name}'s gradient was never finite, so every update was skipped and it has learned nothing. "
            f'Check {self.suspects}. If precision is "bf16", try "fp32".'
        )


class Divergence:
    """Watches a run's steps: first those of its history, then each new one that it is fed."""

    def __init__(self, history: Iterable[Event] = ()) -> None:
        self._policy = _Learner(
            "policy", "optimizer.lr", "algorithm.loss if it is your own, the rewards' scale and the model's weights"
        )
        self._critic = _new_critic()
        self._checked: tuple[int, int] | None = None  # each one's failed steps at the last check
        for event in history:
            self.feed(event)

    def feed(self, event: Event) -> None:
        if not isinstance(event, StepTrained):
            return
        report = event.report
        self._policy.note(report)
        if report.critic is not None:
            self._critic.note(report.critic)
        else:  # a resume may have dropped it
            self._critic = _new_critic()

    def check(self, is_last: bool) -> None:
        """Raise if the run learns nothing. Call it between steps. `is_last` says that the run is about to finish.

        Only a step that has failed since the check before stops a run, so that a resume can try its new settings.
        """
        learners = (self._critic, self._policy)  # a critic that fails takes the policy with it
        now = (self._critic.failed_steps, self._policy.failed_steps)
        before = self._checked or now
        self._checked = now
        for learner, failed_before in zip(learners, before, strict=True):
            keeps_failing = learner.failed_steps >= MOST_FAILED_STEPS and learner.failed_steps > failed_before
            ends_untrained = is_last and learner.failed_steps and not learner.has_learned
            if keeps_failing or ends_untrained:
                raise learner.error()


def _new_critic() -> _Learner:
    return _Learner("critic", "critic.lr", "the rewards' scale and the weights of critic.model")
