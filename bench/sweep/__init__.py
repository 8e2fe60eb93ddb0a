"""What each field of each route can cost the front end. `python -m bench.sweep --help` says how to run it."""
