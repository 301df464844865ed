"""Read torch's pickles as plain data, and write them, without importing or calling anything.

The standard unpickler is not enough even with an allow-list: a few crafted bytes make it
allocate gigabytes or overflow the C stack. Here a call becomes an inert `Record`.
"""

import pickle
import struct
from collections.abc import Container
from typing import Any

from .errors import Refusal, brief

_MAX_STACK = 100_000
_PERSISTENT_ID = "persistent id"


class Name(str):
    """A global that the pickle names, as `module.attribute`."""

    __slots__ = ()


class Record:
    """The object that `name(*args)` would have made, and the state it would have been given."""

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str, args: tuple | None = None, state: Any = None) -> None:
        self.name, self.args, self.state = name, args, state


_INTEGERS = {pickle.BININT2[0]: struct.Struct("<H"), pickle.BININT[0]: struct.Struct("<i")}
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_SKIPPED = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}
_TUPLES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_U32 = struct.Struct("<I").unpack_from


def read_pickle(data: bytes, allowed: Container[str], where: str) -> Any:
    try:
        return _interpret(data, allowed, where)
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, struct.error):
        raise Refusal(f"{where} is damaged, or is not what torch writes. Copy it again.") from None


def _interpret(data: bytes, allowed: Container[str], where: str) -> Any:
    # One flat loop with the commonest opcodes first: a large run's index has tens of millions.
    stack: list[Any] = []
    push, pop = stack.append, stack.pop
    marks: list[int] = []
    memo: list[Any] = []
    at = containers = next_check = 0

    def global_named(module: str, attribute: str) -> Name:
        name = module + "." + attribute
        if name not in allowed:
            raise Refusal(
                f"{where} names {brief(name)}, which is not on the list of what a checkpoint may "
                "hold. Nothing was run. Get the checkpoint from a source that you trust."
            )
        return Name(name)

    def since_mark() -> list[Any]:
        start = marks.pop()
        items = stack[start:]
        del stack[start:]
        return items

    while True:
        code = data[at]
        at += 1
        if code == 0x94:  # MEMOIZE
            memo.append(stack[-1])
        elif code == 0x68:  # BINGET
            push(memo[data[at]])
            at += 1
        elif code == 0x6A:  # LONG_BINGET
            push(memo[_U32(data, at)[0]])
            at += 4
        elif code == 0x4B:  # BININT1
            push(data[at])
            at += 1
        elif code in _TUPLES:
            count = _TUPLES[code]
            stack[-count:] = [tuple(stack[-count:])]
            containers += 1
        elif code in (0x7D, 0x5D, 0x28):  # EMPTY_DICT, EMPTY_LIST, MARK
            if code == 0x28:
                marks.append(len(stack))
            else:
                push({} if code == 0x7D else [])
            containers += 1
        elif code == 0x29:  # EMPTY_TUPLE
            push(())
        elif code in (0x81, 0x52):  # NEWOBJ, REDUCE
            args, name = pop(), pop()
            if type(name) is not Name or type(args) is not tuple:
                raise TypeError
            if name == "torch.Size":
                push(args[0])
            else:
                push({} if name == "collections.OrderedDict" else Record(name, args))
        elif code in (0x75, 0x73):  # SETITEMS, SETITEM
            items = since_mark() if code == 0x75 else [pop(), pop()][::-1]
            keys = items[::2]
            # Hashing a nested tuple recurses without bound.
            if tuple in map(type, keys):
                raise TypeError
            stack[-1].update(zip(keys, items[1::2], strict=True))
        elif code == 0x62:  # BUILD
            state = pop()
            if type(stack[-1]) is not dict:
                stack[-1].state = state
        elif code in _INTEGERS:
            push(_INTEGERS[code].unpack_from(data, at)[0])
            at += _INTEGERS[code].size
        elif code in (0x8C, 0x58):  # SHORT_BINUNICODE, BINUNICODE
            start = at + (1 if code == 0x8C else 4)
            at = start + (data[at] if code == 0x8C else _U32(data, at)[0])
            push(data[start:at].decode())
        elif code in _CONSTANTS:
            push(_CONSTANTS[code])
        elif code in (0x71, 0x72):  # BINPUT, LONG_BINPUT
            if (data[at] if code == 0x71 else _U32(data, at)[0]) != len(memo):
                raise ValueError
            memo.append(stack[-1])
            at += 1 if code == 0x71 else 4
        elif code == 0x74:  # TUPLE
            push(tuple(since_mark()))
        elif code in (0x65, 0x61):  # APPENDS, APPEND
            items = since_mark() if code == 0x65 else [pop()]
            stack[-1].extend(items)
        elif code == 0x8A:  # LONG1
            start, at = at + 1, at + 1 + data[at]
            push(int.from_bytes(data[start:at], "little", signed=True))
        elif code == 0x47:  # BINFLOAT
            push(struct.unpack_from(">d", data, at)[0])
            at += 8
        elif code == 0x93:  # STACK_GLOBAL
            attribute = pop()
            push(global_named(pop(), attribute))
        elif code == 0x63:  # GLOBAL
            end = data.index(b"\n", data.index(b"\n", at) + 1)
            push(global_named(*data[at:end].decode().split("\n")))
            at = end + 1
        elif code == 0x51:  # BINPERSID
            push(Record(_PERSISTENT_ID, pop()))
            containers += 1
        elif code in _SKIPPED:
            at += _SKIPPED[code]
        elif code == 0x2E:  # STOP
            return pop()
        else:
            raise ValueError
        # Real files spend over five bytes on each container; a bomb spends one or two.
        if at > next_check:
            next_check = at + 4096
            if len(stack) > _MAX_STACK or containers > at // 3 + 1000:
                raise Refusal(f"{where} is nested beyond any real checkpoint. Get a fresh copy.")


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
