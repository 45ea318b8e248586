"""What an agent's functions ask of each row, besides that their columns are there."""

from collections.abc import Iterator

from skerry import rewards
from skerry.agents import environments, own_loop
from skerry.agents.reward_parts import RewardParts
from skerry.answers import golds
from skerry.config import AgentConfig, DataConfig
from skerry.data.rows import Row
from skerry.workers.functions import Signature

GOLD_READERS = ((rewards.math, golds.math_options), (rewards.exact, golds.options))


class ColumnChecks:
    """Finds the columns that an argument of Skerry's would hide, and the gold answers that no reply could match."""

    def __init__(self, agent: AgentConfig, data: DataConfig) -> None:
        parts = RewardParts(agent).values()
        self._answer = data.answer
        self._gold_readers = {
            part.signature.label: read
            for part in parts
            for reward, read in GOLD_READERS
            if part.function is reward and "answer" in part.columns
        }
        takers = {name: part.signature.label for part in parts for name in part.hides}
        takers |= dict(_hidden_from_agent(agent))
        # The user has said what these columns are for, and gets them as `prompt` and `answer`.
        named = {data.prompt.partition(".")[0], data.answer.partition(".")[0]} - {"reasoning", "content"}
        self._takers = {name: taker for name, taker in takers.items() if name not in named}

    def problem(self, row: Row) -> str | None:
        for name, taker in self._takers.items():
            if name in row:
                return (
                    f'{taker} takes "{name}", which is both a column and an argument that Skerry gives. '
                    f'Set data.rename = {{ {name} = "row_{name}" }}, and take "row_{name}" if you mean the column.'
                )
        for reward, read in self._gold_readers.items():
            try:
                read(row[self._answer])
            except golds.UnusableGold as error:
                return (
                    f'column "{self._answer}" {error}, so {reward} could pay no reply. '
                    f"Give text, a number or a list of those.{self._nested_advice(row[self._answer])}"
                )
        return None

    def _nested_advice(self, gold: object) -> str:
        if not (isinstance(gold, dict) and gold):
            return ""
        return f' A dot reaches into it: data.answer = "{self._answer}.{next(iter(gold))}".'


def _hidden_from_agent(agent: AgentConfig) -> Iterator[tuple[str, str]]:
    """The arguments that Skerry gives to the environment or the agent, each with who takes it."""
    signatures: list[Signature] = []
    given = environments.GIVEN | {"answer"}
    if agent.env:
        signatures += environments.Environments(agent).signatures.values()
    if agent.run:
        signatures.append(own_loop.AgentFunction(agent).signature)
        given |= own_loop.GIVEN
    for signature in signatures:
        # Through **kwargs only `seed` is likely to be read as a column: the others are seldom columns at all.
        taken = signature.names | ({"seed"} if signature.takes("seed") else set())
        for name in sorted(given & taken - signature.args.keys()):
            yield name, signature.label
