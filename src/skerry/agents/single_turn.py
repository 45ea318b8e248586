"""The default agent: one question and one reply."""

from skerry.agents.agent import Agent


class SingleTurnAgent(Agent):
    """Samples one reply to the task's prompt."""
