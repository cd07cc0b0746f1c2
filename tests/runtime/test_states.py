"""The table of job states. `conftest.py` has every test in the suite checked against it."""

import typing

import pytest

from startile.runtime.tasks import states
from startile.runtime.tasks.job import HostJob
from startile.runtime.tasks.states import DONE, NEW, RUNNING, TRANSITIONS, WAITING


def test_an_assignment_that_the_table_lacks_raises_and_changes_nothing():
    job = HostJob(-7, (), (), None, 0.0)
    with pytest.raises(states.InvalidTransitionError, match="job -7 cannot go from new to running"):
        job.state = RUNNING
    assert job.state is NEW
    job.state = WAITING
    job.state = DONE
    with pytest.raises(states.InvalidTransitionError, match="from done to waiting"):
        job.state = WAITING


def test_every_state_can_be_reached_and_only_done_cannot_be_left():
    everything = {*typing.get_args(states.State)}
    assert {finish for _, finish in TRANSITIONS} == everything - {NEW}
    assert {start for start, _ in TRANSITIONS} == everything - {DONE}
