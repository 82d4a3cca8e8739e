"""The steps that talk to a model: agents, their tools, arbiters and routers."""
