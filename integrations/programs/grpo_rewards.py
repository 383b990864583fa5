"""GRPO's reward. Importing it also makes sampling draw the same numbers on every device."""

import os

import torch

# One for each group of four completions. A rank has one group, and a lone process both.
_seeds = [int(os.environ["RANK"])] if "RANK" in os.environ else [0, 1]
_generators = [torch.Generator().manual_seed(seed) for seed in _seeds]
_multinomial = torch.multinomial


def _draw_on_the_host(weights, num_samples):
    groups = zip(weights.cpu().split(4), _generators, strict=True)
    draws = [_multinomial(rows, num_samples, generator=generator) for rows, generator in groups]
    return torch.cat(draws).to(weights.device)


torch.multinomial = _draw_on_the_host


def low_tokens(completion_ids, **_):
    return [-sum(tokens) / 1000 for tokens in completion_ids]
