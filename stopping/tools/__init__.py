"""Tool calls: what a request declares, how models write a call, and reading one as it is written.

`syntaxes` is the table of what models write, in the terms of `patterns`. `program` turns a row into a graph over one
vocabulary, and `reader` runs that graph, translating the call's arguments into JSON as it goes. A format's `Walker`
judges that JSON, so one schema holds in every syntax. `masks` says which tokens the reader would take next.
"""

from stopping.tools.definitions import Tool, Tools
from stopping.tools.schemas import CompiledTool, compile_tools

__all__ = ["CompiledTool", "Tool", "Tools", "compile_tools"]
