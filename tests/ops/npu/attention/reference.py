"""Attention with every score written out, for tests of the training operators."""

import itertools

import torch


def attend(q, k, v, scale, visible=None, bias=0, factors=1, sink=None):
    """On (..., head, position, width). Gives the result, and each row's maximum and sum."""
    k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = q @ k.mT * scale + bias
    if visible is not None:
        scores = scores.where(visible, -torch.inf)
    if sink is not None:
        scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    maximum = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    weights = (scores - maximum).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.where(total > 0, 1)
    out = ((weights / total)[..., : k.shape[-2]] * factors) @ v
    return out, *(t.expand(*t.shape[:-1], 8) for t in (maximum, total))


def band(rows, columns, low, high):
    """True where `low <= column - row <= high`."""
    return torch.ones(rows, columns, dtype=torch.bool).triu(low).tril(high)


def split(x, ends):
    """The sequences of a (token, head, width) tensor, each as (head, position, width)."""
    return [x[a:b].transpose(0, 1) for a, b in itertools.pairwise([0, *ends])]


def join(results, heads_first=True):
    """Results of `attend` for each sequence, in layout TND."""
    outs, *statistics = zip(*results, strict=True)

    def by_token(parts):
        return torch.cat([part.transpose(0, 1) for part in parts])

    def by_head(parts):
        return torch.cat([part.flatten() for part in parts]).view(-1, len(parts[0]), 8)

    return by_token(outs), *map(by_head if heads_first else by_token, statistics)
