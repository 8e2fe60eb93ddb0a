"""One call's life, whatever its transport: admission, validation, resuming and replay, and its replies."""
