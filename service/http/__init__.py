"""The HTTP port: health probes, metrics, and a folder for each protocol.

`server` accepts a connection, and `router` finds each request's route. The route's protocol turns the JSON into
`Start`s, `choices` runs them as calls just as gRPC does, and the protocol turns their output back into JSON. A protocol
does no I/O: `protocol` defines its interface.
"""
