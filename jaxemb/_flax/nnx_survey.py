"""Finds the variables of NNX objects that have been seen before, several times faster than NNX's own walk."""

from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxemb import _graph

_REMEMBERED = 64


class Survey(NamedTuple):
    """Equal outlines stand for equal graph definitions, and list their variables in the same order."""

    outline: tuple[Any, ...]
    nodes: list[Any]  # Every module and variable, once.

    def unchanged_in(self, later: "Survey | None") -> bool:
        return (
            later is not None
            and list(map(id, self.nodes)) == list(map(id, later.nodes))
            and self.outline == later.outline
        )


def survey(roots: list[Any]) -> Survey | None:
    """`None` if the objects hold arrays other than as the plain values of variables."""
    outline: list[Any] = []
    nodes: list[Any] = []
    numbers: dict[int, int] = {}
    pending = list(roots)
    for x in pending:
        if not _graph.is_node(x):
            if type(x).__hash__ is None:
                return None
            outline.append((type(x), x))
            continue
        outline.append(numbers.setdefault(id(x), len(nodes)))
        if outline[-1] < len(nodes):
            continue
        nodes.append(x)
        if issubclass(type(x), nnx.Variable):
            outline.append((type(x), type(x.get_raw_value()), *x.get_metadata().items()))
        elif _graph.is_module(x):
            try:
                attributes, treedef = jax.tree.flatten(vars(x), _graph.is_node)
            except (TypeError, ValueError):
                # NNX does not look inside what is static, so it need not flatten.
                return None
            outline.append((type(x), treedef))
            pending += attributes
        else:
            return None
    return Survey(tuple(outline), nodes)


class Definition:
    """A graph definition that is hashed once."""

    def __init__(self, graphdef: Any) -> None:
        self.graphdef, self._hash = graphdef, hash(graphdef)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Definition) and self.graphdef == other.graphdef


class Known(NamedTuple):
    definition: Definition
    variables: list[Any]  # In the order in which NNX lists their values.


class Memory:
    """What NNX made of the latest outlines. It keeps no variable alive."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Definition, list[int]] | None] = {}

    def find(self, roots: list[Any]) -> Known | None:
        if (found := survey(roots)) is None:
            return None
        try:
            known = self._known[found.outline]
        except TypeError:  # Some metadata is unhashable.
            return None
        except KeyError:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            known = self._known[found.outline] = _ask_nnx(roots, found)
        return known and Known(known[0], [found.nodes[number] for number in known[1]])


def _ask_nnx(roots: list[Any], found: Survey) -> tuple[Definition, list[int]] | None:
    with nnx.split_context() as context:
        graphdef, state = context.flatten(roots, with_paths=True)
    numbers = {id(node): number for number, node in enumerate(found.nodes)}
    if all(id(leaf) in numbers and not isinstance(leaf.get_raw_value(), jax.Ref) for leaf in state.leaves):
        return Definition(graphdef), [numbers[id(leaf)] for leaf in state.leaves]
    return None
