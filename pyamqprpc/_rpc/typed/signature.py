"""The arguments and the result of a method of an ``Api``, converted by their annotations.

A request has the key ``_unset`` if its arguments have unset fields, or if its result may have any.
The key holds a tree of unset fields for each such argument, and also tells the server that the
caller understands ``_WRAPPED``. A peer that does not know the key ignores it.
"""

import collections.abc
import functools
import inspect
import types
import typing
from collections.abc import Iterator
from typing import Any

import msgspec
import typing_extensions
from pydantic.fields import FieldInfo

from pyamqprpc._base import exact_json
from pyamqprpc._errors import ConfigError, EncodeError, InvalidArguments
from pyamqprpc._rpc import contract, wire
from pyamqprpc._rpc.contract import Mark

from .convert import Converter, Misfit

_STREAMS = (collections.abc.Iterator, collections.abc.Generator, collections.abc.Iterable)
_NEVER = (typing.NoReturn, typing_extensions.Never)
_UNPACK = (typing_extensions.Unpack, getattr(typing, "Unpack", typing_extensions.Unpack))
#: These say something of a key of a TypedDict, and nothing of its value.
_KEY_QUALIFIERS = (
    typing_extensions.Required,
    typing_extensions.NotRequired,
    typing_extensions.ReadOnly,
)

_UNSET_KEY = "_pyamqprpc_unset"
#: The form of a result or an item that has unset fields, for a caller that understands it.
_WRAPPED = b'{"_pyamqprpc_unset":%b,"value":%b}'
_WRAPPED_START = b'{"_pyamqprpc_unset"'

_IF_SUPPLIED = "If a decorator supplies it, declare the method without it in a base class"


class _WrappedResult(msgspec.Struct):
    unset: Any = msgspec.field(name=_UNSET_KEY)
    value: msgspec.Raw


class TypedSignature:
    """Converts the arguments and the result of one method of an ``Api``.

    It never changes, and any thread but the I/O thread may use it.
    """

    def __init__(self, mark: Mark) -> None:
        """Raises a ``ConfigError`` that names the method."""
        assert mark.owner
        #: What errors call the method.
        self._title = f"{mark.owner.__name__}.{mark.name}"
        _, member = mark.definitions[0]
        annotated = list(self._annotated_parameters(mark))
        #: The parameters that a caller can pass, which leaves out ``self``.
        self.signature = inspect.Signature([parameter for parameter, _ in annotated])

        #: The converter of each named parameter, or ``None`` where it takes plain JSON.
        self._arguments: dict[str, Converter | None] = {}
        #: The converter of whatever goes to ``**kwargs``.
        self._other_arguments: Converter | None = None
        #: The names of the parameters that a caller may pass by position.
        self._positional: list[str] = []
        for parameter, annotation in annotated:
            name = parameter.name
            try:
                converter = self._converter(annotation, f"the argument {name}")
            except ConfigError as error:
                if contract.is_decorated(member):
                    raise ConfigError(f"{error}. {_IF_SUPPLIED}") from error
                raise
            if parameter.kind is parameter.VAR_KEYWORD:
                self._other_arguments = converter
            else:
                self._arguments[name] = converter
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                self._positional.append(name)

        result = self._annotation(mark, "return")
        if result in _NEVER:
            result = None
        #: Whether the method yields its result. Its items are then converted one by one.
        self.yields = (typing.get_origin(result) or result) in _STREAMS
        if self.yields:
            result = next(iter(typing.get_args(result)), Any)
        #: The converter of the result or of an item, or ``None`` if that is plain JSON.
        self._result = self._converter(result, "the result")
        #: Whether the result is just ``bytes``, which a reply can carry beside its JSON.
        self.returns_bytes = result is bytes and not self.yields
        #: Whether the result is anything but plain JSON.
        self.converts_result = self._result is not None
        #: Whether a caller must ask for the unset fields of the result.
        self._result_may_have_unset = bool(self._result and self._result.may_have_unset)
        #: What errors call the result.
        self._result_name = "an item" if self.yields else "the result"

    def _annotated_parameters(self, mark: Mark) -> Iterator[tuple[inspect.Parameter, Any]]:
        """Each parameter that a caller can pass, with its annotation."""
        _, member = mark.definitions[0]
        for parameter in contract.parameters(member, self._title):
            name = parameter.name
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise ConfigError(
                    f"{self._title} has a positional-only parameter, but RPC passes keywords"
                )
            if parameter.kind is parameter.VAR_POSITIONAL:
                raise ConfigError(
                    f"{self._title} takes *{name}, but RPC passes keywords. If that is a "
                    "decorator's wrapper, give it functools.wraps"
                )
            if isinstance(parameter.default, FieldInfo):
                raise ConfigError(
                    f"{self._title} has a Field as the default of {name}; "
                    f"write {name}: Annotated[..., Field(...)] = default"
                )
            annotation = self._annotation(mark, name)
            if typing.get_origin(annotation) in _UNPACK:
                yield from self._unpacked(*typing.get_args(annotation))
            else:
                yield parameter, annotation

    def _unpacked(self, typed_dict: Any) -> Iterator[tuple[inspect.Parameter, Any]]:
        """The parameters that ``**kwargs: Unpack[typed_dict]`` stands for."""
        try:
            hints = typing.get_type_hints(typed_dict, include_extras=True)
            for name, hint in hints.items():
                is_required = name in typed_dict.__required_keys__
                while typing.get_origin(hint) in _KEY_QUALIFIERS:
                    # `__required_keys__` misses a qualifier in an annotation that is text.
                    if typing.get_origin(hint) is typing_extensions.NotRequired:
                        is_required = False
                    (hint,) = typing.get_args(hint)
                default = inspect.Parameter.empty if is_required else None
                yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default), hint
        except Exception as error:
            raise ConfigError(f"{self._title} cannot unpack its keywords: {error}") from error

    def _annotation(self, mark: Mark, name: str) -> Any:
        """The annotation of a parameter, from the most derived definition that has a usable one."""
        unresolved = None
        for owner, member in mark.definitions:
            try:
                annotation = _resolve(contract.innermost(member), name, owner)
            except Exception as error:  # An override may import a name only for type checkers.
                unresolved = unresolved or error
                continue
            if annotation is not inspect.Parameter.empty:
                return self._with_type_arguments(annotation, owner, mark)
        if unresolved:
            raise ConfigError(
                f"the annotations of {self._title} cannot be resolved: {unresolved}"
            ) from unresolved
        return Any

    def _with_type_arguments(self, annotation: Any, owner: type, mark: Mark) -> Any:
        """The annotation, with what the contract's subclass gives for its type parameters."""
        assert mark.named_in
        arguments = contract.type_arguments(mark.named_in, owner)
        annotation = contract.substitute(annotation, arguments)
        open_parameters = {
            parameter
            for cls in mark.named_in.__mro__
            for parameter in getattr(cls, "__parameters__", ())
        }
        for variable in contract.type_variables(annotation):
            if variable in open_parameters:
                raise ConfigError(
                    f"{self._title} is generic, and {mark.named_in.__name__} gives no type "
                    f"argument for {variable.__name__}; use a subclass of {owner.__name__}[...]"
                )
        return annotation

    def _converter(self, annotation: Any, what: str) -> Converter | None:
        if annotation is Any:
            return None
        return Converter(annotation, f"{what} of {self._title}")

    # The caller's side

    def encode_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], str]:
        """The arguments as JSON by name, and further keys of the request as text to splice in.

        Each converted argument is ``Raw``. The server tells which are missing or unknown.
        """
        encoded = self._by_name(args, kwargs)
        unset = {}
        for name, value in encoded.items():
            converter = self._arguments.get(name, self._other_arguments)
            if converter is None:
                continue
            try:
                text, tree = converter.encode(value, name)
            except Misfit as misfit:
                raise self._bad_argument(misfit) from None
            encoded[name] = exact_json.Raw(text)
            if tree:
                unset[name] = tree
        fields = wire.BINARY_FIELD if self.returns_bytes else ""
        if unset or self._result_may_have_unset:
            fields += f'"_unset":{exact_json.dumps(unset, self._title)},'
        return encoded, fields

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        most = len(self._positional)
        if len(args) > most:
            raise InvalidArguments(
                f"{self._title}() takes {most} positional arguments, not {len(args)}"
            )
        named = dict(zip(self._positional, args, strict=False))
        for name, value in kwargs.items():
            if name in named:
                raise InvalidArguments(f"{self._title}() got the argument {name!r} twice")
            named[name] = value
        return named

    def load(self, result: Any) -> Any:
        """A result or an item, from plain JSON or ``Raw``. Raises ``EncodeError``."""
        if self._result is None or (self.returns_bytes and type(result) is bytes):
            return result
        text = _as_json(result, self._result_name)
        unset = None
        try:
            if self._result_may_have_unset and _is_wrapped(text):
                wrapped = msgspec.json.decode(text, type=_WrappedResult)
                text = wrapped.value
                unset = wrapped.unset
            return self._result.decode(text, self._result_name, unset)
        except (Misfit, msgspec.DecodeError) as misfit:
            raise self._bad_result(misfit) from None

    def is_list(self, result: Any) -> bool:
        """Whether a result, as plain JSON, is a list, with or without word of its unset fields."""
        if type(result) is dict and _UNSET_KEY in result:
            result = result.get("value")
        return type(result) is list

    # The server's side

    def load_arguments(self, args: dict[str, Any], unset: object = None) -> dict[str, Any]:
        """The arguments for the method, from plain JSON or ``Raw`` and the request's ``_unset``."""
        trees = unset if isinstance(unset, dict) else {}
        loaded = {}
        for name, value in args.items():
            converter = self._arguments.get(name, self._other_arguments)
            try:
                if converter:
                    text = _as_json(value, name)
                    value = converter.decode(text, name, trees.get(name))
                elif type(value) is exact_json.Raw:
                    value = _load_plain(value, name)
            except (Misfit, EncodeError) as misfit:  # oslo.messaging can send NaN.
                raise self._bad_argument(misfit) from None
            loaded[name] = value
        return loaded

    def encode_result(self, value: Any, with_unset: bool) -> bytes:
        """The JSON of a result or an item, if it ``converts_result``. Raises ``EncodeError``.

        :param with_unset: The request had the key ``_unset``.
        """
        assert self._result
        try:
            text, unset = self._result.encode(value, self._result_name)
        except Misfit as misfit:
            raise self._bad_result(misfit) from None
        if unset and with_unset:
            return _WRAPPED % (msgspec.json.encode(unset), text)
        return text

    def _bad_argument(self, misfit: Exception) -> InvalidArguments:
        return InvalidArguments(f"{self._title}() got a bad argument {misfit}")

    def _bad_result(self, misfit: Exception) -> EncodeError:
        return EncodeError(f"{misfit}, by the annotation of {self._title}")


@functools.lru_cache(maxsize=4096)
def signature_of(mark: Mark) -> TypedSignature:
    return TypedSignature(mark)


def _as_json(value: Any, name: str) -> bytes | msgspec.Raw:
    """The JSON of a value that has arrived, decoded or not. Raises ``EncodeError``."""
    if type(value) is msgspec.Raw:
        return value
    return exact_json.dumps_loaded(value, name)


def _load_plain(text: msgspec.Raw, name: str) -> Any:
    try:
        return exact_json.loads(text)
    except ValueError as error:
        raise Misfit(f"{name} cannot be read: {error}") from None


def _is_wrapped(text: bytes | msgspec.Raw) -> bool:
    return memoryview(text)[: len(_WRAPPED_START)] == _WRAPPED_START


def _resolve(function: Any, name: str, owner: type) -> Any:
    """One annotation of a method, evaluated. The others need not be resolvable."""
    signature = contract.signature(function)
    if name == "return":
        written = signature.return_annotation
    elif name in signature.parameters:
        written = signature.parameters[name].annotation
    else:
        written = inspect.Parameter.empty
    if written is inspect.Parameter.empty:
        return written

    local_names = dict(vars(owner))
    for scope in (owner, function):
        for parameter in getattr(scope, "__type_params__", ()):
            local_names[parameter.__name__] = parameter
    holder = types.SimpleNamespace(__annotations__={name: written})
    global_names = getattr(function, "__globals__", {})
    return typing.get_type_hints(holder, global_names, local_names, include_extras=True)[name]
