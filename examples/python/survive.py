"""A worker dies in mid-call. The others' results are kept, and the worker is replaced."""

import os
import signal

import covey.actor
from covey.actor import Actor, SupervisionError, context, endpoint, this_host


class Worker(Actor):
    @endpoint
    def square(self, number: int) -> int:
        me = context().actor_instance
        if me.rank.rank == 1 and me.restarts == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return number * number


covey.actor.unhandled_fault_hook = lambda failure: None  # the loop below deals with them
workers = this_host().spawn_procs({"workers": 3}).spawn("workers", Worker)
for point, result in workers.square.with_timeout(60).try_call(7).get():
    if isinstance(result, SupervisionError):
        print(point, "is lost")
        workers.respawn(point.rank)
print(list(workers.square.call(8).get().values()))
