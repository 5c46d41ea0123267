"""Other libraries' implementations of the workloads. Each is imported only when it is prepared."""
