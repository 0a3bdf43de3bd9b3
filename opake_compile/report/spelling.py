"""Text for a terminal or a pipe that lacks the mathematical symbols."""

from __future__ import annotations

import codecs
import unicodedata

ERRORS = "opake_compile.spell"
"""The name of the handler, for the `errors` of a stream."""

_SPELT = {
    "′": "'", "←": "<-", "→": "->", "−": "-", "–": "-", "·": "*", "×": "x", "√": "sqrt ",
    "≤": "<=", "≥": ">=", "≠": "!=", "⟨": "{", "⟩": "}", "\u0302": "_hat",
}  # fmt: skip


def _spelt(character: str) -> str:
    name, plain = unicodedata.name(character, ""), unicodedata.normalize("NFKC", character)
    if character in _SPELT:
        return _SPELT[character]
    if plain.isascii():
        kind = unicodedata.decomposition(character).partition(" ")[0]
        return {"<sub>": "_", "<super>": "^"}.get(kind, "") + plain
    if name.startswith("GREEK SMALL LETTER"):
        return name.split()[3].lower().replace("lamda", "lambda")
    return character.encode("ascii", "backslashreplace").decode()


def _spell(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return "".join(map(_spelt, error.object[error.start : error.end])), error.end


codecs.register_error(ERRORS, _spell)


def spell_for(stream: object, text: str) -> str:
    """The text, with ASCII in the place of what the stream cannot take."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, ERRORS).decode(encoding)
