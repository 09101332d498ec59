"""Embeds each line of a file with a pool of models, and saves the vectors. It needs PyTorch and Transformers.

Each member loads the model once. If one is lost, the others take its batches.

    python examples/embedding.py README.md vectors.npy
"""

import sys
from pathlib import Path
from typing import Any

import billet
import numpy

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MEMBERS, BATCH = 2, 16


class Embedder:
    def __init__(self, name: str) -> None:
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).requires_grad_(False)

    def embed(self, lines: list[str]) -> Any:
        tokens = self.tokenizer(lines, padding=True, truncation=True, return_tensors="pt")
        mask = tokens["attention_mask"].unsqueeze(-1)
        return ((self.model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


def batches_of(path: str) -> list[list[str]]:
    lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    return [lines[first : first + BATCH] for first in range(0, len(lines), BATCH)]


def main(source: str, target: str) -> None:
    batches, vectors = batches_of(source), []
    with billet.connect() as cluster, cluster.options(name="embedder").pool(MEMBERS).actor(Embedder, MODEL) as pool:
        for batch in pool.embed.map(batches):
            vectors.extend(batch)
            print(f"{len(vectors)} lines", flush=True)
    numpy.save(target, vectors)


if __name__ == "__main__":
    main(*sys.argv[1:])
