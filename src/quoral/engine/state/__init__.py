"""A workflow's typed state: tracking writes, storing them as patches, and merging branches."""
