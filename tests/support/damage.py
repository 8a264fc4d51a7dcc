"""Spoils bytes, for the fuzz tests."""

_TELLING = b"\x00\x01\x7f\x80\x90\x9f\xc0\xc6\xcb\xcf\xd3\xdb\xdd\xdf\xff"  # to MessagePack


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, length = chance.randrange(len(data) or 1), chance.choice([1, 1, 2, 9, 200])
        data[at : at + chance.choice([0, length, length])] = chance.choice(
            [
                b"",
                chance.randbytes(length),
                bytes(chance.choices(_TELLING, k=length)),
                data[chance.randrange(len(data) or 1) :][:length],
            ]
        )
    return bytes(data)
