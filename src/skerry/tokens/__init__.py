"""Token ids that are stored once, however many turns and samples hold them."""

from skerry.tokens.sequence import TokenSequence, TokenStore, token_array

__all__ = ["TokenSequence", "TokenStore", "token_array"]
