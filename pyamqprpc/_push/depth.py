"""How deeply JSON text is nested. No I/O, threads or clock.

For speed the text is not parsed, which for a large resource would take several times as long.
"""

# These make each bracket a square one, and delete all else but quotes.
_SQUARE = bytes.maketrans(b"{}", b"[]")
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b'"[]{}')
# Up to this length a text seldom has many brackets, and to count them is quickest.
_SHORT = 2**12
# From this length on, a search for the first few brackets costs little beside reading all the text.
_LONG = 2**17


def exceeds(text: str, most: int) -> bool:
    """Whether arrays and objects are nested more than ``most`` deep. The text must be JSON."""
    # Each level takes two brackets.
    if len(text) <= 2 * most:
        return False
    if len(text) <= _SHORT and text.count("[") + text.count("{") <= most:
        return False
    if len(text) >= _LONG and _has_few_brackets(text, most):
        return False
    brackets = _brackets_outside_strings(text.encode(errors="surrogatepass"))
    # Each round takes away the innermost pairs, and so one level.
    for levels_left in range(most, -1, -1):
        if len(brackets) <= 2 * levels_left:
            return False
        brackets = brackets.replace(b"[]", b"")
    return True


def _has_few_brackets(text: str, most: int) -> bool:
    """Whether at most so many brackets open. ``find`` skips a long string faster than ``count``."""
    count = 0
    for bracket in "[{":
        at = text.find(bracket)
        while at >= 0:
            count += 1
            if count > most:
                return False
            at = text.find(bracket, at + 1)
    return True


def _brackets_outside_strings(text: bytes) -> bytes:
    # Once the escaped backslashes and quotes are gone, each quote begins or ends a string.
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(_SQUARE, _OTHER_BYTES)
    # Two quotes in a row enclose nothing, and dropping them first leaves little to split.
    pieces = marks.replace(b'""', b"").split(b'"')
    return b"".join(pieces[::2])
