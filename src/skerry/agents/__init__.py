"""Agents: what plays an episode, and what scores it.

An `[agent]` section becomes an `AgentSetup` (setup.py): one kind of `Agent`, and its `Rewards`. The kinds are in
single_turn.py, tools.py, environments.py and own_loop.py. Each talks to the model through a `Session`.
"""
