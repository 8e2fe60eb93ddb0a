"""The parts of translating that protocols have in common, since no protocol imports another.

A protocol's reader passes one `Translation` to each `read_*` function here, which takes its own fields from the body.
"""
