from torch import nn

from lmexp.models import Attention


class Gated(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Linear(config.width, config.query_width, bias=False)

    def forward(self, hidden, context):
        return self.out(self.attend(hidden, context) * self.gate(hidden).sigmoid())
