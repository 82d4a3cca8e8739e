"""The bare OpenAI SDK: the floor of a typed call. The schema is built once, and the answer is validated."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from openai import AsyncOpenAI

from benchmarks.peers.common import INSTRUCTIONS, MODEL, Case, Item, Run, repeated

FORMAT = {"type": "json_schema", "json_schema": {"name": "Item", "schema": Item.model_json_schema()}}


@asynccontextmanager
async def build(case: Case) -> AsyncIterator[Run]:
    async with AsyncOpenAI(base_url=case.model_url, api_key="unused") as client:

        async def call(item: Item) -> Item:
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": item.model_dump_json()},
            ]
            request = {"model": MODEL, "messages": messages, "response_format": FORMAT}
            if not case.is_streamed:
                response = await client.chat.completions.create(**request)
                return Item.model_validate_json(response.choices[0].message.content)
            stream = await client.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            )
            pieces = [choice.delta.content or "" async for chunk in stream for choice in chunk.choices]
            return Item.model_validate_json("".join(pieces))

        yield repeated(call)
