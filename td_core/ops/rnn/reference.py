import torch
from torch import Tensor


def run(x: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor, b_h: Tensor) -> Tensor:
    """The hidden states of an LSTM if the weights have 4H rows, or of a GRU if they have 3H.

    Shapes: ``x`` and the output (M, L, H); ``w_x`` and ``w_h`` (rows, H); ``b_x`` and ``b_h``
    (rows,). The gates are in torch's order.
    """
    H = x.shape[-1]
    h = c = x.new_zeros(len(x), H)
    ys = []
    for x_t in x.unbind(1):
        from_x, from_h = x_t @ w_x.T + b_x, h @ w_h.T + b_h
        if len(w_x) == 4 * H:
            i, f, g, o = (from_x + from_h).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        else:
            r, z = (from_x + from_h)[:, : 2 * H].sigmoid().chunk(2, -1)
            n = (from_x[:, 2 * H :] + r * from_h[:, 2 * H :]).tanh()
            h = (1 - z) * n + z * h
        ys.append(h)
    return torch.stack(ys, 1)
