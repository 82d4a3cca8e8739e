"""Reads a page as a person would."""

import re
from html import unescape


def words(response):
    """Its text, with single spaces."""
    return " ".join(unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def links(response):
    """Each link's address, by its text."""
    found = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', response.text, re.DOTALL)
    return {" ".join(unescape(re.sub(r"<[^>]+>", " ", text)).split()): unescape(href) for href, text in found}


async def follow(client, response, text):
    return await client.get(response.url.join(links(response)[text]))


async def crawl(client):
    """Every page that links lead to from the first."""
    pending, seen = [client.base_url], {client.base_url}
    for address in pending:
        response = await client.get(address)
        yield response
        for href in re.findall(
            r'(?:href|src)="([^"#]+)"', response.text if "html" in response.headers["content-type"] else ""
        ):
            if (target := response.url.join(unescape(href))) not in seen:
                assert str(target).startswith(str(client.base_url))
                seen.add(target)
                pending.append(target)
