"""Telling the trace and the cost models of runs that the workers have done."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from startile.runtime.cluster.collective import Answer
from startile.runtime.cluster.engine import ClusterEngine
from startile.runtime.cluster.replay.plan import ReplayPlan
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.devices import Worker
from startile.runtime.graphs.compiled import NO_PARAMETERS
from startile.runtime.graphs.description import Description
from startile.runtime.graphs.log import take_ids
from startile.runtime.graphs.tables import Log
from startile.runtime.trace import TransferRecord
from startile.runtime.trace.replays import Replay, run_logs


class Reporter:
    def __init__(self, plan: ReplayPlan, root_ids: Sequence[int], engine: ClusterEngine) -> None:
        self._root_ids, self._engine = root_ids, engine
        tasks = len(plan.options)
        given = np.arange(tasks), [None] * tasks, NO_PARAMETERS, engine.signatures
        self._description = Description(plan.graph, plan.options, *given)
        ranks = {device: rank for rank, device in enumerate(plan.segments)}
        self._traffic = Counter[tuple[int, int, int]]()
        """The bytes of one run, by the rank that sends, the rank that receives, and the root."""
        for message in (x for own in plan.segments.values() for one in own for x in one.sends):
            for _, (replica_map, *_), box in message.pieces:
                key = ranks[message.source], ranks[message.target], replica_map.root.identity[0]
                self._traffic[key] += replica_map.nbytes(box)

    def report(self, answers: Sequence[Answer], label: str | None) -> np.ndarray:
        """Returns each task's mean duration. No other thread may be in the core."""
        engine, described = self._engine, self._description
        logs, workers = _merged(answers, len(described.row_kinds))
        runs, tasks, _ = logs.shape
        seconds = 1e-9 * (logs[..., Log.END] - logs[..., Log.START])
        predictions = [kind.option.predict() for kind in described.kinds]
        keys = (described.row_kinds * len(workers) + logs[..., Log.THREAD]).ravel()
        counts, busy = np.bincount(keys), np.bincount(keys, seconds.ravel())
        starts, ends = (
            np.full(len(counts), logs[..., Log.END].max()),
            np.zeros(len(counts), np.int64),
        )
        np.minimum.at(starts, keys, logs[..., Log.START].ravel())
        np.maximum.at(ends, keys, logs[..., Log.END].ravel())
        held_bytes = max([answer.value.held_bytes for answer in answers])
        for key in np.flatnonzero(counts).tolist():
            (own_label, codelet, option, _), ran = (
                described.kinds[key // len(workers)],
                int(counts[key]),
            )
            option.history.learn(option.size, mean := float(busy[key]) / ran, ran)
            engine.models.unsaved.add(option.history)
            each = option.joules(mean)
            engine.recorder.add_total(
                own_label or label, codelet, workers[key % len(workers)], ran, mean * ran,
                each and each * ran, 1e-9 * int(starts[key]), 1e-9 * int(ends[key]), held_bytes,
            )  # fmt: skip
        first_id = take_ids(engine.ids, runs * tasks)
        kept = run_logs(range(first_id, first_id + runs * tasks, tasks), logs)
        replay = Replay(
            described.planned(()), kept, self._root_ids, label, workers, predictions, held_bytes,
            None, None,
        )  # fmt: skip
        engine.recorder.add_together(replay, runs * tasks)
        self._note_messages([answer.ws for answer in answers], runs, kept[-1][2])
        means: np.ndarray = seconds.mean(axis=0)
        return means

    def _note_messages(self, workers: Sequence[WorkerState], runs: int, end: float) -> None:
        """One record stands for all that a link has carried of a root. It shows no duration."""
        for (source, target, root), each in self._traffic.items():
            if (sender := workers[source]) is not (receiver := workers[target]):
                predicted = runs * receiver.link_from(sender).seconds(each)
                given = root, sender.name, receiver.name, runs * each, "exchange", None
                record = TransferRecord(*given, end, end, predicted, timing="none")
                self._engine.recorder.add_record(record)


def _merged(answers: Sequence[Answer], tasks: int) -> tuple[np.ndarray, list[Worker]]:
    """The workers' logs as one, with a row for each task in order and times on the client's clock,
    and the worker that each of its threads stands for."""
    logs = np.empty((len(answers[0].value.logs), tasks, len(Log)), np.int64)
    workers: list[Worker] = []
    for answer, ws in answers:
        shift = round(1e9 * ws.clock_offset)
        logs[:, answer.tasks] = answer.logs + np.array([len(workers), -shift, -shift, 0])
        workers += ws.devices[0].threads
    return logs, workers
