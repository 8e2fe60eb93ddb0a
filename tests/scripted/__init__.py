"""A real checkpoint that says what a test wants, the rules as slow and obvious code, and the cases."""
