"""Run LLM agents in parallel and go on as soon as enough good answers are in."""
