"""Translation code that several protocols use. It is here because no protocol may import another.

A protocol passes one `Translation` to each `read_*` function here, which takes its own fields from the body.
"""
