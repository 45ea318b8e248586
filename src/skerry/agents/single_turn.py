"""The default agent: one question and one reply."""

from skerry.agents.agent import StatelessAgent
from skerry.agents.session import Session
from skerry.chat.messages import opening
from skerry.records import Task


class SingleTurnAgent(StatelessAgent):
    """Samples one reply to the task's prompt."""

    async def play(self, task: Task, session: Session, worker: None) -> None:
        messages = session.normalise(opening(task, self.system))
        session.commit(await session.sample_or_empty(messages, self.tools_for(task)))
