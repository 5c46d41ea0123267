"""Work for helper threads that still gets done when Python no longer starts any."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any


def submit_or_run[Result](
    executor: Executor, function: Callable[..., Result], *arguments: Any
) -> Future[Result]:
    """Submit `function`, or run it now if the executor refuses.

    Executors refuse once the main thread has exited, though other threads may still be fitting.
    """
    try:
        return executor.submit(function, *arguments)
    except RuntimeError:
        future: Future[Result] = Future()
    future.set_result(function(*arguments))
    return future
