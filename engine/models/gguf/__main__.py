"""`python -m engine.models.gguf FILE` checks a GGUF model in a subprocess, so the front end need not import the engine.

It writes one msgpack map: `metadata` and `vocabulary_size`, or else `refusal`, which is a line for the operator.
"""

import sys
from pathlib import Path

import msgpack

from engine.backend import CannotServe
from engine.models.gguf import read_gguf


def main() -> None:
    try:
        model = read_gguf(Path(sys.argv[1]), with_tokenizer=True)
        reply: dict[str, object] = {"metadata": model.metadata, "vocabulary_size": model.spec.vocabulary}
    except CannotServe as error:
        reply = {"refusal": str(error)}
    sys.stdout.buffer.write(msgpack.packb(reply, unicode_errors="replace"))


if __name__ == "__main__":
    main()
