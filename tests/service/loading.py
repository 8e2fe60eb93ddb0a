"""A model as the front end holds it, and a call's life, with no server and no batcher."""

from actors.messages import Ready
from engine.backend import CPU_CAPABILITIES
from engine.weights.safetensors import list_tensors
from engine.weights.stored import digest
from service.calls.validation import read_request
from service.model.checkpoint import read_checkpoint
from service.model.loaded import assemble
from service.settings import Settings
from stopline.v1 import generation_pb2 as pb
from stopping import Generation

CONTEXT = 256


def load(folder, weights=None, context=CONTEXT, capabilities=CPU_CAPABILITIES, **settings):
    checkpoint = read_checkpoint(folder, chat_template=settings.get("chat_template"))
    weights = weights or digest(list_tensors(folder))
    engine = Ready("kernels", "cpu", checkpoint.config["vocab_size"], context, 16, context, weights, capabilities)
    return assemble(checkpoint, engine, Settings(**settings))


def begin(loaded, start=None, **fields):
    """A `Start`'s request and generation. Between them they make every check."""
    request = read_request(start or pb.Start(**fields), loaded)
    return request, Generation(loaded.model, request.rules, request.prompt, resume=request.resume)
