"""LitServe and onnxruntime, with a worker on each core. It runs in the peers' environment."""

import argparse

import litserve
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

GATHERED, PADDED_TOGETHER = 32, 8


class Embeddings(litserve.LitAPI):
    def __init__(self, model, tokenizer):
        spec = litserve.OpenAIEmbeddingSpec()
        super().__init__(max_batch_size=GATHERED, batch_timeout=0.002, spec=spec)
        self.paths = model, tokenizer

    def setup(self, device):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.paths[0], options)
        self.tokenizer = Tokenizer.from_file(self.paths[1])
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(256)

    def predict(self, texts):
        rows = [self.tokenizer.encode(text).ids for text in texts]
        order, vectors = np.argsort(list(map(len, rows))), np.empty((len(rows), 384), "float32")
        for start in range(0, len(rows), PADDED_TOGETHER):
            chosen = order[start : start + PADDED_TOGETHER]
            ids = np.zeros((len(chosen), len(rows[chosen[-1]])), np.int64)
            for place, index in enumerate(chosen):
                ids[place, : len(rows[index])] = rows[index]
            mask = np.sign(ids)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[chosen] = np.einsum("btw,bt->bw", self.session.run(None, feed)[0], mask)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in (("model", str), ("tokenizer", str), ("workers", int), ("--port", int)):
        parser.add_argument(name, type=kind)
    options = parser.parse_args()
    server = litserve.LitServer(
        Embeddings(options.model, options.tokenizer),
        accelerator="cpu",
        workers_per_device=options.workers,
    )
    server.run("127.0.0.1", options.port, 1, log_level="warning", generate_client_file=False)
