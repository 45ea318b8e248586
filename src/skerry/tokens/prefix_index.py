"""A lookup of the earlier sequences that a new sequence begins with."""

import hashlib


class PrefixIndex[Value]:
    """Values filed under byte strings, to find those whose string another one begins with.

    It keeps only the length and digest of each string, since an episode's prompts together grow with the square of its
    turns.
    """

    def __init__(self) -> None:
        self._values: dict[int, dict[bytes, list[Value]]] = {}  # by length, then by digest

    def add(self, key: bytes, value: Value) -> None:
        by_digest = self._values.setdefault(len(key), {})
        by_digest.setdefault(hashlib.sha256(key).digest(), []).append(value)

    def prefixes_of(self, whole: bytes) -> list[Value]:
        """The values of the keys that `whole` begins with: shorter keys first, and then in the order of `add`."""
        found: list[Value] = []
        running = hashlib.sha256()
        hashed = 0
        for length in sorted(self._values):
            if length > len(whole):
                break
            running.update(whole[hashed:length])
            hashed = length
            found += self._values[length].get(running.digest(), ())
        return found
