"""Load tests with ghz. docs/load-testing.md has the method."""
