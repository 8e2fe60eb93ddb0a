"""Tool calls: a request's tools, each model family's syntax, and an incremental parser for calls.

`definitions` and `schemas` check and compile the tools. `syntaxes` is the table of syntaxes, written with the parts in
`patterns` and `arguments`, and `probes` detects which one a chat template uses. `program` compiles a syntax into a
graph for one vocabulary. `reader` runs that graph, translating the call's arguments into JSON as it goes. A format's
`Walker` validates that JSON, so a schema means the same in every syntax. `masks` finds the tokens that may come next.
"""

from stopping.tools.definitions import Tool, Tools
from stopping.tools.schemas import CompiledTool, compile_tools

__all__ = ["CompiledTool", "Tool", "Tools", "compile_tools"]
