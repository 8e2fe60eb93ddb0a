"""Measure the gains from prefix caching and speculation, and what speculation costs where it cannot help."""

import inspect
import statistics
import textwrap
from functools import partial

from bench.timing import chat, fixed_length, fresh_prompt, timed, together
from stopline.v1 import generation_pb2 as pb
from tests.running import SMOL, serving

PASSAGE = (
    "The harbour authority met on Tuesday to decide the future of the old swing bridge. Engineers said that its "
    "bearings had worn faster than expected, and that a full repair would close the channel for eleven weeks. The "
    "fishing cooperative asked for the work to wait until February, when most boats are laid up. A vote was put off"
    " until the surveyor has priced a temporary pontoon."
)
CODE = inspect.getsource(textwrap.dedent)[-900:]
BUDGET = {"max_tokens": 96}
WORK = {
    "copy-heavy": [
        chat(f"Repeat this text exactly:\n\n{PASSAGE}", stopping=BUDGET),
        chat(f"Correct the spelling in this text:\n\n{PASSAGE.replace('bridge', 'brige')}", stopping=BUDGET),
        pb.Start(prompt=f"# Before\n{CODE}\n# After\n{CODE[:60]}", sampling={"temperature": 0}, stopping=BUDGET),
    ],
    "open-ended": [
        chat("Write a short story about a lighthouse keeper.", stopping=BUDGET),
        chat("Explain how vaccines work.", stopping=BUDGET),
        chat("What should I see in Lisbon?", stopping=BUDGET),
    ],
}


def prefix_cache(stub):
    cold, warm = [], []
    for _ in range(3):
        prefix = fresh_prompt(1024)
        for times in (cold, warm):
            times.append(timed(stub, fixed_length(prefix + fresh_prompt(16), 1)).first_token)
    cold, warm = statistics.median(cold), statistics.median(warm)
    print(f"first token after 1024 + 16 tokens: {cold * 1000:.0f} ms, cached {warm * 1000:.0f} ms: {cold / warm:.0f}x")


def speculation(plain, drafting):
    """Prefill is included, and the prefix cache is kept out by a new salt for each round."""
    for name, requests in WORK.items():
        ratios = []
        for round in range(4):
            for start in requests:
                start.cache_salt = str(round)
                without, with_drafts = (together(partial(timed, stub), [start])[0] for stub in (plain, drafting))
                ratios.append(with_drafts / without)
        each = [statistics.median(ratios[index :: len(requests)]) for index in range(len(requests))]
        print(f"speculation, {name}: {statistics.geometric_mean(each):.2f}x ({', '.join(f'{r:.2f}' for r in each)})")
        for start in requests:
            plain_answer, drafted = (
                stub.Complete(pb.CompleteRequest(start=start)).output for stub in (plain, drafting)
            )
            assert plain_answer == drafted, "speculation changed an answer"


def main():
    with serving(SMOL, "--speculation", "off") as plain, serving(SMOL, "--speculation", "on") as drafting:
        prefix_cache(plain.stub)
        speculation(plain.stub, drafting.stub)


if __name__ == "__main__":
    main()
