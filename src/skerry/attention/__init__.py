"""Attention over shared prefixes, in training and in decoding.

prefix_tree.py     sequences merged by their common prefixes
interface.py       how a transformers model hands its attention to Skerry
tree.py            attention on a prefix tree, by the compiled loops, flash.py or tiled.py
forest.py          the recurrent layers of a hybrid model, on a prefix tree
shared_prefix.py   a prefix that is computed once for several micro-batches
*_decode.py        attention of each sequence's last token on the KV cache, a module for each back end
"""
