"""The server's side of a template, with a fake clock and processes that act when told to."""

import asyncio
import dataclasses
from pathlib import Path

import pytest
from support.scripted import DEFAULTS, Clock

from sageserve.protocol import messages
from sageserve.server.pool.template import Template
from sageserve.system import watchdog

KILLED = (-9, "was killed by SIGKILL")


class Process:
    """Stands in for `WorkerProcess`."""

    def __init__(self, id, on_message, on_exit, observer):
        self.id, self.on_message, self.on_exit = id, on_message, on_exit
        self.pid = self.signal = self.exit = self.send_error = None
        self.is_ending = False
        self.asked_to_fork = []
        self.states = {"S"}
        self._observer = observer

    def stop(self):
        self.is_ending, self.signal = True, "stop"

    def kill(self, show_stack):
        self.is_ending, self.signal = True, "kill with stack" if show_stack else "kill"
        if self.pid is None:
            self._observer.on_early_kill(self, is_overdue=show_stack)

    async def wait(self, seconds):
        pass

    def thread_states(self):
        return self.states

    def send_channel(self, id, worker):
        if self.send_error:
            raise self.send_error
        self.asked_to_fork.append(worker)

    def begin(self):
        self.pid = 100 + self.id
        self._observer.on_fork(self)

    def end(self, code, exit_reason):
        assert self.exit is None, "A process ends only once."
        self.exit = code, exit_reason
        self.on_exit(code, exit_reason)


class Rig:
    """A `Template` with workers that wait for it. The rig stands in for its `Spawner`."""

    def __init__(self, workers=2):
        self.clock = Clock().make_timer(self._on_time)
        self.templates, self.unshared, self.heard = [], [], {}
        self._processes, self._timers = [], []
        config = dataclasses.replace(DEFAULTS, startup_timeout=7)
        self.template = Template("model", config, Path("spec"), self)
        self.workers = [self.add_worker() for _ in range(workers)]

    def add_worker(self):
        heard = []
        worker = self.template.fork(None, heard.append, lambda *_: None)
        self.heard[worker] = heard
        return worker

    def begin(self):
        self.templates[-1].begin()
        return self.templates[-1]

    def load(self):
        process = self.begin()
        process.on_message(messages.Shared())
        return process

    def prepare(self, on_message, on_exit, observer):
        self._processes.append(Process(len(self._processes), on_message, on_exit, observer))
        return self._processes[-1]

    def request_fork(self, process, spec, gpu, as_template=False):
        (self.templates if as_template else self.unshared).append(process)

    def discard(self, id, code, exit_reason):
        self._processes[id].end(code, exit_reason)

    def call_later(self, seconds, callback):
        self._timers.append((self.clock.now() + seconds, callback))
        self.clock.call_by(self._timers[-1][0])

    def _on_time(self):
        for timer in [each for each in self._timers if each[0] <= self.clock.now()]:
            self._timers.remove(timer)
            timer[1]()
        for when, _ in self._timers:
            self.clock.call_by(when)


def test_one_load_serves_all_workers_which_are_forked_one_at_a_time():
    rig = Rig()
    first, second = rig.workers
    process = rig.load()
    assert process.asked_to_fork == [first]
    first.begin()
    second.begin()
    later = rig.add_worker()
    assert (process.asked_to_fork, rig.templates) == ([first, second, later], [process])
    later.begin()
    rig.clock.run(1000)
    assert process.signal is None


def test_a_load_that_is_reported_before_the_templates_pid_waits_for_it():
    rig = Rig(1)
    rig.templates[0].on_message(messages.Shared())
    assert rig.templates[0].asked_to_fork == []
    assert rig.begin().asked_to_fork == rig.workers


def test_a_failed_load_reaches_every_waiting_worker_but_a_warning_only_one():
    rig = Rig()
    process, warning, failure = rig.begin(), messages.Warnings(["odd"]), messages.Failed("broken")
    process.on_message(warning)
    process.on_message(failure)
    assert list(rig.heard.values()) == [[warning, failure], [failure]]
    process.end(0, "exited with code 0")
    assert [each.exit for each in rig.workers] == [None, None]  # Never within the pool's call.
    rig.clock.run()
    assert [each.exit for each in rig.workers] == [(0, "exited with code 0")] * 2
    assert len(rig.templates) == 1


def test_an_overdue_load_fails_all_workers_which_end_only_with_the_template():
    rig = Rig()
    process, (first, second) = rig.begin(), rig.workers
    first.kill(show_stack=True)
    assert process.signal == "kill with stack"
    assert "still loading after 7 s" in rig.heard[second][0].message
    second.kill(show_stack=False)
    rig.clock.run(1)
    assert (first.exit, second.exit) == (None, None)
    process.end(*KILLED)
    rig.clock.run()
    assert (first.exit, second.exit, rig.templates) == (KILLED, KILLED, [process])


def test_a_load_goes_on_while_any_worker_needs_it():
    rig = Rig()
    process, (first, second) = rig.begin(), rig.workers
    first.kill(show_stack=False)
    rig.clock.run()
    assert (first.exit, process.signal) == ((None, "was not wanted any more"), None)
    second.kill(show_stack=False)
    assert process.signal == "kill"


def test_workers_load_for_themselves_if_the_template_dies_before_its_first_fork():
    rig = Rig()
    rig.load().end(*KILLED)
    assert "before its first fork" in rig.template.unsafe_reason
    assert (set(rig.unshared), len(rig.templates)) == (set(rig.workers), 1)


def test_a_template_that_dies_after_its_first_fork_is_replaced(caplog):
    rig = Rig()
    process, (first, second) = rig.load(), rig.workers
    first.begin()
    process.end(*KILLED)
    rig.clock.run(60)
    assert "was killed by SIGKILL. Its workers go on" in caplog.text
    assert (first.exit, second.exit, rig.template.unsafe_reason) == (None, None, None)
    assert rig.load().asked_to_fork == [second]
    assert len(rig.templates) == 2


@pytest.mark.parametrize(
    ("state", "seconds", "verdict"),
    [
        ("S", 5, "It is stuck."),
        ("T", 5, "It was stopped by a signal or a debugger."),
        ("R", watchdog.BUSY_SECONDS, "It is busy without end."),
    ],
)
def test_a_template_that_does_not_fork_is_killed_and_replaced(caplog, state, seconds, verdict):
    rig = Rig()
    process = rig.load()
    process.states = {state}
    rig.workers[0].begin()
    rig.clock.run(seconds - 0.5)
    assert process.signal is None
    rig.clock.run(1)
    assert process.signal == "kill with stack"
    assert f"has not answered for {seconds} s. {verdict} The model is loaded again." in caplog.text
    process.end(*KILLED)
    assert rig.load().asked_to_fork == rig.workers[1:]


def test_unshared_workers_begin_only_once_the_template_has_ended():
    rig = Rig()
    process, unshared = rig.begin(), messages.Unshared("its load has started CUDA")
    process.on_message(unshared)
    assert (process.signal, rig.unshared) == ("stop", [])
    assert list(rig.heard.values()) == [[unshared]] * 2
    process.end(0, "exited with code 0")
    later = rig.add_worker()
    assert (rig.unshared, rig.templates) == ([*rig.workers, later], [process])


def test_a_channel_that_cannot_be_sent_fails_its_worker():
    rig = Rig(1)
    rig.templates[0].send_error = OSError("no room")
    process = rig.load()
    rig.clock.run()
    assert (rig.workers[0].exit, process.signal) == ((None, "could not be forked: no room"), None)


@pytest.mark.parametrize(("is_loaded", "signal"), [(True, "stop"), (False, "kill")])
def test_closing_ends_the_template_and_starts_no_other(caplog, is_loaded, signal):
    rig = Rig()
    process = rig.load() if is_loaded else rig.begin()
    asyncio.run(rig.template.close())
    assert process.signal == signal
    process.end(*KILLED)
    rig.clock.run(60)
    assert (rig.templates, rig.unshared, caplog.text) == ([process], [], "")


def test_a_worker_whose_birth_is_reported_after_its_templates_end_is_not_forked_twice():
    rig = Rig()
    process, (first, second) = rig.load(), rig.workers
    first.begin()
    process.end(*KILLED)
    second.begin()
    assert rig.load().asked_to_fork == []
