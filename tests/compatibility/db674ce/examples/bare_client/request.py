"""Asks a server on a Unix socket for a kernel, with nothing of kiln's but the .proto files.

Usage: request.py SOCKET TARGET ABI > ARTIFACT, after `protoc --python_out=. kiln/v1/*.proto`.
The kernel sums the squares of each row of a matrix.
"""

import asyncio
import hashlib
import struct
import sys

from grpclib.client import Channel, UnaryUnaryMethod
from kiln.v1 import compiler_pb2, graph_pb2, tensor_pb2


def blob(body: bytes = b"") -> bytes:
    return struct.pack("<I", len(body)) + body


def symbol(position: int) -> tensor_pb2.Extent:
    return tensor_pb2.Extent(terms=[{"coefficient": 1, "symbols": [position]}])


async def main(socket: str, target: str, abi: str) -> None:
    matrix = tensor_pb2.TensorType(dtype=tensor_pb2.DTYPE_F32, shape=[symbol(0), symbol(1)])
    graph = graph_pb2.Graph(
        symbols=["rows", "columns"],
        inputs=[tensor_pb2.Input(name="x", type=matrix)],
        nodes=[
            graph_pb2.Node(tag="Sqr", operands=[0], blob=blob()),
            graph_pb2.Node(tag="SumDim", operands=[1], blob=blob(struct.pack("<qB", 1, 0))),
        ],
        outputs=[2],
    )
    request = compiler_pb2.CompileRequest(
        program=graph_pb2.Program(graph=graph), target=target, artifact_abi=int(abi)
    )
    async with Channel(path=socket) as channel:
        types = (compiler_pb2.CompileRequest, compiler_pb2.CompileResponse)
        call = UnaryUnaryMethod(channel, "/kiln.v1.Compiler/Compile", *types)
        response = await call(request, timeout=120)
    if hashlib.sha256(response.artifact).digest() != response.artifact_sha256:
        sys.exit("the artifact is damaged")
    sys.stdout.buffer.write(response.artifact)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
