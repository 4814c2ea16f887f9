"""Test AUC on vectors of 64 numbers with a linear signal, beside logistic regression."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import manyhot as mh
from benchmarks.common.table import Table

WIDTH = 64
TEST_ROWS = 20_000
LOGIT_DEVIATION = 2
# Each of an embedding's main directions is this share of the one before.
DECAY = 0.9
MODELS = ("linear", "deepfm")


def examples(shape: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    vectors = random.normal(size=(rows, WIDTH))
    if shape != "independent":
        mixing = random.normal(size=(WIDTH, WIDTH)) * DECAY ** np.arange(WIDTH)[:, None]
        vectors = vectors @ mixing + random.normal(size=WIDTH)
    if shape == "unit length":
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    signal = vectors @ random.normal(size=WIDTH)
    logits = LOGIT_DEVIATION * (signal - signal.mean()) / signal.std()
    return vectors.astype(np.float32), random.logistic(size=rows) < logits


def main() -> None:
    table = Table("Numbers", "Rows", "Logistic regression", *MODELS)
    for shape in ("independent", "correlated", "unit length"):
        for rows in (3_000, 30_000):
            vectors, labels = examples(shape, TEST_ROWS + rows)
            test, train = vectors[:TEST_ROWS], vectors[TEST_ROWS:]
            peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            scores = [peer.fit(train, labels[TEST_ROWS:]).decision_function(test)]
            for kind in MODELS:
                model = mh.Classifier(kind).fit({"vector": list(train)}, labels[TEST_ROWS:])
                scores.append(model.decision_function({"vector": list(test)}))
            areas = [f"{roc_auc_score(labels[:TEST_ROWS], x):.4f}" for x in scores]
            table.row(shape, f"{rows:,}", *areas)


if __name__ == "__main__":
    main()
