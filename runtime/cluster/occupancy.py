"""What the workers have in hand, and so when each will be free, and how far ahead to plan."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from startile.runtime.cluster.batch import Order
from startile.runtime.cluster.worker_state import Member
from startile.runtime.devices import Device, Worker

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 1.0
_SPANS_LEFT = 4


class Backlog:
    """The orders that have yet to report. Each report corrects the predictions of the others."""

    def __init__(self) -> None:
        self._orders: dict[Device, dict[Order, None]] = defaultdict(dict)
        self.clear_at: dict[Member | None, float] = {}
        """As of the last `free_at`."""
        self._typical_seconds = 0.0
        self._proven_seconds: dict[Device, float] = defaultdict(float)

    def __iter__(self) -> Iterator[Order]:
        return (order for orders in self._orders.values() for order in orders)

    def add(self, order: Order) -> None:
        self._orders[order.batch.device][order] = None

    def remove(self, order: Order, now: float) -> None:
        others = self._orders[order.batch.device]
        del others[order]
        lateness = now - max(order.ends.values())
        for other in others:
            if other.batch.number > order.batch.number:
                for worker in other.ends.keys() & order.ends.keys():
                    other.ends[worker] += lateness
        if not others:
            del self._orders[order.batch.device]

    def free_at(self, now: float) -> dict[Worker, float]:
        """For the workers that have orders. One that is overdue is taken to need as long again."""
        free_at: dict[Worker, float] = {}
        delays: dict[Worker, float] = {}
        self.clear_at = {}
        for order in self:
            overdue, member = max(0.0, now - max(order.ends.values())), order.batch.device.member
            for worker, end in order.ends.items():
                free_at[worker] = end = end + delays.setdefault(worker, 2 * overdue)
                self.clear_at[member] = max(end, self.clear_at.get(member, 0.0))
        return free_at

    def lead_seconds(self) -> float:
        """How much earlier orders should go out, for their data to arrive in time."""
        return max([order.transfer_seconds for order in self], default=0.0)

    def learn(self, device: Device, durations: list[float]) -> None:
        self._typical_seconds += (statistics.fmean(durations or [0.0]) - self._typical_seconds) / 2
        self._proven_seconds[device] += sum(durations) / device.workers

    def span_seconds(self, tasks_per_worker: float) -> float:
        """A batch costs Dask some 20 ms of processor time. So plans are long while there is plenty
        left, and short where the workers must end together, or one has yet to show its pace."""
        proven = [self._proven_seconds[device] / 2 for device in self._orders]
        share = tasks_per_worker * self._typical_seconds / _SPANS_LEFT
        return max(_SHORTEST_SECONDS, min([share, _LONGEST_SECONDS, *proven]))
