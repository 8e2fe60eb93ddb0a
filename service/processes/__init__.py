"""The front end's child processes (the batcher, ranks and compiler workers), and its bridge from Trio to asyncio."""
