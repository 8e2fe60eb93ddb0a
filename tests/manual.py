"""The manual's pages, and the examples on them."""

import os
import re
import subprocess
from pathlib import Path

from tests.running import STOPLINE

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def read(page):
    return (ROOT / page).read_text()


def blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def examples(page, language):
    """The first in each section, by the section's title."""
    sections = read(page).split("\n## ")[1:]
    return {part.partition("\n")[0]: found[0] for part in sections if (found := blocks(part, language))}


def aimed_at(server, example):
    return example.replace("127.0.0.1:50051", server.address).replace("127.0.0.1:8000", f"127.0.0.1:{server.http_port}")


def run_python(example, server=None):
    """Returns the names that it has defined."""
    exec(aimed_at(server, example) if server else example, names := {})
    return names


def run_shell(example, server, folder):
    """The exit status, and both outputs as a terminal would have mixed them."""
    variables = {"STOPLINE_SERVER": server.address, "PATH": f"{Path(STOPLINE).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-c", aimed_at(server, example)],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    return done.returncode, done.stdout
