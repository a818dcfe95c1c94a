"""Values that a class's source code derives from an attribute without reading it from the instance."""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any


def is_read_by_class(owner_type: type, name: str) -> bool:
    """Test whether a class-level assignment, as in `INERTIA = 2 * MASS`, uses `name`."""
    statements = (line for base in owner_type.__mro__ if name in vars(base) for line in _parse_body(base))
    values = [line.value for line in statements if isinstance(line, ast.Assign | ast.AnnAssign) and line.value]
    return any(isinstance(node, ast.Name) and node.id == name for value in values for node in ast.walk(value))


def find_derived_attribute(owner_type: type, name: str, keys: Sequence[object]) -> str | None:
    """Find a case of `self.mass = m` with `self.inertia = 2 * m` in a constructor of `owner_type`.

    Args:
        owner_type: The class that has the attribute.
        name: The attribute, `mass` in the example.
        keys: The keys or indices of the number, if the attribute is a container.

    Returns:
        The derived attribute, `self.inertia` in the example, or None.
    """
    subscripts = "".join(f"[{key!r}]" for key in keys)
    for base in owner_type.__mro__:
        assignments = dict(_list_attribute_assignments(_parse_body(vars(base).get("__init__"))))
        variable = assignments.pop(f"self.{name}", None)
        if not isinstance(variable, ast.Name):
            continue
        for target, value in assignments.items():
            operations = (node for node in ast.walk(value) if isinstance(node, ast.BinOp))
            operands = {ast.unparse(node) for operation in operations for node in ast.walk(operation)}
            if variable.id + subscripts in operands and not target.endswith("observation_space"):
                return target
    return None


def _list_attribute_assignments(body: Sequence[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                yield from ((ast.unparse(left), right) for left, right in pairs if isinstance(left, ast.Attribute))


def _parse_body(definition: Any) -> list[ast.stmt]:
    """Return the statements of a class or function; none if its source is unavailable."""
    with contextlib.suppress(OSError, TypeError, SyntaxError, IndexError):
        return getattr(ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0], "body", [])
    return []
