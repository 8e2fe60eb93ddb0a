"""Runs OpenVINO GenAI's continuous batching, in a separate Python environment that cannot import stopline.

    python openvino_child.py FILE.gguf SETTINGS

It writes a line of JSON when it is ready. It then reads lines of requests, and answers each with a line of timings.
"""

import json
import os
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def generate(pipeline, requests):
    """Each request's tokens, and when they came."""
    began, handles = time.perf_counter(), []
    for number, (prompt, tokens) in enumerate(requests):
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, do_sample=False)
        handles.append(pipeline.add_request(number, openvino.Tensor(np.array([prompt], np.int64)), config))
    streams = [{"began": began, "arrivals": [], "ids": []} for _ in requests]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        for handle, stream in zip(handles, streams, strict=True):
            while handle.can_read():
                if ids := [token for output in handle.read().values() for token in output.generated_ids]:
                    stream["arrivals"].append(time.perf_counter())
                    stream["ids"] += ids
    return streams


def answer(pipeline, question):
    tokenizer = pipeline.get_tokenizer()
    [stream] = generate(pipeline, [(tokenizer.encode(question).input_ids.data[0].tolist(), 12)])
    return tokenizer.decode(stream["ids"])


def main():
    # The library prints to standard output.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    path, settings = sys.argv[1], json.loads(sys.argv[2])
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    # Left at 0, the cache grows by copying in the middle of a race. A block holds 32 tokens.
    scheduler.num_kv_blocks = settings["cache_tokens"] // 32
    precision = settings["precision"] or openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").to_string()
    properties = {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": settings["cache"]}
    properties["INFERENCE_NUM_THREADS"] = settings["threads"]
    pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)
    ready = {"version": genai.__version__.partition("-")[0], "precision": precision}
    print(json.dumps(ready | {"answer": answer(pipeline, settings["question"])}), file=replies)
    for line in sys.stdin:
        print(json.dumps(generate(pipeline, json.loads(line))), file=replies)


if __name__ == "__main__":
    main()
