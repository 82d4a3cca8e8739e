"""Reads a page whose figures may be worked out in the background."""

from tests.support.writes import eventually


async def figures_on(client, place):
    async def ready():
        response = await client.get(place)
        return 'data-key="working"' not in response.text and response

    return await eventually(ready)
