"""Embeds a text column of Parquet files on Ray Data, with one engine in each worker.

pip install "ray[data]"
python ray_embed.py ibm-granite/granite-embedding-small-english-r2 texts/ vectors/ --workers 8 --precision fp8

Every node needs the inlay package, and the checkpoint's folder unless it is a name on the hub.
"""

import argparse
from typing import Any

import ray

import inlay


class Embedder:
    """Ray makes one in each worker and then calls it with batch after batch."""

    def __init__(self, column: str, **options: Any) -> None:
        self.column, self.encoder = column, inlay.Encoder(**options)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "embedding": self.encoder.encode_document(batch[self.column], normalize=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Adds an embedding column to Parquet files.")
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("source", help="a Parquet file, or a folder of them")
    parser.add_argument("target", help="a folder for the result, whose rows may come in another order")
    parser.add_argument("--column", default="text")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision")
    parser.add_argument("--workers", type=int, default=1, help="on CUDA, each takes a GPU")
    parser.add_argument("--threads", type=int, default=4, help="for each worker; on CUDA they tokenise")
    parser.add_argument("--batch", type=int, default=4096, help="texts in a call, which the engine packs by itself")
    options = parser.parse_args()

    # Ray shows each worker only its own GPU, so "cuda" is the right name in all of them.
    engine = {"device": options.device, "precision": options.precision, "max_threads": options.threads}
    # Ray may read many small files as one block, which only one worker would get.
    texts = ray.data.read_parquet(options.source).repartition(target_num_rows_per_block=options.batch)
    texts.map_batches(
        Embedder,
        fn_constructor_kwargs={"column": options.column, "model": options.model, **engine},
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=options.batch,
        num_cpus=options.threads,
        num_gpus=int(options.device == "cuda"),
    ).write_parquet(options.target)


if __name__ == "__main__":
    main()
