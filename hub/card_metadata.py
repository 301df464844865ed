"""Edit the YAML metadata at the top of a model card, and keep every other character as it is.

Loading and dumping it would lose comments and change values: `no` becomes `false`, and `1.10`
becomes `1.1`. So the parser only locates the values, and the edits are made in the text.
"""

import copy
import math
import re
from typing import Any, NamedTuple

import yaml

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, shorten

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 20_000

_FRONT_MATTER = re.compile(r"\s*---[ \t]*([\r\n].*?)(?<=[\r\n])---[ \t]*(?![^\r\n])", re.DOTALL)
_NEWLINE = re.compile(r"\r\n|\r|\n")
_LIST_DASH = re.compile(r"(?<=[\r\n]) *-")
_NULL_TAG = "tag:yaml.org,2002:null"

Value = str | list[str]


class _Edit(NamedTuple):
    """Replace the metadata's characters from `start` to `end` with `text`."""

    start: int
    end: int
    text: str


class _TooManyValuesError(Exception):
    """The metadata has more than `MAX_VALUES` values."""


class _Loader(yaml.SafeLoader):
    """Limits the number of values, and gives each alias a node that has the alias's position."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.aliases: list[tuple[yaml.Node, yaml.Node]] = []
        """Each alias, with the node that it refers to."""
        self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        count_before = self._count
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            # An alias counts as all that it repeats. Inside its own anchor, it repeats for ever.
            self._count += self._sizes.get(node, MAX_VALUES + 1)
            target = node
            node = copy.copy(target)
            node.start_mark = event.start_mark
            node.end_mark = event.end_mark
            self.aliases.append((node, target))
        else:
            # A long text counts as several values, so that aliases cannot multiply it either.
            self._count += 1 + len(node.value) // 100
            self._sizes[node] = self._count - count_before
        if self._count > MAX_VALUES:
            raise _TooManyValuesError
        return node


class CardMetadata:
    """The metadata of one card. `name` is what messages call the card."""

    def __init__(self, card: str, name: str) -> None:
        self._name = name
        self._newline = newline_of(card)
        # The card is split into the metadata's text, and what comes before and after that.
        found = _FRONT_MATTER.match(card)
        if found:
            self._before = card[: found.start(1)]
            self._text = found[1]
            self._after = card[found.end(1) :]
        else:
            self._before = "---"
            self._text = self._newline
            self._after = "---" + self._newline * 2 + card
        self._card = card
        self._edits: list[_Edit] = []
        self._changed_spans: list[range] = []
        self._added: dict[str, Value] = {}

        if len(self._text) > MAX_CHARACTERS:
            raise FatalError("too_large", f"{name} has more than 1 MiB of metadata.", "Shorten it.")
        try:
            self._parse()
        except _TooManyValuesError:
            raise FatalError(
                "too_large",
                f"{name} has more than {MAX_VALUES:,} values in its metadata, counting those that "
                "aliases repeat.",
                "Shorten it.",
            ) from None
        except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
            raise FatalError(
                "invalid_card",
                f"{name} has metadata that is not YAML ({shorten(error)}).",
                "Fix it.",
            ) from None

    def _parse(self) -> None:
        loader = _Loader(self._text)
        root = loader.get_single_node()
        if root is None:
            end = loader.get_mark()
            root = yaml.MappingNode("", [], end, end)
        if not isinstance(root, yaml.MappingNode):
            raise FatalError(
                "invalid_card",
                f"{self._name} has metadata without keys.",
                "Write it like `license: mit`.",
            )
        self._root = root
        self._aliases = loader.aliases
        self._entries = {str(_as_written(key)): (key, value) for key, value in root.value}

        # The keys that `<<` merges in have values, but no entry of their own to edit.
        merged = yaml.MappingNode(root.tag, list(root.value))
        loader.flatten_mapping(merged)
        self._nodes = {str(_as_written(key)): value for key, value in merged.value}
        self.values: dict[str, Any] = {key: _as_written(node) for key, node in self._nodes.items()}
        """Every scalar is a string, as the card spells it."""

    def set(self, key: str, value: Value) -> None:
        """Give a key this value. Each key can be changed once."""
        if self.values.get(key) == value:
            return
        self.values[key] = value
        if key in self._entries:
            self._replace(key, _flow(value))
        else:
            self._added[key] = value

    def extend(self, key: str, items: list[str]) -> None:
        """Add the items that a key's list lacks. A single value becomes a list."""
        node = self._nodes.get(key)
        if node is None or node.tag == _NULL_TAG:
            self.set(key, items)
            return
        present = self.values[key] if isinstance(node, yaml.SequenceNode) else [self.values[key]]
        missing = [item for item in items if item not in present]
        if not missing:
            return
        if key not in self._entries:
            self.set(key, [*map(str, present), *missing])
            return
        self.values[key] = present + missing
        texts = [_flow(item) for item in missing]
        if isinstance(node, yaml.SequenceNode) and not self._is_alias(node):
            self._append_to_list(node, texts)
            self._changed_spans.append(range(node.start_mark.index, node.start_mark.index + 1))
        else:
            old_nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
            old_texts = [_node_as_flow(old_node) for old_node in old_nodes]
            self._replace(key, "[" + ", ".join(old_texts + texts) + "]")

    def edited_card(self) -> str:
        """Return the card with the changes that `set` and `extend` asked for."""
        if not self._edits and not self._added:
            return self._card
        edits = [*self._edits, *self._expanded_aliases(), *self._added_entries()]
        pieces = [self._before]
        position = 0
        for edit in sorted(edits, key=lambda edit: edit.start):
            pieces.append(self._text[position : edit.start])
            pieces.append(_NEWLINE.sub(self._newline, edit.text))
            position = edit.end
        card = "".join([*pieces, self._text[position:], self._after])

        # YAML has rare forms, such as `? key`, in which these edits would mean something else.
        try:
            is_right = CardMetadata(card, self._name).values == self.values
        except FatalError:
            is_right = False
        if not is_right:
            raise FatalError(
                "uneditable_card",
                f"{self._name} has metadata in a form that cannot be edited safely.",
                "Write each key on a line of its own, like `license: mit`.",
            )
        return card

    def _replace(self, key: str, text: str) -> None:
        key_node, node = self._entries[key]
        start = node.start_mark.index
        end = self._end_of(node)
        # For a list below its key, or an empty value, the new value goes right after the key.
        if node.start_mark.line != key_node.end_mark.line or start == end:
            start = key_node.end_mark.index
            text = f": {text}"
        self._edits.append(_Edit(start, end, text))
        self._changed_spans.append(range(start, end))

    def _append_to_list(self, node: yaml.SequenceNode, texts: list[str]) -> None:
        if node.flow_style:
            self._edits.append(self._appended_in_brackets(node, texts))
            return
        line_start = node.start_mark.index - node.start_mark.column
        dash = _LIST_DASH.search(self._text, line_start)
        indent = " " * dash[0].index("-") if dash else ""
        # After the whole line, so that a comment stays with its item.
        line_end = _NEWLINE.search(self._text, self._end_of(node))
        position = line_end.end() if line_end else len(self._text)
        self._edits.append(
            _Edit(position, position, "".join(f"{indent}- {text}\n" for text in texts))
        )

    def _appended_in_brackets(self, node: yaml.CollectionNode, texts: list[str]) -> _Edit:
        """Return the edit that adds items to a list in `[]` or a mapping in `{}`."""
        if node.value:
            position = self._end_of(_last_child(node))
            return _Edit(position, position, ", " + ", ".join(texts))
        position = node.end_mark.index - 1
        return _Edit(position, position, ", ".join(texts))

    def _added_entries(self) -> list[_Edit]:
        """Return the edits that add the new keys, after the card's own."""
        if not self._added:
            return []
        if self._root.flow_style:
            texts = [f"{_flow(key)}: {_flow(value)}" for key, value in self._added.items()]
            return [self._appended_in_brackets(self._root, texts)]
        lines = []
        for key, value in self._added.items():
            if isinstance(value, list):
                lines.append(f"{_flow(key)}:")
                lines += [f"- {_flow(item)}" for item in value]
            else:
                lines.append(f"{_flow(key)}: {_flow(value)}")
        indent = " " * self._root.value[0][0].start_mark.column if self._root.value else ""
        position = self._root.end_mark.index
        return [_Edit(position, position, "".join(f"{indent}{line}\n" for line in lines))]

    def _expanded_aliases(self) -> list[_Edit]:
        """Write out the aliases of each value that changes, so that other keys keep the old one."""
        edits = []
        for alias, target in self._aliases:
            start = alias.start_mark.index
            target_changes = any(target.start_mark.index in span for span in self._changed_spans)
            is_replaced = any(start in span for span in self._changed_spans)
            if target_changes and not is_replaced:
                edits.append(_Edit(start, alias.end_mark.index, _node_as_flow(target)))
        return edits

    def _is_alias(self, node: yaml.Node) -> bool:
        return self._text.startswith("*", node.start_mark.index)

    def _end_of(self, node: yaml.Node) -> int:
        """Return where a value ends. PyYAML includes the comments and blank lines after a block."""
        if isinstance(node, yaml.CollectionNode) and not (node.flow_style or self._is_alias(node)):
            return self._end_of(_last_child(node))
        start = node.start_mark.index
        return start + len(self._text[start : node.end_mark.index].rstrip(" \t\r\n"))


def decode_card(data: bytes, name: str) -> str:
    """Return a card's text with its own line endings, and without a byte order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal("invalid_text", f"{name} is not UTF-8 text.", "Save it as UTF-8.") from None


def newline_of(card: str) -> str:
    """Return the line ending that a card uses."""
    found = _NEWLINE.search(card)
    return found[0] if found else "\n"


def _last_child(node: yaml.CollectionNode) -> yaml.Node:
    last: yaml.Node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return last


def _as_written(node: yaml.Node) -> Any:
    """Return a node's value, with every scalar as the string that the card has."""
    if isinstance(node, yaml.MappingNode):
        return [(_as_written(key), _as_written(value)) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item) for item in node.value]
    return node.value


def _flow(value: Value) -> str:
    """Return a value on one line, quoted wherever YAML could read it as another type."""
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if re.fullmatch(r"[A-Za-z][\w./-]*", value, re.ASCII) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip()


def _node_as_flow(node: yaml.Node) -> str:
    """Return a parsed value on one line."""
    # PyYAML uses its one-line flow style for everything inside brackets.
    in_brackets = yaml.SequenceNode("tag:yaml.org,2002:seq", [node], flow_style=True)
    text: str = yaml.serialize(in_brackets, allow_unicode=True, width=math.inf)
    return text.rstrip()[1:-1]
