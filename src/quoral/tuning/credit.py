"""What the search counts as a right answer.

Among thousands of panels, the one that best fits a few labels is mostly lucky. So the search gives each key part of its
credit from the label, and the rest from how likely the key is to be right given all the recorded answers. That
likelihood is a multinomial logistic regression on each step's share of votes for the key, fitted to the same labels.
The label's part grows with the number of labels. Reported figures never use this: they count labels alone.
"""

from collections.abc import Sequence

import numpy as np

from quoral.tuning.answers import RecordedQuestion

_LABELS_FOR_HALF = 30
"""With this many labels, they and the regression count equally."""
_SPREAD = 1.0
"""The prior standard deviation of a step's coefficient about the mean of all steps."""
_VAGUE = 0.05
_NEWTON_STEPS = 12


def credits(questions: Sequence[RecordedQuestion], steps: Sequence[str]) -> list[dict[str, float]]:
    """For each labelled question, how much of a right answer each recorded key counts as."""
    keys = [list(dict.fromkeys(s.key for s in question.samples if s.key is not None)) for question in questions]
    sizes = [len(said) + 1 for said in keys]  # The last row of a question stands for "none of these".
    starts = np.cumsum([0, *sizes[:-1]])
    shares, is_right = np.zeros((sum(sizes), len(steps) + 1)), np.zeros(sum(sizes))
    for question, said, start in zip(questions, keys, starts, strict=True):
        rows = {key: start + at for at, key in enumerate(said)}
        is_right[rows.get(question.gold or "", start + len(said))] = shares[start + len(said), -1] = 1
        by_step = question.by_step()
        for column, step in enumerate(steps):
            for sample in by_step[step]:
                if sample.key is not None:
                    shares[rows[sample.key], column] += 1 / len(by_step[step])

    penalty = np.eye(len(steps) + 1) * _VAGUE
    penalty[:-1, :-1] += (np.eye(len(steps)) - 1 / len(steps)) / _SPREAD**2
    coefficients = np.zeros(len(steps) + 1)
    for _ in range(_NEWTON_STEPS):
        scores = shares @ coefficients
        odds = np.exp(scores - np.maximum.reduceat(scores, starts).repeat(sizes))
        likelihood = odds / np.add.reduceat(odds, starts).repeat(sizes)
        weighted = shares * likelihood[:, None]
        means = np.add.reduceat(weighted, starts)
        curvature = shares.T @ weighted - means.T @ means + penalty
        step_size = np.linalg.solve(curvature, shares.T @ (is_right - likelihood) - penalty @ coefficients)
        coefficients += step_size / max(1, np.abs(step_size).max())  # A full step can overshoot far from the optimum.

    trust = len(questions) / (len(questions) + _LABELS_FOR_HALF)
    credit = trust * is_right + (1 - trust) * likelihood
    return [dict(zip(said, credit[start:], strict=False)) for said, start in zip(keys, starts, strict=True)]
