"""scikit-learn's grid search, on whichever joblib backend is named."""

from functools import cache
from typing import Any

from measuring import CPUS, check, timed


@cache
def search_for(name: str) -> tuple[Any, tuple[Any, Any], list[float]]:
    """Returns the search, its data and the scores that it gives in this process."""
    from sklearn.datasets import make_classification
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import GridSearchCV, ShuffleSplit

    rows, candidates = {"short": (500, 100), "large": (250_000, 20)}[name]
    data = make_classification(rows, 50, random_state=0)
    splits = ShuffleSplit(5, train_size=min(2000, rows // 2), test_size=min(2000, rows // 2), random_state=0)
    search = GridSearchCV(RidgeClassifier(), {"alpha": [1.2**it for it in range(candidates)]}, cv=splits, refit=False)
    scores = list(search.fit(*data).cv_results_["mean_test_score"])
    return search.set_params(n_jobs=CPUS), data, scores


def measure(backend: str, name: str) -> float:
    import joblib

    search, data, scores = search_for(name)
    with joblib.parallel_config(backend=backend):
        return timed(lambda: check(list(search.fit(*data).cv_results_["mean_test_score"]), scores))
