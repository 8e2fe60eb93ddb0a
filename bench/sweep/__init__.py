"""Measures what each field of each route can cost the front end. See `python -m bench.sweep --help`."""
