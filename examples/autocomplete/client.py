"""Type a sentence at a local server word by word, and print the suggestions as they come."""

import argparse
import asyncio

import aiohttp


async def type_words(socket, words):
    for count in range(1, len(words) + 1):
        await socket.send_str(" ".join(words[:count]))
        await asyncio.sleep(0.2)


async def main(port, sentence):
    url, words = f"ws://127.0.0.1:{port}/invocations-bidirectional-stream", sentence.split()
    async with aiohttp.ClientSession() as client, client.ws_connect(url) as socket:
        typing = asyncio.create_task(type_words(socket, words))
        async for message in socket:
            reply = message.json()
            print(f"{reply['text']} -> {reply['suggestion']!r}")
            if reply["done"] and reply["text"].split() == words:
                break
        await typing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("sentence")
    asyncio.run(main(**vars(parser.parse_args())))
