"""Stream the same requests through stopline and through a peer, in turn, and print the results as Markdown."""

import argparse
import json
from pathlib import Path

from bench.llama_cpp import LlamaCpp, parse_with_server_flags, unwind_on_sigterm
from bench.race import report
from bench.race.machine import measure_rates, processor
from bench.race.parts import PARTS, Row, run_parts
from bench.race.random_gguf import KINDS, random_gguf
from bench.race.shapes import SHAPES
from service.model.download import find_model
from tests.ecosystem.smol import published_smol

ROWS = ("360M-Q4_0", "360M-Q8_0", "1.7B-Q4_K_M", "135M-F16")
SHAPES_FOLDER = Path(".tools/shapes")


def words(text):
    return text.split(",")


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def shapes(text):
    pairs = [word.partition(":")[::2] for word in words(text)]
    if not all(name in SHAPES and kind in KINDS for name, kind in pairs):
        raise argparse.ArgumentTypeError(f"give NAME:TYPE, of {', '.join(SHAPES)} and of {', '.join(KINDS)}")
    return pairs


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", type=words, metavar="SIZE-TYPE,...", help=f"which SmolLM2 files (default: {','.join(ROWS)})")
    add("--gguf", type=Path, help="race on this file instead")
    add("--model", help="with --gguf, what stopline serves in place of that file")
    about = f"race on random weights instead, in the shape of {', '.join(SHAPES)}, as {', '.join(KINDS)}"
    add("--shapes", type=shapes, metavar="NAME:TYPE,...", help=about)
    add("--layers", type=count, help="with --shapes, keep only so many layers of each model")
    add("--folder", type=Path, help=f"with --shapes, where their files are kept (default: {SHAPES_FOLDER})")
    add("--parts", type=words, default="table,memory", help=f"some of {','.join(PARTS)} (default: %(default)s)")
    add("--streams", type=lambda text: list(map(count, words(text))), default="1,4,16", help="default: %(default)s")
    add("--rounds", type=count, default=3, help="the first also tries each of the peer's settings (default: 3)")
    add("--attention", type=words, default="off,on", help="the values of llama-server's -fa to try (default: off,on)")
    add("--prompt-tokens", type=count, default=128, help="default: %(default)s")
    add("--output-tokens", type=count, default=128, help="default: %(default)s")
    add("--long-tokens", type=count, default=4096, help="the length of a long prompt (default: %(default)s)")
    add("--openvino", type=Path, default=".tools/openvino/bin/python", help="a Python that has openvino-genai")
    add("--save", type=Path, help="a JSON file to add the results to, for `python -m bench.race.report`")
    add("--chart", type=Path, help="where to save a chart")
    options = parse_with_server_flags(parser)
    sizes = {name.partition("-")[0] if "-" in name else None for name in options.only or ()}
    choices = options.only, options.gguf, options.shapes
    faults = {
        f"--parts takes some of {','.join(PARTS)}": not set(options.parts) <= set(PARTS),
        "--attention takes off, on or both": not set(options.attention) <= {"off", "on"},
        "--only takes names such as 360M-Q4_0, whose size is 135M, 360M or 1.7B": sizes - {"135M", "360M", "1.7B"},
        "--only, --gguf and --shapes each choose the files: give one": sum(map(bool, choices)) > 1,
        "--layers and --folder need --shapes": (options.layers or options.folder) and not options.shapes,
        "random weights repeat themselves, which would flatter drafts: drop --speculation": options.shapes
        and any(flag.startswith("--spec") for flag in options.server_flags),
        "--model needs --gguf, for the peer": options.model and not options.gguf,
        f"{options.gguf} is missing": options.gguf and not options.gguf.is_file(),
        "--output-tokens must be 2 or more, for there to be gaps": options.output_tokens < 2,
        "--chart needs the part `table`": options.chart and "table" not in options.parts,
        f"{options.openvino} is missing: run `make bench-tools`, or set --openvino": "openvino" in options.parts
        and not options.openvino.is_file(),
    }
    for fault, holds in faults.items():
        if holds:
            parser.error(fault)
    options.parts = [part for part in PARTS if part in options.parts]
    return options


def shape_row(name, kind, most_layers, folder):
    shape = SHAPES[name]
    layers = min(shape.layers, most_layers or shape.layers)
    gguf = random_gguf(folder / f"{name}-{layers}-layers-{kind}.gguf", shape, layers, kind)
    part = f", {layers} of {shape.layers} layers" if layers < shape.layers else ""
    return Row(f"{name}{part}, random {kind}", gguf, gguf)


def choose_rows(options):
    if options.shapes:
        return [shape_row(*each, options.layers, options.folder or SHAPES_FOLDER) for each in options.shapes]
    if options.gguf:
        model = Path(options.model or options.gguf)
        return [
            Row(options.gguf.stem, model if model.exists() else find_model(options.model, None, False), options.gguf)
        ]
    build, rows = LlamaCpp(options.llama_server), []
    for size, kind in (name.split("-", 1) for name in options.only or ROWS):
        gguf = build.smol(size, kind)
        # Each server gets the 16-bit form that its users run: the published bfloat16 for us, and F16 for the peer.
        title, model = ("16-bit", published_smol(size)) if kind == "F16" else (kind, gguf)
        rows.append(Row(f"SmolLM2-{size}, {title}", model, gguf))
    return rows


def save(path, result):
    earlier = json.loads(path.read_text()) if path.exists() else []
    path.write_text(json.dumps(report.latest([*earlier, result]), indent=1) + "\n")


def main():
    options = parse_options()
    unwind_on_sigterm()
    rows, name, rates, results = choose_rows(options), processor(), measure_rates(), []
    print(
        f"{name}: {rates['bytes_a_second'] / 1e9:.1f} GB/s, {rates['operations_a_second'] / 1e9:.0f} GFLOP/s",
        flush=True,
    )
    for row in rows:
        for result in run_parts(row, options, rates):
            results.append(result | {"processor": name} | rates)
            print(report.progress(result), flush=True)
            if options.save:
                save(options.save, results[-1])
    print(f"\n{report.markdown(results)}")
    if options.chart:
        report.draw(options.chart, results)


if __name__ == "__main__":
    main()
