"""The metered model, and the steps that call it."""
