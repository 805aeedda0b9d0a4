"""An LSTM cell and its state."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cutline.layers.state import BatchedState


@dataclass(frozen=True)
class LSTMState(BatchedState):
    h: Tensor
    """The hidden state, (batch, hidden)."""
    c: Tensor
    """The cell state, (batch, hidden)."""

    def apply_gates(self, gates: Tensor, use_output_tanh: bool = True) -> "LSTMState":
        """Return the next state. `gates` (batch, 4 * hidden) has the pre-activations of i, f, o and g."""
        sigmoid_gates, candidate = torch.split(gates, 3 * self.h.shape[1], dim=1)
        input_gate, forget_gate, output_gate = sigmoid_gates.sigmoid().chunk(3, dim=1)
        c = forget_gate * self.c + input_gate * candidate.tanh()
        h = output_gate * (c.tanh() if use_output_tanh else c)
        return LSTMState(h, c)


class LSTMCell(nn.Module):
    """i, f, o = sigmoid(W x + U h);  g = tanh(W x + U h);  c = f * c + i * g;  h = o * tanh(c)

    With `use_output_tanh=False`, h = o * c.
    """

    def __init__(self, input_size: int, hidden_size: int, use_output_tanh: bool = True) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.use_output_tanh = use_output_tanh
        # W and U are concatenated, so that a step is one matrix multiplication.
        self.gates = nn.Linear(input_size + hidden_size, 4 * hidden_size)
        # Spread the forget gate biases, so that the units' time scales range from one token to a caption.
        self.gates.bias.data[hidden_size : 2 * hidden_size] = torch.linspace(0, 4, hidden_size)

    def forward(self, inputs: list[Tensor], state: LSTMState, gate_bias: Tensor | None = None) -> LSTMState:
        """Return the next state.

        x is the concatenation of `inputs`. `gate_bias` is added to the pre-activations: use it for a term
        that is the same at every step, and can be precomputed.
        """
        gates = self.gates(torch.cat([*inputs, state.h], dim=1))
        if gate_bias is not None:
            gates = gates + gate_bias
        return state.apply_gates(gates, self.use_output_tanh)

    def create_zero_state(self, batch_size: int) -> LSTMState:
        zeros = self.gates.weight.new_zeros(batch_size, self.hidden_size)
        return LSTMState(zeros, zeros)
