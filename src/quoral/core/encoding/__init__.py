"""Users' values as stored JSON, and back."""
