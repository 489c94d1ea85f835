"""A `jit` for NNX that updates tables in place."""

import collections
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxemb import _graph
from jaxemb._flax.nnx_survey import Definition, Memory, survey

Arguments = frozenset[int | str]  # By position and by name.


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    **options: Any,
) -> Any:
    """`nnx.jit` that donates the variables which `fun` replaces, and copies none that it only reads.

    A training step therefore updates its tables in place, and an evaluation deletes nothing from under
    another reference. `donate_argnums` and `donate_argnames` matter only for what is not in an NNX object.
    Other options go to `jax.jit`, but shardings follow the arguments'.

    >>> layer = jaxemb.nnx.HashEmbed(100, 4, optimizer=None, rngs=nnx.Rngs(0))
    >>> @jit
    ... def assign(layer, keys, rows):
    ...     layer.table = jaxemb.insert(layer.table, keys, rows)
    >>> assign(layer, jaxemb.keys([7]), jnp.ones((1, 4)))
    >>> jaxemb.stats(layer.table).size
    1
    """
    if options.keys() & {"in_shardings", "out_shardings"}:
        raise TypeError("jaxemb.nnx.jit takes no shardings. Place the arguments with jax.device_put instead.")

    def decorate(fun: Callable[..., Any]) -> _Jitted:
        static = _arguments(fun, static_argnums, static_argnames)
        return _Jitted(fun, static, _arguments(fun, donate_argnums, donate_argnames), options)

    return decorate if fun is None else decorate(fun)


def _arguments(
    fun: Callable[..., Any], numbers: int | Sequence[int], names: str | Iterable[str]
) -> Arguments:
    given: set[Any] = {
        *([numbers] if isinstance(numbers, int) else numbers),
        *([names] if isinstance(names, str) else names),
    }
    parameters = list(inspect.signature(fun).parameters) if given else []
    for number, name in enumerate(parameters):
        if given & {number, number - len(parameters), name}:
            given |= {number, name}
    return frozenset(given)


class _Structure(NamedTuple):
    """All but the arrays of a pytree with NNX objects in it."""

    tree: Any  # A treedef in which those objects are leaves.
    is_node: tuple[bool, ...]
    definition: Definition
    arrays: Any  # The treedef of (the other leaves, the objects' variables).

    def joined(self, others: Iterable[Any], nodes: Iterable[Any]) -> Any:
        sources = (iter(others), iter(nodes))
        return self.tree.unflatten(next(sources[is_node]) for is_node in self.is_node)


def _flatten(tree: Any, tag: Any, memory: Memory | None = None) -> tuple[list[Any], _Structure, Any]:
    """Also returns the variables if `memory` finds them. NNX has then not been told of the objects."""
    leaves, treedef = jax.tree.flatten(tree, _graph.is_node)
    is_node = tuple(map(_graph.is_node, leaves))
    nodes = list(itertools.compress(leaves, is_node))
    if known := memory and memory.find(nodes):
        definition, values = known.definition, [variable.get_raw_value() for variable in known.variables]
    else:
        with nnx.split_context(tag) as context:
            graphdef, values = context.flatten(nodes, with_paths=False)
        definition = Definition(graphdef)
    arrays, layout = jax.tree.flatten(([x for x in leaves if not _graph.is_node(x)], values))
    return arrays, _Structure(treedef, is_node, definition, layout), known and known.variables


def _unflatten(arrays: Iterable[Any], structure: _Structure, tag: Any, *, inner: bool | None) -> Any:
    others, values = structure.arrays.unflatten(arrays)
    with nnx.merge_context(tag, inner) as context:
        return structure.joined(others, context.unflatten(structure.definition.graphdef, values))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Outcome:
    """The arguments' NNX objects after a call, and its result."""

    made: list[Any]
    # For each array its place in `[*inputs, *made]`: an input that comes out as it went in is not returned.
    places: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    structure: _Structure = dataclasses.field(metadata={"static": True})
    # Whether nothing but the values of variables has changed, and the result holds no NNX object.
    only_values: bool = dataclasses.field(metadata={"static": True})


class _Program:
    """`fun` for one structure of arguments."""

    def __init__(self, jitted: "_Jitted", static: Any, structure: _Structure, arrays: list[Any]) -> None:
        @jax.jit(inline=True)
        def traced(arrays: list[Any]) -> _Outcome:
            with nnx.update_context(jitted):
                # A copy stands in for the caller's objects, which NNX may not have been told of.
                _flatten(_unflatten(arrays, structure, None, inner=None), jitted)
                dynamic = _unflatten(arrays, structure, jitted, inner=True)
                nodes, _ = _graph.extract(dynamic, _graph.is_node)
                before = survey(nodes)
                given = dict(enumerate(dynamic[0])) | dynamic[1] | dict(static)
                args = [given.pop(i) for i in range(len(dynamic[0]))]
                result = jitted.__wrapped__(*args, **given)
                outputs, after, _ = _flatten((result, nodes), jitted)
            unchanged = before is not None and before.unchanged_in(survey(nodes))
            places = {id(array): place for place, array in enumerate(arrays)}
            made = [array for array in outputs if id(array) not in places]
            new_places = iter(range(len(arrays), len(arrays) + len(made)))
            return _Outcome(
                made,
                tuple(places[id(x)] if id(x) in places else next(new_places) for x in outputs),
                after,
                unchanged and sum(after.is_node) == len(nodes),
            )

        outcome = traced.eval_shape(arrays)  # Cached, so that `fun` is traced once.
        self.donated = _donations(arrays, outcome, structure, jitted.donating)

        def run(donated: list[Any], kept: list[Any]) -> _Outcome:
            sources = (iter(kept), iter(donated))
            arrays = [next(sources[is_donated]) for is_donated in self.donated]
            outcome = traced(arrays)
            # With variables of other shapes `fun` may keep what it replaced before, and that must come back.
            made, places = list(outcome.made), list(outcome.places)
            for i, place in enumerate(places):
                if place < len(arrays) and self.donated[place]:
                    places[i] = len(arrays) + len(made)
                    made.append(arrays[place])
            return dataclasses.replace(outcome, made=made, places=tuple(places))

        run.__name__ = getattr(jitted, "__name__", "run")
        self.run = jax.jit(run, donate_argnums=0, **jitted.options)

    def split(self, arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        kept: list[Any] = []
        donated: list[Any] = []
        for array, is_donated in zip(arrays, self.donated, strict=True):
            (donated if is_donated else kept).append(array)
        if len(set(map(id, arrays))) < len(arrays):  # An array in two places cannot be donated.
            uses = collections.Counter(map(id, arrays))
            donated = [jnp.copy(array) if uses[id(array)] > 1 else array for array in donated]
        return donated, kept


def _donations(
    arrays: list[Any], outcome: _Outcome, structure: _Structure, donating: Arguments
) -> list[bool]:
    """Which inputs the call does away with, and has a result of the same type for."""
    args, kwargs = structure.tree.unflatten(structure.is_node)
    allowed = [
        key in donating
        for key, argument in [*enumerate(args), *sorted(kwargs.items())]
        for is_node in jax.tree.leaves(argument)
        if not is_node
    ]
    allowed += [True] * (len(arrays) - len(allowed))
    wanted = collections.Counter((array.shape, array.dtype) for array in outcome.made)
    survivors, donated = set(outcome.places), []
    for place, aval in enumerate(map(jax.typeof, arrays)):
        donated.append(allowed[place] and place not in survivors and wanted[aval.shape, aval.dtype] > 0)
        wanted[aval.shape, aval.dtype] -= donated[-1]
    return donated


class _Jitted:
    __wrapped__: Callable[..., Any]

    def __init__(self, fun: Callable[..., Any], static: Arguments, donating: Arguments, options: Any) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.static, self.donating, self.options = static, donating, options
        self._programs: dict[Any, _Program] = {}
        self._memory = Memory()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(self):
            program, arrays, dynamic, variables = self._prepare(args, kwargs)
            outcome = program.run(*program.split(arrays))
            arrays += outcome.made
            outputs = [arrays[place] for place in outcome.places]
            if variables is not None:
                if outcome.only_values:
                    others, values = outcome.structure.arrays.unflatten(outputs)
                    for variable, value in zip(variables, values, strict=True):
                        variable.set_raw_value(value)
                    return outcome.structure.joined(others, itertools.repeat(None))[0]
                _flatten(dynamic, self)  # Tells NNX which objects to update.
            return _unflatten(outputs, outcome.structure, self, inner=False)[0]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The traced program, for inspection."""
        with nnx.update_context(self):
            program, arrays, *_ = self._prepare(args, kwargs)
            return program.run.trace(*program.split(arrays))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The lowered program, for inspection: `.compile().memory_analysis()`, say."""
        return self.trace(*args, **kwargs).lower()

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Program, list[Any], Any, Any]:
        """The program, its inputs, the arguments that are not static, and their variables if known."""
        static = tuple((key, x) for key, x in [*enumerate(args), *kwargs.items()] if key in self.static)
        args = tuple(None if i in self.static else x for i, x in enumerate(args))
        dynamic = args, {k: x for k, x in kwargs.items() if k not in self.static}
        arrays, structure, variables = _flatten(dynamic, self, self._memory)
        # What `fun` replaces may depend on shapes. The variables' are left out, being many and seldom new.
        shapes = tuple(getattr(x, "shape", None) for x in arrays[: structure.is_node.count(False)])
        key = (static, tuple(type(x) for _, x in static), structure, shapes)
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = _Program(self, static, structure, arrays)
        return program, arrays, dynamic, variables
