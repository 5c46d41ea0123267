"""A backend is every family of primitives on one kind of hardware."""

from typing import Protocol

from gpukm.protocols.centers import CenterPrimitives
from gpukm.protocols.memory import Memory
from gpukm.protocols.metrics import MetricPrimitives
from gpukm.protocols.mixture import MixturePrimitives
from gpukm.protocols.trees import TreePrimitives


class Backend(
    Memory, CenterPrimitives, MixturePrimitives, MetricPrimitives, TreePrimitives, Protocol
):
    """Inner loops only: the caller decides when to stop, and draws all random numbers.

    Wherever a primitive takes an `Array` it also takes a NumPy array, and uploads it. Primitives
    never modify their arguments, apart from a chunk's cache, unless they say so.
    """


class BackendUnavailableError(RuntimeError):
    """A backend cannot run on this machine; the message says why."""
