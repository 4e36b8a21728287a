"""YAML parsing and formatting. The parser limits document size and disables surprising scalar conversions."""

import re
from typing import Any

import yaml

from reggaze.config.private_apis import StringKeyLoader
from reggaze.errors import InputError

MAX_NESTING_DEPTH = 20
MAX_VALUE_COUNT = 100_000
NESTING_DEPTH_MESSAGE = f"settings are nested more than {MAX_NESTING_DEPTH} levels deep."
YAML_TAG_PREFIX = "tag:yaml.org,2002:"


class _ConfigLoader(StringKeyLoader):
    """A loader that differs from PyYAML's YAML 1.1 in these scalars:

        scalar        this loader    YAML 1.1
        1e-5          float          string
        12:00:00      string         43200
        1:30.5        string         90.5
        010           string         8
        2024_01       string         202401
        2024-01-31    string         date

    A YAML 1.2 loader cannot replace this one. It does not keep 010, 2024_01 and 2024-01-31 as strings.
    It also reads `yes` and `off` as strings instead of booleans, which would change the config hashes that
    identify existing runs.
    """


def _construct_decimal_or_string(loader: _ConfigLoader, node: yaml.ScalarNode) -> int | str:
    is_decimal = re.fullmatch(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)", node.value)
    return int(node.value) if is_decimal else node.value


def _construct_float_or_string(loader: _ConfigLoader, node: yaml.ScalarNode) -> float | str:
    return node.value if ":" in node.value else loader.construct_yaml_float(node)


_ConfigLoader.add_constructor(YAML_TAG_PREFIX + "int", _construct_decimal_or_string)
_ConfigLoader.add_constructor(YAML_TAG_PREFIX + "float", _construct_float_or_string)
_ConfigLoader.add_constructor(YAML_TAG_PREFIX + "timestamp", lambda _, node: node.value)
_ConfigLoader.add_implicit_resolver(
    YAML_TAG_PREFIX + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _validate_document(root: yaml.Node) -> None:
    """Reject duplicate keys, non-scalar keys and documents that exceed the size limits.

    Each use of a YAML alias is counted, because `merge_configs` copies aliased mappings, and a few nested
    aliases can expand to billions of values.
    """
    queue: list[tuple[yaml.Node, str, int]] = [(root, "", 0)]
    leaf_paths: set[str] = set()
    for node_index, (node, path, depth) in enumerate(queue):
        if depth > MAX_NESTING_DEPTH:
            raise InputError(NESTING_DEPTH_MESSAGE)
        if len(queue) > MAX_VALUE_COUNT:
            raise InputError(
                f"there are more than {MAX_VALUE_COUNT:,} values, counting each use of an alias."
            )
        if isinstance(node, yaml.SequenceNode):
            queue += [(item, f"{node_index}[{index}]", depth + 1) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            keys: set[str] = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(
                        problem="a key must be a scalar. Quote any string that contains brackets or braces",
                        problem_mark=key.start_mark,
                    )
                # PyYAML would silently keep the last value of a duplicate key. `key_path` also detects that
                # `a.b: 1` and `a: {b: 2}` set the same key.
                key_path = f"{path}.{key.value}"
                if key.value in keys or key_path in leaf_paths:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' is set twice", problem_mark=key.start_mark
                    )
                keys.add(key.value)
                if not isinstance(value, yaml.MappingNode):
                    leaf_paths.add(key_path)
                queue.append((value, key_path, depth + 1 + key.value.count(".")))


def parse_yaml(text: str) -> Any:
    """Parse one YAML document. Raise InputError if it is invalid or exceeds the size limits."""
    try:
        if (root := yaml.compose(text, _ConfigLoader)) is None:
            return None
        _validate_document(root)
        return _ConfigLoader.construct_value(root)
    except RecursionError:
        raise InputError(NESTING_DEPTH_MESSAGE) from None
    except yaml.MarkedYAMLError as error:
        location = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = (
            " The text contains no-break spaces (U+00A0). Replace them with spaces." if "\xa0" in text else ""
        )
        raise InputError(f"{location}not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}.") from None


def format_yaml(value: object) -> str:
    """Serialize `value` as block-style YAML, keeping the order of mapping keys."""
    return yaml.safe_dump(value, sort_keys=False)
