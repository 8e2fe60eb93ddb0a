"""Everything about a call that is the same for gRPC and HTTP: admission, validation, resuming and replies.

A call is one generation. A gRPC request is one call, and an HTTP request has one for each choice. Start reading at
`dispatcher`.
"""
