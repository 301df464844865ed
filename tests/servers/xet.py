"""The upload half of Xet's storage protocol. It puts each file together from what was sent."""

import json
import struct

_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30


class XetStore:
    """Chunks must come uncompressed. Like the real one, it believes the client's SHA-256."""

    def __init__(self, folder):
        self.folder, self.xorbs = folder, {}

    def answer(self, request):
        body = request.body()
        _, _, version, kind, *rest = request.path.split("/")
        if request.headers["Authorization"] != "Bearer xet-dummy":
            request.reply(401)
        elif (version, kind) == ("v1", "xorbs"):
            self.xorbs[rest[-1]] = list(_chunks(body))
            request.reply(200, json.dumps({"was_inserted": True}).encode())
        elif (version, kind) == ("v1", "shards"):
            for declared_sha256, data in self._files(body):
                (self.folder / declared_sha256).write_bytes(data)
            request.reply(200, json.dumps({"result": 1}).encode())
        else:
            request.reply(404)

    def _files(self, shard):
        records = (shard[at : at + 48] for at in range(48, len(shard), 48))
        while (header := next(records))[:32] != b"\xff" * 32:
            flags, count = struct.unpack_from("<II", header, 32)
            terms = [struct.unpack("<4Q4I", next(records)) for _ in range(count)]
            data = b"".join(
                chunk
                for *name, _, _, start, stop in terms
                for chunk in self.xorbs[_hex(name)][start:stop]
            )
            if flags & _HAS_VERIFICATION:
                for _ in range(count):
                    next(records)
            if flags & _HAS_SHA256:
                yield _hex(struct.unpack_from("<4Q", next(records))), data


def _hex(words):
    return "".join(f"{word:016x}" for word in words)


def _chunks(xorb):
    at = 0
    while at < len(xorb) and xorb[at] == 0:
        size = int.from_bytes(xorb[at + 1 : at + 4], "little")
        yield xorb[at + 8 : at + 8 + size]
        at += 8 + size
