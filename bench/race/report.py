"""Print saved results as Markdown, and draw their chart. If a measurement was repeated, the later one is used."""

import argparse
import json
from pathlib import Path

from bench.race.memory import ALLOWANCE

TITLES = {
    "table": "Greedy, against llama-server",
    "memory": "Memory (PSS of all processes, in MB), and a second start",
    "sampling": "Top-p 0.9 at temperature 0.8, against llama-server",
    "long": "A long prompt, against llama-server",
    "interference": "Four streams while a long prompt arrives, against llama-server",
    "openvino": "Greedy, against openvino-genai",
}
CHARTED = ("SmolLM2-360M, Q4_0", "SmolLM2-135M, 16-bit")


def latest(results):
    keys = ("processor", "part", "row", "streams", "prompt", "output")
    return list({tuple(map(result.get, keys)): result for result in results}.values())


def cells(result):
    """One result by column. The peer's figures are in brackets."""
    make = {"memory": _memory_cells, "interference": _interference_cells}.get(result["part"], _race_cells)
    return {"Model": result["row"]} | make(result)


def _race_cells(result):
    ours, theirs, limit = result["ours"], result["theirs"], result["limit"]

    def both(name, form):
        return "{} ({})".format(*(" and ".join(f"{ms:{form}}" for ms in side[name]) for side in (ours, theirs)))

    return {
        "Streams": str(result["streams"]),
        "Tokens in, out": f"{result['prompt']}, {result['output']}",
        "Ratio": f"**{result['ratio']:.2f}×**",
        "Rounds": f"{len(result['ratios'])}: {min(result['ratios']):.2f} to {max(result['ratios']):.2f}",
        "Tokens a second": f"{ours['rate']:.1f} ({theirs['rate']:.1f})",
        "Share of the limit": f"{ours['rate'] / limit:.0%} ({theirs['rate'] / limit:.0%})" if limit else "",
        "First token, p50 and p99, ms": both("first_token_ms", ",.0f"),
        "Between tokens, p50 and p99, ms": both("gap_ms", ",.1f"),
        "Reading the weights, ms": f"{result['reading_ms']:.1f}" if result["reading_ms"] else "",
        "Peer's setting": result["setting"],
    }


def _interference_cells(result):
    (our_p99, our_most), (their_p99, their_most) = result["ours"], result["theirs"]
    return {
        "Prompt": str(result["prompt"]),
        "Between tokens, p99, ms": f"{our_p99:,.0f} ({their_p99:,.0f})",
        "Longest, ms": f"{our_most:,.0f} ({their_most:,.0f})",
        "Peer's setting": result["setting"],
    }


def _memory_cells(result):
    file, cache = result["file_mb"], result["cache_mb"]
    sizes = {
        "File": file,
        "Peak while loading": result["loading_peak_mb"],
        "Allowed then": 1.5 * file + ALLOWANCE,
        "Ready": result["ready_mb"],
        "After the race": result["after_mb"],
        "KV cache touched": cache,
        f"Beyond file and cache, of {ALLOWANCE} allowed": None if cache is None else result["after_mb"] - file - cache,
        "llama-server": result["peer_mb"],
    }
    shown = {name: "unknown" if size is None else f"{size:,.0f}" for name, size in sizes.items()}
    return shown | {"Seconds to ready": f"{result['ready_seconds']:.1f}"}


def progress(result):
    columns = cells(result)
    if len(trials := result.get("trials", {})) > 1:
        columns["Tried"] = ", ".join(f"{rate:.1f} with {setting}" for setting, rate in trials.items())
    return f"{result['part']}: " + " | ".join(f"{name}: {cell}" for name, cell in columns.items() if cell)


def _table(rows):
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if any(row.get(name) for row in rows)]
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _headline(results):
    """A line for each model, with its ratios side by side."""
    streams = sorted({result["streams"] for result in results})
    ratios = {(result["row"], result["streams"]): f"{result['ratio']:.2f}×" for result in results}
    columns = {f"{count} stream{'s' * (count > 1)}": count for count in streams}
    return [
        {f"× {results[0]['peer']}": row} | {name: ratios.get((row, count), "") for name, count in columns.items()}
        for row in dict.fromkeys(result["row"] for result in results)
    ]


def markdown(results):
    blocks = []
    for processor in dict.fromkeys(result["processor"] for result in results):
        blocks.append(f"On {processor}. A peer's figures are in brackets.")
        for part, title in TITLES.items():
            if chosen := [each for each in results if (each["processor"], each["part"]) == (processor, part)]:
                blocks.append(f"### {title}")
                if part in ("table", "openvino"):
                    blocks.append(_table(_headline(chosen)))
                blocks.append(_table([cells(result) for result in chosen]))
    return "\n\n".join(blocks)


def draw(path, results):
    """4-bit and 16-bit side by side, or whatever was measured if neither was. The last processor's results count."""
    import matplotlib.pyplot as plt

    table = [result for result in results if result["part"] == "table"]
    if not table:
        raise SystemExit("the chart needs results of the part `table`: run that too")
    processor = table[-1]["processor"]
    measured = list(dict.fromkeys(result["row"] for result in table if result["processor"] == processor))
    rows = [row for row in CHARTED if row in measured] or measured
    figure, panels = plt.subplots(1, len(rows), figsize=(4.6 * len(rows), 3.4), layout="constrained", squeeze=False)
    for axes, row in zip(panels[0], rows, strict=True):
        _draw_row(axes, [result for result in results if (result["processor"], result["row"]) == (processor, row)])
    panels[0, 0].set_ylabel("output tokens a second")
    figure.supxlabel(f"{table[-1]['prompt']} tokens in and {table[-1]['output']} out, on {processor}", size=8)
    figure.savefig(path, dpi=110)


def _draw_row(axes, results):
    """OpenVINO is left out, because it is timed in other rounds and the machine's speed drifts."""
    table = {result["streams"]: result for result in results if result["part"] == "table"}
    streams = sorted(table)
    bars = [("stopline", "#0b6bcb", "ours"), ("llama-server", "#e08a1e", "theirs")]
    width = 0.8 / len(bars)
    for index, (name, colour, side) in enumerate(bars):
        places = [place + (index - (len(bars) - 1) / 2) * width for place in range(len(streams))]
        rates = [table[count][side]["rate"] for count in streams]
        axes.bar_label(axes.bar(places, rates, width * 0.92, label=name, color=colour), fmt="%.0f", size=9)
    axes.set_xticks(range(len(streams)), [f"{count} stream{'s' * (count > 1)}" for count in streams])
    axes.set_title(results[0]["row"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    axes.legend(frameon=False, loc="upper left")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="what `python -m bench.race --save` wrote")
    parser.add_argument("--chart", type=Path, help="where to save a chart")
    options = parser.parse_args()
    results = latest(result for file in options.files for result in json.loads(file.read_text()))
    print(markdown(results))
    if options.chart:
        draw(options.chart, results)


if __name__ == "__main__":
    main()
