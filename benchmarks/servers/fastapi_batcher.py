"""FastAPI and onnxruntime, with a batcher that sorts by length. Each route is one way to set it."""

import argparse
import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from ..speed.encoders import BATCHING, download, feed_of, fused, load_tokenizer
from ..speed.machine import CORES
from ..speed.peers import Batcher, session

SETTINGS = [(workers, size) for workers in (1, CORES) for size in (4, 8, 16)]


class Query(BaseModel):
    model: str
    input: str
    encoding_format: str


def handler(tokenizer, model, workers, size):
    pool = ThreadPoolExecutor(workers)

    def run(feed):
        return asyncio.get_running_loop().run_in_executor(pool, model.run, None, feed)

    batcher = Batcher(run, workers, size, BATCHING)

    async def embed(query: Query):
        ids = tokenizer.encode(query.input).ids
        (hidden,) = await batcher(feed_of(np.array([ids])))
        total = hidden[0].sum(0)
        vector = base64.b64encode((total / np.linalg.norm(total)).tobytes()).decode()
        data = [{"object": "embedding", "index": 0, "embedding": vector}]
        usage = {"prompt_tokens": len(ids), "total_tokens": len(ids)}
        return JSONResponse({"object": "list", "model": query.model, "data": data, "usage": usage})

    return embed


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    app, tokenizer = FastAPI(), load_tokenizer()
    path = fused(download("onnx/model.onnx"))
    models = {workers: session(path, CORES // workers) for workers in (1, CORES)}
    for workers, size in SETTINGS:
        app.post(f"/{workers}/{size}")(handler(tokenizer, models[workers], workers, size))
    app.get("/health")(lambda: None)
    uvicorn.run(app, port=parser.parse_args().port, loop="uvloop", access_log=False)


if __name__ == "__main__":
    main()
