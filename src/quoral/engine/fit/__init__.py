"""Whether an execution that began under one flow can go on under another."""
