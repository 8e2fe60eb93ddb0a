"""What runs beside the front end's Trio tasks: the batcher's process, the compiler's workers and the asyncio loop."""
