import re
import subprocess
import sys
from pathlib import Path

from tests.running import serving

PAGE = Path(__file__).parents[2] / "docs" / "client.md"


def test_the_examples_on_the_clients_page_run(tiny_llama):
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(examples) == 2
    with serving(tiny_llama) as server:
        for example in examples:
            command = [sys.executable, "-c", example.replace("127.0.0.1:50051", server.address)]
            result = subprocess.run(command, capture_output=True, text=True, check=True)
            assert re.search(r"\ntruncated: (True|False)\n\Z", result.stdout)
            assert not result.stderr
