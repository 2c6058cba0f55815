"""The step loop. It launches a step before collecting the last, so the device never waits."""

import time
from collections import deque

from redshard_router.engine.link import Link
from redshard_router.engine.plan import Masks, PendingStep, StepPlan, Worker
from redshard_router.engine.scheduler import Scheduler
from redshard_router.messages import Abort, Request, Update


class StepLoop:
    def __init__(self, scheduler: Scheduler, worker: Worker, overlap: bool = True) -> None:
        """Without `overlap`, each step is collected at once. That suits a worker that has already
        finished a step when `sample` returns, as on the CPU. A pipeline has a step in flight for
        each of its stages."""
        self.scheduler = scheduler
        self.worker = worker
        stages = scheduler.capacity.stages
        self._piped = stages > 1
        self._depth = stages if self._piped else 1 + overlap
        self._pending: deque[PendingStep] = deque()

    @property
    def idle(self) -> bool:
        return not (self._pending or self.scheduler.running or self.scheduler.waiting)

    def step(self) -> Update:
        if plan := self.scheduler.plan():
            self.worker.forward(plan)
            self._pending.append(self.worker.sample(self._masks(plan) if plan.masked else None))
        elif not (self._pending or self.idle):
            time.sleep(0.0005)  # every request is waiting for its grammar
        if not plan or len(self._pending) == self._depth:
            self._collect()
        return self.scheduler.roster.take_update()

    def serve(self, link: Link) -> None:
        while True:
            for message in link.receive(wait=self.idle):
                if isinstance(message, Request):
                    self.scheduler.add(message)
                elif isinstance(message, Abort):
                    self.scheduler.abort(message.id)
            link.send(self.step())

    def _masks(self, plan: StepPlan) -> Masks:
        """They follow from the last tokens, and are made during the pass."""
        if not self._piped:  # a pipeline has collected those already
            self._collect()
        drafts = self.worker.drafts() if plan.drafts else []
        return self.scheduler.masks(drafts, self.worker.blank_masks())

    def _collect(self) -> None:
        if self._pending:
            self.scheduler.commit(self._pending.popleft().result())
