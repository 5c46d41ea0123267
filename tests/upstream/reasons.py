"""Why a test of scikit-learn's fails on gpukm. docs/migration.md explains the differences."""

BY_ERROR = {
    r"Sparse input is not supported": "sparse input",
    r"^connectivity": "connectivity",
    r"object has no attribute '_[a-z]": "private API",
}
# These pass or fail by the last bits, which differ between backends and processors.
SOMETIMES = {
    "test_gaussian_mixture_precisions_init_diag": "deliberate difference: EM's stopping rule",
}
BY_TEST = {
    "test_kmeans_verbose": "deliberate difference: verbose shows a progress bar",
    "test_minibatch_declared_convergence": "deliberate difference: a progress bar, and tol's scale",
    "test_warning_elkan_1_cluster": "deliberate difference: algorithm changes nothing",
    "test_check_weights": "deliberate difference: its message swaps the two extreme weights",
    "test_silhouette_nonzero_diag": "deliberate difference: float64 may hold float32's rounding",
    "test_gaussian_mixture_all_init_does_not_estimate_gaussian_parameters": "private API",
    "test_kmeans_blas_limited_in_openmp_loop": "private API",
}
