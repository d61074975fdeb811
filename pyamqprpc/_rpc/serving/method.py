"""One method that a server offers, and the check of its arguments. No I/O, threads or clock."""

import inspect
import re
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pyamqprpc._errors import ConfigError, InvalidArguments
from pyamqprpc._rpc import contract
from pyamqprpc._rpc.contract import ErrorClasses, Mark

if TYPE_CHECKING:
    from pyamqprpc._rpc.typed.signature import TypedSignature

#: How Python words its refusal of a call's arguments, after the name of the function.
_BINDING_FAULT = re.compile(
    r"(got an unexpected keyword|got multiple values for|missing \d+ required) "
)


class Method:
    """An ``@rpc`` method of an endpoint, with what it needs to check a request.

    It never changes, so any thread may use it.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        mark: Mark,
        raises: ErrorClasses,
        member: object = None,
    ) -> None:
        """``function`` is bound to its endpoint, and ``member`` is the same as its class has it."""
        self.name = name
        self.function = function
        self.idempotent = mark.idempotent
        #: The errors that are part of its job, by its own mark or by the server's option.
        self.raises = mark.raises + raises
        #: What converts its arguments and its result, if it belongs to a contract.
        self.typed: TypedSignature | None = None
        if mark.owner:
            # The definition of the contract has loaded this module: see `typed.loading`.
            from pyamqprpc._rpc.typed.signature import signature_of

            self.typed = signature_of(mark)
            _check_override(function, member, mark)

        #: The names of the arguments that a request must have.
        self._required: set[str] = set()
        #: The names of the arguments that a request may have.
        self._allowed: set[str] = set()
        #: Whether the method has ``**kwargs``, and so takes any other name too.
        self._takes_any = False
        # A decorator may supply or consume arguments, so only the outermost signature can be
        # checked ahead. See `argument_error` for the others.
        signature = self.typed.signature if self.typed else _outermost_signature(function)
        for parameter in signature.parameters.values():
            is_required = parameter.default is parameter.empty
            if parameter.kind is parameter.POSITIONAL_ONLY and is_required:
                raise ConfigError(
                    f"{name} has a positional-only parameter, but RPC passes keywords"
                )
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_any = True
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                self._allowed.add(parameter.name)
                if is_required:
                    self._required.add(parameter.name)

        #: The wrappers that its decorators have made, and last the method itself.
        self._layers = list(filter(inspect.isfunction, contract.layers(member)))

    def check(self, args: object) -> None:
        """Raise ``InvalidArguments`` unless the names of the arguments fit the signature."""
        if type(args) is not dict:
            raise InvalidArguments(f"the arguments of {self.name} must be a JSON object")
        names = args.keys()
        if names >= self._required and (self._takes_any or names <= self._allowed):
            return
        unknown = set() if self._takes_any else names - self._allowed
        faults = [f"got an unexpected argument {name!r:.80}" for name in sorted(unknown)[:3]]
        faults += [f"is missing the argument {name!r}" for name in sorted(self._required - names)]
        raise InvalidArguments(f"{self.name}() {' and '.join(faults)}")

    def argument_error(self, error: TypeError) -> InvalidArguments | None:
        """Recognise Python's own refusal of the arguments, which comes from behind a decorator.

        Such an error names one of the method's layers, and its traceback lacks the method itself.
        """
        callee, _, fault = str(error).partition("() ")
        if not _BINDING_FAULT.match(fault):
            return None
        if not any(callee == layer.__qualname__ for layer in self._layers):
            return None
        entered = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        if self._layers[-1].__code__ in entered:
            return None
        return InvalidArguments(f"{self.name}() {fault:.300}")


def _check_override(function: Callable[..., Any], member: object, mark: Mark) -> None:
    """Raise a ``ConfigError`` unless the method takes every call that its contracts allow."""
    signature = _outermost_signature(function)
    for owner, declaration in mark.definitions:
        if declaration is member or contract.is_decorated(declaration):
            continue  # A decorator may supply some of the declared arguments.
        title = f"{owner.__name__}.{mark.name}"
        named = [
            parameter
            for parameter in contract.parameters(declaration, title)
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        required = [parameter for parameter in named if parameter.default is parameter.empty]
        try:
            for passed in (named, required):
                signature.bind(**{parameter.name: None for parameter in passed})
        except TypeError as error:
            raise ConfigError(
                f"the override of {title} does not take every call of its contract: {error}"
            ) from None


def _outermost_signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return contract.signature(function)
    except (TypeError, ValueError):
        # A wrapper written in C, such as that of `lru_cache`, has no signature. It takes anything.
        return inspect.signature(lambda **kwargs: None)
