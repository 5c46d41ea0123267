"""Workloads by family: gpukm's call, its peers, the answer check and the nominal work."""
