"""``@rpc``: the marks on methods, and what they say. No I/O, threads or clock."""

import contextlib
import functools
import inspect
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from pyamqprpc._errors import ConfigError

if sys.version_info >= (3, 14):
    import annotationlib

F = TypeVar("F", bound=Callable[..., Any])
ErrorClasses = tuple[type[BaseException], ...]

#: The attribute of a function that holds its ``Mark``.
_MARK = "_pyamqprpc_mark"
#: The attribute that tells a function made by ``_add_alias`` from an override.
_IS_ALIAS = "_pyamqprpc_is_alias"
#: How many decorators we look through, since ``__wrapped__`` may run in a circle.
_MAX_LAYERS = 100

#: The subclasses of ``Api``. An attribute that said so would count as a member of their protocol.
_apis: weakref.WeakSet[type] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Mark:
    """What ``@rpc`` has said of a method. The defaults are for a method that is not of an Api."""

    idempotent: bool
    raises: ErrorClasses
    #: The most derived class that defines the method with ``@rpc``.
    owner: type | None = None
    name: str = ""
    #: Each class that defines the method with ``@rpc``, and its attribute, from the most derived.
    definitions: tuple[tuple[type, Any], ...] = ()
    #: The class in which the method was looked up. It gives a generic contract its type arguments.
    named_in: type | None = None


@overload
def rpc(method: F, /) -> F: ...
@overload
def rpc(
    *, idempotent: bool = False, raises: Iterable[type[BaseException]] = ()
) -> Callable[[F], F]: ...
def rpc(
    method: Any = None, /, *, idempotent: bool = False, raises: Iterable[type[BaseException]] = ()
) -> Any:
    """Mark a method as callable over RPC.

    :param idempotent: Running it twice does no harm. A call is then run again when its server
        dies, instead of failing with :class:`ServerLost`.
    :param raises: The errors that are part of its job. The server logs no traceback for them and
        parks no cast, and callers that use the :class:`Api` get them back as these classes.
        Attributes that are not JSON arrive as text. If the class would print another message, a
        subclass with the same name is used.
    """
    mark = Mark(bool(idempotent), error_classes(raises))

    def apply(target: Any) -> Any:
        function = _function(target)
        if not callable(function) and not hasattr(function, "__get__"):
            raise ConfigError(f"write @rpc or @rpc(idempotent=True), not rpc({target!r:.80})")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(
                f"{function.__name__} runs on a thread, so it cannot be async; make it a plain "
                "def, which can hand a coroutine to your loop with asyncio.run_coroutine_threadsafe"
            )
        setattr(function, _MARK, mark)
        return target

    if method is None:
        return apply
    return apply(method)


def mark_methods(cls: type) -> None:
    """Put on each method of a new subclass of ``Api`` the mark that it has in that class."""
    _apis.add(cls)
    for name in _methods_of_generic_bases(cls):
        if name not in vars(cls):
            _add_alias(cls, name)
    for name, member in vars(cls).items():
        mark = contract_mark(cls, name)
        if mark:
            # Some callables take no attributes. A caller must then name the base's method.
            with contextlib.suppress(AttributeError):
                setattr(_function(member), _MARK, mark)


def is_api(cls: type) -> bool:
    return any(base in _apis for base in cls.__mro__)


def contract_mark(cls: type, name: str) -> Mark | None:
    """The mark of a method of an ``Api``. An override inherits it, and may add to it."""
    definitions = []
    marks = []
    for base in cls.__mro__:
        member = vars(base).get(name)
        mark = mark_of(member)
        # A mark with another owner was inherited, and not written on this member.
        if mark and mark.owner in (None, base) and not _is_alias(member):
            definitions.append((base, member))
            marks.append(mark)
    if not marks:
        return None
    owner, _ = definitions[0]
    raises = dict.fromkeys(kind for mark in marks for kind in mark.raises)
    return Mark(
        idempotent=any(mark.idempotent for mark in marks),
        raises=tuple(raises),
        owner=owner,
        name=name,
        definitions=tuple(definitions),
        named_in=cls,
    )


def is_implemented(cls: type, name: str) -> bool:
    """Whether a class has more of a contract's method than its declaration in a Protocol."""
    for base in cls.__mro__:
        if name in vars(base) and not _is_alias(vars(base)[name]):
            mark = mark_of(vars(base)[name])
            is_declaration = mark is not None and mark.owner in (None, base)
            return not (is_declaration and getattr(base, "_is_protocol", False))
    return False


def mark_of(member: object) -> Mark | None:
    """The mark on a class's attribute, or on a function that it wraps. It runs no property."""
    for layer in layers(member):
        mark = inspect.getattr_static(layer, _MARK, None)
        if isinstance(mark, Mark):
            return mark
    return None


def error_classes(classes: Any) -> ErrorClasses:
    """Check a ``raises`` option. A single class is taken for a list of one."""
    listed = tuple(classes) if isinstance(classes, Iterable) else (classes,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in listed):
        raise ConfigError(f"raises must be a list of exception classes, not {classes!r:.80}")
    return listed


# Functions and their decorators


def layers(member: Any) -> Iterator[Any]:
    """A class's attribute, and then each function that its decorators wrap, outermost first."""
    for _ in range(_MAX_LAYERS):
        member = _function(member)
        yield member
        inner = inspect.getattr_static(member, "__wrapped__", None)
        if inner is None and hasattr(type(member), "__get__") and not inspect.isfunction(member):
            # A decorator class that does not use `wraps` still keeps its function in an attribute.
            attributes = getattr(member, "__dict__", {}).values()
            functions = list(filter(inspect.isfunction, attributes))
            if len(functions) == 1:
                inner = functions[0]
        if not callable(inner):
            return
        member = inner


def innermost(member: Any) -> Any:
    """The function that was written under the decorators of a class's attribute."""
    return list(layers(member))[-1]


def is_decorated(member: Any) -> bool:
    return innermost(member) is not _function(member)


def parameters(member: Any, title: str) -> list[inspect.Parameter]:
    """The parameters of the function under a class's attribute, without ``self`` or ``cls``."""
    try:
        written = list(signature(innermost(member)).parameters.values())
    except (TypeError, ValueError):
        kind = type(member).__name__
        raise ConfigError(f"{title} is a {kind}, whose parameters cannot be read") from None
    if isinstance(member, staticmethod) or not written:
        return written
    if written[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return written  # It takes `self` among its `*args`.
    return written[1:]


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """A function's own signature, also if an annotation is imported only for type checkers."""
    if sys.version_info >= (3, 14):
        lenient = annotationlib.Format.FORWARDREF
        return inspect.signature(function, follow_wrapped=False, annotation_format=lenient)
    return inspect.signature(function, follow_wrapped=False)


def _function(member: Any) -> Any:
    if isinstance(member, (staticmethod, classmethod)) or inspect.ismethod(member):
        return member.__func__
    return member


# Generic contracts


def type_arguments(cls: type, generic: type) -> dict[Any, Any]:
    """What a class gives, through any bases between, for the type parameters of a generic base."""
    if cls is generic:
        return {}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = typing.get_origin(base) or base
        if generic not in getattr(origin, "__mro__", ()):
            continue
        parameters = getattr(origin, "__parameters__", ())
        given = dict(zip(parameters, typing.get_args(base), strict=False))
        if origin is not generic:
            further = type_arguments(origin, generic)
            given = {parameter: substitute(each, given) for parameter, each in further.items()}
        if given:
            return given
    return {}


def type_variables(annotation: Any) -> tuple[Any, ...]:
    """The type variables that an annotation has."""
    if isinstance(annotation, TypeVar):
        return (annotation,)
    # A generic pydantic model is a class even with its arguments, and lists what is still open.
    of_model = getattr(annotation, "__pydantic_generic_metadata__", None)
    if of_model:
        return tuple(of_model["parameters"])
    if typing.get_origin(annotation) is None:
        return ()
    found = [each for argument in typing.get_args(annotation) for each in type_variables(argument)]
    return tuple(dict.fromkeys(found))


def substitute(annotation: Any, arguments: dict[Any, Any]) -> Any:
    """The annotation with these types in place of its type variables."""
    variables = type_variables(annotation)
    if not arguments.keys() & variables:
        return annotation
    if isinstance(annotation, TypeVar):
        return arguments[annotation]
    origin = typing.get_origin(annotation)
    if origin is None:
        return annotation[tuple(arguments.get(each, each) for each in variables)]
    if origin is types.UnionType:
        origin = typing.Union
    return origin[tuple(substitute(each, arguments) for each in typing.get_args(annotation))]


def _methods_of_generic_bases(cls: type) -> Iterator[str]:
    """The names of the ``@rpc`` methods of the bases to which this class gives type arguments."""
    for base in vars(cls).get("__orig_bases__", ()):
        origin = typing.get_origin(base)
        for name in dir(origin) if origin else ():
            member = inspect.getattr_static(origin, name, None)
            if inspect.isfunction(member) and mark_of(member):
                yield name


def _add_alias(cls: Any, name: str) -> None:
    """Give a class a function of its own for an inherited method.

    ``PortStore.put`` would otherwise be the very function ``Store.put``, and a caller that is given
    it could not know that ``PortStore`` is a ``Store[Port]``.
    """

    @functools.wraps(getattr(cls, name))
    def alias(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    setattr(alias, _IS_ALIAS, alias)
    setattr(cls, name, alias)


def _is_alias(member: object) -> bool:
    # The attribute holds the alias itself, because `wraps` copies attributes to other functions.
    return inspect.isfunction(member) and vars(member).get(_IS_ALIAS) is member
