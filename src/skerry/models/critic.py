"""PPO's critic: a value head on a language model's body."""

from torch import Tensor, nn

from skerry.models.loading import ModelSpec
from skerry.models.matrices import Matrices
from skerry.models.policy import Packed, Policy

# A new head must learn far faster than the body under it. With this, an update at a rate of 1e-5 can move a value by
# about 0.05, whatever the model's width.
HEAD_GAIN = 5000


class Critic(nn.Module):
    """A model that estimates each token's value. Its body is a `Policy`, so it has the same fast paths."""

    def __init__(self, spec: ModelSpec, lent: Matrices | None = None) -> None:
        super().__init__()
        self.body = Policy(spec, lent)

        # The language head is never used, so it does not train, unless it is also the input embedding.
        language_head = self.body.model.get_output_embeddings()
        if language_head.weight is not self.body.model.get_input_embeddings().weight:
            language_head.requires_grad_(False)

        # The value head starts at zero, so that the first advantages are plain returns and not noise.
        hidden_size = language_head.weight.shape[1]
        self.head = nn.utils.skip_init(nn.Linear, hidden_size, 1, device=self.body.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    # A sharded body can run only through its root module, which is this. So the start-up check goes through here.

    def verify_forward(self) -> None:
        self.body.verify_forward()

    def probe(self) -> Tensor:
        return self.body.probe()

    def forward(self, packed: Packed) -> Tensor:
        """The value [targets] of the state in which each target token was sampled."""
        hidden, rows = self.body.hidden(packed)  # [states, hidden], [targets]
        hidden_size = hidden.shape[-1]
        normed = nn.functional.rms_norm(hidden.float(), [hidden_size])
        values = self.head(normed * (HEAD_GAIN / hidden_size))  # [states, 1]
        return values[rows, 0]
