from quoral.flow.steps import router as router
