"""Formats that always close: JSON Schema, regex and grammar output, with a closing plan for the first two.

A schema is read (`schema`, `overlap`) and built (`builder`) into a `layout` of live shapes. The layout is used twice:
`lark` writes it as the grammar from which llguidance computes masks, and `walker` follows a document through it so that
`closing` can say how to end from any byte. The two accept the same texts, and llguidance verifies each plan.
"""

from stopping.formats.compiled import CompiledFormat, Format, compile_format
from stopping.formats.document import Document
from stopping.formats.tokens import FormatVocabulary

__all__ = ["CompiledFormat", "Document", "Format", "FormatVocabulary", "compile_format"]
