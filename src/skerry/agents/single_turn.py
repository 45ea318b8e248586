"""The default agent: one question and one reply."""

from skerry.agents.agent import StatelessAgent
from skerry.agents.session import Session
from skerry.chat.messages import opening
from skerry.records import Task


class SingleTurnAgent(StatelessAgent):
    """Samples one reply to the task's prompt."""

    async def play(self, task: Task, session: Session, worker: None) -> None:
        await session.chat(opening(task, self.system))
