"""The pure state machines that decide a join."""
