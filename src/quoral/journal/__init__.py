"""The events of an execution, and the views folded from them."""
