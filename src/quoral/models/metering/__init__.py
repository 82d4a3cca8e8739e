"""What every request passes: rate limits, budgets, retries and timeouts."""
