"""Suggesting the option that was meant by an unknown one."""

from collections.abc import Collection
from difflib import get_close_matches

# The names that scikit-learn, SciPy and pandas use for options of `cluster`.
_SYNONYMS = {
    "k": ("n_clusters", "n_components", "num_clusters", "clusters", "distance_threshold"),
    "seed": ("random_state", "random_seed", "rng"),
    "method": ("linkage", "algorithm"),
    "weights": ("sample_weight", "sample_weights"),
    "columns": ("usecols", "features"),
    "nominal": ("categorical",),
    "scale": ("standardize", "normalize"),
    "separator": ("sep", "delimiter"),
    "skip_lines": ("skiprows",),
    "sheet": ("sheet_name",),
}


def suggest_option(name: str, known_names: Collection[str]) -> str | None:
    """Return the one of `known_names` that `name` is a synonym or a misspelling of."""
    targets = {
        synonym: option
        for option, synonyms in _SYNONYMS.items()
        if option in known_names
        for synonym in synonyms
    }
    targets |= {option: option for option in known_names}
    matches = get_close_matches(name.lower(), targets, n=1, cutoff=0.75)
    return targets[matches[0]] if matches else None


def validate_option_names(names: Collection[str], known_names: Collection[str], owner: str) -> None:
    """Raise ValueError for the first of `names` that `owner` does not accept."""
    for name in names:
        if name not in known_names:
            suggestion = suggest_option(name, known_names)
            advice = f"It has: {', '.join(sorted(known_names))}."
            if suggestion is not None:
                advice = f"Did you mean `{suggestion}`?"
            raise ValueError(f"{owner} has no option {name!r}. {advice}")
