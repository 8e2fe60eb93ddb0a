"""One rank of the Triton back end over Gloo, under Triton's interpreter: `python -m ... FOLDER RANK PORT [LISTENER]`.

The server takes Triton only on a GPU, so this gives the CPU in place of one. The leader prints its tokens.
"""

import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import pytest

from engine import loading
from engine.gpu import graphs
from engine.parallel.group import Group
from engine.parallel.leading import Leader, follow
from engine.parallel.meeting import Place
from engine.parallel.peers import Peers
from tests.engine.driving import generate
from tests.engine.gpu import interpreter

PROMPTS, COUNT = [list(range(5, 25)), [40, 41, 42]], 4


class Recorder:
    def record(self, run):
        return run


def stop(cause):
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)


def main(folder, rank, port, listener=None):
    interpreter.complete(pytest.MonkeyPatch())
    interpreter.speed_up(pytest.MonkeyPatch())
    graphs.Recorder, loading._take_gpu = Recorder, lambda *_: "cpu"
    place = Place(int(rank), 2, int(rank), "127.0.0.1", int(port), listener=listener and int(listener))
    group = Group(place, Peers(place.rank, 120, stop))
    sizes = {"max_running": 2, "kv_cache_tokens": 128, "step_tokens": 16}
    options = loading.Options(folder, "triton", "cuda", "float32", tensor_parallel=2, **sizes)
    news = []
    own = loading.load_backend(options, news.append, group)
    if place.rank:
        follow(own, group, lambda: None)
    engine = loading.start_engine(Leader(own, group), options, news.append)
    tokens = [[token for each in outputs for token in each.tokens] for outputs in generate(engine, PROMPTS, COUNT)]
    print(json.dumps({"backend": own.name, "prompts": PROMPTS, "tokens": tokens, "news": news}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
