"""A value head on a model's body."""

from torch import Tensor, nn

from skerry.models.loading import ModelSpec
from skerry.models.policy import Packed, Policy

# A new head must learn far faster than the body under it. With this, an update at a rate of 1e-5 can move a value by
# about 0.05, whatever the model's width.
HEAD_GAIN = 5000


class Critic(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.body = Policy(spec)
        words, vocabulary = self.body.model.get_input_embeddings(), self.body.model.get_output_embeddings()
        if vocabulary.weight is not words.weight:
            vocabulary.requires_grad_(False)
        # From zero, so that the first advantages are plain returns and not noise.
        self.head = nn.utils.skip_init(nn.Linear, vocabulary.weight.shape[1], 1, device=self.body.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def prove(self) -> None:
        self.body.prove()

    def forward(self, packed: Packed) -> Tensor:
        """The value of the state in which each term's token was sampled."""
        hidden, rows = self.body.hidden(packed)
        width = hidden.shape[-1]
        return self.head(nn.functional.rms_norm(hidden.float(), [width]) * (HEAD_GAIN / width))[rows, 0]
