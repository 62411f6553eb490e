"""A TCP proxy on loopback that adds to each round trip, as distance would: `PORT TARGET_PORT SECONDS`."""

import asyncio
import sys

HOST = "127.0.0.1"


async def pass_on(reader, writer, delay):
    loop = asyncio.get_running_loop()
    while data := await reader.read(1 << 20):
        loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)


async def serve(port, target, round_trip):
    async def link(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(HOST, target)
        one_way = round_trip / 2
        await asyncio.gather(
            pass_on(client_reader, server_writer, one_way), pass_on(server_reader, client_writer, one_way)
        )

    async with await asyncio.start_server(link, HOST, port) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
