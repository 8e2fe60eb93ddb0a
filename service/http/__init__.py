"""The HTTP port: probes, metrics, and one folder for each protocol.

`server` accepts a connection, and `router` finds each request's route. The route's protocol turns the JSON into
`Start`s, `choices` runs them as calls, just as gRPC's are run, and the protocol turns what they give into JSON again.
A protocol does no I/O: `protocol.py` has all that it provides.
"""
