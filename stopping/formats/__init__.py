"""Constrained output under a JSON Schema, a regex or a grammar, with a closing plan for the first two.

Start at `compiled`, which compiles a format, and `document`, which follows one output through it.

A schema is read (`schema`, `overlap`) and built (`builder`) into a `layout`, a table of the shapes that its values can
have. The layout is used twice. `lark` writes it as the grammar from which llguidance computes masks. `walker` follows a
document through it, so that `closing` can say how to end from any byte. llguidance verifies each plan.
"""

from stopping.formats.compiled import CompiledFormat, Format, compile_format
from stopping.formats.document import Document
from stopping.formats.tokens import FormatVocabulary

__all__ = ["CompiledFormat", "Document", "Format", "FormatVocabulary", "compile_format"]
