"""Conversion by annotations. It needs pydantic, so other packages import it by way of ``loading``.

A value arrives as it was sent, or is refused. A ``Converter`` makes sure of that in three steps:

1. Once for each annotation, ``refusals`` rejects the types that cannot survive JSON.
2. Also once, ``proof`` works out a quick check that a value will survive.
3. A value that fails the quick check is read back from its JSON, and ``sameness`` compares the two.
"""
