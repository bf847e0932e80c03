from grpclib.encoding.base import CodecBase


class Bytes(CodecBase):
    """Lets grpclib send and receive messages as bytes."""

    __content_subtype__ = "proto"

    def encode(self, message, _):
        return message if isinstance(message, bytes) else message.SerializeToString()

    def decode(self, data, _):
        return data
