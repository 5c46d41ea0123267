"""The "numpy" backend: every primitive, plainly, in float64. The fallback and the test oracle."""

from gpukm.backends.host import HostMemory
from gpukm.backends.reference.centers import ReferenceCenters
from gpukm.backends.reference.metrics import ReferenceMetrics
from gpukm.backends.reference.mixture import ReferenceMixture
from gpukm.backends.reference.trees import ReferenceTrees
from gpukm.protocols import Backend


class ReferenceBackend(
    HostMemory, ReferenceCenters, ReferenceMixture, ReferenceMetrics, ReferenceTrees
):
    name = "numpy"


def open_backend() -> Backend:
    return ReferenceBackend()
