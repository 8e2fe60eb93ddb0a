"""Stop patterns, and the parts of regular expressions that formats share with them: `characters` and `cursor`.

A stop pattern is in RE2's style, and is matched against a stream in time linear in its length. `syntax` reads it into a
`tree`, with RE2's `classes`. `program` joins the trees into one automaton, and `scanner` runs it. `limits` holds what a
request may ask for.
"""

from stopping.regex.program import Patterns, compile_patterns
from stopping.regex.scanner import PatternScanner

__all__ = ["PatternScanner", "Patterns", "compile_patterns"]
