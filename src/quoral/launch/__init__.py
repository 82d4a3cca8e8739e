"""The asyncio driver of a join rule."""
