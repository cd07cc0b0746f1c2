"""Admission of runtime-owned data, in submission order, so that a run stays near the memory that
the sequential program would use.

A *temporary* is owned data that no handle refers to any more: finishing submitted tasks will free
it. Only temporaries count against the budget, since waiting frees nothing else.
"""

from collections import deque
from collections.abc import Iterator

from startile.runtime.data.root import Root
from startile.runtime.tasks.job import Job


class Budget:
    def __init__(self, budget_bytes: int, workers: int) -> None:
        self.reserved_bytes = 0
        self.waiting: deque[Job] = deque()
        self.resize(budget_bytes, workers)
        self._released: set[Root] = set()
        self._temporaries = self._temporary_bytes = 0
        self._needed_bytes = 0
        """The size of the temporaries that were still in use when all earlier tasks had finished.
        The sequential program needs those too, so the budget starts above them."""

    def resize(self, budget_bytes: int, workers: int) -> None:
        self.nbytes, self._workers = budget_bytes, workers

    def enlist(self, job: Job) -> bool:
        """Count a new job as a user of its roots. Return True if it has to queue for memory."""
        admitted = True
        for root in job.owned:
            root.users += 1
            admitted &= root.reserved
        if not admitted:
            self.waiting.append(job)
        return not admitted

    def retire(self, job: Job) -> None:
        for root in job.owned:
            root.users -= 1
            if not root.users:
                self._free_if_released(root)

    def admitted(self) -> Iterator[Job]:
        """Take from the head of the queue the jobs that may now have their memory."""
        while self.waiting:
            job = self.waiting[0]
            nbytes = sum([root.counted_bytes for root in job.owned if not root.reserved])
            if nbytes and job.failure is None:
                ahead_bytes = self._temporary_bytes - self._needed_bytes
                # However large temporaries are, each worker may have one to work on.
                if ahead_bytes + nbytes > self.nbytes and self._temporaries >= self._workers:
                    return
            yield self._admit()

    def force(self) -> Job:
        """Admit the head of the queue past the budget."""
        self._needed_bytes = self._temporary_bytes
        return self._admit()

    def recount(self, root: Root, nbytes: int) -> None:
        """Change what is counted for a root that has been admitted, and is not released."""
        self.reserved_bytes += nbytes - root.counted_bytes
        root.counted_bytes = nbytes

    def release(self, root: Root) -> None:
        """No task will be submitted on `root` again."""
        self._released.add(root)
        if root.reserved:
            self._count_temporary(root, +1)
        if not root.users:
            self._free_if_released(root)

    def _free_if_released(self, root: Root) -> None:
        if root in self._released:
            self._released.remove(root)
            root.free()
            if root.reserved:
                self.reserved_bytes -= root.counted_bytes
                self._count_temporary(root, -1)

    def _admit(self) -> Job:
        job = self.waiting.popleft()
        for root in job.owned:
            if not root.reserved and job.failure is None:
                root.reserved = True
                self.reserved_bytes += root.counted_bytes
                if root in self._released:
                    self._count_temporary(root, +1)
        return job

    def _count_temporary(self, root: Root, sign: int) -> None:
        self._temporaries += sign
        self._temporary_bytes += sign * root.counted_bytes
        self._needed_bytes = min(self._needed_bytes, self._temporary_bytes)
