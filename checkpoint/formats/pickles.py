"""Read torch's pickles as plain data, and write them, without importing or calling anything.

The standard unpickler is not enough even with an allow-list: a few crafted bytes make it
allocate gigabytes or overflow the C stack. Here a call becomes an inert `Record`.
"""

import pickle
import struct
from collections.abc import Callable, Container
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten

_MAX_STACK = 100_000
_CHECK_BYTES = 4096
_PERSISTENT_ID = "persistent id"


class Name(str):
    """A global that the pickle names, as `module.attribute`."""

    __slots__ = ()


class Record:
    """The object that `name(*args)` would have made, and the state it would have been given."""

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str, args: tuple | None = None, state: Any = None) -> None:
        self.name, self.args, self.state = name, args, state


_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_SKIPPED = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}
_U32, _I32 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from


Shortcut = Callable[[int, list[Any], list[Any]], int]
"""Takes the position past an object, the stack and the memo. It may read on, and says how far."""

MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError, struct.error)
"""What walking a structure raises when its bytes are not what they should be."""


def read_pickle(
    data: bytes, allowed: Container[str], where: str, shortcut: Shortcut | None = None
) -> Any:
    try:
        return interpret(data, allowed, where, [], shortcut)
    except MALFORMED:
        raise Refusal(
            "damaged_checkpoint", f"{where} is damaged, or is not what torch writes. Copy it again."
        ) from None


def interpret(
    data: bytes,
    allowed: Container[str],
    where: str,
    memo: list[Any],
    shortcut: Shortcut | None = None,
) -> Any:
    # One flat loop with the commonest opcodes first.
    # MARK starts a fresh stack, and the opcode that closes it goes back to the one beneath.
    stack: list[Any] = []
    beneath: list[list[Any]] = []
    at = containers = 0
    next_check = _CHECK_BYTES
    while True:
        code = data[at]
        at += 1
        if code == 0x6A:  # LONG_BINGET
            stack.append(memo[_U32(data, at)[0]])
            at += 4
        elif code == 0x68:  # BINGET
            stack.append(memo[data[at]])
            at += 1
        elif code == 0x4B:  # BININT1
            stack.append(data[at])
            at += 1
        elif code == 0x85:  # TUPLE1
            stack[-1] = (stack[-1],)
            containers += 1
        elif code == 0x28:  # MARK
            beneath.append(stack)
            stack = []
            containers += 1
        elif code == 0x29:  # EMPTY_TUPLE
            stack.append(())
        elif code == 0x7D:  # EMPTY_DICT
            stack.append({})
            containers += 1
        elif code == 0x81 or code == 0x52:  # NEWOBJ, REDUCE
            args, name = stack.pop(), stack[-1]
            if type(name) is not Name or type(args) is not tuple:
                raise TypeError
            if name == "torch.Size":
                stack[-1] = args[0]
            else:
                stack[-1] = {} if name == "collections.OrderedDict" else Record(name, args)
        elif code == 0x75:  # SETITEMS
            items, stack = iter(stack), beneath.pop()
            target = stack[-1]
            for key in items:
                # Hashing a nested tuple recurses without bound.
                if type(key) is tuple:
                    raise TypeError
                target[key] = next(items, None)
        elif code == 0x62:  # BUILD
            state = stack.pop()
            if type(stack[-1]) is not dict:
                stack[-1].state = state
            at = shortcut(at, stack, memo) if shortcut else at
        elif code == 0x4D:  # BININT2
            stack.append(data[at] | data[at + 1] << 8)
            at += 2
        elif code == 0x86 or code == 0x87:  # TUPLE2, TUPLE3
            count = code - 0x84
            stack[-count:] = [tuple(stack[-count:])]
            containers += 1
        elif code == 0x4A:  # BININT
            stack.append(_I32(data, at)[0])
            at += 4
        elif code == 0x8C or code == 0x58:  # SHORT_BINUNICODE, BINUNICODE
            start = at + (1 if code == 0x8C else 4)
            at = start + (data[at] if code == 0x8C else _U32(data, at)[0])
            stack.append(data[start:at].decode())
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code == 0x71 or code == 0x72:  # BINPUT, LONG_BINPUT
            if (data[at] if code == 0x71 else _U32(data, at)[0]) != len(memo):
                raise ValueError
            memo.append(stack[-1])
            at += 1 if code == 0x71 else 4
        elif code == 0x5D:  # EMPTY_LIST
            stack.append([])
            containers += 1
        elif code == 0x74:  # TUPLE
            marked, stack = stack, beneath.pop()
            stack.append(tuple(marked))
        elif code == 0x65:  # APPENDS
            marked, stack = stack, beneath.pop()
            stack[-1].extend(marked)
        elif code == 0x61:  # APPEND
            stack[-2].append(stack.pop())
        elif code == 0x73:  # SETITEM
            value, key = stack.pop(), stack.pop()
            if type(key) is tuple:
                raise TypeError
            stack[-1][key] = value
        elif code == 0x8A:  # LONG1
            start, at = at + 1, at + 1 + data[at]
            stack.append(int.from_bytes(data[start:at], "little", signed=True))
        elif code == 0x47:  # BINFLOAT
            stack.append(struct.unpack_from(">d", data, at)[0])
            at += 8
        elif code == 0x93:  # STACK_GLOBAL
            stack[-2:] = [_allowed_name(stack[-2] + "." + stack[-1], allowed, where)]
        elif code == 0x63:  # GLOBAL
            start, at = at, data.index(b"\n", data.index(b"\n", at) + 1) + 1
            stack.append(
                _allowed_name(data[start : at - 1].decode().replace("\n", "."), allowed, where)
            )
        elif code == 0x51:  # BINPERSID
            stack[-1] = Record(_PERSISTENT_ID, stack[-1])
            containers += 1
        elif code in _SKIPPED:
            at += _SKIPPED[code]
        elif code == 0x2E:  # STOP
            return stack.pop()
        else:
            raise ValueError
        if data[at] == 0x94:  # MEMOIZE, which follows a third of all the others
            memo.append(stack[-1])
            at += 1
        if at > next_check:
            next_check = at + _CHECK_BYTES
            # Real files spend over five bytes on each container; a bomb spends one or two.
            if max(len(stack), len(beneath)) > _MAX_STACK or containers > at // 3 + 1000:
                raise Refusal(
                    "unsafe_pickle",
                    f"{where} is nested beyond any real checkpoint. Get a fresh copy.",
                )


def _allowed_name(name: str, allowed: Container[str], where: str) -> Name:
    if name not in allowed:
        raise Refusal(
            "unsafe_pickle",
            f"{where} names {shorten(name)}, which is not on the list of what a checkpoint may "
            "hold. Nothing was run. Get the checkpoint from a source that you trust.",
        )
    return Name(name)


def persistent(*key: Any) -> Record:
    """A reference to data outside the pickle."""
    return Record(_PERSISTENT_ID, key)


def write_pickle(value: Any) -> bytes:
    """The pickle that torch would write for the objects which the records stand for."""
    return pickle.PROTO + b"\x02" + _opcodes(value) + pickle.STOP


def _opcodes(value: Any) -> bytes:
    if isinstance(value, Name):
        module, _, attribute = value.rpartition(".")
        return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
    if isinstance(value, Record):
        if value.name == _PERSISTENT_ID:
            return _opcodes(value.args) + pickle.BINPERSID
        name = _opcodes(Name(value.name))
        if value.args is not None:
            return name + _opcodes(value.args) + pickle.REDUCE
        return name + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _opcodes(value.state) + pickle.BUILD
    if isinstance(value, dict):
        items = b"".join(_opcodes(key) + _opcodes(item) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, list):
        return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(_opcodes, value)) + pickle.APPENDS
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_opcodes, value)) + pickle.TUPLE
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.dumps(value, protocol=2)[2:-1]
