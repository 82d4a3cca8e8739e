"""Rows for `tune` whose true accuracies are known."""

import random


def rows(count, steps, *, copies=1, seed=0, wrong="bcd", hard=0.0):
    """`steps` gives each step's accuracy and tokens. On the `hard` share of questions, all give one wrong answer."""
    chance = random.Random(seed)

    def answers(accuracy, tokens, is_hard):
        keys = ("b" if is_hard else "a" if chance.random() < accuracy else chance.choice(wrong) for _ in range(copies))
        return [[key, tokens] for key in keys]

    return [
        {"gold": "a", "answers": {name: answers(*step, is_hard) for name, step in steps.items()}}
        for is_hard in (chance.random() < hard for _ in range(count))
    ]
