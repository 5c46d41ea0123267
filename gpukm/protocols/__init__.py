"""The two seams that every algorithm is written over: `Rows` owns chunks, `Backend` owns tiles."""

from gpukm.protocols.backend import Backend, BackendUnavailableError
from gpukm.protocols.memory import MAX_MAGNITUDE, Array, BadValueError, Chunk
from gpukm.protocols.rows import Merge, Rows, Step, add_records, pass_work

__all__ = [
    "MAX_MAGNITUDE",
    "Array",
    "Backend",
    "BackendUnavailableError",
    "BadValueError",
    "Chunk",
    "Merge",
    "Rows",
    "Step",
    "add_records",
    "pass_work",
]
