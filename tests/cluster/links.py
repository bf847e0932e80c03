"""A TCP proxy on loopback, in front of one of our own servers, that misbehaves when told to."""

import asyncio
import contextlib
import socket
import threading

FULL_PACKET = 1400


class Link:
    """Set its attributes at any time. `heal()` puts them back."""

    def __init__(self, *ports):
        """Connections go to each of `ports` in turn, as through a load balancer."""
        self.ports, self.connections, self._writers = ports, 0, set()
        self.heal()
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._connect, sock=listener)
        )
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def heal(self):
        self.delay = 0  # Seconds, before each piece.
        self.bytes_per_second = None
        self.stalled = False
        self.refuses = False
        self.loses_full_packets = False  # As with a wrong MTU. TCP delivers nothing behind one.

    def reset(self):
        """Cuts the connections that it has."""
        self._loop.call_soon_threadsafe(lambda: [w.transport.abort() for w in self._writers])

    def close(self):
        async def finish():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _connect(self, from_client, to_client):
        self.connections += 1
        writers = {to_client}
        with contextlib.suppress(OSError, asyncio.CancelledError):
            if not self.refuses:
                port = self.ports[self.connections % len(self.ports)]
                from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
                writers.add(to_server)
                self._writers |= writers
                await asyncio.gather(
                    self._pump(from_client, to_server), self._pump(from_server, to_client)
                )
        self._writers -= writers
        for writer in writers:
            writer.transport.abort()

    async def _pump(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        lost = False
        while data := await reader.read(int((self.bytes_per_second or 1 << 20) / 10)):
            while self.stalled:
                await asyncio.sleep(0.1)
            await asyncio.sleep(self.delay + len(data) / (self.bytes_per_second or float("inf")))
            lost |= self.loses_full_packets and len(data) > FULL_PACKET
            if not lost:
                writer.write(data)
                await writer.drain()
        writer.close()
