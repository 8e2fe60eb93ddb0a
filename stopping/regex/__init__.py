"""Stop patterns: RE2-style regular expressions, matched against a stream in linear time.

`syntax` parses a pattern into a `tree`, using RE2's character `classes`. `program` joins the trees into one automaton,
and `scanner` runs it. `limits` bounds a request's patterns. Formats also use `characters` and `cursor`.
"""

from stopping.regex.program import Patterns, compile_patterns
from stopping.regex.scanner import PatternScanner

__all__ = ["PatternScanner", "Patterns", "compile_patterns"]
