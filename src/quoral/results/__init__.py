"""Views of a journal: what an execution did, and what it cost."""
