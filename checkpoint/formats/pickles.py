"""Read torch's pickles as plain data, and write them, without importing or calling anything.

The standard unpickler is unsafe even with an allow-list: a few crafted bytes make it allocate
gigabytes or overflow the C stack. Here a call is never made. It only becomes a `Record`.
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
        self.name = name
        self.args = args
        self.state = state


_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_SKIPPED_BYTES = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}
_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from

FastPath = Callable[[int, list[Any], list[Any]], int]
"""A function that is called after each object with the position, the stack and the memo.

It may read further objects faster than the opcode loop. It returns the new position.
"""

MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError, struct.error)
"""The exceptions that parsing raises when the bytes are damaged."""


def read_pickle(
    data: bytes, allowed: Container[str], where: str, fast_path: FastPath | None = None
) -> Any:
    """Return the value in a pickle, with a `Record` for each object.

    Args:
        data: The pickle.
        allowed: The classes and functions that it may name, as `module.attribute`.
        where: Its name in messages.
        fast_path: An optional faster reader for repetitive parts.
    """
    try:
        return interpret(data, allowed, where, [], fast_path)
    except MALFORMED:
        raise Refusal(
            "damaged_checkpoint",
            f"{where} is damaged, or is not what torch writes.",
            "Copy it again.",
        ) from None


def interpret(
    data: bytes,
    allowed: Container[str],
    where: str,
    memo: list[Any],
    fast_path: FastPath | None = None,
) -> Any:
    """Run a pickle's opcodes with this memo. Damaged bytes raise one of `MALFORMED`."""
    # For speed, this is one flat loop that tests the most common opcodes first.
    # MARK starts a new stack, and the opcode that consumes it returns to the outer stack.
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    position = 0
    containers = 0
    next_check = _CHECK_BYTES
    while True:
        code = data[position]
        position += 1
        if code == 0x6A:  # LONG_BINGET
            stack.append(memo[_U32(data, position)[0]])
            position += 4
        elif code == 0x68:  # BINGET
            stack.append(memo[data[position]])
            position += 1
        elif code == 0x4B:  # BININT1
            stack.append(data[position])
            position += 1
        elif code == 0x85:  # TUPLE1
            stack[-1] = (stack[-1],)
            containers += 1
        elif code == 0x28:  # MARK
            outer_stacks.append(stack)
            stack = []
            containers += 1
        elif code == 0x29:  # EMPTY_TUPLE
            stack.append(())
        elif code == 0x7D:  # EMPTY_DICT
            stack.append({})
            containers += 1
        elif code == 0x81 or code == 0x52:  # NEWOBJ, REDUCE
            args = stack.pop()
            name = stack[-1]
            if type(name) is not Name or type(args) is not tuple:
                raise TypeError
            if name == "torch.Size":
                stack[-1] = args[0]
            elif name == "collections.OrderedDict":
                stack[-1] = {}
            else:
                stack[-1] = Record(name, args)
        elif code == 0x75:  # SETITEMS
            items = iter(stack)
            stack = outer_stacks.pop()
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
            if fast_path:
                position = fast_path(position, stack, memo)
        elif code == 0x4D:  # BININT2
            stack.append(data[position] | data[position + 1] << 8)
            position += 2
        elif code == 0x86 or code == 0x87:  # TUPLE2, TUPLE3
            count = code - 0x84
            stack[-count:] = [tuple(stack[-count:])]
            containers += 1
        elif code == 0x4A:  # BININT
            stack.append(_I32(data, position)[0])
            position += 4
        elif code == 0x8C or code == 0x58:  # SHORT_BINUNICODE, BINUNICODE
            start = position + (1 if code == 0x8C else 4)
            position = start + (data[position] if code == 0x8C else _U32(data, position)[0])
            stack.append(data[start:position].decode())
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code == 0x71 or code == 0x72:  # BINPUT, LONG_BINPUT
            if (data[position] if code == 0x71 else _U32(data, position)[0]) != len(memo):
                raise ValueError
            memo.append(stack[-1])
            position += 1 if code == 0x71 else 4
        elif code == 0x5D:  # EMPTY_LIST
            stack.append([])
            containers += 1
        elif code == 0x74:  # TUPLE
            marked = stack
            stack = outer_stacks.pop()
            stack.append(tuple(marked))
        elif code == 0x65:  # APPENDS
            marked = stack
            stack = outer_stacks.pop()
            stack[-1].extend(marked)
        elif code == 0x61:  # APPEND
            stack[-2].append(stack.pop())
        elif code == 0x73:  # SETITEM
            value = stack.pop()
            key = stack.pop()
            if type(key) is tuple:
                raise TypeError
            stack[-1][key] = value
        elif code == 0x8A:  # LONG1
            start = position + 1
            position = start + data[position]
            stack.append(int.from_bytes(data[start:position], "little", signed=True))
        elif code == 0x47:  # BINFLOAT
            stack.append(struct.unpack_from(">d", data, position)[0])
            position += 8
        elif code == 0x93:  # STACK_GLOBAL
            stack[-2:] = [_allowed_name(stack[-2] + "." + stack[-1], allowed, where)]
        elif code == 0x63:  # GLOBAL
            module_end = data.index(b"\n", position)
            name_end = data.index(b"\n", module_end + 1)
            full_name = data[position:name_end].decode().replace("\n", ".")
            stack.append(_allowed_name(full_name, allowed, where))
            position = name_end + 1
        elif code == 0x51:  # BINPERSID
            stack[-1] = Record(_PERSISTENT_ID, stack[-1])
            containers += 1
        elif code in _SKIPPED_BYTES:
            position += _SKIPPED_BYTES[code]
        elif code == 0x2E:  # STOP
            return stack.pop()
        else:
            raise ValueError
        if data[position] == 0x94:  # MEMOIZE, which follows a third of all opcodes
            memo.append(stack[-1])
            position += 1
        if position > next_check:
            next_check = position + _CHECK_BYTES
            # Real files use over five bytes for each container. A memory bomb uses one or two.
            if max(len(stack), len(outer_stacks)) > _MAX_STACK or containers > position // 3 + 1000:
                raise Refusal(
                    "unsafe_pickle",
                    f"{where} has more nested objects than a real checkpoint.",
                    "Get a fresh copy.",
                )


def _allowed_name(name: str, allowed: Container[str], where: str) -> Name:
    if name not in allowed:
        raise Refusal(
            "unsafe_pickle",
            f"{where} names {shorten(name)}, which is not on the list of what a checkpoint may "
            "hold. Nothing was run.",
            "Get the checkpoint from a source that you trust.",
        )
    return Name(name)


def persistent(*key: Any) -> Record:
    """Return a reference to data that is stored outside the pickle."""
    return Record(_PERSISTENT_ID, key)


def write_pickle(value: Any) -> bytes:
    """Return a pickle that loads as this value, with a real object for each `Record`."""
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
    # Leave out the PROTO and STOP opcodes around a number, a bool or None.
    return pickle.dumps(value, protocol=2)[2:-1]
